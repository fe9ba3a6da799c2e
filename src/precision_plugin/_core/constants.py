"""Protects large buffers that have not been seen to change, without a copy of them before each batch.

Most are constants, such as masks. But a memory bank may be written for the first time after thousands of batches, and
through `.data`, which only its values show. So one copy waits on the host, and each batch ends with a checksum.
"""

import weakref
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from precision_plugin._core.history import LAG
from precision_plugin._core.stats import Flag, HostCopy, either
from precision_plugin._kernels import layouts
from precision_plugin._shims.tensors import version, versions_kept

_ROW = 1023  # values in each sum. It is odd, since a power of two of equal changes could wrap around to nothing
_WATCHED = 2  # batches in which the buffer is copied like a small one, since most writers begin at once


def _stamp(buffer: Tensor) -> tuple[int, int]:
    return version(buffer), buffer.data_ptr()


def _checksum(buffer: Tensor) -> Tensor:
    """Sums of its bits as integers, which take one pass and next to no memory."""
    integers = {1: torch.int8, 2: torch.int16}.get(buffer.element_size(), torch.int32)
    bits = layouts.flat(buffer.detach()).view(integers)
    whole = len(bits) - len(bits) % _ROW
    return torch.cat([bits[:whole].view(-1, _ROW).sum(1, dtype=integers), bits[whole:]])


def is_finite(values: Tensor) -> Tensor:
    """For each value. torch has no such test for float8."""
    return (values.float() if values.element_size() == 1 else values).isfinite()


class _Verdict(NamedTuple):
    has_changed: bool
    overflowed: bool


class Constant:
    def __init__(self, buffer: Tensor) -> None:
        self._buffer, self._stamp, self._checksum = weakref.ref(buffer), _stamp(buffer), _checksum(buffer)
        self._copy: Tensor | None = buffer.detach().to("cpu", copy=True)  # None once the buffer has changed
        self._batches = 0
        self._unread: deque[HostCopy] = deque()  # the verdicts of the latest batches

    @property
    def has_changed(self) -> bool:
        return self._copy is None

    def begin_batch(self, buffer: Tensor) -> bool:
        """Say whether the buffer is to be copied before this batch."""
        if self._buffer() is not buffer or self._stamp != _stamp(buffer):
            self._read(keep=0)
            self._copy = None
        self._batches += 1
        return self.has_changed or self._batches <= _WATCHED

    def end_batch(self, buffer: Tensor | None, overflowed: Flag) -> None:
        """The batch may have replaced the buffer. A GPU's verdict is read later, so that the host need not wait."""
        if buffer is None or self._copy is None or buffer.device != self._checksum.device:
            return
        if (buffer.shape, buffer.dtype) != (self._copy.shape, self._copy.dtype):
            return
        self._buffer, changed = weakref.ref(buffer), (_checksum(buffer) != self._checksum).any()
        flag = torch.as_tensor(either(overflowed, torch.zeros_like(changed)))  # on the buffer's device, with no wait
        self._unread.append(HostCopy(torch.stack([changed, flag])))
        self._read(keep=0 if buffer.is_cpu else LAG)

    def _read(self, keep: int) -> None:
        while len(self._unread) > keep:
            if _Verdict(*self._unread[0].tolist()).has_changed:
                verdicts = [_Verdict(*one.tolist()) for one in self._unread]
                self._give_up(any(verdict.overflowed for verdict in verdicts))
            else:
                self._unread.popleft()

    @torch.no_grad()
    def _give_up(self, overflowed: bool) -> None:
        """It is no constant. It goes back to its copy if an overflow has spoiled it."""
        buffer, copy, self._copy = self._buffer(), self._copy, None
        self._unread.clear()
        if not overflowed or buffer is None or copy is None or buffer.shape != copy.shape:
            return
        if (is_finite(copy) & ~is_finite(buffer.cpu())).any():
            with versions_kept([buffer]):
                buffer.copy_(copy)
