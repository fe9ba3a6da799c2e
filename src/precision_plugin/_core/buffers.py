"""Restores a model's buffers after a batch that overflowed, so that a bad batch leaves no trace in them."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin import _kernels
from precision_plugin._core.constants import Constant, is_finite
from precision_plugin._core.stats import Flag, either
from precision_plugin._core.undo import Undo, is_whole, put_back
from precision_plugin._hardware import is_capturing
from precision_plugin._kernels import layouts
from precision_plugin._kernels.backend import LARGEST
from precision_plugin._shims.modules import buffer_table, own_buffers
from precision_plugin._shims.tensors import flattened

# A buffer of at most this many values is copied before every batch, whether or not the forward writes to it.
_SMALL = 2**16


def _is_copyable(buffer: Any) -> bool:
    return type(buffer) is Tensor and not buffer.is_inference() and layouts.is_dense(buffer)


class Buffers:
    """Copies buffers before a batch, and restores them at its end if necessary.

    Running statistics, such as BatchNorm's, are restored after any overflow, and whenever they are no longer finite.
    The other buffers are restored together, and only if an overflow has made one of them non-finite.
    """

    def __init__(self) -> None:
        self._large: weakref.WeakKeyDictionary[nn.Module, dict[str, Constant]] = weakref.WeakKeyDictionary()

    def keep(self, undo: Undo, modules: list[nn.Module], found_inf: Callable[[], Flag]) -> None:
        """Copy the buffers of these modules before a batch. Closing `undo` then restores them if necessary.

        `found_inf` is called at that point, and says whether anything in the batch has overflowed.
        """
        statistics, places = list[Tensor](), list[tuple[nn.Module, str]]()
        for module in modules:
            if not vars(module).get("track_running_stats"):
                names = buffer_table(module)
                places += [(module, name) for name in names if self._is_copied(undo, module, name, found_inf)]
            elif module.training:
                statistics += filter(is_whole, own_buffers(module))
        if statistics:
            undo.keep_buffers(statistics, lambda: either(_is_not_finite(statistics), found_inf()))
        if any([buffer_table(module)[name].is_floating_point() for module, name in places]):
            _keep(undo, places, found_inf)

    def _is_copied(self, undo: Undo, module: nn.Module, name: str, found_inf: Callable[[], Flag]) -> bool:
        """Return whether this buffer is to be copied before the batch.

        Most large buffers are constants, such as masks, and copying them before each batch would be a waste. A
        `Constant` protects such a buffer instead, until the buffer is seen to change.
        """
        if not _is_copyable(buffer := buffer_table(module)[name]):
            return False
        if buffer.numel() <= _SMALL or not buffer.is_floating_point() or is_capturing():
            return bool(buffer.numel() <= _SMALL)
        known = self._large.setdefault(module, {})
        constant = known.get(name) or known.setdefault(name, Constant(buffer))
        is_copied = constant.begin_batch(buffer)
        if not constant.has_changed:
            owner = weakref.ref(module)  # in a plain loop a batch may never end, and must not keep the module alive
            undo.callback(lambda: constant.end_batch(_buffer_of(owner, name), found_inf()))
        return is_copied


def _is_not_finite(buffers: list[Tensor]) -> Tensor:
    return _kernels.measure([buffer for buffer in buffers if buffer.is_floating_point()])[0, LARGEST] == math.inf


@torch.no_grad()
def _keep(undo: Undo, places: list[tuple[nn.Module, str]], found_inf: Callable[[], Flag]) -> None:
    """Copy the buffers in `places`, and have `undo` restore them if an overflow makes one of them non-finite.

    A buffer is identified by its module and its name, since a forward may replace the tensor. A replacement that has
    another shape, dtype or device is left alone.
    """
    groups = defaultdict(list)
    for module, name in places:
        buffer = buffer_table(module)[name]
        groups[buffer.device, buffer.dtype].append((weakref.ref(module), name, buffer.shape, buffer))
    saved = [(group, flattened([buffer for *_, buffer in group])) for group in groups.values()]

    @torch.no_grad()
    def restore() -> None:
        if (overflowed := found_inf()) is False:
            return
        copies = [([_successor(before, *place[:3]) for place in group], before) for group, before in saved]
        lost = [(is_finite(old) & ~is_finite(flattened(now))).any() for now, old in copies if old.is_floating_point()]
        is_lost = torch.stack([flag.to(lost[0].device) for flag in lost]).any()
        put_back(copies, is_lost & (overflowed.to(is_lost.device) if isinstance(overflowed, Tensor) else overflowed))

    undo.callback(restore)


def _buffer_of(module: "weakref.ref[nn.Module]", name: str) -> Tensor | None:
    buffer: Tensor | None = None if (owner := module()) is None else buffer_table(owner).get(name)
    return buffer if _is_copyable(buffer) else None


def _successor(like: Tensor, module: "weakref.ref[nn.Module]", name: str, shape: torch.Size) -> Any:
    """Return the module's current buffer of that name, if it still matches the copy that was saved.

    Otherwise return a dummy tensor of the old shape, which keeps the other buffers at their offsets in the flat copy.
    """
    new = _buffer_of(module, name)
    fits = new is not None and (new.shape, new.dtype, new.device) == (shape, like.dtype, like.device)
    return new if fits else like.new_zeros(shape)
