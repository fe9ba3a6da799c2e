"""Holds a value in fewer bytes, as far as its uses allow. Each value here is private, so nobody can write it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from precision_plugin import _kernels
from precision_plugin._activations.needs import Need
from precision_plugin._activations.values import Use, Value
from precision_plugin._kernels import activations
from precision_plugin._shims.saved import without_autocast
from precision_plugin._shims.tensors import unobserved

Unpack = Callable[[], Tensor]
_NARROW = {Need.INT16: torch.int16, Need.INT32: torch.int32}
# A product with this number gathers the low bits of eight bytes in the top byte, or spreads one byte's bits over eight.
_SPREAD = 0x8040201008040201 - 2**64


def split_off(value: Value) -> None:
    """Give the uses that need only the shape, or only the signs, a value of their own.

    So a sign never comes from rounded values, and the other uses are planned as if these did not exist.
    """
    holders = [use for use in value.uses if use.tensor is not None]
    for need, make in ((Need.SHAPE, _as_blank), (Need.SIGN, _as_signs)):
        if uses := [use for use in holders if use.need is need]:
            stand_in = Value(value.dtype, value.nbytes, value.version)
            with unobserved(), without_autocast():
                stand_in.unpack = make(value.whole(uses[0].tensor))
            for use in uses:
                use.move_to(stand_in)


def pack(value: Value) -> None:
    """Replace the value's storage by a smaller form, if there is one that serves all its uses."""
    uses = [use for use in value.uses if use.need is not None]
    needs = {use.need for use in uses}
    if value.is_dropped or len(needs) != 1 or (needs == {Need.EXACT} and value.dtype is not torch.bool):
        return
    with unobserved(), without_autocast():
        whole = value.whole(value.held()[0])
        if value.dtype is torch.bool:
            value.unpack = _as_bits(whole, torch.bool)
        elif (need := needs.pop()) in _NARROW:
            value.unpack = whole.to(_NARROW[need]).long
        elif need is Need.ROUNDED and value.dtype in activations.DTYPES and (width := _width(whole, uses)):
            value.unpack = partial(_kernels.decode, _kernels.encode(whole.view(-1, width)), value.dtype)
            value.is_rounded = True
    for use in value.uses if value.unpack else ():
        use.tensor = None


def _width(whole: Tensor, uses: list[Use]) -> int:
    """Return the length of the rows in which the storage is coded, or 0 if no length saves a quarter of its bytes.

    Each stride of a use is a length under which a channel is a column, or lies within rows. Of the uses the widest
    wins, since a product sees all features in one row where attention sees a row for each head.
    """
    count = whole.numel()
    size = partial(activations.coded_bytes, count)
    widths = [min([one for one in use.strides if one and count % one == 0], key=size, default=1) for use in uses]
    return max([width for width in widths if size(width) <= 0.75 * whole.nbytes], default=0)


def _as_blank(whole: Tensor) -> Unpack:
    return partial(torch.empty, whole.shape, dtype=whole.dtype, device=whole.device)


def _as_signs(whole: Tensor) -> Unpack:
    """ReLU passes a gradient where its result is NaN, and so that counts as above zero. `clamp_min` keeps NaN."""
    return _as_bits(whole.clamp_min(0).bool(), whole.dtype)


def _as_bits(flags: Tensor, dtype: torch.dtype) -> Unpack:
    if spare := -len(flags) % 8:
        flags = torch.cat([flags, flags.new_zeros(spare)])
    return partial(_from_bits, (flags.view(torch.int64) * _SPREAD).bitwise_right_shift_(56).to(torch.int8), dtype)


def _from_bits(bits: Tensor, dtype: torch.dtype) -> Tensor:
    words = bits.view(torch.uint8).long().mul_(_SPREAD).bitwise_right_shift_(7).bitwise_and_(0x0101010101010101)
    return words.view(torch.bool) if dtype is torch.bool else words.view(torch.uint8).to(dtype)
