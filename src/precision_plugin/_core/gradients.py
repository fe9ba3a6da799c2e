"""Keeps track of what `.grad` holds.

All gradients carry one scale, `Gradients.carried`. Before a backward they are brought to its
scale, so that autograd and DDP add like to like; before user code looks, to 1. That is exact
for powers of two, and it is all that shared parameters and mixed losses need.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakIdKeyDictionary

from precision_plugin import _kernels
from precision_plugin._kernels.interface import LARGEST, local
from precision_plugin._kernels.masters import HALF
from precision_plugin._torch_shim import version

_grad = attrgetter("grad")


def graph_nodes(roots: Iterable[Any]) -> Iterator[Any]:
    """Each autograd node that the given ones lead to, once."""
    seen = {node for node in roots if node is not None}
    stack = list(seen)
    while stack:
        yield (node := stack.pop())
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                stack.append(earlier)


def leaves(loss: Tensor) -> tuple[list[Tensor], bool]:
    """The leaves of the loss's graph, and whether a backward can reach no others.

    A node written in Python, as in activation checkpointing, can hide a graph of its own,
    and DDP and FSDP write gradients that the graph does not show.
    """
    nodes = list(graph_nodes([loss.grad_fn]))
    found = [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"] if nodes else [loss]
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return found, not distributed and not any(isinstance(node, BackwardCFunction) for node in nodes)


def holders(params: Iterable[Tensor]) -> list[Tensor]:
    return [p for p in params if p.grad is not None]


def values(p: Any) -> Tensor:
    """The dense tensor on this rank that holds the parameter's gradient."""
    grad: Tensor = p.grad
    if type(grad) is Tensor and grad.layout is torch.strided:
        return grad
    if grad.is_sparse:
        p.grad = grad = grad.coalesce()
        return grad.values()
    if hasattr(grad, "placements") and p.grad.placements != p.placements:
        p.grad = grad = p.grad.redistribute(placements=p.placements)
    return local(grad)


def widen(p: Tensor) -> None:
    """Let a half parameter hold its gradient in float32."""
    if p.grad is not None and p.grad.dtype in HALF:
        p.grad_dtype = None
        p.grad = p.grad.float()


def rescale(params: list[Tensor], factor: float) -> Tensor:
    """Multiply the gradients by `factor`, never in float16, and return pass one's sums of the result."""
    grads = list(map(_grad, params))
    if factor != 1.0 and any(grad.dtype is torch.float16 or grad.requires_grad for grad in grads):
        for p in params:
            widen(p)
        if any(grad.requires_grad for grad in grads):
            for p in params:  # after backward(create_graph=True), the product must be part of the graph
                p.grad = _grad(p) * factor
            factor = 1.0
        grads = list(map(_grad, params))
    return _kernels.measure(grads, factor, lambda: [values(p) for p in params])


def _stamp(p: Tensor) -> tuple[int, int]:
    return id(p.grad), 0 if p.grad is None else version(p.grad)


class Gradients:
    """Also remembers which gradients were not finite, since user code may clip the evidence away."""

    def __init__(self) -> None:
        self.carried = 1.0
        self.tainted = WeakIdKeyDictionary()
        self._unsynced = False  # DDP has yet to average some of what has accumulated
        self._stamps: dict[int, tuple[int, int]] = {}
        self._hidden: list[Tensor] = []

    @contextmanager
    def backward(self, params: list[Tensor], scale: float, alone: bool, syncs: tuple[bool, bool]) -> Iterator[None]:
        """Surround a backward at `scale`.

        With `alone`, earlier overflows are hidden until `reveal`, which then judges this backward
        only. `syncs` says whether DDP may, and whether it surely will, average this backward.
        """
        self._forget_zeroed()
        held = holders(params)
        if held and (alone or scale != self.carried):
            sums = rescale(held, scale / self.carried)
            if alone:
                self._hidden = self._taint(held, [row[LARGEST] for row in sums.tolist()[1:]])
                for p in self._hidden:
                    values(p).detach().zero_()
        self.carried = scale
        aside = self._set_aside([p for p in params if p.dtype in HALF], fold=self._unsynced and syncs[0])
        self._stamps = {id(p): _stamp(p) for p in held} if alone else {}
        try:
            yield
        finally:
            self._unsynced = not syncs[1]
            for p, earlier in aside:
                new, p.grad_dtype = p.grad, None
                if new is None:
                    p.grad = earlier
                    self._stamps[id(p)] = _stamp(p)
                else:
                    p.grad = earlier + new if earlier.requires_grad or new.requires_grad else earlier.add_(new)

    @staticmethod
    def _set_aside(params: list[Tensor], fold: bool) -> list[tuple[Tensor, Tensor]]:
        """Take half parameters' gradients out of autograd's way, to be summed in float32.

        What DDP has not yet averaged must go through its half buckets instead, rounded once.
        """
        aside = []
        for p in params:
            earlier = p.grad
            if earlier is not None or p.grad_dtype is not p.dtype:
                p.grad = None
                p.grad_dtype = p.dtype
            if earlier is not None and fold:
                p.grad = earlier.to(p.dtype)
            elif earlier is not None:
                aside.append((p, earlier.float()))
        return aside

    def reveal(self, params: list[Tensor], widen_float16: bool) -> float:
        """Make the gradients true. Return the largest that the last backward touched, or infinity."""
        held = holders(params)
        touched = [self._stamps.get(id(p)) != _stamp(p) for p in held]
        for p in held:
            if widen_float16 and p.dtype is torch.float16:
                widen(p)
        largest = [row[LARGEST] for row in rescale(held, 1.0 / self.carried).tolist()[1:]]
        self.carried, self._stamps = 1.0, {}
        self._taint(held, largest)
        self._poison(self._hidden)
        self._hidden = []
        return max((value for value, new in zip(largest, touched, strict=True) if new), default=0.0)

    def _taint(self, params: list[Tensor], largest: list[float]) -> list[Tensor]:
        """Remember, and return, the parameters for which pass one found a non-finite value."""
        found = [p for p, value in zip(params, largest, strict=True) if value == math.inf]
        for p in found:
            self.tainted[p] = True
        return found

    def tainted_among(self, params: Iterable[Tensor]) -> list[Tensor]:
        if not self.tainted:
            return []
        self._forget_zeroed()
        return [p for p in params if p in self.tainted]

    def consume_taint(self, params: Iterable[Tensor]) -> bool:
        """At a step. The mark goes back into the gradient, for another optimizer that shares it."""
        found = self.tainted_among(params)
        self._poison(found)
        for p in found:
            del self.tainted[p]
        return bool(found)

    def _forget_zeroed(self) -> None:
        for p in list(self.tainted):
            if p.grad is None or not values(p).any():
                del self.tainted[p]

    @staticmethod
    def _poison(params: list[Tensor]) -> None:
        for p in holders(params):
            values(p).detach().fill_(math.nan)
