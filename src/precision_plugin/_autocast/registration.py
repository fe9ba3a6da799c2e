"""Adds our operator rules to torch's autocast, and our half products to its CPU kernels, through `torch.library`.

A device type gets these kernels when a run first uses it, and keeps them, since removing a kernel would race with other
threads. Outside a run's own forwards and backwards, each kernel passes its call on to torch unchanged.
"""

import difflib
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from precision_plugin._autocast import cpu_products, ranges, rules
from precision_plugin._autocast import operators as table
from precision_plugin._autocast.late_rounding.results import rounded_late
from precision_plugin._compat import scope
from precision_plugin._half_weights.exemptions import THIN_LAYERS
from precision_plugin._hardware import cpu_multiplies
from precision_plugin._shims import autograd
from precision_plugin._shims.tensors import as_stored
from precision_plugin._trees import tensors_in

# The libraries, by dispatch key and namespace. A kernel is registered only while its library lives.
_libraries: dict[tuple[str, str], torch.library.Library] = {}
_lock = threading.Lock()


def _plain(name: str) -> str:
    """Return an operator's name without its namespace. An in-place form has the name of the ordinary one."""
    return re.split(r"[.:]", name.strip())[-1].rstrip("_")


def _kernel(operator: Any, name: str, key: str, rule: rules.OperatorRule) -> Callable[..., Any]:
    """Return the autocast kernel that applies `rule`. A call that it declines goes to torch's own rule, if any."""
    torch_kernel = torch.library.get_kernel(operator, key) if autograd.has_kernel(operator, key) else None
    without_autocast, go_on = autograd.excluding(key), autograd.redispatching(operator, key)
    is_late = operator.overloadpacket.__name__ in table.ROUNDED_LATE

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if scope.has_rule(name):
            with without_autocast(), as_stored():
                result = rule(operator, args, kwargs)
            if is_late and not kwargs.get("dtype") and (isinstance(result, tuple) or result.ndim):
                return rounded_late(result, tensors_in(*args))
            if result is not NotImplemented:
                return result
        elif not scope.is_inside():
            scope.keep_checkpoint_outside()
        return go_on(keys, args, kwargs) if torch_kernel is None else torch_kernel.call_boxed(keys, *args, **kwargs)

    autograd.never_compile(kernel)
    return kernel


def _rule_kernels(key: str) -> Iterator[tuple[Any, Any]]:
    for name, rule in rules.by_name():
        for operator in autograd.overloads(name):
            # torch keeps one Python function for each operator and key, so ours could not call another library's.
            if autograd.has_python_kernel(operator, key):
                continue
            has_rule = autograd.has_kernel(operator, key)
            if not (name in table.COMMON and has_rule) and not (name in table.LEFT_ALONE and not has_rule):
                yield operator, _kernel(operator, _plain(name), key, rule)


def _register(key: str, kernels: Callable[[str], Iterable[tuple[Any, Any]]]) -> None:
    """Register the kernels that this function yields for the key, unless that has been done."""
    with _lock:
        if (key, "aten") in _libraries:
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for operator, kernel in kernels(key):
                if (place := (key, operator.namespace)) not in _libraries:
                    _libraries[place] = torch.library.Library(operator.namespace, "IMPL")
                _libraries[place].impl(operator, kernel, key, allow_override=True, with_keyset=True)


def register(device_type: str, dtype: torch.dtype) -> None:
    """Register the kernels that a run needs if it multiplies in this dtype on this type of device."""
    if (key := autograd.autocast_key(device_type)) is not None:
        _register(key, _rule_kernels)
        for other in ranges.KEYS:
            _register(other, ranges.kernels)
    if device_type == "cpu" and cpu_multiplies(dtype):
        cpu_products.DTYPES.discard(dtype)
    elif device_type == "cpu":
        cpu_products.DTYPES.add(dtype)
        _register("CPU", cpu_products.kernels)


def known_names(half_operators: tuple[str, ...]) -> tuple[str, ...]:
    """Return the table's names for the operators that the user has named, or raise if one has no rule."""
    if not half_operators:
        return ()
    known = {_plain(name) for name, _ in rules.by_name()} | {*ranges.NAMES, THIN_LAYERS}
    names = {given: _plain(given) for given in half_operators}
    for given, name in names.items():
        if name not in known:
            similar = " or ".join(map(repr, difflib.get_close_matches(name, known))) or "a name from the table"
            raise ValueError(f"half_operators names {given!r}, which has no rule. Try {similar}, or drop it.")
    return tuple(sorted(set(names.values())))
