"""Adds our rules to torch's autocast, and our half products to its CPU kernels.

They are registered through `torch.library` while any model is fitted. The rules act only within `applied`, or in a
backward that repeats a forward.
"""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from precision_plugin._forward import cpu_products, operators, rules
from precision_plugin._hardware import cpu_multiplies
from precision_plugin._shims import autograd

_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "xpu": "AutocastXPU"}
Libraries = dict[str, torch.library.Library]  # by namespace
# The holders share the libraries, which take their kernels back when the last holder lets go of them.
_rules: "weakref.WeakKeyDictionary[object, Libraries]" = weakref.WeakKeyDictionary()
_products: "weakref.WeakKeyDictionary[object, Libraries]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()
_forwards: list[None] = []  # an entry for each that is running, in any thread


def _kernel(operator: Any, key: str, rule: rules.Rule) -> Callable[..., Any]:
    """Where our rule leaves a call alone, torch's own rule gets it, if there is one."""
    torchs = torch.library.get_kernel(operator, key) if autograd.has_kernel(operator, key) else None
    without_autocast, go_on = autograd.excluding(key), autograd.redispatching(operator, key)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if _forwards or autograd.in_backward():
            with without_autocast():
                result = rule(operator, args, kwargs)
            if result is not NotImplemented:
                return result
        return go_on(keys, args, kwargs) if torchs is None else torchs.call_boxed(keys, *args, **kwargs)

    autograd.never_compile(kernel)
    return kernel


def _rule_kernels() -> Iterator[tuple[Any, str, Any]]:
    accelerator = torch.accelerator.current_accelerator()
    for key in [key for device, key in _KEYS.items() if device in ("cpu", accelerator and accelerator.type)]:
        for operator in [one for name in operators.LEFT_ALONE for one in autograd.overloads(name)]:
            if autograd.has_kernel(operator, key):
                yield operator, key, torch.library.fallthrough_kernel
        for name, rule in rules.by_name():
            for operator in autograd.overloads(name):
                if not (name in operators.COMMON and autograd.has_kernel(operator, key)):
                    yield operator, key, _kernel(operator, key, rule)


def _registered(kernels: Iterable[tuple[Any, str, Any]]) -> Libraries:
    libraries = Libraries()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being overridden
        for operator, key, kernel in kernels:
            if operator.namespace not in libraries:
                libraries[operator.namespace] = torch.library.Library(operator.namespace, "IMPL")
            with_keyset = kernel is not torch.library.fallthrough_kernel
            libraries[operator.namespace].impl(operator, kernel, key, allow_override=True, with_keyset=with_keyset)
    return libraries


def hold(holder: object, dtype: torch.dtype) -> None:
    """For a run in this dtype."""
    with _lock:
        _rules[holder] = next(iter(_rules.values()), {}) or _registered(_rule_kernels())
        if not cpu_multiplies(dtype):
            _products[holder] = next(iter(_products.values()), {}) or _registered(cpu_products.kernels())


def let_go(holder: object) -> None:
    with _lock:
        _rules.pop(holder, None)
        _products.pop(holder, None)


@contextmanager
def applied() -> Iterator[None]:
    """Surround a forward."""
    _forwards.append(None)
    try:
        with autograd.backward_compiled_without_autocast():
            yield
    finally:
        _forwards.pop()
