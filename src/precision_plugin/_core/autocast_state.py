"""The state of torch's autocast that backwards and steps must change."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class _CachedCasts(threading.local):
    def __init__(self) -> None:
        # For each module, this holds the version that its weights had when autocast cached their casts.
        self.versions: dict[int, int] = {}


cached_casts = _CachedCasts()


def drop_casts() -> None:
    """Empty autocast's cache of cast weights."""
    torch.clear_autocast_cache()
    cached_casts.versions.clear()


@functools.cache
def _device_types() -> tuple[str, ...]:
    accelerator = torch.accelerator.current_accelerator()
    return ("cpu",) if accelerator is None else ("cpu", accelerator.type)


def is_autocast_on() -> bool:
    return any(map(torch.is_autocast_enabled, _device_types()))


@contextmanager
def autocast_disabled() -> Iterator[None]:
    """Turn off autocast in this thread."""
    enabled = list(filter(torch.is_autocast_enabled, _device_types()))
    for device in enabled:
        torch.set_autocast_enabled(device, False)
    try:
        yield
    finally:
        for device in enabled:
            torch.set_autocast_enabled(device, True)
