"""Saves a half tensor for backward in the place of the float32 copy that an operator rule has made of it.

Without the rule, autograd would have saved that half tensor too. So the rule costs no memory until the backward.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_plugin._core.graph import graph_nodes
from precision_plugin._shims import autograd, saved
from precision_plugin._shims.tensors import is_view_of, unobserved, version
from precision_plugin._trees import HALF, tensors_in

_LARGE = 2**16  # a copy with fewer values is not worth the host's time


class _SavedCast(NamedTuple):
    half: Tensor
    version: int
    geometry: tuple[Any, ...]  # of the view of the copy that autograd has saved

    def unpack(self) -> Tensor:
        if version(self.half) != self.version:
            raise saved.modified_in_place(self.half, self.version)
        with unobserved():
            return self.half.float().as_strided(*self.geometry)


def is_worth_it(half: Any) -> bool:
    """Return whether this operand is large, and is saved as it is. A compiler or a dispatch mode has its own ways."""
    if torch.compiler.is_compiling() or not (type(half) is Tensor and half.dtype in HALF and half.requires_grad):
        return False
    if half.layout is not torch.strided or half.is_nested or half.numel() < _LARGE or autograd.in_transform():
        return False
    is_compact = half.untyped_storage().nbytes() <= 2 * half.nbytes
    return is_compact and torch.is_grad_enabled() and not (saved.has_hooks() or saved.has_dispatch_mode())


def call_on_copy(function: Any, half: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call the function on a float32 copy of `half`, which it must not write, and on the other arguments."""
    result = function(copy := half.float(), *args, **kwargs)
    known = {one.grad_fn for one in tensors_in(copy, args, kwargs)}
    for node in graph_nodes([one.grad_fn for one in tensors_in(result)], known):
        for slot in saved.unhooked_slots(node).values():
            if type(view := slot.data) is Tensor and is_view_of(view, copy) and not version(copy):
                geometry = view.shape, view.stride(), view.storage_offset()
                saved.replace(slot, _SavedCast(half.detach(), version(half), geometry), _SavedCast.unpack)
    return result
