"""Writes a checkpoint to any fsspec path, in such a way that a failed save leaves the earlier file intact.

The checkpoint is streamed to the file system, whereas Lightning's writer first builds the whole file in memory.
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

# These stores show a new object only once its upload is complete, so no temporary name is needed. A rename would also
# make them copy the object and delete the original.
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
    """Wraps a file and remembers why a write failed, since torch.save hides that behind a RuntimeError of its own."""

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
    """Write to an object store. Closing the file completes the upload, so after an error it is discarded instead."""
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
    """Return whether a temporary file can safely be renamed to `name`.

    The file system needs a rename of its own, since fsspec's default is a copy, which can fail halfway. And `name` must
    be a regular file or not exist, since a device or a pipe must not be replaced.
    """
    return type(system).mv is not AbstractFileSystem.mv and (system.isfile(name) or not system.exists(name))


def _replace(checkpoint: Any, system: AbstractFileSystem, name: str) -> None:
    """Write a hidden file, and rename it once it is complete. The earlier file then survives even a killed process."""
    is_local = isinstance(system, LocalFileSystem)
    folder, separator, _ = name.rpartition("/")
    partial = f"{folder}{separator}.{uuid.uuid4().hex}.partial"
    try:
        file = system.open(partial, "wb")
    except OSError:  # no file can be created in the folder, but the existing file may be writable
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
    """Flush the file to disk. A network file system may not report a full disk until this is done."""
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in _SYNC_IS_UNSUPPORTED:
            raise


def _overwrite(checkpoint: Any, system: AbstractFileSystem, name: str) -> None:
    """Write in place. If that fails, restore the earlier file from a temporary copy."""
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
