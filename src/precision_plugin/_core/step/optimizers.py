"""Looks into an optimizer, wrapped or not, and hides its work from it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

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
