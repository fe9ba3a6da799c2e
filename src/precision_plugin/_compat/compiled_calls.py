"""Makes Dynamo call the `__torch_function__` of our tensors wherever eager code would.

Dynamo does not look into a tuple, as in `torch.cat((a, b))`, and it does not know that foreach operations and torch's
private functions can be overridden. For a strict export it clones each weight as it is stored, and would refuse a
float32 gradient there. Calls without our tensors are traced as before.
"""

import inspect
from contextlib import ExitStack
from typing import Any

import torch

from precision_plugin._compat.patching import replace
from precision_plugin._shims import private

GUARANTEE = "compiled code keeps all digits of half weights that it passes in a tuple or to a foreach operation"
_DISPATCH, _FUNCTION = "torch._dynamo.variables.torch_function", "torch._dynamo.variables:TorchInGraphFunctionVariable"
_BUILDER = "torch._dynamo.variables.builder"


def install(undo: ExitStack, base: type) -> None:
    """`base` is the base class of our tensors."""
    dispatch, sequence = private(_DISPATCH), private("torch._dynamo.variables:BaseListVariable")

    def is_ours(variable: Any) -> bool:
        return bool(dispatch.has_torch_function(variable)) and issubclass(variable.python_type(), base)

    def with_tuples(flatten: Any) -> Any:
        def flattened(args: Any, kwargs: Any) -> list[Any]:
            found = list(flatten(args, kwargs))
            tuples = [one for one in found if one.is_realized() and isinstance(one, sequence)]
            return found + [inner for one in tuples for inner in flattened(one.items, {}) if is_ours(inner)]

        return flattened

    def with_private_functions(is_overridden: Any) -> Any:
        def wrapper(function: Any, translator: Any, args: Any, kwargs: Any) -> Any:
            if is_overridden(function, translator, args, kwargs):
                return True
            name = getattr(function.get_function(), "__name__", "")
            return (
                name.startswith("_")
                and function.get_function() is getattr(torch._C._VariableFunctions, name, None)
                and dispatch.can_dispatch_torch_function(translator, args, kwargs)
                and any(map(is_ours, dispatch._get_all_args(args, kwargs)))
            )

        return wrapper

    def without_gradient(clone: Any) -> Any:
        def wrapper(value: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(value, base) and isinstance(value, torch.Tensor):
                value = value.detach().requires_grad_(value.requires_grad)
            return clone(value, *args, **kwargs)

        return wrapper

    replace(undo, private(_BUILDER), "_clone_input", without_gradient)
    replace(undo, dispatch, "_get_all_args", with_tuples)
    replace(undo, private(_FUNCTION), "torch_function_override_enabled", with_private_functions)


def check() -> bool:
    """Check that Dynamo's code calls these functions as we expect. Tracing a graph would take too long here."""
    dispatch, function = private(_DISPATCH), private(_FUNCTION)
    inspect.signature(function.torch_function_override_enabled).bind(*range(4))
    callers = [dispatch.can_dispatch_torch_function, dispatch.dispatch_torch_function]
    variable = private("torch._dynamo.variables:TupleVariable")([])
    with ExitStack() as undo:
        install(undo, torch.Tensor)
        return (
            [one is variable for one in dispatch._get_all_args([variable], {})] in ([True], [])
            and all("_get_all_args" in one.__code__.co_names for one in callers)
            and "torch_function_override_enabled" in function.call_function.__code__.co_names
            and "_clone_input" in private(_BUILDER).cache_real_value_when_export.__code__.co_names
        )
