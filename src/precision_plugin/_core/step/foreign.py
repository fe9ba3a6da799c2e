"""The step of an optimizer that decides for itself when, and how often, its closure runs."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._core.autocast_state import drop_casts
from precision_plugin._core.grads import fill
from precision_plugin._core.step.parts import family
from precision_plugin._core.undo import Undo
from precision_plugin._shims.optimizers import is_hook_table
from precision_plugin._shims.tensors import local, version
from precision_plugin._store import unrounded_copy
from precision_plugin.optim._stepping import parameters


class Overflow(BaseException):
    """Ends an optimizer's step from inside. No `except Exception` of the optimizer's catches it."""


class ForeignStep:
    """Give `closure` to the optimizer, and call `close` afterwards.

    LBFGS and SAM call their closure after they have moved the weights, so an overflow can come when the step is half
    done. Weights and state are therefore copied first, until the optimizer has been seen to call its closure once,
    before it changes anything, in `steps_to_watch` steps. That count is infinite once it has done otherwise.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        steps_to_watch: float,
        evaluate: Callable[[], tuple[Any, bool]],
        own_code: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        """`evaluate` gives a loss, and whether its gradients are finite. `own_code` surrounds all else."""
        self.steps_to_watch, self._evaluate, self._own_code = steps_to_watch, evaluate, own_code
        self._params, self._undo, self._copies = parameters(optimizer), Undo(), list[tuple[Tensor, Tensor]]()
        # A copy that only the first steps need must not decide whether a model fits its GPU.
        self._keep(optimizer, torch.device("cpu") if steps_to_watch < math.inf else None)
        self._results: list[tuple[Any, bool]] = []
        self._inside = ExitStack()
        self._inside.enter_context(own_code())
        self._versions = sum(map(version, self._params))

    def _keep(self, optimizer: Optimizer, device: torch.device | None) -> None:
        """Always its attributes, such as counters, and while it is watched also its weights and state."""
        pending: list[Any] = [vars(member) for member in family(optimizer)]
        tensors, seen = list(self._params), set(map(id, self._params))
        for item in pending:
            if id(item) not in seen and isinstance(item, dict | list):
                self._undo.keep_contents(item)
                if isinstance(item, dict):
                    pending += [value for key, value in dict.items(item) if not is_hook_table(key)]
                else:  # its tensors are not copied: LBFGS only appends to its large history
                    pending += [value for value in item if not isinstance(value, Tensor)]
            elif id(item) not in seen and isinstance(item, Tensor) and not item.requires_grad:
                tensors.append(item)
            seen.add(id(item))
        if self.steps_to_watch > 0:
            self._copies = [(tensor, self._undo.keep_value(tensor, device)) for tensor in tensors]

    def _has_acted(self) -> bool:
        if self._results or self._versions != sum(map(version, self._params)):
            return True
        dense = [(now, then) for now, then in self._copies if not then.is_sparse]
        return not all(torch.equal(unrounded_copy(local(now), then.device), then) for now, then in dense)

    def closure(self) -> Any:
        if self.steps_to_watch < math.inf and self._has_acted():
            self.steps_to_watch = math.inf
        if not self._results or self._results[-1][1]:
            self._inside.close()
            drop_casts()
            self._results = [self._evaluate()]
            self._inside.enter_context(self._own_code())
        loss, is_finite = self._results[-1]
        if not is_finite:  # a step that cannot be ended runs out on zeros, and is then undone
            fill(self._params, 0.0)
        return loss

    def close(self, taken: bool | None) -> None:
        """None stands for a step that an error has ended, which only a whole copy can undo."""
        self._inside.close()
        if taken is False or (taken is None and self._copies):
            self._undo.close()
        self._undo.pop_all()
        self.steps_to_watch -= bool(taken)
