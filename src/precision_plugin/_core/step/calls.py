"""What the engine records about an optimizer, and about one call of its `step`."""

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
    """Stand in for the closure if a host always passes one, although the gradients are there already."""


@dataclass(frozen=True)
class StepOptions:
    arguments: Mapping[str, Any] = field(default_factory=dict)  # keyword arguments for `optimizer.step`
    # This runs the host's hooks after each call of the closure, and returns the clip to apply.
    before_update: Callable[[], Clip] = Clip
    same_grads: bool = False  # DDP has left all ranks the same gradients, so they agree on a skip without a collective
    # If this function returns stats, it has made the update itself, as `step_in_backward` does.
    own_update: Callable[["StepCall"], GradStats | None] | None = None


class Record:
    """What the engine keeps for one optimizer. A record must not keep its optimizer alive."""

    def __init__(self, optimizer: Optimizer, policy: Policy, is_unmanaged: bool) -> None:
        self.policy = policy
        # The host does not know an unmanaged optimizer. It runs its own code, and perhaps on this rank alone.
        self.is_unmanaged = is_unmanaged
        # The update rule by which the kernels can stand in for the optimizer, or None.
        self.rule = native_rule(optimizer, policy.fuse_optimizers)
        self.handles: list[Any] = []  # the handles of our hooks on the optimizer
        # Those of the optimizer and its parts that have our step hooks.
        self.members: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.steps_to_watch: float = 3  # see `ForeignStep`


class StepCall:
    """One call of an optimizer's `step`."""

    def __init__(self, optimizer: Optimizer, options: StepOptions, record: Record) -> None:
        self.optimizer, self.params, self.options, self.record = optimizer, parameters(optimizer), options, record
        parts = [optimizer] if record.rule else parts_of(optimizer)
        self.rules = {part: record.rule or native_rule(part, record.policy.fuse_optimizers) for part in parts}
        self.is_predictable = record.rule is not None or is_predictable(optimizer)
        self.has_rule_that_clips = any([rule and rule.max_norm for rule in self.rules.values()])
        # One pre-hook and one post-hook are our own.
        has_hooks = any([max(count_step_hooks(one)) > 1 for one in {optimizer, *parts}])
        self.only_kernels_see_grads = self.is_predictable and None not in self.rules.values() and not has_hooks
        if is_capturing():
            set_up.check_capture(record.policy, self.only_kernels_see_grads)

        self.loss: Any = None
        self.clip = Clip()
        self.stats: GradStats | None = None
        # This tells the kernels what to do. It is None after an overflow that the host knows of.
        self.control: Control | None = None
        self.leaves_grads_unclipped = False  # true if the kernels clip the values that they read, but not `.grad`

    def plan(self, part: Optimizer, weights: Weights, only: list[Tensor] | None = None) -> Update:
        """Plan the kernels' update of one part, or of just the parameters in `only`."""
        rule = self.rules[part]
        assert rule is not None
        return Update(part, rule, self.record.policy.state_bits, weights.steps if weights.stochastic else None, only)
