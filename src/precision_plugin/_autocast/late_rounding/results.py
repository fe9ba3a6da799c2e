"""Decides which results of our operator rules are rounded late."""

from typing import Any

import torch
from torch import Tensor

from precision_plugin._autocast.late_rounding import graphs
from precision_plugin._autocast.late_rounding.tensor import Rounded, rounded
from precision_plugin._compat import scope
from precision_plugin._shims import autograd
from precision_plugin._shims.tensors import are_subclasses_heard, as_stored, is_recorded, notes_on
from precision_plugin._trees import tensors_in

_THIN = "_amp_is_of_thin_layer"


def of_thin_layer(output: Any) -> Any:
    """Note that CUDA's autocast would have this float32 output in 16 bits. A gate of it is then rounded late."""
    return graphs.noted(output, _THIN) if type(output) is Tensor else output


def rounded_late(result: Any, operands: list[Tensor]) -> Any:
    """Round a float32 result late, if CUDA's autocast would have its operands in 16 bits."""
    is_traced = autograd.is_traced(operands)
    dtype = torch.get_autocast_dtype(operands[0].device.type)
    # To the user's step, a model's output is simply float32. A graph shows no 16 bits, so its place does not matter.
    counts_thin = is_traced or scope.thread.place != scope.STEP
    with as_stored():
        others = [one for one in operands if not (one.dtype is dtype or (counts_thin and _THIN in notes_on(one)))]
    if len(others) == len(operands) or not (is_traced or _can_hold_a_source(tensors_in(operands, result))):
        return result
    return graphs.settled(result, others, dtype, graphs.late if is_traced else rounded)


def _can_hold_a_source(tensors: list[Tensor]) -> bool:
    """Subclasses, transforms and tracers would keep only the 16 bits of a `Rounded`, so they get float32."""
    is_plain = all([type(one) in (Tensor, Rounded) for one in tensors]) and are_subclasses_heard()
    return is_plain and not (autograd.in_transform() or is_recorded())
