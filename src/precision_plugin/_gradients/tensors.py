"""Operations on the `.grad` of parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from precision_plugin import _kernels
from precision_plugin._kernels.backend import LARGEST
from precision_plugin._shims.tensors import as_stored, local, on_stored
from precision_plugin._trees import HALF
from precision_plugin._weights.store import widen_grad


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


@contextmanager
def summed_in_float32(
    params: list[Tensor], through_ddp: bool, after_step: bool, unreached: list[Tensor]
) -> Iterator[dict[int, Tensor]]:
    """Surround a backward, with half parameters' gradients out of autograd's way. Yield those, by parameter.

    What is still there afterwards is added, and the parameters that got nothing new go into `unreached`.
    What DDP has not yet averaged must go through its half buckets instead, rounded once. A gradient that was zeroed
    after a step is not summed, so that the run goes on as it would after a resume.
    """
    aside, zeros = dict[int, Tensor](), dict[int, Tensor]()
    with as_stored():
        half = [p for p in params if p.dtype in HALF]
        held = with_grads(half) if after_step else []
        sizes = rescale(held, 1.0)[1:, LARGEST].tolist() if held else []
        zeroed = {id(p) for p, size in zip(held, sizes, strict=True) if size == 0}
        for p in half:
            if (earlier := p.grad) is not None or p.grad_dtype is not p.dtype:
                p.grad, p.grad_dtype = None, p.dtype
            if earlier is not None and through_ddp:
                p.grad = earlier.to(p.dtype)
            elif earlier is not None and id(p) in zeroed:
                zeros[id(p)] = earlier
            elif earlier is not None:
                aside[id(p)] = earlier.float()
    try:
        yield aside
    finally:
        with as_stored():
            for p in half if aside or zeros else ():
                if (earlier := aside.get(id(p), zeros.get(id(p)))) is None:
                    continue
                new, p.grad_dtype = p.grad, None
                if new is None:
                    p.grad = earlier
                    unreached.append(p)
                elif id(p) in aside:
                    p.grad = earlier + new if earlier.requires_grad or new.requires_grad else earlier.add_(new)
