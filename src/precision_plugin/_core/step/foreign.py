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
    """Aborts an optimizer's step from inside it. It is a BaseException, so that no `except Exception` catches it."""


class ForeignStep:
    """One step that can be undone. Pass `closure` to the optimizer's `step`, and call `close` afterwards.

    LBFGS and SAM call their closure after they have moved the weights, so an overflow can come when the step is half
    done. The weights and the optimizer's state are therefore copied before the step. The copying ends after
    `steps_to_watch` steps in which the optimizer called its closure only once, and before it changed anything. If the
    optimizer ever does otherwise, that count becomes infinite.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        steps_to_watch: float,
        evaluate: Callable[[], tuple[Any, bool]],
        own_code: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        """Save what is needed to undo the step.

        `evaluate` runs the user's closure, and returns the loss and whether the gradients are finite. `own_code`
        returns the context in which the optimizer's own code runs, which is all of the step except `evaluate`.
        """
        self.steps_to_watch, self._evaluate, self._own_code = steps_to_watch, evaluate, own_code
        self._params, self._undo, self._copies = parameters(optimizer), Undo(), list[tuple[Tensor, Tensor]]()
        # A copy that only the first steps need goes to the host, so that it cannot exhaust the GPU's memory.
        self._keep(optimizer, torch.device("cpu") if steps_to_watch < math.inf else None)
        self._results: list[tuple[Any, bool]] = []
        self._inside = ExitStack()
        self._inside.enter_context(own_code())
        self._versions = sum(map(version, self._params))

    def _keep(self, optimizer: Optimizer, device: torch.device | None) -> None:
        """Save the optimizer's attributes, such as counters. While it is watched, copy its weights and state too."""
        pending: list[Any] = [vars(member) for member in family(optimizer)]
        tensors, seen = list(self._params), set(map(id, self._params))
        for item in pending:
            if id(item) not in seen and isinstance(item, dict | list):
                self._undo.keep_contents(item)
                if isinstance(item, dict):
                    pending += [value for key, value in dict.items(item) if not is_hook_table(key)]
                else:  # the tensors in a list are not copied, since LBFGS only appends to its large history
                    pending += [value for value in item if not isinstance(value, Tensor)]
            elif id(item) not in seen and isinstance(item, Tensor) and not item.requires_grad:
                tensors.append(item)
            seen.add(id(item))
        if self.steps_to_watch > 0:
            self._copies = [(tensor, self._undo.keep_value(tensor, device)) for tensor in tensors]

    def _has_acted(self) -> bool:
        """Return whether the optimizer has called its closure, or changed weights or state, earlier in this step."""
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
        if not is_finite:  # a step that cannot be aborted finishes on zero gradients, and is then undone
            fill(self._params, 0.0)
        return loss

    def close(self, taken: bool | None) -> None:
        """Keep the step if `taken` is True, and undo it if `taken` is False.

        None means that an error has ended the step. Such a step is undone only if the weights and state were copied.
        """
        self._inside.close()
        if taken is False or (taken is None and self._copies):
            self._undo.close()
        self._undo.pop_all()
        self.steps_to_watch -= bool(taken)
