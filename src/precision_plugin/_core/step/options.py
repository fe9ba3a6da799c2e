"""What a front end passes to a step, and what it gets back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from precision_plugin._core.grad_stats import Clip, GradStats

Closure = Callable[[], Any]


@dataclass(frozen=True)
class StepOptions:
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for `optimizer.step`
    clip: Callable[[], Clip] = Clip  # asked after the closure, in which a Trainer decides on it
    keep_grads: bool = False  # user code may read `.grad` after the step
    same_grads: bool = False  # DDP has left every rank with the same bits, so they agree on a skip unasked
    hooks_only: bool = False  # the closure runs no backward, so the gradients are there already


class StepResult(NamedTuple):
    value: Any  # what `optimizer.step` returned
    stats: GradStats | None = None  # None in plain float32

    @property
    def skipped(self) -> bool:
        """This waits for the device."""
        return self.stats is not None and self.stats.found_inf
