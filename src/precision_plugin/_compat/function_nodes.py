"""Wraps the backward of one call of an autograd Function. Only that call's node changes, and never the class."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from precision_plugin._compat.patching import one_number

GUARANTEE = "your autograd Functions get gradients without the loss scale, in dtypes that they can take"
# torch's own Functions are left unwrapped, except for those of these modules, whose backwards call user code.
_AROUND_USER_CODE = ("torch._functorch.autograd_function", "torch._library")


def function_of(node: Any) -> type:
    return node._forward_cls  # type: ignore[no-any-return]


def runs_user_code(node: Any) -> bool:
    home = (function := function_of(node)).__module__
    if home.startswith(_AROUND_USER_CODE):
        return "c10d" not in function.__name__  # torch's own collectives are custom operators too
    return not home.startswith(("torch.", "precision_plugin."))


def wrap(undo: ExitStack, node: Any, around: Callable[..., Any]) -> None:
    """Have autograd call `around` in place of the node's backward.

    `around` gets the node, a function that runs the original backward, and the gradients.
    """
    name = "apply_boxed" if getattr(function_of(node), "boxed_grads_call", False) else "apply"
    if name not in vars(node):  # an outer backward may have wrapped it already
        vars(node)[name] = functools.partial(around, node, getattr(node, name))
        undo.callback(vars(node).pop, name)


def watch_saved_tensors(undo: ExitStack, node: Any, on_seen: Callable[[list[Any]], None]) -> None:
    """Pass the node's saved tensors to `on_seen`, and allow the backward to read them more than once.

    An activation checkpoint refuses to unpack a tensor twice. So a node with packed tensors temporarily gets a subclass
    that remembers the unpacked ones.
    """
    raw = node._raw_saved_tensors
    if all([one is None or one.unpack_hook is None for one in raw]):
        on_seen([one.data for one in raw if one is not None and one.data is not None])
        return
    kind, unpacked = type(node), list[Any]()

    def saved_tensors(self: Any) -> Any:
        if not unpacked:
            unpacked.append(kind.saved_tensors.__get__(self))
            on_seen([tensor for tensor in unpacked[0] if tensor is not None])
        return unpacked[0]

    node.__class__ = type(kind.__name__, (kind,), {"saved_tensors": property(saved_tensors), "__slots__": ()})
    undo.callback(setattr, node, "__class__", kind)
    undo.callback(unpacked.clear)  # a class is freed only by the garbage collector, and the tensors must not wait


class _Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, number: Any) -> Any:
        return 2 * number

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return 2 * grad


def check() -> bool:
    """Check that autograd calls the wrapper and uses its result."""
    result = _Double.apply(number := one_number())
    with ExitStack() as undo:
        wrap(undo, result.grad_fn, lambda node, backward, grad: backward(3 * grad))
        result.backward()
    return bool(number.grad == 6)
