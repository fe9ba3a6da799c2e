"""What a diagnosis found, and the advice that goes with it."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

from precision_plugin._core.scales import LossId

FLOAT16_MAX = 65504.0


class Cause(Enum):
    INPUT = "The input data is bad: clean or normalise it, or drop such batches."
    WEIGHT = "A weight or buffer is not finite: resume from an earlier checkpoint."
    MASK = (
        "A mask constant lies outside float16's range of 65504: use torch.finfo(x.dtype).min "
        "or a boolean mask, and leave one position of each row unmasked."
    )
    BCE = (
        "BCELoss follows a sigmoid, which rounds to exactly 0 or 1 in half precision: "
        "drop the sigmoid and use the logits form, BCEWithLogitsLoss."
    )
    SUM = "A sum overflows: compute it in float32, as in x.float().sum()."
    ZERO = (
        "A root, logarithm or division meets zero or a negative number: add a small epsilon in float32, "
        "as in (x.float() + 1e-8).sqrt()."
    )
    RANGE = "The values outgrow the dtype's range: normalise the inputs, or use float32 there."
    LOSS = "Check the targets, and any root, logarithm, division or sum in the loss; compute it in float32."
    HOOK = "A gradient hook or a custom backward returns it: check that code."
    SCALE = "The loss scale is too high and may not go lower: lower loss_scale or min_scale."


@dataclass(frozen=True)
class Finding:
    module: str | None  # the dotted name; "" for the model itself, None outside every module
    phase: str
    operation: str
    magnitudes: str
    cause: Cause
    certain: bool = True  # False if a lower loss scale may still cure the overflow
    deliberate: bool = False  # the user wrote this infinity on purpose, as in a mask

    def describe(self, loss_id: LossId | None, scale: float) -> str:
        if self.module is None:
            place = "the batch, before any module" if self.cause is Cause.INPUT else "the loss, outside any module"
        else:
            place = f"module {self.module!r}" if self.module else "the model's own forward"
        always = " at any loss scale" if self.phase == "backward" and self.certain else ""
        always = "" if self.cause is Cause.SCALE else always
        text = (
            f"The {self.phase} pass is not finite{always}, first in {place}, at {self.operation} "
            f"(loss_id={loss_id!r}, scale {scale:g}): {self.magnitudes}. {self.cause.value}"
        )
        if self.module and self.cause not in (Cause.INPUT, Cause.WEIGHT, Cause.HOOK, Cause.BCE):
            text += f" If it is right in float32, keep it there: AmpPrecision(keep_float32=[{self.module!r}])."
        return text


_SUMS = ("sum", "cumsum", "mean", "norm", "vector_norm", "var", "std", "dot", "prod")
_POLES = ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "acos", "asin", "normalize")


def forward_cause(operation: str, inputs: list[tuple[float, float]], constants: list[Any], has_nan: bool) -> Cause:
    """Return the likely reason why an operation of the forward gave a result that is not finite.

    `inputs` holds the lowest and the highest value of each input tensor. All of those tensors are finite.
    """
    name = operation.strip("_").removeprefix("linalg_")
    lowest = min([low for low, _ in inputs] + constants, default=0.0)
    if lowest < -FLOAT16_MAX and max((high for _, high in inputs), default=0.0) <= FLOAT16_MAX:
        return Cause.MASK
    if name in ("mul", "rmul", "imul") and any(abs(constant) > FLOAT16_MAX for constant in constants):
        return Cause.MASK
    if name in _SUMS:
        return Cause.SUM
    if name in _POLES or "div" in name or (name == "pow" and (has_nan or any(c < 0 for c in constants))):
        return Cause.ZERO
    return Cause.RANGE


def backward_cause(node: str, later: list[str]) -> Cause:
    """Return the likely reason why the autograd node named `node` gave a gradient that is not finite.

    `later` names the nodes that pass their gradients to that node. Their operations came later in the forward.
    """
    if any(name.startswith("BinaryCrossEntropyBackward") for name in (node, *later)):
        return Cause.BCE
    poles = ("Log", "Sqrt", "Rsqrt", "Div", "Reciprocal", "Pow", "Acos", "Asin", "Atan2", "Xlogy", "Std")
    names = [node, *later] if node.startswith("ToCopy") else [node]
    if any(name.startswith(poles) and not name.startswith("LogSoftmax") for name in names):
        return Cause.ZERO
    return Cause.RANGE
