"""Rules that torch's autocast lacks.

They are registered through `torch.library` while any model is fitted, and act only within `applied`, or in a backward
that repeats a forward. An operator that would fail on half tensors gets float32 ones. If it works in place, its
operands take the dtype of the tensor that it writes, and its constants the nearest value that this dtype holds.
"""

import functools
import itertools
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from precision_plugin._forward import autocast_gaps
from precision_plugin._shims import autograd
from precision_plugin._trees import HALF, cast, tensors_in, widened

Call = tuple[tuple[Any, ...], dict[str, Any]]
Rule = Callable[[tuple[Any, ...], dict[str, Any]], Call | None]  # None where the arguments will do as they are

_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "xpu": "AutocastXPU"}
_LARGEST = {dtype: torch.finfo(dtype).max for dtype in HALF}
# The holders share one library, which takes its rules back when the last of them lets go of it.
_libraries: "weakref.WeakKeyDictionary[object, torch.library.Library]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()
_forwards: list[None] = []  # an entry for each that is running, in any thread


def _too_large(value: object, dtype: torch.dtype) -> bool:
    return isinstance(value, int | float) and _LARGEST.get(dtype, math.inf) < abs(value) < math.inf


def _would_fail(args: Any, kwargs: Any) -> bool:
    dtypes = {tensor.dtype for tensor in tensors_in(args, kwargs) if tensor.is_floating_point()}
    if len(dtypes) > 1:
        return not dtypes.isdisjoint(HALF)
    return any([_too_large(value, dtype) for dtype in dtypes for value in (*args, *kwargs.values())])


def _in_float32(args: Any, kwargs: Any) -> Call:
    return widened((args, kwargs))  # type: ignore[no-any-return]


def _in_float32_if_needed(args: Any, kwargs: Any) -> Call | None:
    """torch's own rule may be about to make float32 tensors half, so a constant must fit autocast's dtype too."""
    dtype = torch.get_autocast_dtype(tensors_in(args, kwargs)[0].device.type)
    fails = _would_fail(args, kwargs) or any([_too_large(value, dtype) for value in (*args, *kwargs.values())])
    return _in_float32(args, kwargs) if fails else None


def _in_written_dtype(args: Any, kwargs: Any) -> Call | None:
    if not (_would_fail(args, kwargs) and args[0].is_floating_point()):
        return None
    dtype = args[0].dtype

    def fitted(value: Any) -> Any:
        if _too_large(value, dtype):
            return math.copysign(_LARGEST[dtype], value)
        return cast(value, dtype)

    return tuple(map(fitted, args)), {name: fitted(value) for name, value in kwargs.items()}


def _with_float32_weights(places: list[int], args: Any, kwargs: Any) -> Call | None:
    half = [place for place in places if place < len(args) and getattr(args[place], "dtype", None) in HALF]
    if not (half and _would_fail(args, kwargs)):
        return None
    return tuple(value.float() if place in half else value for place, value in enumerate(args)), kwargs


def _in_float32_if_constant(args: Any, kwargs: Any) -> Call | None:
    """While gradients are recorded, float32 operands that need none are data, such as gradients per sample."""
    are_data = [
        type(t) is Tensor and t.dtype is torch.float32 and not t.requires_grad for t in tensors_in(args, kwargs)
    ]
    return (args, kwargs) if torch.is_grad_enabled() and all(are_data) else None


def _in_half_if_aligned(args: Any, kwargs: Any) -> Call:
    """For grouped products, whose rows must fill whole 16 bytes."""
    first, second = args[:2]
    dtype = torch.get_autocast_dtype(first.device.type)
    strides = [stride for operand in (first, second) for stride in operand.stride() if stride != 1]
    dtype = dtype if all([stride % 8 == 0 for stride in strides]) else torch.float32
    return (first.to(dtype), second.to(dtype), *args[2:]), kwargs


def _kernel(operator: Any, device: str, rule: Rule) -> Callable[..., Any]:
    """Where our rule leaves a call alone, torch's own rule gets it, if there is one."""
    key = _KEYS[device]
    torchs = torch.library.get_kernel(operator, key) if autograd.has_kernel(operator, key) else None

    @torch.compiler.disable
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = _forwards or autograd.in_backward()
        if is_ours and (call := rule(args, kwargs)) is not None:
            with torch.autocast(device, enabled=False):
                return operator(*call[0], **call[1])
        if torchs is not None:
            return torchs.call_boxed(keys, *args, **kwargs)
        return autograd.redispatch(operator, keys, key, args, kwargs)

    return kernel  # type: ignore[no-any-return]


def _rules() -> Iterator[tuple[Any, Rule]]:
    for name in autocast_gaps.PARTICULAR:
        yield from ((operator, _in_float32_if_needed) for operator in autograd.overloads(name))
    for name in autocast_gaps.PARTICULAR + autocast_gaps.IN_PLACE:
        yield from ((operator, _in_written_dtype) for operator in autograd.overloads(f"{name}_"))
    for name in autocast_gaps.NORMS:
        for operator in autograd.overloads(name):
            names = autograd.argument_names(operator)
            yield operator, functools.partial(_with_float32_weights, [names.index("weight"), names.index("bias")])
    for name in autocast_gaps.GROUPED:
        yield from ((operator, _in_half_if_aligned) for operator in autograd.overloads(name))
    for name in autocast_gaps.CONTRACTIONS:
        yield from ((operator, _in_float32_if_constant) for operator in autograd.overloads(name))
    for name in autocast_gaps.FLOAT32:
        yield from ((operator, _in_float32) for operator in autograd.overloads(name))


def _register() -> torch.library.Library:
    """On every device, since a rule that torch has for one of them may cover less than ours does."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being overridden
        for (operator, rule), (device, key) in itertools.product(_rules(), _KEYS.items()):
            library.impl(operator, _kernel(operator, device, rule), key, with_keyset=True, allow_override=True)
    return library


def hold(holder: object) -> None:
    with _lock:
        _libraries[holder] = next(iter(_libraries.values()), None) or _register()


def let_go(holder: object) -> None:
    with _lock:
        _libraries.pop(holder, None)


@contextmanager
def applied() -> Iterator[None]:
    """Surround a forward."""
    _forwards.append(None)
    try:
        with autograd.backward_compiled_without_autocast():
            yield
    finally:
        _forwards.pop()
