"""Operations on gradients, and on the `.grad` of parameters."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from precision_plugin import _kernels
from precision_plugin._kernels.backend import LARGEST
from precision_plugin._shims.autograd import outside_transforms
from precision_plugin._shims.tensors import local, on_stored, unobserved
from precision_plugin._store import widen_grad
from precision_plugin._trees import widened


def union(*lists: Iterable[Tensor]) -> list[Tensor]:
    return list({id(p): p for some in lists for p in some}.values())


@on_stored
def with_grads(params: list[Tensor]) -> list[Tensor]:
    return [p for p in params if p.grad is not None]


@on_stored
def has_float16_grad(params: list[Any]) -> bool:
    return any([p.grad is not None and p.grad.dtype is torch.float16 for p in params])


def values(p: Any) -> Tensor:
    """Return the dense tensor that holds the values of the parameter's gradient on this rank."""
    grad: Tensor = p.grad
    if grad.is_sparse:
        p.grad = grad = grad.coalesce()
    if grad.layout is not torch.strided:  # it is sparse, or a nested tensor
        return grad.values()
    if hasattr(grad, "placements") and p.grad.placements != p.placements:
        p.grad = grad = p.grad.redistribute(placements=p.placements)
    shard: Tensor = local(grad)
    return shard


def fill(params: list[Tensor], value: float) -> None:
    for p in with_grads(params):
        values(p).detach().fill_(value)


@on_stored
def rescale(params: list[Any], factor: Tensor | float, peaks: bool = False, keeps_float16: bool = False) -> Tensor:
    """Multiply the gradients by `factor`, and return pass one's sums of the result.

    Float16 gradients become float32 first, unless `keeps_float16`. With a factor of 1, a parameter may lack a gradient,
    and its row is then zero.
    """
    grads = [p.grad for p in params]
    changes = isinstance(factor, Tensor) or factor != 1.0
    if changes and any([(grad.dtype is torch.float16 and not keeps_float16) or grad.requires_grad for grad in grads]):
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
def unscaled_afterwards(leaves: list[Tensor], scale: float) -> Iterator[None]:
    """Surround a backward under this scale. The leaves' gradients are scaled on entry, and unscaled on exit."""
    if scale != 1.0 and leaves:
        rescale(with_grads(leaves), scale)
    try:
        yield
    finally:
        if scale != 1.0 and leaves:
            rescale(with_grads(leaves), 1.0 / scale)


def unscaled(grad: Tensor, scale: Any) -> Tensor:
    """Return a copy of the gradient without the scale. The copy of a half gradient is float32."""
    return widened(grad) / scale  # type: ignore[no-any-return]


def scaled_again(result: Tensor, scale: Any, sources: list[Tensor]) -> Tensor:
    """Multiply a result of user code by the scale again, in float32.

    `sources` are the scaled gradients that the user code was shown. Where they were not finite, the returned tensor is
    not finite either, so that a clamp in user code cannot hide an overflow.
    """
    if len(sources) == 1 and sources[0].shape == result.shape and not (sources[0].is_sparse or result.is_sparse):
        return widened(result) * scale + 0 * sources[0].detach().to(result.device)  # type: ignore[no-any-return]
    for source in sources:
        scale = scale + 0 * widened(local(source.detach())).sum().abs().to(result.device)
    return widened(result) * scale  # type: ignore[no-any-return]


def largest(grads: Iterable[Any], peaks: bool = False) -> float:
    """Return the largest magnitude among the results of `torch.autograd.grad`, or infinity if any is not finite."""
    plain = [outside_transforms(grad) for grad in grads if isinstance(grad, Tensor)]
    with unobserved():
        values = [g.detach().coalesce().values() if g.is_sparse else g.detach() for g in plain]
        return float(_kernels.measure(values, peaks=peaks)[0, LARGEST])
