"""What every back end takes and returns."""

from enum import IntEnum
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from precision_plugin._kernels.masters import master_of

FLOAT32_MAX = torch.finfo(torch.float32).max

# The columns of pass one's result. Row 0 covers all gradients and row 1 + i gradient i.
# LARGEST is the largest magnitude, and infinite if any value is not finite.
SQUARES, LARGEST, COLUMNS = 0, 1, 3


class Rule(IntEnum):
    MEASURE = 0
    ADAM = 1
    SGD = 2
    LAMB = 3


class Hyper(NamedTuple):
    """One group's settings, in the order that csrc/plan.h reads them."""

    lr: float | Tensor
    beta1: float  # SGD: momentum
    beta2: float  # SGD: dampening
    eps: float = 0.0
    weight_decay: float = 0.0
    decoupled: bool = False
    maximize: bool = False
    bias_correction: bool = True
    nesterov: bool = False
    grad_averaging: bool = True
    always_adapt: bool = False


# Settings, weight, gradient, master, step count, first moment, second moment, AMSGrad's peak.
Row = tuple[Hyper, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]

State = dict[Tensor, dict[str, Any]]  # an optimizer's


class Group(NamedTuple):
    hyper: Hyper
    params: list[Tensor]
    keys: tuple[str | None, ...]  # under which the state holds a row's last four fields


def rows_of(groups: list[Group], state: State) -> list[Row]:
    """One for each parameter that has a gradient."""
    rows = [
        (hyper, p, p.grad, master_of(p), *(state[p][key] if key else None for key in keys))
        for hyper, params, keys in groups
        for p in params
        if p.grad is not None
    ]
    return cast(list[Row], rows)


class Control(NamedTuple):
    """How pass two treats the gradients. The tensors are read on the device."""

    measured: Tensor | None = None  # pass one's row 0; the step is skipped if it is not finite
    unscale: float = 1.0
    max_norm: float = 0.0
    max_value: float = 0.0
    write_grads: bool = False  # leave the unscaled, clipped gradient in `.grad`
    grad_scale: Tensor | None = None  # these two come from torch's GradScaler
    found_inf: Tensor | None = None

    def factors(self) -> tuple[float, float] | None:
        """The unscaling and the clipping factor, or None for a skip. Waits for the device."""
        if self.found_inf is not None and self.found_inf.item():
            return None
        unscale = self.unscale / (1.0 if self.grad_scale is None else self.grad_scale.item())
        if self.measured is None:
            return unscale, 1.0
        sums = self.measured.tolist()
        if not sums[LARGEST] * unscale <= FLOAT32_MAX:
            return None
        norm = sums[SQUARES] ** 0.5 * unscale
        return unscale, min(1.0, self.max_norm / (norm + 1e-6)) if self.max_norm else 1.0


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor; any other tensor as it is."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        shard: Tensor = cast(Any, tensor).to_local()
    return shard
