"""Keeps per-step learning rate schedulers from advancing when the optimizer's step is skipped."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer

from precision_plugin._core.step.parts import family


def per_step(trainer: Any, optimizer: Optimizer) -> list[Any]:
    """Return the Trainer's configs for this optimizer's schedulers that have `interval="step"`."""
    configs = [config for config in trainer.lr_scheduler_configs if config.interval == "step"]
    return [c for c in configs if any(c.scheduler.optimizer is member for member in family(optimizer))]


def hold(config: Any, until: ExitStack) -> None:
    """Pause a scheduler under automatic optimization, where the Trainer steps it only at multiples of its frequency."""
    until.callback(setattr, config, "frequency", config.frequency)
    config.frequency = sys.maxsize


def gate(config: Any, skipped: Callable[[], bool], until: ExitStack) -> None:
    """Under manual optimization, make the user's own `scheduler.step()` do nothing after a skipped step."""
    kind = type(config.scheduler)

    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        return None if skipped() else kind.step(self, *args, **kwargs)

    # The method goes on a temporary subclass, since any attribute of a scheduler ends up in its `state_dict`.
    config.scheduler.__class__ = type(kind.__name__, (kind,), {"step": step})
    until.callback(setattr, config.scheduler, "__class__", kind)
