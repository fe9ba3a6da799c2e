"""A step that the optimizer takes by its own code: in float32, outside autocast, and undone if need be."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._core import grads as gradients
from precision_plugin._core.model.regions import autocast_disabled, drop_casts
from precision_plugin._core.step import optimizers
from precision_plugin._core.step.stand_ins import StandIns
from precision_plugin._kernels.formats import HALF, fitted_master, split, unrounded

Closure = Callable[[], Any]


def _copy_state(value: Any) -> Any:
    """Tensors in lists are shared: LBFGS only appends to its history, which is large."""
    if isinstance(value, dict):
        return {key: _copy_state(item) for key, item in value.items()}
    return value.clone() if isinstance(value, Tensor) else list(value) if isinstance(value, list) else value


def _copy_weight(p: Tensor) -> Tensor:
    return unrounded(p) if p.dtype in HALF else p.detach().clone()


class ForeignStep:
    """A context around `optimizer.step(self.closure)`.

    LBFGS and SAM call their closure after they have moved the weights, so an overflow can come
    when the step is half done. If it is `risky`, weights and state are therefore saved first.
    After an overflow the optimizer runs out on zero gradients, and `undo` goes back.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        stand_ins: StandIns,
        evaluate: Callable[[], tuple[Any, bool]],
        known_losses: list[Any],
        risky: bool,
    ) -> None:
        self.calls = 0
        self._optimizer, self._stand_ins, self._evaluate = optimizer, stand_ins, evaluate
        self._known_losses = known_losses
        self._inside = ExitStack()
        self._weights = [(p, _copy_weight(p)) for p in optimizers.parameters(optimizer) if risky]
        members = optimizers.family(optimizer) if risky else []
        self._states = [(m.state, _copy_state(m.state)) for m in members if hasattr(m, "state")]
        self._overflowed = False

    def __enter__(self) -> None:
        self._inside.enter_context(autocast_disabled())
        self._inside.enter_context(self._stand_ins.swapped(self._optimizer))

    def __exit__(self, *_: object) -> None:
        self._inside.close()

    def closure(self) -> Any:
        self.calls += 1
        if self._known_losses:
            return self._known_losses[0] if self._overflowed else self._known_losses.pop()
        self._inside.close()
        drop_casts()
        loss, finite = self._evaluate()
        if not finite:
            self._overflowed, self._known_losses = True, [loss]
            for p in gradients.holders(optimizers.parameters(self._optimizer)):
                gradients.values(p).detach().zero_()
        self.__enter__()
        return loss

    @torch.no_grad()
    def undo(self) -> None:
        for p, value in self._weights:
            split(value, p, fitted_master(p))
        for state, before in self._states:
            state.clear()
            state.update(before)
