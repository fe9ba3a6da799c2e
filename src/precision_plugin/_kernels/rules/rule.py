"""What an update rule consists of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_plugin._kernels import codes
from precision_plugin._shims.tensors import foreach

SEED = "rounding_seed"  # a key in the state of a parameter whose state was created after the run had begun
Options = dict[str, Any]  # one of an optimizer's `param_groups`
State = dict[Tensor, dict[str, Any]]  # an optimizer's `state`


class Group(NamedTuple):
    """A parameter group as its update rule reads it. csrc/bind/rows.h depends on the order of the fields."""

    lr: float | Tensor
    settings: Any  # the named tuple that `Rule.settings` returns
    params: Sequence[Tensor]  # parameters without a gradient are ignored
    keys: tuple[str | None, ...]  # the keys of a parameter's state: the step count's, or None, then the moments'
    scalar: str | None = None  # the key of state that is one number for the whole tensor
    codes: str | None = None  # the key under which a parameter may have its moments in 8 bits
    # Each parameter's seed, by the parameter's id. This is empty unless the update needs random bits.
    seeds: dict[int, int] = {}  # noqa: RUF012
    stochastic: bool = False  # bfloat16 weights that have no master are rounded at random
    logarithmic: bool = False  # see `Rule.logarithmic`

    def codes_of(self, p: Tensor, state: State) -> Tensor | None:
        return None if self.codes is None else state.get(p, {}).get(self.codes)


class Operands(NamedTuple):
    """The tensors that an update rule works on in torch operations. The lists have one dtype and one device."""

    weights: list[Tensor]
    grads: list[Tensor]
    steps: list[Tensor]  # the step counts, which already include this step
    moments: list[list[Tensor]]  # one list for each key of the state
    lr: float | Tensor
    skip: Tensor | None  # a flag on the device that is true if the step is skipped
    scalars: Sequence[Tensor] = ()  # see `Group.scalar`

    def unless_skipped(self, value: float | Tensor, otherwise: float) -> float | Tensor:
        """Return `value`, or in a skipped step `otherwise`, a coefficient with which the operation changes nothing."""
        if self.skip is None:
            return value
        return torch.where(self.skip, self.skip.new_full((), otherwise, dtype=self.weights[0].dtype), value)

    @property
    def found_inf(self) -> Tensor | None:
        """The skip flag in the form that torch's fused optimizers take: a float that is exactly 1 or 0."""
        return None if self.skip is None else self.skip.float()

    def decayed_grads(self, settings: Any) -> list[Tensor]:
        """Return the gradients, negated under `maximize`, plus the weight decay unless that is decoupled."""
        grads = foreach.neg(self.grads) if settings.maximize else self.grads
        if settings.weight_decay and not settings.decoupled:
            grads = foreach.add(foreach.mul(self.weights, self.unless_skipped(settings.weight_decay, 0.0)), grads)
        return list(grads)

    def shrink_weights(self, settings: Any) -> None:
        """Apply decoupled weight decay, if the settings ask for it."""
        if settings.weight_decay and settings.decoupled:
            foreach.mul_(self.weights, self.unless_skipped(1 - self.lr * settings.weight_decay, 1.0))

    def move_weights(self, updates: list[Tensor]) -> None:
        """Subtract the learning rate times the updates from the weights. This overwrites `updates`."""
        foreach.mul_(updates, self.unless_skipped(self.lr, 0.0))
        foreach.sub_(self.weights, updates)


@dataclass(frozen=True, eq=False)
class Rule:
    name: str  # the name of the update rule's struct in csrc/rules/
    settings: Callable[[Options], Any]  # a named tuple of numbers, in the order of that struct's Settings
    state: Callable[[Options], tuple[str | None, ...]]  # see `Group.keys`
    # The update in torch operations. In a skipped step it is given zeros as gradients, and must change nothing.
    formula: Callable[[Any, Operands], None]
    example: Options  # the options of a parameter group, for the self-check
    # The same update through one of torch's fused optimizers, which divides the gradients in place by the given scale.
    fused: Callable[[Any, Operands, Tensor | None], None] | None = None
    can_fuse: Callable[[Any], bool] = lambda settings: True
    # Returns the settings for a parameter's first step, when its state is zero. None if the usual settings serve.
    first_step: Callable[[Any], Any] | None = None
    # Returns the largest allowed gradient norm, for an update rule that clips all groups together by itself.
    max_norm: Callable[[Options], float] | None = None
    needs_whole_tensors: bool = False
    takes_sparse: bool = False
    # Returns the value that fills new moments, given the optimizer's defaults. None means zero.
    initial: Callable[[Options], float] | None = None
    scalar: str | None = None  # see `Group.scalar`
    coded_moments: int = 0  # how many moments can be stored in 8 bits; the struct in csrc/rules/ has the same number
    # True if there is one moment and the update uses only a sign, so that small values must keep their precision.
    logarithmic: bool = False
    coded: bool = False  # see `in_8_bits`

    @cached_property
    def in_8_bits(self) -> "Rule":
        """This update rule for moments that may be in 8 bits. It has its own kernels, and so its own self-check."""
        return replace(self, coded=True)

    def group(self, options: Options) -> Group:
        lr = options["lr"]
        # A learning rate on the device is read there, so that a captured CUDA graph can follow a schedule.
        on_device = isinstance(lr, Tensor) and (not lr.is_cpu or lr.requires_grad)
        keys = self.state(options)
        coded = codes.KEY if self.coded and len(keys) == 1 + self.coded_moments else None
        rate, settings = lr if on_device else float(lr), self.settings(options)
        return Group(rate, settings, options["params"], keys, self.scalar, coded, logarithmic=self.logarithmic)


def with_random_bits(groups: list[Group], state: State, stochastic: bool) -> list[Group]:
    """Return the groups with a seed for each parameter.

    A parameter's random bits follow from its position in the optimizer, the seed in its state, and its step count. So
    the returned groups count steps even if the update rule itself does not.
    """
    params = enumerate([p for group in groups for p in group.params])
    own = {id(p): one[SEED] for p, one in state.items() if SEED in one} if stochastic else {}
    seeds = {id(p): (place + 0x9E3779B1 * own.get(id(p), 0)) % 2**32 for place, p in params}
    return [group._replace(keys=("step", *group.keys[1:]), seeds=seeds, stochastic=stochastic) for group in groups]
