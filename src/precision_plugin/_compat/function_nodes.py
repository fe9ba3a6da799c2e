"""Wraps the backward of one call of an autograd Function. Only that call's node changes, and never the class."""

import functools
import importlib
import types
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from precision_plugin._compat.patching import one_number
from precision_plugin._shims import private

GUARANTEE = "your autograd Functions get gradients without the loss scale, in dtypes that they can take"
# torch's own Functions are left unwrapped, except for those of these modules, whose backwards call user code.
_AROUND_USER_CODE = ("torch._functorch.autograd_function", "torch._library")
_OUTSIDE_AUTOCAST = "disable_amp"  # a variable in the closure of a compiled graph's backward


def function_of(node: Any) -> type:
    return node._forward_cls  # type: ignore[no-any-return]


def runs_user_code(node: Any) -> bool:
    home = (function := function_of(node)).__module__
    if home.startswith(_AROUND_USER_CODE):
        return "c10d" not in function.__name__  # torch's own collectives are custom operators too
    return not home.startswith("torch.")


def is_compiled_outside_autocast(node: Any) -> bool:
    """Return whether this is the node of a graph that was compiled outside any autocast, and so outside our scope."""
    backward = getattr(function_of(node), "_backward_impl", None)
    if backward is None or _OUTSIDE_AUTOCAST not in (names := backward.__code__.co_freevars):
        return False
    return not backward.__closure__[names.index(_OUTSIDE_AUTOCAST)].cell_contents


def inputs_being_compiled() -> list[Any]:
    """Return the real tensors behind the inputs of the graph that the compiler is tracing."""
    context = private("torch._guards:TracingContext").try_get()
    return [] if context is None else list(context.tensor_to_context)


def saves_float16(node: Any) -> bool:
    saved = [one.data for one in node._raw_saved_tensors if one is not None]
    return any([isinstance(one, torch.Tensor) and one.dtype is torch.float16 for one in saved])


def wrap(undo: ExitStack, node: Any, around: Callable[..., Any]) -> None:
    """Have autograd call `around` in place of the node's backward.

    `around` gets the node, a function that runs the original backward, and the gradients.
    """
    name = "apply_boxed" if getattr(function_of(node), "boxed_grads_call", False) else "apply"
    if name not in vars(node):  # an outer backward may have wrapped it already
        vars(node)[name] = functools.partial(around, node, getattr(node, name))
        undo.callback(vars(node).pop, name)


def saved_tensors(undo: ExitStack, node: Any) -> list[Any]:
    """Return the node's saved tensors, and allow the backward to read them more than once.

    Packed tensors are unpacked now, so that an activation checkpoint recomputes outside any mode that surrounds the
    backward. A checkpoint refuses to unpack a tensor twice, so the node temporarily gets a subclass that keeps them.
    """
    raw = node._raw_saved_tensors
    if all([one is None or one.unpack_hook is None for one in raw]):
        return [one.data for one in raw if one is not None and one.data is not None]
    kind, unpacked = type(node), list(node.saved_tensors)
    members = {"saved_tensors": property(lambda _: tuple(unpacked)), "__slots__": ()}
    node.__class__ = type(kind.__name__, (kind,), members)
    undo.callback(setattr, node, "__class__", kind)
    undo.callback(unpacked.clear)  # a class is freed only by the garbage collector, and the tensors must not wait
    return [tensor for tensor in unpacked if tensor is not None]


class _Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, number: Any) -> Any:
        return 2 * number

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return 2 * grad


def _functions_in(code: types.CodeType) -> list[types.CodeType]:
    inner = [one for one in code.co_consts if isinstance(one, types.CodeType)]
    return [code, *(deeper for one in inner for deeper in _functions_in(one))]


def _can_read_the_compiler() -> bool:
    """Look at the compiler's code for what this module reads of it, since compiling a graph would take seconds."""
    module = importlib.import_module("torch._functorch._aot_autograd.runtime_wrappers")
    functions = _functions_in(module.__spec__.loader.get_code(module.__name__))  # type: ignore[union-attr]
    tells_of_autocast = any(
        _OUTSIDE_AUTOCAST in one.co_freevars for one in functions if one.co_name == "_backward_impl"
    )
    return tells_of_autocast and not private("torch._guards:TracingContext")(None).tensor_to_context


def check() -> bool:
    """Check that autograd calls the wrapper and uses its result."""
    result = _Double.apply(number := one_number())
    with ExitStack() as undo:
        wrap(undo, result.grad_fn, lambda node, backward, grad: backward(3 * grad))
        result.backward()
    return bool(number.grad == 6) and _can_read_the_compiler()
