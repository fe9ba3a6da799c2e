"""Wraps the backward of one call of an autograd Function. Only that call's node changes, and never the class."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from precision_plugin._compat.patching import one_number

GUARANTEE = "your autograd Functions get gradients without the loss scale, in dtypes that they can take"
# torch's Functions belong to the backward itself, except those of these modules, which it makes around user code.
_AROUND_USER_CODE = ("torch._functorch.autograd_function", "torch._library")


def function_of(node: Any) -> type:
    return node._forward_cls  # type: ignore[no-any-return]


def runs_user_code(node: Any) -> bool:
    home = (function := function_of(node)).__module__
    if home.startswith(_AROUND_USER_CODE):
        return "c10d" not in function.__name__  # torch's own collectives are custom operators too
    return not home.startswith(("torch.", "precision_plugin."))


def wrap(undo: ExitStack, node: Any, around: Callable[..., Any]) -> None:
    """`around` gets the node, a function that runs its backward for a given context, and the gradients."""
    name = "apply_boxed" if getattr(function_of(node), "boxed_grads_call", False) else "apply"
    if name not in vars(node):  # an outer backward may have wrapped it already
        vars(node)[name] = functools.partial(around, node, getattr(type(node), name))
        undo.callback(vars(node).pop, name)


class _Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, number: Any) -> Any:
        return 2 * number

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return 2 * grad


def check() -> bool:
    """Autograd calls the wrapper, and takes its result."""
    result = _Double.apply(number := one_number())
    with ExitStack() as undo:
        wrap(undo, result.grad_fn, lambda node, backward, grad: backward(node, 3 * grad))
        result.backward()
    return bool(number.grad == 6)
