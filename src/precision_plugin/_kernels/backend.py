"""The protocol of a back end: what it is given, and what it returns."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from precision_plugin._kernels.activations import Coded
from precision_plugin._kernels.rules import Group, Rule, State

FLOAT32_MAX = torch.finfo(torch.float32).max

# The columns of pass one's result. Row 0 covers all gradients and row 1 + i gradient i.
# LARGEST is the largest magnitude, and infinite if any value is not finite.
SQUARES, LARGEST, COLUMNS = 0, 1, 3

Grads = Sequence[Tensor | None]
AtRandom = tuple[int, int]  # a seed of 32 bits and a count of steps, from which random bits are derived


class Control(NamedTuple):
    """How pass two treats the gradients. The tensors stay on the device: no method here reads them to the host."""

    measured: Tensor | None = None  # pass one's row 0; the step is skipped if it is not finite
    unscale: float = 1.0
    max_norm: float = 0.0
    max_value: float = 0.0
    write_grads: bool = False  # leave the unscaled, clipped gradient in `.grad`
    grad_scale: Tensor | None = None  # this field and the next come from torch's GradScaler
    found_inf: Tensor | None = None

    def unscaling(self) -> Tensor | float:
        return self.unscale if self.grad_scale is None else self.unscale / self.grad_scale.reshape(())

    def skips(self) -> Tensor | None:
        """Return a flag on the device that says whether the step is skipped, or None if nothing can cause a skip."""
        found = None if self.found_inf is None else self.found_inf.reshape(()) != 0
        if self.measured is None:
            return found
        overflowed = ~(self.measured[LARGEST] * self.unscaling() <= FLOAT32_MAX)
        return overflowed if found is None else overflowed | found

    def clipping(self) -> Tensor | float:
        """The factor that brings the unscaled gradients to `max_norm`. It means nothing in a skipped step."""
        if not self.max_norm:
            return 1.0
        assert self.measured is not None
        return (self.max_norm / (self.measured[SQUARES].sqrt() * self.unscaling() + 1e-6)).clamp(max=1.0)


class Plan(Protocol):
    """The tensors of one step that a back end accepts. The plan holds their addresses, so none may be replaced."""

    device: torch.device
    has_float16_grad: bool  # this is valid only if `rest` is empty
    rest: list[Group]  # the rejected parameters, which include all those whose state is missing

    def total(self, factor: float) -> Tensor | None:
        """Run pass one over the accepted tensors and return its row 0, or None if `measure` would be as cheap."""

    def update(self, control: Control) -> None:
        """Run pass two, which unscales and clips the gradients and updates the weights, unless the step is skipped."""


class Backend(Protocol):
    """One way to run the two passes, convert half weights and code activations. It never waits for its device."""

    name: str
    device: torch.device

    def measure(self, grads: Grads, factor: Tensor | float, peaks: bool) -> tuple[Tensor, list[int]]:
        """Run pass one: multiply the gradients in place by `factor`, and compute their SQUARES and LARGEST.

        Also return the indices of the gradients that this back end rejects. The row of a rejected gradient is zero, as
        is the row of a gradient that is None. Without `peaks`, a finite LARGEST may be only an upper bound.
        """

    def plan(self, rule: Rule, groups: list[Group], state: State) -> Plan: ...

    def join(self, value: Tensor, weight: Tensor, master: Tensor | None) -> bool:
        """Write the unrounded value of a weight and its master into `value`. Return False to reject the tensors."""

    def split(self, value: Tensor, weight: Tensor, master: Tensor | None, at_random: AtRandom | None) -> bool:
        """Write `value` into a weight and its master. Return False to reject the tensors.

        `at_random` is for a bfloat16 weight without a master, and contiguous tensors. `value` itself is then rounded at
        random, which changes no value that bfloat16 holds exactly.
        """

    def encode(self, values: Tensor) -> Coded:
        """Code a contiguous matrix of float32, float16 or bfloat16, as activations.py describes it."""

    def decode(self, coded: Coded, values: Tensor) -> None:
        """Write what the codes stand for into such a matrix."""


def with_total(rows: Tensor) -> Tensor:
    """Build pass one's result by putting the row of totals in front of the rows of the individual gradients."""
    total = rows.sum(0)
    total[LARGEST] = rows[:, LARGEST].max()
    return torch.cat([total[None], rows])
