"""Counter-based random bits, the same as csrc/noise.h generates. int32 tensors stand in for uint32 here."""

import torch
from torch import Tensor


def shifted(bits: Tensor, places: int) -> Tensor:
    """Shift the bits to the right, filling with zeros and not with the sign bit."""
    return (bits >> places).bitwise_and_(2 ** (32 - places) - 1)


def _scramble(x: Tensor) -> Tensor:
    x = shifted(x, 16).bitwise_xor_(x).mul_(0x7FEB352D)
    x = shifted(x, 15).bitwise_xor_(x).mul_(0x846CA68B - 2**32)
    return shifted(x, 16).bitwise_xor_(x)


def noise(seed: int, step: Tensor, begin: int, count: int) -> Tensor:
    """Return random bits for `count` elements of a tensor, starting at the element `begin`."""
    own = _scramble(step.new_full((), (seed + 2**31) % 2**32 - 2**31, dtype=torch.int32))
    first = _scramble(own + step.view(torch.int32))
    counters = torch.arange(count, dtype=torch.int32, device=step.device)
    return _scramble(counters.add_(first).add_((begin + 2**31) % 2**32 - 2**31))


def rounded_at_random(values: Tensor, bits: Tensor) -> Tensor:
    """Round each value to one of the two nearest bfloat16 values, with probabilities that make the result unbiased."""
    # Every NaN is replaced by the canonical NaN, which is still a NaN after the rounding below.
    plain = values.nan_to_num(torch.nan, torch.inf, -torch.inf).view(torch.int32)
    return plain.add_(bits & 0xFFFF).bitwise_right_shift_(16).to(torch.int16).view(torch.bfloat16)


def written_at_random(values: Tensor, seed: int, steps: int) -> Tensor:
    """Stochastically round values that user code has written into a weight, as csrc/convert.h does."""
    bits = noise(seed, values.new_full((), steps), 0, values.numel()).view(values.shape)
    return rounded_at_random(values, _scramble(bits.bitwise_xor_(values.view(torch.int32))))
