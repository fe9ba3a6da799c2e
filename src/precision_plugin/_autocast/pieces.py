"""Lets a rule work through a large half tensor a few rows at a time, so that it never makes a whole float32 copy."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from precision_plugin._shims import autograd
from precision_plugin._shims.tensors import is_recorded

PIECE = 2**18  # a float32 piece of this many values stays in a CPU's cache
PIECE_ON_A_GPU = 2**25  # a GPU would finish a smaller piece before the host has launched the next


def are_ordinary(*tensors: Tensor) -> bool:
    """Return whether an autograd Function of ours may take these tensors. A compiler fuses the casts instead."""
    is_plain = all([type(one) is Tensor and one.layout is torch.strided and not one.is_nested for one in tensors])
    if not is_plain or autograd.in_transform() or is_recorded():
        return False
    return all([forward_ad.unpack_dual(one).tangent is None for one in tensors])


def rows_in_a_piece(tensor: Tensor, dim: int = 0) -> int:
    values = PIECE if tensor.is_cpu else PIECE_ON_A_GPU
    return max(1, values * tensor.shape[dim] // tensor.numel())


def slices_of(rows: int, size: int) -> list[slice]:
    """Return the slices that cut this many rows into pieces of `size`."""
    return [slice(start, start + size) for start in range(0, rows, size)]
