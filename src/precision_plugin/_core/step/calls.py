"""What is known of an optimizer, and of one call of its `step`."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._core.add_ons import Weights
from precision_plugin._core.stats import Clip, GradStats
from precision_plugin._core.step import set_up
from precision_plugin._core.step.parts import is_predictable, parts_of
from precision_plugin._hardware import is_capturing
from precision_plugin._kernels.backend import Control
from precision_plugin._policy import Policy
from precision_plugin._shims.optimizers import count_step_hooks
from precision_plugin.optim._base import native_rule
from precision_plugin.optim._stepping import Update, parameters

Closure = Callable[[], Any]


def no_closure() -> None:
    """For a host that always passes a closure, where the gradients are there already."""


@dataclass(frozen=True)
class StepOptions:
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for `optimizer.step`
    before_update: Callable[[], Clip] = Clip  # the host's hooks after each closure, which decide on the clipping
    same_grads: bool = False  # DDP has left every rank with the same bits, so they agree on a skip unasked
    # If this gives a result, it has made the update itself, as `step_in_backward` does.
    own_update: Callable[["StepCall"], GradStats | None] | None = None


class Record:
    """What is kept for one optimizer. It must not keep the optimizer alive."""

    def __init__(self, optimizer: Optimizer, policy: Policy, is_unmanaged: bool) -> None:
        self.policy = policy
        self.is_unmanaged = is_unmanaged  # the host does not know it. It runs its own code, perhaps on this rank alone
        self.rule = native_rule(optimizer, policy.fuse_optimizers)  # by which the kernels can stand in for it
        self.handles: list[Any] = []  # of our hooks
        self.members: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # those that have our step hooks
        self.steps_to_watch: float = 3  # see `ForeignStep`


class StepCall:
    """One call of an optimizer's `step`."""

    def __init__(self, optimizer: Optimizer, options: StepOptions, record: Record) -> None:
        self.optimizer, self.params, self.options, self.record = optimizer, parameters(optimizer), options, record
        parts = [optimizer] if record.rule else parts_of(optimizer)
        self.rules = {part: record.rule or native_rule(part, record.policy.fuse_optimizers) for part in parts}
        self.is_predictable = record.rule is not None or is_predictable(optimizer)
        self.has_rule_that_clips = any([rule and rule.max_norm for rule in self.rules.values()])
        has_hooks = any([max(count_step_hooks(one)) > 1 for one in {optimizer, *parts}])  # one of each is ours
        self.only_kernels_see_grads = self.is_predictable and None not in self.rules.values() and not has_hooks
        if is_capturing():
            set_up.check_capture(record.policy, self.only_kernels_see_grads)

        self.loss: Any = None
        self.clip = Clip()
        self.stats: GradStats | None = None
        self.control: Control | None = None  # for the kernels; None after an overflow that the host knows of
        self.leaves_grads_unclipped = False  # the kernels clip what they read, and do not write it back

    def plan(self, part: Optimizer, weights: Weights, only: list[Tensor] | None = None) -> Update:
        """The kernels' update of one part, or of `only` some of its parameters."""
        rule = self.rules[part]
        assert rule is not None
        return Update(part, rule, self.record.policy.state_bits, weights.steps if weights.stochastic else None, only)
