"""Makes per-step schedulers wait for a skipped step."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer

from precision_plugin._core.optimizers import family


def per_step(trainer: Any, optimizer: Optimizer) -> list[Any]:
    """The Trainer's configs of this optimizer's schedulers with `interval="step"`."""
    configs = [config for config in trainer.lr_scheduler_configs if config.interval == "step"]
    return [c for c in configs if any(c.scheduler.optimizer is member for member in family(optimizer))]


def hold(config: Any, until: ExitStack) -> None:
    """Automatic optimization: the Trainer steps a scheduler only at multiples of its frequency."""
    until.callback(setattr, config, "frequency", config.frequency)
    config.frequency = sys.maxsize


def gate(config: Any, skipped: Callable[[], bool], until: ExitStack) -> None:
    """Manual optimization: the user's own `scheduler.step()` does nothing after a skipped step."""
    scheduler = config.scheduler
    if "step" not in vars(scheduler):
        step = scheduler.step
        scheduler.step = lambda *args, **kwargs: None if skipped() else step(*args, **kwargs)
        until.callback(vars(scheduler).pop, "step")
