"""The float32 value behind a half weight, as csrc/formats.h stores it.

Behind float16 stands a float32 copy. bfloat16 is the top half of a float32, so an int16
remainder is enough there. The weight always wins: a copy counts only where it still rounds
to the weight, and a remainder cannot move the value further than rounding does.

The master is an attribute of its parameter, so it is shared, pickled and freed with it.
"""

import math

import torch
from torch import Tensor

ATTRIBUTE = "_amp_master"
MASTER_DTYPES = {torch.float16: torch.float32, torch.bfloat16: torch.int16}


def master_of(weight: Tensor) -> Tensor | None:
    return getattr(weight, ATTRIBUTE, None)


def blank_master(weight: Tensor) -> Tensor:
    """A master that adds nothing to the weight."""
    if weight.dtype is torch.bfloat16:
        return torch.zeros_like(weight, dtype=torch.int16)
    return weight.detach().float()


def belongs(master: Tensor, weight: Tensor) -> bool:
    return master.shape == weight.shape and master.dtype is MASTER_DTYPES.get(weight.dtype)


def join(weight: Tensor, master: Tensor | None) -> Tensor:
    """A new float32 tensor with the unrounded value."""
    weight = weight.detach()
    value = weight.float()
    if master is None:
        return value
    if weight.dtype is torch.float16:
        return torch.where(master.half().view(torch.int16) == weight.view(torch.int16), master, value)
    # A zero takes no remainder. On a CPU, arithmetic says that several times faster than a mask.
    value.view(torch.int32).add_((weight.view(torch.int16) & 0x7FFF).clamp_(max=1).mul_(master))
    return value


def unrounded(weight: Tensor, device: torch.device | None = None) -> Tensor:
    """`join` with the weight's own master, which stays where it is: a frozen weight's need not reach the GPU."""
    master, device = master_of(weight), device or weight.device
    master = master.to(device) if master is not None and belongs(master, weight) else None
    return join(weight.detach().to(device), master)


def split(value: Tensor, weight: Tensor, master: Tensor | None) -> None:
    """Write a float32 value into a weight and its master."""
    weight = weight.detach()
    if master is not None and weight.dtype is torch.bfloat16:
        bits = value.nan_to_num(math.nan, math.inf, -math.inf).view(torch.int32)  # the plain NaN rounds to NaN
        master.copy_(bits)  # keeps the low 16 bits
        weight.view(torch.int16).copy_(bits.add_(0x8000).bitwise_right_shift_(16))
        return
    if master is not None:
        master.copy_(value)
    weight.copy_(value)
