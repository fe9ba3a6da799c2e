"""Writes a checkpoint straight to its file, whole or not at all."""

import os
import uuid
from pathlib import Path
from typing import Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem


def save(checkpoint: Any, path: str | os.PathLike[str]) -> None:
    """fsspec's own transaction would put a local file into the system's temporary folder first, which may be memory."""
    system, name = fsspec.core.url_to_fs(os.fspath(path))
    system.makedirs(os.path.dirname(name), exist_ok=True)
    if not isinstance(system, LocalFileSystem):
        with system.transaction, system.open(name, "wb") as file:
            torch.save(checkpoint, file)
        return
    partial = Path(name).with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(name)
    finally:
        partial.unlink(missing_ok=True)
