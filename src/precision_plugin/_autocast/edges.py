"""Makes whatever a model hands to the user's step float32. A *model* is any module that the step calls itself.

Each module's call is wrapped, and the wrapper does nothing if another module has called it.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from precision_plugin._autocast.casts import widened_results
from precision_plugin._compat import scope
from precision_plugin._shims import autograd
from precision_plugin._shims.fsdp import is_fully_sharded
from precision_plugin._shims.modules import CALL, is_compiled, own_parameters

# The modules that a step has called inside an activation checkpoint, whose recomputation must give the same dtypes.
_in_checkpoints: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def may_be_a_model(module: nn.Module) -> bool:
    """Containers have no forward, and torch's activations and poolings give float32 if a step passes them float32."""
    has_parts = bool(own_parameters(module)) or next(module.children(), None) is not None
    is_torchs = type(module).__module__.startswith("torch.nn.")
    return type(module).forward is not nn.Module.forward and (has_parts or not is_torchs)


def method_to_wrap(module: nn.Module, root: nn.Module) -> str:
    """Leave `forward` as it is where we can, since libraries read its code and its signature to choose its arguments.

    A step may call the root's `forward` directly. And the hooks of a host or of FSDP2 must stay outside the wrapper.
    """
    return "forward" if module is root or is_compiled(module) or is_fully_sharded(module) else CALL


def at_edge(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    thread = scope.thread
    if torch.compiler.is_dynamo_compiling():
        if _is_checked_evaluation(module) and not autograd.traces_whole_graph():
            autograd.graph_break()  # this wrapper then runs eagerly, around a graph of the model alone
        result = forward(*args, **kwargs)
        return widened_results(result) if thread.place == scope.STEP and _is_traced_edge() else result
    if thread.place != scope.STEP:
        result = forward(*args, **kwargs)
        return (
            widened_results(result)
            if _in_checkpoints and module in _in_checkpoints and autograd.in_backward()
            else result
        )
    if autograd.repeatable_region() is not None:
        _in_checkpoints.add(module)
    thread.place = scope.INNER
    try:
        call = thread.call_model
        return widened_results(forward(*args, **kwargs) if call is None else call(module, forward, args, kwargs))
    finally:
        thread.place = scope.STEP


def _is_checked_evaluation(module: nn.Module) -> bool:
    """Return whether this is a call in float16 evaluation, which is repeated if it overflows. No graph can do that."""
    thread = scope.thread
    if torch.is_grad_enabled() or module.training or thread.in_training_step:
        return False
    return thread.place == scope.STEP and thread.call_model is not None


# Where a module breaks the graph, Dynamo would otherwise compile this bookkeeping in the place of the module.
autograd.never_compile_alone(at_edge)
for function in (widened_results, autograd.repeatable_region, autograd.in_backward):
    autograd.never_compile(function)


@torch.compiler.assume_constant_result
def _is_traced_edge() -> bool:
    """Return whether no other module surrounds the one that Dynamo is tracing.

    A graph cannot note that it is part of a checkpoint, so there it leaves its results as its recomputation will.
    """
    return autograd.traced_calls_of(at_edge) == 1 and autograd.repeatable_region() is None
