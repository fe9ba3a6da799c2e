"""Wraps `zero_grad` of modules and of optimizers."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from precision_plugin._compat.patching import one_number, replace
from precision_plugin._shims.tensors import as_stored

GUARANTEE = "`zero_grad` ends an overflow, and frees the gradients of half weights without a pass over them"


def install(undo: ExitStack, on_zeros: Callable[[Any], None]) -> None:
    """Call `on_zeros` with each module or optimizer whose `zero_grad` has filled its gradients with zeros."""

    def wrap(zero_grad: Any) -> Any:
        @functools.wraps(zero_grad)
        def wrapper(owner: Any, *args: Any, **kwargs: Any) -> Any:
            set_to_none = args[0] if args else kwargs.get("set_to_none", True)
            if set_to_none and not torch.compiler.is_compiling():
                # No value is read, so the half weights need not apply a pending unscale.
                with as_stored():
                    return zero_grad(owner, *args, **kwargs)
            result = zero_grad(owner, *args, **kwargs)
            if not set_to_none:
                on_zeros(owner)
            return result

        return wrapper

    for kind in (torch.nn.Module, torch.optim.Optimizer):
        replace(undo, kind, "zero_grad", wrap)


def check() -> bool:
    """Check that the first argument of `zero_grad` is `set_to_none`, and that it is true by default."""
    module, told = torch.nn.Module(), list[Any]()
    module.number = number = torch.nn.Parameter(one_number())
    number.grad = number.detach().clone()
    with ExitStack() as undo:
        install(undo, told.append)
        module.zero_grad(False)
        is_zero = bool(number.grad == 0)
        module.zero_grad()
    return is_zero and number.grad is None and told.count(module) == 1
