"""What is known of an optimizer, and of one call of its `step`."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._gradients.owner import Owed
from precision_plugin._gradients.stats import Clip, GradStats
from precision_plugin._kernels.backend import Control
from precision_plugin._kernels.rules import Rule
from precision_plugin._policy import Policy
from precision_plugin._shims.optimizers import step_hooks
from precision_plugin._undo import Undo
from precision_plugin._weights.store import Store
from precision_plugin.optim._stepping import Update

Closure = Callable[[], Any]


def no_closure() -> None:
    """For a host that always passes a closure, where the gradients are there already."""


@dataclass(frozen=True)
class StepOptions:
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for `optimizer.step`
    before_update: Callable[[], Clip] = Clip  # the host's hooks after each closure, which decide on the clipping
    same_grads: bool = False  # DDP has left every rank with the same bits, so they agree on a skip unasked
    put_off: Callable[[], AbstractContextManager[Tensor] | None] = no_closure  # the closure's backward, if we run it


@dataclass
class Record:
    """What is kept for one optimizer. It must not keep the optimizer alive."""

    hooks: list[Any]
    policy: Policy
    is_stranger: bool = False  # the host does not know it. It runs its own code, perhaps on this rank alone
    members: weakref.WeakSet[Optimizer] = field(default_factory=weakref.WeakSet)  # those with our step hooks
    steps_to_watch: float = 3  # see `ForeignStep`


@dataclass
class StepCall:
    """One call of an optimizer's `step`."""

    optimizer: Optimizer
    params: list[Tensor]
    options: StepOptions
    record: Record
    rules: dict[Optimizer, Rule | None]  # by part
    is_predictable: bool
    can_abort: bool  # we have called it, and will catch an Overflow
    running: list[tuple[Optimizer, Undo]] = field(default_factory=list)  # it, its parts, and `super().step()`
    pre_hooks: Undo = field(default_factory=Undo)  # what surrounds the user's
    loss: Any = None
    clip: Clip = field(default_factory=Clip)
    stats: GradStats | None = None
    control: Control | None = None  # for the kernels; None after an overflow that the host knows of
    owed: Owed | None = None
    is_over: bool = False

    def plan(self, part: Optimizer, rule: Rule, weights: Store, only: list[Tensor] | None = None) -> Update:
        return Update(part, rule, self.record.policy.state_bits, weights.steps if weights.stochastic else None, only)

    def only_kernels_see_grads(self) -> bool:
        hooks = [table for one in (self.optimizer, *self.rules) for table in step_hooks(one)]
        return self.is_predictable and None not in self.rules.values() and all([len(table) <= 1 for table in hooks])

    def kernels_can_write_grads(self) -> bool:
        """Leave them true, that is. They cannot in another rank's share, or if a rule clips them again."""
        covered = sum([len(group["params"]) for part in self.rules for group in part.param_groups])
        return covered == len(self.params) and not self.has_rule_that_clips()

    def has_rule_that_clips(self) -> bool:
        return any([rule and rule.max_norm for rule in self.rules.values()])
