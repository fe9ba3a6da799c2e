"""What the backward needs of each saved tensor. Whatever is not named here is needed exactly."""

import enum
from typing import Any

from torch import Tensor

from precision_plugin._shims import saved


class Need(enum.Enum):
    EXACT = enum.auto()
    ROUNDED = enum.auto()  # the values may be coded in 8 bits
    SIGN = enum.auto()  # whether each value is above zero
    SHAPE = enum.auto()
    INT16 = enum.auto()  # indices that fit this dtype
    INT32 = enum.auto()


# A gradient is linear or smooth in each rounded slot. Left out on purpose are the second factors of products, which are
# mostly weights, and divisors and probabilities, whose small values count as much as their large ones. So is all that
# a fused attention saves. Its backward cancels terms only if its inputs match its logsumexp and its output.
_SLOTS = {
    Need.ROUNDED: """
        Addmm.mat1 Mm.self Bmm.self Bmm.mat2 Convolution.input Mul.self Mul.other Pow.self
        Gelu.self Silu.self Mish.self Tanh.result
        NativeLayerNorm.input NativeGroupNorm.input FusedRmsNorm.input NativeBatchNorm.input CudnnBatchNorm.input
    """,
    Need.SIGN: "Relu.result LeakyRelu.self LeakyRelu.result",
    Need.SHAPE: "MaxPool2DWithIndices.self AvgPool2D.self AdaptiveAvgPool2D.self",
    Need.INT32: "MaxPool2DWithIndices.result1",
}
_NEEDS = {tuple(slot.split(".")): need for need, slots in _SLOTS.items() for slot in slots.split()}


def need_of(node: Any, slot: str, tensor: Tensor, rounds: bool) -> Need:
    """Return what this node needs of the tensor in its slot. Without `rounds`, no bit of a gradient may change."""
    kind = type(node).__name__.rpartition("Backward")[0]
    need = _NEEDS.get((kind, slot), Need.EXACT)
    if (kind, slot) == ("Convolution", "input") and node.next_functions[1][0] is None:
        return Need.SHAPE  # only the weight's gradient reads the input, and this weight is frozen
    if need is Need.INT32:
        plane = saved.saved_argument(node, "self").shape[-2:].numel()
        return Need.INT16 if plane <= 2**15 else need if plane <= 2**31 else Need.EXACT
    if need in (Need.ROUNDED, Need.SIGN) and not (rounds and tensor.is_floating_point()):
        return Need.EXACT
    if kind == "Mul" and tensor.shape != saved.result_shape(node):
        return Need.EXACT  # the error of a broadcast factor would be the same in many terms, and not average out
    if kind == "Pow" and not is_smooth_power(saved.saved_argument(node, "exponent")):
        return Need.EXACT
    return need


def is_smooth_power(exponent: object) -> bool:
    """Other powers, or their slopes, are steep near zero or are not defined below it."""
    return isinstance(exponent, int | float) and exponent in (2, 3)
