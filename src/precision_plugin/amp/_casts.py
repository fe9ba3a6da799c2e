"""apex's decorators, which choose a function's dtype under O1."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from precision_plugin._autocast import regions
from precision_plugin._autocast.casts import with_cast_arguments
from precision_plugin._trees import tensors_in
from precision_plugin.amp._state import State


@contextmanager
def disable_casts() -> Iterator[None]:
    """Under O1, run the enclosed code, models included, in the dtypes of its tensors."""
    with regions.casts_disabled() if _casting() else nullcontext():
        yield


def _casting() -> torch.dtype | None:
    engine = State.latest
    if engine is None or not engine.policy.precision.endswith("mixed") or regions.casts_are_disabled():
        return None
    return engine.policy.compute_dtype


def _with_casts(function: Callable[..., Any], choose: Callable[[torch.dtype, Any], torch.dtype]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (half := _casting()) is None:
            return function(*args, **kwargs)
        dtype = choose(half, (args, kwargs))
        with regions.casts_disabled() if dtype is not half else nullcontext():
            return with_cast_arguments(function, args, kwargs, dtype)

    return wrapper


def _widest(half: torch.dtype, arguments: Any) -> torch.dtype:
    dtypes = [t.dtype for t in tensors_in(arguments) if t.is_floating_point()]
    return functools.reduce(torch.promote_types, dtypes, half)


def half_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under O1, cast the function's floating arguments to half precision."""
    return _with_casts(function, lambda half, _: half)


def float_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under O1, run the function in float32."""
    return _with_casts(function, lambda *_: torch.float32)


def promote_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under O1, cast the function's floating arguments to the widest of their dtypes."""
    return _with_casts(function, _widest)


def _register(decorator: Callable[..., Any], module: Any, name: str) -> None:
    if not hasattr(module, name):
        raise ValueError(f"{module!r} has no function named {name!r}. Pass the module that defines it.")
    setattr(module, name, decorator(getattr(module, name)))


register_half_function = functools.partial(_register, half_function)
register_float_function = functools.partial(_register, float_function)
register_promote_function = functools.partial(_register, promote_function)
