"""Handles optimizers that the kernels cannot stand in for: wrapped, sharded, or simply unknown."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from precision_plugin._core.gradients import widen
from precision_plugin._kernels.masters import (
    HALF,
    blank_master,
    fitted_master,
    join,
    master_of,
    set_master,
    split,
)
from precision_plugin._torch_shim import zero_owners

KNOWN_MODULES = ("torch.optim.", "precision_plugin.")  # their optimizers hold no surprises


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return list(chain.from_iterable(map(itemgetter("params"), optimizer.param_groups)))


def family(optimizer: Any) -> list[Any]:
    """The optimizer, and those that it wraps at any depth."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            for inner in value if isinstance(value, list | tuple) else [value]:
                if isinstance(inner, Optimizer) and all(inner is not known for known in found):
                    found.append(inner)
    return found


def local_optimizer(optimizer: Any) -> Any:
    """The optimizer for this rank's share of a ZeroRedundancyOptimizer; any other optimizer itself."""
    zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")  # slow to import, and noisy
    return optimizer.optim if zero and isinstance(optimizer, zero.ZeroRedundancyOptimizer) else optimizer


def give_masters(params: list[Tensor]) -> None:
    """For weights that came in half precision, and so had nothing to keep until now."""
    for p in params:
        if p.dtype in HALF and master_of(p) is None:
            set_master(p, blank_master(p))


def exposed_master(p: Tensor) -> Tensor:
    """The parameter's unrounded value, sharing its float32 gradient. The value is for reading."""
    widen(p)
    master = fitted_master(p)
    value = master.detach() if master is not None and master.is_floating_point() else join(p, master)
    value.requires_grad_(p.requires_grad).grad = p.grad
    return value


def share_masters(zero: Any) -> None:
    """ZeRO broadcasts the rounded weights alone, but any rank may be asked for a `state_dict`."""
    group = zero.process_group
    sends = [
        dist.broadcast(
            master.as_strided([master.numel()], [1]).view(torch.uint8),
            group=group,
            group_src=rank,
            async_op=True,
        )
        for p, rank in zero_owners(zero).items()
        if (master := fitted_master(p)) is not None
    ]
    for send in sends:
        assert send is not None
        send.wait()


class StandIns:
    """Float32 tensors that take the place of half parameters, for the length of a step only.

    Each parameter keeps its stand-in, because wrappers key their own state by it.
    """

    def __init__(self) -> None:
        self._tensors = WeakIdKeyDictionary()

    def filled(self, p: Tensor) -> Tensor:
        if p not in self._tensors:
            self._tensors[p] = torch.nn.Parameter(torch.empty(0, dtype=torch.float32, device=p.device))
        stand_in: Tensor = self._tensors[p]
        stand_in.grad = None
        stand_in.data = join(p, fitted_master(p))
        stand_in.requires_grad_(p.requires_grad)
        stand_in.grad = None if p.grad is None else p.grad.float()
        return stand_in

    @contextmanager
    def swapped(self, optimizer: Optimizer) -> Iterator[None]:
        pairs = [(p, self.filled(p)) for p in parameters(optimizer) if p.dtype in HALF]
        _replace(optimizer, pairs)
        try:
            yield
        finally:
            _replace(optimizer, [(stand_in, p) for p, stand_in in pairs])
            for p, stand_in in pairs:
                split(stand_in.detach(), p, master_of(p))
                if stand_in.grad is None:  # the optimizer called zero_grad
                    p.grad = None
                stand_in.grad = None
                stand_in.data = stand_in.new_empty(0)


def _replace(optimizer: Optimizer, pairs: list[tuple[Tensor, Tensor]]) -> None:
    """In place, since optimizers such as LBFGS hold on to the lists."""
    if not pairs:
        return
    new = {id(old): other for old, other in pairs}
    for member in family(optimizer):
        for group in member.param_groups:
            group["params"][:] = [new.get(id(p), p) for p in group["params"]]
        state = getattr(member, "state", {})
        for old, other in pairs:
            if old in state:
                state[other] = state.pop(old)


@contextmanager
def groups_hidden(optimizer: Optimizer) -> Iterator[None]:
    """Leave torch's own Adam or SGD nothing to do."""
    groups, optimizer.param_groups = optimizer.param_groups, []
    try:
        yield
    finally:
        optimizer.param_groups = groups


@contextmanager
def gradients_hidden(optimizer: Optimizer) -> Iterator[None]:
    """Leave any optimizer nothing to do."""
    held = [(p, p.grad) for p in parameters(optimizer)]
    for p, _ in held:
        p.grad = None
    try:
        yield
    finally:
        for p, grad in held:
            p.grad = grad
