"""Activations in 8 bits, in torch operations. csrc/activations.h is the same for the kernels.

An activation is a matrix. Each column is first multiplied by a factor of its own, so that a small feature keeps its
digits beside a large one. The factor is the inverse of the column's summed magnitudes, each taken as a share of the
largest in its block. So all rows count alike, and one huge token does not set the factor.

A block is 64 neighbours in a row, or the row's rest. It has a floor and a step in bfloat16, and each value is rounded
to the nearest of 253 levels. The last three codes stand for inf, -inf and NaN, which leave their neighbours alone.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from precision_plugin._kernels.codes import BLOCK
from precision_plugin._kernels.torch_lists import bucket_size

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
BAND = 32  # the kernels add up each column over this many rows at a time
_TOP, _TINY = 252, 2.0**-120


class Coded(NamedTuple):
    codes: Tensor  # a byte for each value
    ranges: Tensor  # the floor and the step of each block
    factors: Tensor  # one for each column

    @classmethod
    def blank(cls, values: Tensor, factors: Tensor) -> "Coded":
        rows, width = values.shape
        ranges = values.new_empty((rows, math.ceil(width / BLOCK), 2), dtype=torch.bfloat16)
        return cls(values.new_empty((rows, width), dtype=torch.uint8), ranges, factors)


def coded_bytes(count: int, width: int) -> int:
    """Return how many bytes `count` values take, in rows of `width`."""
    return count + 4 * (count // width * math.ceil(width / BLOCK) + width)


def _pieces(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Cut the tensors into the same few rows at a time, so that the float32 copies below stay small."""
    rows = max(1, bucket_size(tensors[0].device) // tensors[0].shape[1])
    return zip(*[tensor.split(rows) for tensor in tensors], strict=True)


def _blocks(matrix: Tensor) -> Tensor:
    """Fill each row's last block with its last value, which changes neither of its extremes."""
    return pad(matrix, (0, -matrix.shape[1] % BLOCK), "replicate").reshape(len(matrix), -1, BLOCK)


def _finite_or_zero(values: Tensor) -> Tensor:
    return values.float().nan_to_num(0.0, 0.0, 0.0)


def _cut(values: Tensor, away_from_zero: Tensor | bool) -> Tensor:
    """Round to a value that bfloat16 holds."""
    return ((values.view(torch.int32) + 0xFFFF * away_from_zero) & -0x10000).int().view(torch.float32)


def factors_of(values: Tensor) -> Tensor:
    """A column of zeros gets an infinite factor, and so it is decoded as zeros."""
    sums = values.new_zeros(values.shape[1], dtype=torch.float32)
    for (piece,) in _pieces(values):
        sizes = _blocks(_finite_or_zero(piece).abs_())
        sums += (sizes / sizes.amax(2, keepdim=True).clamp_min(_TINY)).sum(0).flatten()[: len(sums)]
    return sums.reciprocal_()


def encode(values: Tensor, factors: Tensor) -> Coded:
    coded = Coded.blank(values, factors)
    for piece, codes, ranges in _pieces(values, coded.codes, coded.ranges):
        scaled = _blocks(_finite_or_zero(piece * factors))
        low, high = scaled.aminmax(dim=2, keepdim=True)
        floor = _cut(low, low < 0)
        step = _cut(((high * 0.5 - floor * 0.5) * (2 / _TOP)).clamp_min(_TINY), True)
        levels = ((scaled - floor) * step.reciprocal()).round_().flatten(1)[:, : len(factors)]
        codes.copy_(levels.where(piece.isfinite(), piece.float().nan_to_num(_TOP + 3, _TOP + 1, _TOP + 2)))
        ranges.copy_(torch.cat([floor, step], 2))
    return coded


def decode(coded: Coded, values: Tensor) -> None:
    highest = torch.finfo(values.dtype).max
    for piece, codes, ranges in _pieces(values, coded.codes, coded.ranges):
        floor, step = ranges.float().split(1, 2)
        scaled = (_blocks(codes.float()) * step + floor).flatten(1)[:, : codes.shape[1]]
        piece.copy_((scaled / coded.factors).clamp_(-highest, highest))
        for code, special in enumerate((math.inf, -math.inf, math.nan), _TOP + 1):
            piece.masked_fill_(codes == code, special)
