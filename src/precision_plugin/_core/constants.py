"""Protects large buffers that have not been seen to change, without copying them before each batch.

Most large buffers are constants, such as masks. But a memory bank may be written for the first time after thousands of
batches, and a write through `.data` shows only in the values, not in the version counter. So a single copy of the
buffer is kept on the host, and a checksum at the end of each batch shows whether the buffer has changed.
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

# The number of values in each sum of the checksum. It is odd, because integer sums wrap around: if a power of two of
# values all changed by the same amount, their changes could add up to zero.
_ROW = 1023
# For this many batches at the start, a large buffer is copied like a small one, since most code that writes to a buffer
# does so from the first batch on.
_WATCHED = 2


def _stamp(buffer: Tensor) -> tuple[int, int]:
    return version(buffer), buffer.data_ptr()


def checksum(buffer: Tensor) -> Tensor:
    """Return sums of the buffer's bits, read as integers. This takes one pass and almost no memory."""
    integers = {1: torch.int8, 2: torch.int16}.get(buffer.element_size(), torch.int32)
    bits = layouts.flat(buffer.detach()).view(integers)
    whole = len(bits) - len(bits) % _ROW
    return torch.cat([bits[:whole].view(-1, _ROW).sum(1, dtype=integers), bits[whole:]])


def is_finite(values: Tensor) -> Tensor:
    """Return `values.isfinite()`, also for float8, for which torch does not implement it."""
    return (values.float() if values.element_size() == 1 else values).isfinite()


class _Verdict(NamedTuple):
    """The outcome of one batch: whether the buffer's checksum has changed, and whether the batch overflowed."""

    has_changed: bool
    overflowed: bool


class Constant:
    """Watches one large buffer for as long as it does not change."""

    def __init__(self, buffer: Tensor) -> None:
        self._buffer, self._stamp, self._checksum = weakref.ref(buffer), _stamp(buffer), checksum(buffer)
        self._copy: Tensor | None = buffer.detach().to("cpu", copy=True)  # None once the buffer has changed
        self._batches = 0
        self._unread: deque[HostCopy] = deque()  # the latest batches' verdicts, which the host has not read yet

    @property
    def has_changed(self) -> bool:
        return self._copy is None

    def begin_batch(self, buffer: Tensor) -> bool:
        """Return whether the caller must copy the buffer before this batch."""
        if self._buffer() is not buffer or self._stamp != _stamp(buffer):
            self._read(keep=0)
            self._copy = None
        self._batches += 1
        return self.has_changed or self._batches <= _WATCHED

    def end_batch(self, buffer: Tensor | None, overflowed: Flag) -> None:
        """Check whether the batch has changed the buffer, which it may also have replaced by another tensor.

        On a GPU the verdict is read a few batches later, so that the host need not wait for the device.
        """
        if buffer is None or self._copy is None or buffer.device != self._checksum.device:
            return
        if (buffer.shape, buffer.dtype) != (self._copy.shape, self._copy.dtype):
            return
        self._buffer, changed = weakref.ref(buffer), (checksum(buffer) != self._checksum).any()
        # Combining the flag with a tensor puts it on the buffer's device without a wait.
        flag = torch.as_tensor(either(overflowed, torch.zeros_like(changed)))
        self._unread.append(HostCopy(torch.stack([changed, flag])))
        self._read(keep=0 if buffer.is_cpu else LAG)

    def _read(self, keep: int) -> None:
        """Read the oldest verdicts, until at most `keep` are unread."""
        while len(self._unread) > keep:
            if _Verdict(*self._unread[0].tolist()).has_changed:
                verdicts = [_Verdict(*one.tolist()) for one in self._unread]
                self._give_up(any(verdict.overflowed for verdict in verdicts))
            else:
                self._unread.popleft()

    @torch.no_grad()
    def _give_up(self, overflowed: bool) -> None:
        """Stop treating the buffer as a constant. Restore it from the copy if an overflow has made it non-finite."""
        buffer, copy, self._copy = self._buffer(), self._copy, None
        self._unread.clear()
        if not overflowed or buffer is None or copy is None or buffer.shape != copy.shape:
            return
        if (is_finite(copy) & ~is_finite(buffer.cpu())).any():
            with versions_kept([buffer]):
                buffer.copy_(copy)
