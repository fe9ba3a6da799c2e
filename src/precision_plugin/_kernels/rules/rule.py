"""What an update rule consists of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_plugin._kernels import codes
from precision_plugin._shims.tensors import foreach

SEED = "rounding_seed"  # in the state of a parameter that got it after the run had begun
Options = dict[str, Any]  # one of an optimizer's `param_groups`
State = dict[Tensor, dict[str, Any]]  # an optimizer's


class Group(NamedTuple):
    """A parameter group as its rule reads it. csrc/bind/rows.h knows the order of the fields."""

    lr: float | Tensor
    settings: Any  # the rule's named tuple
    params: Sequence[Tensor]  # those without a gradient are passed over
    keys: tuple[str | None, ...]  # in a parameter's state: its step count, or None, and then its moments
    scalar: str | None = None  # the key of state that is one number for the whole tensor
    codes: str | None = None  # the key under which a parameter may have its moments in 8 bits
    seeds: dict[int, int] = {}  # noqa: RUF012  # by a parameter's id, if random bits are drawn
    stochastic: bool = False  # bfloat16 weights that have no master are rounded at random
    logarithmic: bool = False  # see `Rule.logarithmic`

    def codes_of(self, p: Tensor, state: State) -> Tensor | None:
        return None if self.codes is None else state.get(p, {}).get(self.codes)


class Operands(NamedTuple):
    """What a rule works on in torch operations: lists of one dtype, on one device."""

    weights: list[Tensor]
    grads: list[Tensor]
    steps: list[Tensor]  # with this step counted
    moments: list[list[Tensor]]  # one list for each key of the state
    lr: float | Tensor
    skip: Tensor | None  # a flag on the device
    scalars: Sequence[Tensor] = ()  # see `Group.scalar`

    def unless_skipped(self, value: float | Tensor, otherwise: float) -> float | Tensor:
        """A coefficient that makes its operation do nothing in a skipped step."""
        if self.skip is None:
            return value
        return torch.where(self.skip, self.skip.new_full((), otherwise, dtype=self.weights[0].dtype), value)

    @property
    def found_inf(self) -> Tensor | None:
        """The skip as torch's fused optimizers take it: exactly 1 or 0."""
        return None if self.skip is None else self.skip.float()

    def decayed_grads(self, settings: Any) -> list[Tensor]:
        """The gradients with the sign of `maximize`, and with weight decay unless that is decoupled."""
        grads = foreach.neg(self.grads) if settings.maximize else self.grads
        if settings.weight_decay and not settings.decoupled:
            grads = foreach.add(foreach.mul(self.weights, self.unless_skipped(settings.weight_decay, 0.0)), grads)
        return list(grads)

    def shrink_weights(self, settings: Any) -> None:
        """Decoupled weight decay."""
        if settings.weight_decay and settings.decoupled:
            foreach.mul_(self.weights, self.unless_skipped(1 - self.lr * settings.weight_decay, 1.0))

    def move_weights(self, updates: list[Tensor]) -> None:
        """By the learning rate times the updates, which are overwritten."""
        foreach.mul_(updates, self.unless_skipped(self.lr, 0.0))
        foreach.sub_(self.weights, updates)


@dataclass(frozen=True, eq=False)
class Rule:
    name: str  # of its struct in csrc/rules/
    settings: Callable[[Options], Any]  # a named tuple of numbers, in the order of that struct's Settings
    state: Callable[[Options], tuple[str | None, ...]]  # see `Group.keys`
    # In torch operations. It must change nothing in a skipped step, whose gradients it is given as zeros.
    formula: Callable[[Any, Operands], None]
    example: Options  # for the self-check
    # The same in torch's fused optimizer, which divides the gradients in place by the scale that it is given.
    fused: Callable[[Any, Operands, Tensor | None], None] | None = None
    can_fuse: Callable[[Any], bool] = lambda settings: True
    first_step: Callable[[Any], Any] | None = None  # the settings for new state, which is zero, if they differ
    max_norm: Callable[[Options], float] | None = None  # if the rule clips all groups together by itself
    needs_whole_tensors: bool = False
    takes_sparse: bool = False
    initial: Callable[[Options], float] | None = None  # what fills new moments, from the optimizer's defaults
    scalar: str | None = None  # see `Group.scalar`
    coded_moments: int = 0  # as in its struct
    logarithmic: bool = False  # its lone moment counts by its sign, so a small one must keep its digits
    coded: bool = False  # see `in_8_bits`

    @cached_property
    def in_8_bits(self) -> "Rule":
        """The same for moments that may be in 8 bits. It has kernels, and so a self-check, of its own."""
        return replace(self, coded=True)

    def group(self, options: Options) -> Group:
        lr = options["lr"]
        # A rate on the device is read there, so that a captured graph can follow a schedule.
        on_device = isinstance(lr, Tensor) and (not lr.is_cpu or lr.requires_grad)
        keys = self.state(options)
        coded = codes.KEY if self.coded and len(keys) == 1 + self.coded_moments else None
        rate, settings = lr if on_device else float(lr), self.settings(options)
        return Group(rate, settings, options["params"], keys, self.scalar, coded, logarithmic=self.logarithmic)


def with_random_bits(groups: list[Group], state: State, stochastic: bool) -> list[Group]:
    """They follow from a parameter's place in the optimizer, its seed, and its step, which is therefore counted."""
    params = enumerate([p for group in groups for p in group.params])
    own = {id(p): one[SEED] for p, one in state.items() if SEED in one} if stochastic else {}
    seeds = {id(p): (place + 0x9E3779B1 * own.get(id(p), 0)) % 2**32 for place, p in params}
    return [group._replace(keys=("step", *group.keys[1:]), seeds=seeds, stochastic=stochastic) for group in groups]
