"""Writes a checkpoint to any fsspec path, so that a save which fails leaves the earlier file whole.

The checkpoint goes straight to the file system. Lightning's writer builds the whole file in memory first.
"""

import errno
import os
import shutil
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import fsspec
import torch
from fsspec import AbstractFileSystem
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem

# These show a new object only once its upload has been completed. To rename one, they would copy and delete it.
_OBJECT_STORES = {"s3", "gs", "abfs"}
_SYNC_IS_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def save(checkpoint: Any, path: str | os.PathLike[str]) -> None:
    system, name = fsspec.core.url_to_fs(os.fspath(path))
    while isinstance(system, CachingFileSystem):  # a cache would upload whatever was written, also after an error
        Path(system.storage[-1], system.hash_name(name)).unlink(missing_ok=True)
        system = system.fs
    system.makedirs(os.path.dirname(name), exist_ok=True)
    if not _OBJECT_STORES.isdisjoint([system.protocol] if isinstance(system.protocol, str) else system.protocol):
        _upload(checkpoint, system, name)
    elif _can_rename_onto(system, name):
        _replace(checkpoint, system, name)
    else:
        _overwrite(checkpoint, system, name)


class _Destination:
    """A file that remembers why a write failed. torch.save hides that behind a RuntimeError of its own."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.flush = file, file.flush
        self.failure: BaseException | None = None

    def write(self, data: bytes) -> int:
        try:
            return self._file.write(data)
        except BaseException as error:
            self.failure = self.failure or error
            raise


def _serialize(checkpoint: Any, file: IO[bytes]) -> None:
    destination = _Destination(file)
    try:
        torch.save(checkpoint, destination)  # type: ignore[arg-type]
    finally:
        if destination.failure is not None:
            raise destination.failure from None


def _upload(checkpoint: Any, system: AbstractFileSystem, name: str) -> None:
    """Closing the file completes the upload, so after an error it is abandoned instead."""
    file = system.open(name, "wb")
    try:
        _serialize(checkpoint, file)
    except BaseException:
        file.closed = True
        with suppress(Exception):
            file.discard()
        raise
    file.close()


def _can_rename_onto(system: AbstractFileSystem, name: str) -> bool:
    """fsspec's default for a rename is a copy, which can fail half way. A device or a pipe must not be replaced."""
    return type(system).mv is not AbstractFileSystem.mv and (system.isfile(name) or not system.exists(name))


def _replace(checkpoint: Any, system: AbstractFileSystem, name: str) -> None:
    """Write a hidden file, and give it the name when it is whole. That survives a kill too."""
    is_local = isinstance(system, LocalFileSystem)
    folder, separator, _ = name.rpartition("/")
    partial = f"{folder}{separator}.{uuid.uuid4().hex}.partial"
    try:
        file = system.open(partial, "wb")
    except OSError:  # the folder takes no new file, but the old one may be writable
        _overwrite(checkpoint, system, name)
        return
    try:
        with file:
            _serialize(checkpoint, file)
            if is_local:
                _sync(file)
        try:
            (os.replace if is_local else system.mv)(partial, name)
        except OSError:  # many mounts of cloud storage cannot rename
            _overwrite(checkpoint, system, name)
    finally:
        with suppress(OSError):
            system.rm_file(partial)


def _sync(file: IO[bytes]) -> None:
    """A network file system may report a full disk only here."""
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in _SYNC_IS_UNSUPPORTED:
            raise


def _overwrite(checkpoint: Any, system: AbstractFileSystem, name: str) -> None:
    """Write in place. A temporary copy of the earlier file is put back if that fails."""
    existed, was_file = system.exists(name), system.isfile(name)
    with tempfile.TemporaryFile() as earlier:
        if was_file:
            with system.open(name, "rb") as file:
                shutil.copyfileobj(file, earlier)
        earlier.seek(0)
        file = system.open(name, "wb")
        try:
            with file:
                _serialize(checkpoint, file)
        except BaseException:
            if was_file:
                with system.open(name, "wb") as file:
                    shutil.copyfileobj(earlier, file)
            elif not existed:
                with suppress(OSError):
                    system.rm_file(name)
            raise
