"""Where tensors lie in memory, for the torch back end. csrc/bind/ asks the same for the kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from precision_plugin._torch_shim import foreach


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order of the dimensions."""
    return tensor.is_contiguous() or _span(tensor) == tensor.numel()


def laid_out_like(tensor: Tensor, other: Tensor) -> bool:
    return tensor.shape == other.shape and tensor.stride() == other.stride()


def _span(tensor: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def overlapping(tensors: Sequence[Tensor]) -> set[int]:
    """The indices of those that may share memory with another."""
    ranges = sorted(
        (begin, begin + (t.nbytes if t.is_contiguous() else _span(t) * t.itemsize), index)
        for index, t in enumerate(tensors)
        if (begin := t.data_ptr()) and t.numel()
    )
    found, reach, reacher = set(), 0, -1
    for begin, end, index in ranges:
        if begin < reach:
            found |= {index, reacher}
        if end > reach:
            reach, reacher = end, index
    return found


def flat(tensor: Tensor) -> Tensor:
    """A dense tensor's elements in the order of memory."""
    return tensor.as_strided([tensor.numel()], [1])


class Packed:
    """Flat tensors as one, so that an operation on all of them is one launch."""

    def __init__(self, parts: list[Tensor]) -> None:
        self._parts, self._sizes = parts, [len(part) for part in parts]
        self.whole = parts[0] if len(parts) == 1 else torch.cat(parts)

    def cut(self, like_whole: Tensor) -> list[Tensor]:
        return list(like_whole.split(self._sizes))

    def write_back(self) -> None:
        if len(self._parts) > 1:
            foreach.copy_(self._parts, self.cut(self.whole))
