"""Random bits from a counter, as csrc/noise.h draws them. int32 stands for uint32 here."""

import torch
from torch import Tensor


def shifted(bits: Tensor, places: int) -> Tensor:
    """To the right, without the sign."""
    return (bits >> places).bitwise_and_(2 ** (32 - places) - 1)


def _scramble(x: Tensor) -> Tensor:
    x = shifted(x, 16).bitwise_xor_(x).mul_(0x7FEB352D)
    x = shifted(x, 15).bitwise_xor_(x).mul_(0x846CA68B - 2**32)
    return shifted(x, 16).bitwise_xor_(x)


def noise(seed: int, step: Tensor, begin: int, count: int) -> Tensor:
    """For that many of a tensor's values, from `begin` on."""
    own = _scramble(step.new_full((), (seed + 2**31) % 2**32 - 2**31, dtype=torch.int32))
    first = _scramble(own + step.view(torch.int32))
    counters = torch.arange(count, dtype=torch.int32, device=step.device)
    return _scramble(counters.add_(first).add_((begin + 2**31) % 2**32 - 2**31))


def rounded_at_random(values: Tensor, bits: Tensor) -> Tensor:
    """To one of the two nearest bfloat16 values, with chances that leave no bias."""
    plain = values.nan_to_num(torch.nan, torch.inf, -torch.inf).view(torch.int32)  # the plain NaN stays one
    return plain.add_(bits & 0xFFFF).bitwise_right_shift_(16).to(torch.int16).view(torch.bfloat16)


def written_at_random(values: Tensor, steps: int, backwards: int) -> Tensor:
    """For what user code has written so many backwards after so many steps. A value's own bits set two writes apart."""
    bits = noise(-1 - backwards, values.new_full((), steps), 0, values.numel()).view(values.shape)
    return rounded_at_random(values, _scramble(bits.bitwise_xor_(values.view(torch.int32))))
