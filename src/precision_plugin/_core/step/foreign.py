"""A step that the optimizer takes by its own code: in float32, outside autocast, and undone if need be."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from precision_plugin._core import grads
from precision_plugin._core.model.regions import autocast_disabled, drop_casts
from precision_plugin._core.step import optimizers
from precision_plugin._core.step.float32_view import Float32View
from precision_plugin._core.step.snapshot import Snapshot
from precision_plugin._torch_shim import version


class Overflow(BaseException):
    """Ends an optimizer's step from inside its closure. No `except Exception` of the optimizer's catches it."""


@dataclass
class Habits:
    """What has been seen of one optimizer. Most call their closure once, before they change anything."""

    steps_to_watch: float = 3  # until it is trusted to do so; infinite once it has done otherwise


class ForeignStep:
    """Call `enter`, give `closure` to the optimizer, and call `close`.

    LBFGS and SAM call their closure after they have moved the weights, so an overflow can come when
    the step is half done. Weights and state are therefore saved first, unless the optimizer is trusted.
    Where the step cannot be aborted, the optimizer runs out on zero gradients before it is undone.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        habits: Habits,
        evaluate: Callable[[], tuple[Any, bool]] | None,
        known_losses: list[Any],
        can_abort: bool,
    ) -> None:
        """`evaluate` gives a loss, and whether its gradients are finite. Without it there is nothing to undo."""
        self._optimizer, self._habits, self._evaluate = optimizer, habits, evaluate
        self._known_losses, self._can_abort = known_losses, can_abort
        self._deep = habits.steps_to_watch > 0 or not can_abort
        # A copy that only the first steps need must not decide whether a model fits its GPU.
        device = torch.device("cpu") if can_abort and habits.steps_to_watch < math.inf else None
        self._snapshot = None if evaluate is None else Snapshot(optimizer, self._deep, device)
        self._autocast, self._view = autocast_disabled(), Float32View(optimizer)
        self._calls = self._versions = 0
        self._overflowed = False

    def enter(self) -> None:
        self._autocast.__enter__()
        self._view.enter()
        if self._snapshot is not None:
            self._versions = sum(map(version, optimizers.parameters(self._optimizer)))

    def leave(self) -> None:
        self._view.leave()
        self._autocast.__exit__()

    def closure(self) -> Any:
        self._calls += 1
        if self._calls > 1:
            self._habits.steps_to_watch = math.inf
        if self._known_losses:
            return self._known_losses[0] if self._overflowed else self._known_losses.pop()
        assert self._evaluate is not None and self._snapshot is not None
        moved = self._versions != sum(map(version, optimizers.parameters(self._optimizer)))
        self.leave()
        if moved or (0 < self._habits.steps_to_watch < math.inf and self._snapshot.tensors_changed()):
            self._habits.steps_to_watch = math.inf
        drop_casts()
        loss, finite = self._evaluate()
        if not finite and self._can_abort:
            raise Overflow
        if not finite:
            self._overflowed, self._known_losses = True, [loss]
            for p in grads.with_grads(optimizers.parameters(self._optimizer)):
                grads.values(p).detach().zero_()
        self.enter()
        return loss

    def close(self, skipped: bool | None) -> None:
        """None stands for a step that an exception has ended, which only a whole copy can undo."""
        self.leave()
        if self._snapshot is not None and (skipped or (skipped is None and self._deep)):
            self._snapshot.restore()
        if skipped is False:
            self._habits.steps_to_watch -= 1
