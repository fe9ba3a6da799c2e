"""Wraps `retain_grad`, and the methods that register a hook on a tensor or on an autograd node.

A walk over the graph cannot find such hooks later, so the plugin must hear of them when they are registered.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from precision_plugin._compat.patching import one_number, replace

GUARANTEE = "your hooks and `retain_grad` get gradients without the loss scale"
Table = dict[int, Callable[..., Any]]  # the hooks of one kind on a tensor or a node


def install(
    undo: ExitStack, on_hook: Callable[[Table, int], None], on_retain: Callable[..., None], on_undo: Callable[[], None]
) -> None:
    """Call `on_hook` with the table and the key of each new hook, and `on_retain` with each retained tensor."""

    def telling_of_hooks(register: Any) -> Any:
        @functools.wraps(register)
        @torch.compiler.disable
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = register(*args, **kwargs)
            handle = result[1] if isinstance(result, tuple) else result
            on_hook(handle.hooks_dict_ref(), handle.id)
            return result

        return wrapper

    def telling_of_retention(retain: Any) -> Any:
        @functools.wraps(retain)
        @torch.compiler.disable
        def wrapper(tensor: Tensor) -> None:
            retain(tensor)
            on_retain(tensor)

        return wrapper

    undo.callback(on_undo)
    replace(undo, Tensor, "register_hook", telling_of_hooks)
    replace(undo, Tensor, "retain_grad", telling_of_retention)
    # Hooks on every kind of node are registered through this method, not only those on a Function's node.
    replace(undo, torch.autograd.Function, "_register_hook", lambda method: staticmethod(telling_of_hooks(method)))


def tables_of_leaf(leaf: Any) -> tuple[Table, Table]:
    """Return the leaf's hooks that run before its gradient is accumulated, and those that run afterwards."""
    return leaf._backward_hooks or {}, leaf._post_accumulate_grad_hooks or {}


@torch.inference_mode(False)
def tables_of_accumulator(leaf: Tensor) -> list[Table]:
    """Return the tables of the hooks on a parameter's AccumulateGrad node.

    torch shows such a table only through a hook's handle. So this registers and removes a hook, which is slow.
    """
    found: list[Any] = []
    if leaf.requires_grad and type(leaf) is torch.nn.Parameter and not leaf.is_inference():
        node = get_gradient_edge(leaf).node
        for register in (node.register_hook, node.register_prehook):
            with register(print) as handle:
                found.append(handle.hooks_dict_ref())
    return found


def check() -> bool:
    """Check that each kind of hook is reported to us, and that autograd runs the replacement that we put in."""
    number, calls, retained = one_number(), list[None](), list[Tensor]()
    result: Any = number * 1

    def hook(*_: object) -> None:
        raise AssertionError("autograd has run a hook that was replaced")

    def on_hook(table: Table, key: int) -> None:
        if table[key] is hook:
            table[key] = lambda *_: calls.append(None)

    with ExitStack() as undo:
        install(undo, on_hook, retained.append, lambda: None)
        for register in (result.register_hook, result.grad_fn.register_hook, result.grad_fn.register_prehook):
            register(hook)
        result.retain_grad()
    number.register_post_accumulate_grad_hook(hook)
    on_hook(table := tables_of_leaf(number)[1], next(iter(table)))
    result.backward()
    return len(calls) == 4 and any(tensor is result for tensor in retained)
