"""Lets bfloat16 gradients outlast a run, and become float32 when they are first used.

Under stochastic rounding, converting all gradients to float32 at the end would set the peak memory of the whole run. So
each gradient is only marked, by changing its class. Its values are right either way, so code that bypasses
`__torch_function__` merely finds bfloat16 instead of float32.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from precision_plugin._shims.tensors import as_stored, owns_its_memory, unobserved
from precision_plugin._trees import tensors_in


class _NotYetWidened(Tensor):
    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        marked: list[Any] = [tensor for tensor in tensors_in(args, kwargs) if type(tensor) is cls]
        for grad in marked:
            grad.__class__ = Tensor
            with unobserved():
                grad.data = grad.float()
        if marked:
            return function(*args, **(kwargs or {}))
        with as_stored():  # the marked gradient is in a container that `tensors_in` does not look into
            return function(*args, **(kwargs or {}))


@contextmanager
def widened_later(params: list[Any]) -> Iterator[None]:
    """Remove the bfloat16 gradients while their parameters become float32, and then put them back with the mark."""
    with as_stored():
        taken = [(p, p.grad) for p in params if owns_its_memory(p.grad) and p.grad.dtype is torch.bfloat16]
        for p, _ in taken:
            p.grad = None
    yield
    for p, grad in taken:
        p.grad_dtype, p.grad = None, grad
        grad.__class__ = _NotYetWidened if p.dtype is torch.float32 else Tensor
