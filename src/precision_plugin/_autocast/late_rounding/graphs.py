"""Late rounding while a graph is traced.

The compiler's stand-in for a gate or a mean is float32, and carries a note. Our kernels pass that note on, and round
the result where the value meets a half activation. They are called only while a compiler traces.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from precision_plugin._autocast import operators as table
from precision_plugin._shims import autograd
from precision_plugin._shims.tensors import notes_on
from precision_plugin._trees import mapped, tensors_in

LATE = "_amp_is_rounded_late"
Late = Callable[[Tensor, torch.dtype], Tensor]


def settled(result: Any, others: list[Tensor], dtype: torch.dtype, late: Late) -> Any:
    """Give a float32 result the dtype that CUDA's autocast would give it. Eager code follows this rule too.

    `others` are the operands that are not rounded late. A scalar stays float32, since it widens no other tensor.
    """
    dtypes = {one.dtype for one in others if one.ndim and one.is_floating_point()}

    def settle(one: Tensor) -> Tensor:
        if one.dtype is not torch.float32 or not one.ndim or one.is_nested or one.layout is not torch.strided:
            return one
        return one.to(dtype) if dtypes else late(one, dtype)

    return mapped(result, settle) if dtypes <= {dtype} else result


def late(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return _note(tensor, LATE)


def noted(tensor: Tensor, note: str) -> Any:
    """Put a note on the tensor. In a graph, an operator does so in each of the compiler's passes, and then vanishes."""
    if not torch.compiler.is_dynamo_compiling():
        return _note(tensor, note)
    return tensor if autograd.is_exporting() else torch.ops.precision_plugin.note(tensor, note)


def _note(tensor: Tensor, note: str) -> Tensor:
    if note == LATE:
        _register()
    notes_on(tensor)[note] = True
    return tensor


_library = torch.library.Library("precision_plugin", "FRAGMENT")
_library.define("note(Tensor(a) tensor, str note) -> Tensor(a)")
_library.impl("note", _note, "CompositeImplicitAutograd")
_library.impl("note", _note, "FuncTorchBatchedDecomposition")  # `vmap` would otherwise ask for a rule


def _after_operator(result: Any, args: Any, kwargs: Any) -> Any:
    operands = tensors_in(*args, *kwargs.values())
    others = [one for one in operands if LATE not in notes_on(one)]
    if len(others) == len(operands) or kwargs.get("dtype"):
        return result
    device = operands[0].device.type
    return (
        settled(result, others, torch.get_autocast_dtype(device), late) if torch.is_autocast_enabled(device) else result
    )


@functools.cache
def _register() -> None:
    for name in table.ROUNDED_LATE + table.STILL_ROUNDED_LATE:
        for operator in autograd.overloads(name):
            autograd.follow_while_tracing(operator, _after_operator)
