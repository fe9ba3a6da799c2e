"""Checks of memory layout for the torch back end. csrc/bind/ makes the same checks for the kernels.

For a small tensor, a check costs about as much as an operation, so most of these functions take whole lists.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from precision_plugin._shims.tensors import foreach

PLAIN = {Tensor, torch.nn.Parameter}  # a subclass may keep its values elsewhere


def all_plain(tensors: Sequence[Any], device: torch.device, dtype: torch.dtype | None) -> bool:
    return all([type(t) in PLAIN and t.dtype is dtype and t.device == device for t in tensors])


def all_dense_alike(first: Sequence[Tensor], *others: Sequence[Tensor]) -> bool:
    """Whether each tensor in `first` is dense in memory, and its counterparts in `others` have the same layout."""
    if any([t.layout is not torch.strided for t in first]):
        return False
    shapes = [t.shape for t in first]
    if any([t.shape for t in other] != shapes for other in others):
        return False
    # An empty tensor counts as contiguous whatever its strides, but torch's fused CUDA optimizers compare those.
    has_values = all(map(torch.Size.numel, shapes))
    if has_values and all([t.is_contiguous() for tensors in (first, *others) for t in tensors]):  # and so not sparse
        return True
    strides = [t.stride() for t in first]
    return all([span(t) == t.numel() for t in first]) and all(
        [t.layout is torch.strided and t.stride() for t in other] == strides for other in others
    )


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and span(tensor) == tensor.numel()


def span(tensor: Tensor) -> int:
    """Return how many elements of memory lie between the tensor's first and last element, both included."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def overlapping(tensors: Sequence[Tensor]) -> set[int]:
    """Return the indices of the tensors that may share memory with another tensor in the list."""
    begins = [t.data_ptr() if type(t) in PLAIN and t.layout is torch.strided else 0 for t in tensors]
    found, reach, reacher = set(), 0, -1
    for index in sorted(range(len(tensors)), key=begins.__getitem__):
        if begin := begins[index]:
            if begin < reach:
                found |= {index, reacher}
            t = tensors[index]
            if (end := begin + span(t) * t.itemsize) > reach:
                reach, reacher = end, index
    return found


def flat(tensor: Tensor) -> Tensor:
    """Return a one-dimensional view of a dense tensor, with the elements in the order in which they lie in memory."""
    return tensor.as_strided([tensor.numel()], [1])


class Concatenated:
    """Flat tensors concatenated into one, so that an operation on all of them takes a single kernel launch."""

    def __init__(self, parts: list[Tensor]) -> None:
        self._parts, self._sizes = parts, [part.numel() for part in parts]
        self.whole = parts[0] if len(parts) == 1 else torch.cat(parts)

    def cut(self, like_whole: Tensor) -> list[Tensor]:
        return [like_whole] if len(self._sizes) == 1 else list(like_whole.split(self._sizes))

    def write_back(self) -> None:
        if len(self._parts) > 1:
            foreach.copy_(self._parts, self.cut(self.whole))
