"""Lets bfloat16 gradients outlast a run, and become float32 when they are first used.

Under stochastic rounding, float32 gradients at the end would set the peak of the whole run. The mark is the gradient's
class. Its values are right either way, so code that passes the mark by only finds another dtype.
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
        with as_stored():  # it is in a container that we do not look into
            return function(*args, **(kwargs or {}))


@contextmanager
def widened_later(params: list[Any]) -> Iterator[None]:
    """Take away their bfloat16 gradients while they become float32, and then put those back with the mark."""
    with as_stored():
        taken = [(p, p.grad) for p in params if owns_its_memory(p.grad) and p.grad.dtype is torch.bfloat16]
        for p, _ in taken:
            p.grad = None
    yield
    for p, grad in taken:
        p.grad_dtype, p.grad = None, grad
        grad.__class__ = _NotYetWidened if p.dtype is torch.float32 else Tensor
