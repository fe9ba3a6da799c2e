"""How a half weight and its master store a float32 value. csrc/formats.h implements the same for the kernels.

The master of a float16 weight is a float32 copy. A bfloat16 number is the top half of a float32, so the master of a
bfloat16 weight is only an int16 remainder. If the weight is overwritten without its master, the weight takes
precedence: a float32 copy is used only where it still rounds to the weight, and a remainder cannot move the value by
more than a rounding error.

The master is an attribute of its parameter, so it is shared, pickled and freed together with the parameter.
"""

import math

import torch
from torch import Tensor

ATTRIBUTE = "_amp_master"
MASTER_DTYPES = {torch.float16: torch.float32, torch.bfloat16: torch.int16}


def master_of(weight: Tensor) -> Tensor | None:
    return getattr(weight, ATTRIBUTE, None)


def blank_master(weight: Tensor) -> Tensor:
    """Return a master with which the unrounded value equals the half weight."""
    if weight.dtype is torch.bfloat16:
        return torch.zeros_like(weight, dtype=torch.int16)
    return weight.detach().float()


def belongs(master: Tensor, weight: Tensor) -> bool:
    return master.shape == weight.shape and master.dtype is MASTER_DTYPES.get(weight.dtype)


def join(weight: Tensor, master: Tensor | None) -> Tensor:
    """Return a new float32 tensor with the unrounded value of a weight and its master."""
    weight = weight.detach()
    value = weight.float()
    if master is None:
        return value
    if weight.dtype is torch.float16:
        return torch.where(master.half().view(torch.int16) == weight.view(torch.int16), master, value)
    # A weight of zero ignores its remainder. On a CPU, this arithmetic is several times faster than a mask.
    value.view(torch.int32).add_((weight.view(torch.int16) & 0x7FFF).clamp_(max=1).mul_(master))
    return value


def split(value: Tensor, weight: Tensor, master: Tensor | None) -> None:
    """Write a float32 value into a weight and its master."""
    weight = weight.detach()
    if master is not None and weight.dtype is torch.bfloat16:
        # Every NaN is replaced by the canonical NaN, which is still a NaN after the rounding below.
        bits = value.nan_to_num(math.nan, math.inf, -math.inf).view(torch.int32)
        master.copy_(bits)  # keeps the low 16 bits
        weight.view(torch.int16).copy_(bits.add_(0x8000).bitwise_right_shift_(16))
        return
    if master is not None:
        master.copy_(value)
    weight.copy_(value)
