"""Keeps track of what `.grad` holds.

All gradients carry one scale, `Gradients.carried`. Before a backward they are brought to its
scale, so that autograd and DDP add like to like; before user code looks, to 1. That is exact
for powers of two, and it is all that shared parameters and mixed losses need.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from precision_plugin import _kernels
from precision_plugin._core.overflows import Overflows
from precision_plugin._kernels.backend import LARGEST
from precision_plugin._kernels.formats import HALF
from precision_plugin._torch_shim import ACCUMULATOR, local, version

# The loops over all parameters use `map`: a small model's batch feels each line of Python.
_grad, _dtype, _requires_grad = map(attrgetter, ("grad", "dtype", "requires_grad"))


def graph_nodes(roots: Iterable[Any]) -> list[Any]:
    """Each autograd node that the given ones lead to, once."""
    nodes = [node for node in dict.fromkeys(roots) if node is not None]
    seen = {None, *nodes}
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


def leaves(loss: Tensor) -> tuple[list[Tensor], bool]:
    """The leaves of the loss's graph, and whether a backward can reach no others.

    A node written in Python, as in activation checkpointing, can hide a graph of its own,
    and DDP and FSDP write gradients that the graph does not show.
    """
    nodes = graph_nodes([loss.grad_fn])
    found = [node.variable for node in nodes if type(node) is ACCUMULATOR] if nodes else [loss]
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return found, not distributed and not any([issubclass(kind, BackwardCFunction) for kind in set(map(type, nodes))])


def holders(params: list[Tensor]) -> list[Tensor]:
    return list(compress(params, map(is_not, map(_grad, params), repeat(None))))


def _of_dtype(tensors: list[Tensor], dtypes: tuple[torch.dtype, ...]) -> list[Tensor]:
    return list(compress(tensors, map(dtypes.__contains__, map(_dtype, tensors))))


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
    shard: Tensor = local(grad)
    return shard


def widen(p: Tensor) -> None:
    """Let a half parameter hold its gradient in float32."""
    if p.grad is not None and p.grad.dtype in HALF:
        p.grad_dtype = None
        p.grad = p.grad.float()


def rescale(params: list[Tensor], factor: Tensor | float, peaks: bool = False) -> Tensor:
    """Multiply the gradients by `factor`, never in float16, and return pass one's sums of the result.

    With a factor of 1, a parameter may lack a gradient; its row is then zero.
    """
    grads = list(map(_grad, params))
    changes = isinstance(factor, Tensor) or factor != 1.0
    if changes and (torch.float16 in map(_dtype, grads) or any(map(_requires_grad, grads))):
        for p in params:
            widen(p)
        if any(map(_requires_grad, grads)):
            for p in params:  # after backward(create_graph=True), the product must be part of the graph
                p.grad = _grad(p) * (factor.to(_grad(p)) if isinstance(factor, Tensor) else factor)
            factor = 1.0
        grads = list(map(_grad, params))
    return _kernels.measure(grads, factor, lambda index: values(params[index]), peaks)


def _stamp(p: Tensor) -> tuple[int, int]:
    grad = _grad(p)
    return id(grad), version(grad)


class Gradients:
    def __init__(self, by_size: bool) -> None:
        """With `by_size`, `reveal` finds the largest value of the gradients that the backward touched."""
        self.by_size = by_size
        self.carried = 1.0
        self.overflows = Overflows()
        self._unsynced = False  # DDP has yet to average some of what has accumulated
        self._stamps: dict[int, tuple[int, int]] = {}
        self._hidden: list[Tensor] | None = None  # a list while a backward is judged alone

    @contextmanager
    def backward(self, params: list[Tensor], scale: float, alone: bool, syncs: tuple[bool, bool]) -> Iterator[None]:
        """Surround a backward at `scale`.

        With `alone`, earlier overflows are hidden until `reveal`, which then judges this backward
        only, and the host waits for the device. `syncs` says whether DDP may, and whether it surely
        will, average this backward.
        """
        self._forget_zeroed()
        held = holders(params) if alone or scale != self.carried else []
        self._hidden = [] if alone else None
        sums = rescale(held, scale / self.carried) if held else None
        if alone and sums is not None:
            self.overflows.note(held, sums := sums.cpu())
            self._hidden = [p for p, row in zip(held, sums.tolist()[1:], strict=True) if row[LARGEST] == math.inf]
            for p in self._hidden:
                values(p).detach().zero_()
        self.carried = scale
        aside = self._set_aside(_of_dtype(params, HALF), fold=self._unsynced and syncs[0])
        self._stamps = {id(p): _stamp(p) for p in held} if alone and self.by_size else {}
        try:
            yield
        finally:
            self._unsynced = not syncs[1]
            for p, earlier in aside:
                new, p.grad_dtype = p.grad, None
                if new is None:
                    p.grad = earlier
                    if self._stamps:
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

    def reveal(self, params: list[Tensor], widen_float16: bool) -> tuple[Tensor | bool, float]:
        """Make the gradients true.

        Return whether the last backward overflowed and, if it ran alone, its largest gradient or infinity.
        """
        held = holders(params)
        stamps, self._stamps = self._stamps, {}
        hidden, self._hidden = self._hidden, None
        touched = [row for row, p in enumerate(held, 1) if stamps.get(id(p)) != _stamp(p)] if stamps else [0]
        for p in _of_dtype(held, (torch.float16,)) if widen_float16 else ():
            widen(p)
        sums = rescale(held, 1.0 / self.carried, self.by_size)
        self.carried = 1.0
        if hidden is None:
            return self.overflows.note(held, sums), 0.0
        self.overflows.note(held, sums := sums.cpu())
        self._poison(hidden)
        rows = sums.tolist()
        largest = max([rows[row][LARGEST] for row in touched], default=0.0)
        return largest == math.inf, largest

    def overflowed(self, params: list[Tensor]) -> list[Tensor]:
        """Those whose gradient has been non-finite since it was last zeroed. This waits for the device."""
        self._forget_zeroed()
        return self.overflows.flagged(params) if self.overflows else []

    def consume_overflows(self, params: list[Tensor]) -> None:
        """At a step. The mark goes back into the gradient, for another optimizer that shares it."""
        self._poison(self.overflowed(params))
        self.overflows.forget(params)

    def _forget_zeroed(self) -> None:
        if self.overflows:
            held = holders(self.overflows.suspects())
            self.overflows.keep_only(held, rescale(held, 1.0))

    @staticmethod
    def _poison(params: list[Tensor]) -> None:
        for p in holders(params):
            values(p).detach().fill_(math.nan)
