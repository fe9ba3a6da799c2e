"""Multiplies a large half matrix by a thin float32 one on a GPU's tensor cores, without a float32 copy of the former.

The thin matrix is split into three half matrices whose sum has all its digits. One half product with float32 results
takes the three side by side, and so reads the large matrix only once.
"""

import torch
from torch import Tensor

from precision_plugin._hardware import is_emulated

_LARGEST = 2.0**14  # each column is scaled to this size, so that its smallest part fits into float16's range


def are_possible(half: Tensor) -> bool:
    """Return whether torch has a half product with float32 results for this tensor. That product has no derivative."""
    if not half.is_cuda or torch.version.hip or torch.is_grad_enabled():
        return False
    return not (is_emulated(half.device, half.dtype) or torch.backends.cuda.matmul.allow_fp16_accumulation)


def product(half: Tensor, thin: Tensor) -> Tensor:
    """Return `half.float() @ thin`."""
    units = thin.abs().amax(0).clamp_min(1e-30) / _LARGEST
    rest = thin / units
    parts = [rest.to(half.dtype)]
    for _ in range(2):
        rest = rest - parts[-1]
        parts.append(rest.to(half.dtype))
    products = torch.mm(half, torch.cat(parts, 1), out_dtype=torch.float32)
    return products.view(len(half), len(parts), -1).sum(1) * units
