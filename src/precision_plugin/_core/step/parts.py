"""Finds the optimizers inside an optimizer.

The *parts* of an optimizer are the optimizers that do this rank's updates. Most optimizers are their own only part. A
`Combined` has several parts, and the part of a ZeRO optimizer is its local optimizer.
"""

from typing import Any

import torch
from torch.optim import Optimizer

from precision_plugin._shims.optimizers import is_zero
from precision_plugin.optim import Combined


def parts_of(optimizer: Any) -> list[Optimizer]:
    inner = optimizer.optimizers if isinstance(optimizer, Combined) else [optimizer.optim] if is_zero(optimizer) else []
    return [part for one in inner for part in parts_of(one)] or [optimizer]


def family(optimizer: Any) -> list[Any]:
    """Return the optimizer, followed by all the optimizers that it wraps at any depth."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            for inner in value if isinstance(value, list | tuple) else [value]:
                if isinstance(inner, Optimizer) and all(inner is not known for known in found):
                    found.append(inner)
    return found


def is_predictable(optimizer: Any) -> bool:
    """Return whether the optimizer's `step` is known to call the closure once, before it does anything else."""
    if is_zero(optimizer):
        return is_predictable(optimizer.optim)
    # This is the module that defines `step`, so a subclass that does not override `step` counts as its base class.
    author = getattr(type(optimizer).step, "__module__", "")
    return author.startswith(("torch.optim.", "precision_plugin.")) and not isinstance(optimizer, torch.optim.LBFGS)
