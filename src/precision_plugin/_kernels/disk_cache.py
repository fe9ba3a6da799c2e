"""Keeps compiled kernels on disk between runs. The cache only saves time, so a cache failure never stops a run."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

VARIABLE = "PRECISION_PLUGIN_CACHE"


def folder() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "precision-plugin")
    return Path(os.path.expanduser(os.environ.get(VARIABLE) or default))


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def fetch(key: object, make: Callable[[], bytes]) -> bytes:
    """Return the entry that is stored under the key's repr. If there is none, call `make` and store its result.

    An entry's file holds a checksum followed by the content. The file is put in place by a rename, so processes that
    start together need no lock: each finds either a complete entry or none.
    """
    path = folder() / hashlib.sha256(repr(key).encode()).hexdigest()
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == _checksum(path.name, entry[32:]):
            return entry[32:]
    content = make()
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(_checksum(path.name, content) + content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return content
