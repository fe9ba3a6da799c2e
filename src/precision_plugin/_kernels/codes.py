"""The 8-bit encoding of optimizer moments, in torch operations. csrc/codes.h implements the same for the kernels.

Each block of 64 values that are adjacent in memory has one record. The record holds 64 one-byte codes for each moment,
followed by two integers, `base` and `shift`.

The *level* of a second moment is the top of its float32 bits: the exponent and three mantissa bits, which gives 8
levels for each power of two. The code is the level's distance from the block's `base`, so a block spans 32 powers of
two. A value below that range is raised to its lower end, which can only make an update smaller.

The code of a first moment is a signed number of units. The unit is a power of two near the square root of the same
element's second moment, multiplied by 2**`shift`. So a large neighbour in the block costs an element no precision.

If an update rule has a single moment and uses only a sign, as Lion does, the encoding is *logarithmic*. The code is
then a sign bit and the level's distance from `base`, so a block spans 16 powers of two.

All moments are rounded stochastically, because one step changes a moment by less than the gap between two codes. All
scale factors are powers of two, so decoded values can be encoded again without loss. That is why a checkpoint can hold
float32 moments and still resume bit for bit.
"""

import torch
from torch import Tensor

from precision_plugin._kernels.noise import shifted

KEY = "moments_8bit"  # the key of the records in a parameter's state
BLOCK = 64
_LOWEST, _HIGHEST = 136, 2039  # the levels of 2**-110, and of the largest finite value
_TO_NEAREST = 0x80000080 - 2**32  # used in place of random bits, to round to the nearest code


def blank(size: int, moments: int, device: torch.device) -> Tensor:
    """Return the records for `size` values whose moments are all zero."""
    return torch.zeros(-(-size // BLOCK), BLOCK * moments + 8, dtype=torch.uint8, device=device)


def records_of(codes: Tensor, begin: int, count: int) -> Tensor:
    return codes[begin // BLOCK : -(-(begin + count) // BLOCK)]


def decode(records: Tensor, count: int, logarithmic: bool) -> list[Tensor]:
    """Decode the records, and return the first `count` values of each moment."""
    base, shift = records[:, -8:].view(torch.int32).split(1, dim=1)
    if logarithmic:
        code = records[:, :BLOCK].int()
        magnitude = ((code & 127) + base << 20) * (code & 127).clamp_(max=1)
        return [(magnitude | code >> 7 << 31).view(torch.float32).view(-1)[:count]]
    has_second = records.shape[1] > 2 * BLOCK
    level = records[:, BLOCK : 2 * BLOCK] + (base + _LOWEST) if has_second else base + _LOWEST
    first = records[:, :BLOCK].view(torch.int8) * ((level >> 4).add_(shift) << 23).view(torch.float32)
    moments = [first, (level << 20).view(torch.float32)] if has_second else [first]
    return [moment.view(-1)[:count] for moment in moments]


def _in_blocks(values: Tensor) -> Tensor:
    missing = -len(values) % BLOCK
    return (torch.nn.functional.pad(values, (0, missing)) if missing else values).view(-1, BLOCK)


def encode(moments: list[Tensor], logarithmic: bool, noise: Tensor | None = None) -> Tensor:
    """Encode flat moments as records. Without the random bits in `noise`, values are rounded to the nearest code."""
    first, *rest = map(_in_blocks, moments)
    bits = first.new_full((), _TO_NEAREST, dtype=torch.int32) if noise is None else _in_blocks(noise)
    if logarithmic:
        magnitude = first.abs().view(torch.int32).clamp_(max=_HIGHEST << 20)
        base = ((magnitude.amax(1, keepdim=True) + 0xFFFFF) >> 20).sub_(127).clamp_(min=_LOWEST)
        code = ((magnitude + shifted(bits, 12)) >> 20).sub_(base).clamp_(min=0) | first.signbit() * 128
        return torch.cat([code.to(torch.uint8), torch.cat([base, torch.zeros_like(base)], 1).view(torch.uint8)], 1)
    highest = _HIGHEST if rest else _LOWEST
    second = rest[0].abs().view(torch.int32) if rest else first.new_zeros(len(first), 1, dtype=torch.int32)
    second = second.clamp_(_LOWEST << 20, highest << 20)
    base = ((second.amax(1, keepdim=True) + 0xFFFFF) >> 20).sub_(_LOWEST + 255).clamp_(min=0)
    exponent = shifted(first.abs().view(torch.int32) + 0x1FFFF, 23)  # a code holds at most 127 units
    shift = (exponent - (second >> 24)).amax(1, keepdim=True).sub_(6).clamp_(0, 253 - (highest >> 4))
    level = torch.maximum((second + shifted(bits, 12)) >> 20, base + _LOWEST).clamp_(max=highest)
    # Next to 1.5 * 2**15, float32 values are 1/256 apart, so this sum is a fixed-point number.
    fixed = first * ((254 - shift - (level >> 4)) << 23).view(torch.float32) + 1.5 * 2**15
    codes = [(fixed.view(torch.int32) + (bits & 0xFF)) >> 8, *([level - (base + _LOWEST)] if rest else [])]
    return torch.cat([*(one.to(torch.uint8) for one in codes), torch.cat([base, shift], 1).view(torch.uint8)], 1)
