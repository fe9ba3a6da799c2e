"""Makes `arange` and `linspace` give float32 if the half dtype that they are asked for cannot hold their values.

Code that builds positions in the dtype of an activation would otherwise give neighbours the same position. These
operators take no tensor, so autocast never sees them, and our kernels are registered under other dispatch keys.
"""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import torch

from precision_plugin._compat import scope
from precision_plugin._core.autocast_state import is_autocast_on
from precision_plugin._shims import autograd
from precision_plugin._trees import HALF

KEYS = ("BackendSelect", "PythonTLSSnapshot")  # a call on fake tensors, as in the compiler, reaches only the second
NAMES = ("arange", "linspace")


def _holds(dtype: torch.dtype, name: str, args: Any) -> bool:
    """Return whether each value of the range is exact in the dtype. A symbolic or a tensor argument counts as no."""
    if not all([type(arg) in (int, float) and abs(arg) <= torch.finfo(dtype).max for arg in args]):
        return False
    start, end, third = map(Fraction, (0, *args, 1) if len(args) == 1 else (*args, 1)[:3])
    step = third if name == "arange" else (end - start) / max(int(third) - 1, 1)
    # The dtype's numbers lie furthest apart at the largest value, so each value must be a multiple of that spacing.
    limits = torch.finfo(dtype)
    largest = max(abs(float(start)), abs(float(end)), limits.tiny)
    spacing = Fraction(limits.eps * 2.0 ** (math.ceil(math.log2(largest)) - 1))
    return start % spacing == 0 and step % spacing == 0


def _kernel(operator: Any, name: str, key: str) -> Callable[..., Any]:
    torch_kernel = torch.library.get_kernel(operator, key).call_boxed

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        dtype = kwargs.get("dtype")
        if dtype in HALF and scope.has_rule(name) and is_autocast_on() and not _holds(dtype, name, args):
            kwargs["dtype"] = torch.float32
        return torch_kernel(keys, *args, **kwargs)

    autograd.never_compile(kernel)
    return kernel


def kernels(key: str) -> Iterator[tuple[Any, Callable[..., Any]]]:
    """Yield each operator together with our kernel for it."""
    for name in NAMES:
        for operator in autograd.overloads(name):
            yield operator, _kernel(operator, name, key)
