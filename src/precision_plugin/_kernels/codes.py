"""Moments in 8 bits, as csrc/codes.h stores them.

Each 64 values that are neighbours in memory have one record: 64 codes for each moment, and then `base` and `shift`.

The second moment's *level* is the top of its float32 bits: the exponent and three more, which makes 8 levels an octave.
Its code counts levels from the block's `base`, and so spans 32 octaves. A smaller value is raised to that floor, which
can only make an update smaller. The first moment is a signed count of units. Its unit is the power of two near the root
of its own second moment, times two to the block's `shift`. So a large neighbour takes no digits from it.

A lone moment of which only the sign counts is *logarithmic*: a sign, and levels from `base`, which span 16 octaves.

All are rounded at random, since a moment moves by less than a code in one step. All scales are powers of two, so
decoded values encode without loss. That is why a checkpoint can hold float32 moments, and still resume bit for bit.
"""

import torch
from torch import Tensor

from precision_plugin._kernels.noise import shifted

KEY = "moments_8bit"  # in a parameter's state
BLOCK = 64
_LOWEST, _HIGHEST = 136, 2039  # the levels of 2**-110, and of the largest finite value
_TO_NEAREST = 0x80000080 - 2**32  # in the place of random bits


def blank(size: int, moments: int, device: torch.device) -> Tensor:
    """The records of moments that are zero."""
    return torch.zeros(-(-size // BLOCK), BLOCK * moments + 8, dtype=torch.uint8, device=device)


def records_of(codes: Tensor, begin: int, count: int) -> Tensor:
    return codes[begin // BLOCK : -(-(begin + count) // BLOCK)]


def decode(records: Tensor, count: int, logarithmic: bool) -> list[Tensor]:
    """The first `count` values of each moment."""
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
    """The records of flat moments. Without random bits they are rounded to the nearest."""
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
    exponent = shifted(first.abs().view(torch.int32) + 0x1FFFF, 23)  # 127 units are the most
    shift = (exponent - (second >> 24)).amax(1, keepdim=True).sub_(6).clamp_(0, 253 - (highest >> 4))
    level = torch.maximum((second + shifted(bits, 12)) >> 20, base + _LOWEST).clamp_(max=highest)
    fixed = first * ((254 - shift - (level >> 4)) << 23).view(torch.float32) + 1.5 * 2**15  # in steps of 1/256
    codes = [(fixed.view(torch.int32) + (bits & 0xFF)) >> 8, *([level - (base + _LOWEST)] if rest else [])]
    return torch.cat([*(one.to(torch.uint8) for one in codes), torch.cat([base, shift], 1).view(torch.uint8)], 1)
