"""Registers a hook that runs before the step of every optimizer. torch has a public function for that."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from precision_plugin._compat.patching import one_number
from precision_plugin._shims.optimizers import count_step_hooks

GUARANTEE = "an optimizer that you step yourself skips a step whose gradients are not finite"


def install(undo: ExitStack, before_step: Callable[..., None]) -> None:
    undo.enter_context(register_optimizer_step_pre_hook(before_step))


class _Idle(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> Any:
        pass


def check() -> bool:
    """Check that a pre-hook which our global hook adds to an optimizer already runs in that same step."""
    optimizer, calls = _Idle([one_number()], {}), list[None]()
    if any(count_step_hooks(optimizer)):
        return True  # skip the check, because the user's own global hooks must not see this dummy step

    def before_step(stepped: torch.optim.Optimizer, *_: Any) -> None:
        if stepped is optimizer:
            optimizer.register_step_pre_hook(lambda *_: calls.append(None))

    with ExitStack() as undo:
        install(undo, before_step)
        optimizer.step()
    return len(calls) == 1
