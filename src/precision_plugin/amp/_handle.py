"""`amp.init`, apex's older interface."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._arguments import parse_count
from precision_plugin._engine import Engine, new_engine
from precision_plugin._policy import make_policy
from precision_plugin.amp._state import State
from precision_plugin.amp._training import scale_loss
from precision_plugin.optim._base import OptimizerWrapper


class _NumberedLosses(OptimizerWrapper):
    """An optimizer wrapper that gives consecutive loss ids to the losses that are scaled between two steps."""

    def __init__(self, optimizer: Optimizer, first_id: int, count: int) -> None:
        super().__init__(optimizer)
        self.first_id, self.count, self.done = first_id, count, 0

    def scale_loss(self, loss: Tensor) -> Any:
        self.done += 1
        return scale_loss(loss, self.optimizer, self.first_id + (self.done - 1) % self.count)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self.done = 0
        return self.optimizer.step() if closure is None else self.optimizer.step(closure)


class _Handle:
    """What `init` returns."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._ids = 0

    def is_active(self) -> bool:
        return not self._engine.policy.passthrough

    def scale_loss(self, loss: Tensor, optimizer: Optimizer) -> Any:
        State.by_owner[optimizer] = self._engine
        return scale_loss(loss, optimizer)

    def wrap_optimizer(self, optimizer: Optimizer, num_loss: int = 1) -> _NumberedLosses:
        State.by_owner[optimizer] = self._engine
        self._ids += parse_count("num_loss", num_loss)
        State.num_losses = max(State.num_losses, self._ids)
        return _NumberedLosses(optimizer, self._ids - num_loss, num_loss)

    def autocast(self) -> AbstractContextManager[Any]:
        """Return an autocast context for the forward. `init` is given no model, so it cannot add the casts itself."""
        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        return torch.autocast(device.type, torch.float16, enabled=self.is_active())


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> _Handle:
    """apex's older interface. It scales losses; for casts, wrap the forward in `handle.autocast()`."""
    wanted = make_policy("16-mixed", loss_scale=loss_scale) if enabled else make_policy("32-true")
    State.latest, State.num_losses = new_engine(wanted, steps_end_batches=True), 1
    return _Handle(State.latest)
