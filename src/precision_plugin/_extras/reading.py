"""Loads a checkpoint for the command line.

The message of each ValueError is the end of a sentence, which the caller begins with "cannot inspect FILE:" or the
like.
"""

import zipfile
from typing import IO, Any

import torch

_ARCHIVE, _OLD_FORMAT = b"PK\x03\x04", b"\x80\x02\x8a\nl\xfc\x9cF"  # how the files of torch.save begin
_ADVICE = "Copy it again, or use an earlier checkpoint"


def load(path: str, trust: bool) -> Any:
    """Load the file onto the CPU. With `trust`, the file may hold any objects, and so loading it may run any code."""
    try:
        with open(path, "rb") as file:
            start = file.read(len(_OLD_FORMAT))
            if start.startswith(_ARCHIVE):
                _check_archive(file)
    except IsADirectoryError:
        raise ValueError("it is a folder; for a sharded checkpoint, name the meta.pt in it") from None
    except OSError as error:
        raise ValueError(error.strerror) from None
    if _ARCHIVE.startswith(start):
        raise ValueError(f"it is damaged: it was cut short after {len(start)} bytes. {_ADVICE}")
    if not start.startswith((_ARCHIVE, _OLD_FORMAT)):
        raise ValueError("it is no checkpoint: torch.save has not written it")
    try:
        return torch.load(path, map_location="cpu", weights_only=not trust)
    except Exception as error:  # unpickling arbitrary bytes can raise any exception
        raise ValueError(_why_refused(path, trust, error)) from None


def _check_archive(file: IO[bytes]) -> None:
    """Verify the zip archive's checksums. torch.load ignores them, so it would load a damaged tensor silently."""
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, OSError):
        raise ValueError(
            f"it is damaged: it was cut short, as by a full disk or an interrupted copy. {_ADVICE}"
        ) from None
    has_checksums = any(entry.CRC for entry in archive.infolist())  # torch can be told to write none
    try:
        is_whole = not has_checksums or archive.testzip() is None
    except Exception:  # damaged headers can raise anything too
        is_whole = False
    if not is_whole:
        raise ValueError(f"it is damaged: a part of it does not match its checksum. {_ADVICE}")


def _why_refused(path: str, trust: bool, error: Exception) -> str:
    if trust and isinstance(error, ImportError | AttributeError):
        return f"it needs code that is missing here ({error}). Run this where the training ran, with PYTHONPATH set"
    if trust:
        return f"it is damaged, or no checkpoint: torch.load raises {type(error).__name__}"
    try:
        names = f", such as {min(torch.serialization.get_unsafe_globals_in_checkpoint(path))!r}"
    except Exception:  # torch can list the refused objects only for its own zip format
        names = ""
    return (
        f"it {'holds' if names else 'is damaged, or holds'} objects that weights_only=True refuses{names}. "
        "If you trust the file, pass --trust, which can run any code in it"
    )
