"""Lets a rule work through a large half tensor a few rows at a time, so that it never makes a whole float32 copy."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from precision_plugin._kernels.torch_lists import bucket_size
from precision_plugin._shims import autograd
from precision_plugin._shims.tensors import is_recorded

PIECE = bucket_size(torch.device("cpu"))  # on every device, the rules leave tensors of about this size to torch


def are_ordinary(*tensors: Tensor) -> bool:
    """Return whether an autograd Function of ours may take these tensors. A compiler fuses the casts instead."""
    is_plain = all([type(one) is Tensor and one.layout is torch.strided and not one.is_nested for one in tensors])
    if not is_plain or autograd.in_transform() or is_recorded():
        return False
    return all([forward_ad.unpack_dual(one).tangent is None for one in tensors])


def rows_in_a_piece(tensor: Tensor, dim: int = 0) -> int:
    return max(1, bucket_size(tensor.device) * tensor.shape[dim] // tensor.numel())


def slices_of(rows: int, size: int) -> list[slice]:
    """Return the slices that cut this many rows into pieces of `size`."""
    return [slice(start, start + size) for start in range(0, rows, size)]
