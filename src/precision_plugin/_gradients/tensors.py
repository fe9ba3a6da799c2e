"""Operations on the `.grad` of parameters."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from precision_plugin import _kernels
from precision_plugin._shims.tensors import local, on_stored
from precision_plugin._weights.store import widen_grad


def union(*lists: Iterable[Tensor]) -> list[Tensor]:
    return list({id(p): p for some in lists for p in some}.values())


@on_stored
def with_grads(params: list[Tensor]) -> list[Tensor]:
    return [p for p in params if p.grad is not None]


def values(p: Any) -> Tensor:
    """The dense tensor on this rank that holds the parameter's gradient."""
    grad: Tensor = p.grad
    if grad.is_sparse:
        p.grad = grad = grad.coalesce()
        return grad.values()
    if hasattr(grad, "placements") and p.grad.placements != p.placements:
        p.grad = grad = p.grad.redistribute(placements=p.placements)
    shard: Tensor = local(grad)
    return shard


def fill(params: list[Tensor], value: float) -> None:
    for p in with_grads(params):
        values(p).detach().fill_(value)


@on_stored
def rescale(params: list[Any], factor: Tensor | float, peaks: bool = False) -> Tensor:
    """Multiply the gradients by `factor`, never in float16, and return pass one's sums of the result.

    With a factor of 1, a parameter may lack a gradient; its row is then zero.
    """
    grads = [p.grad for p in params]
    changes = isinstance(factor, Tensor) or factor != 1.0
    if changes and any([grad.dtype is torch.float16 or grad.requires_grad for grad in grads]):
        del grads  # each half gradient is freed as it is widened
        for p in params:
            widen_grad(p)
        if any(p.grad.requires_grad for p in params):
            for p in params:  # after backward(create_graph=True), the product must be part of the graph
                p.grad = p.grad * (factor.to(p.grad) if isinstance(factor, Tensor) else factor)
            factor = 1.0
        grads = [p.grad for p in params]
    return _kernels.measure(grads, factor, lambda index: values(params[index]), peaks)


@contextmanager
def true_afterwards(leaves: list[Tensor], scale: float) -> Iterator[None]:
    """Surround a backward under this scale, for leaves whose gradients are true before and after it."""
    if scale != 1.0 and leaves:
        rescale(with_grads(leaves), scale)
    try:
        yield
    finally:
        if scale != 1.0 and leaves:
            rescale(with_grads(leaves), 1.0 / scale)
