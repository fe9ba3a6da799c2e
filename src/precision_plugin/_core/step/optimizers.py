"""Looks into an optimizer, wrapped or not, and hides its work from it."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin import _torch_shim
from precision_plugin._core.step.undo import Undo
from precision_plugin.optim import Combined

_KNOWN_MODULES = ("torch.optim.", "precision_plugin.")  # their optimizers hold no surprises


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def family(optimizer: Any) -> list[Any]:
    """The optimizer, and those that it wraps at any depth."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            for inner in value if isinstance(value, list | tuple) else [value]:
                if isinstance(inner, Optimizer) and all(inner is not known for known in found):
                    found.append(inner)
    return found


def parts(optimizer: Optimizer) -> list[Optimizer]:
    """Those that do this rank's updates."""
    return list(optimizer.optimizers) if type(optimizer) is Combined else [local_optimizer(optimizer)]


def local_optimizer(optimizer: Any) -> Any:
    """The optimizer for this rank's share of a ZeroRedundancyOptimizer; any other optimizer itself."""
    zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")  # slow to import, and noisy
    return optimizer.optim if zero and isinstance(optimizer, zero.ZeroRedundancyOptimizer) else optimizer


def starts_with_closure(optimizer: Optimizer) -> bool:
    """Whether it is known to call its closure once, before it does anything else."""
    return type(optimizer).__module__.startswith(_KNOWN_MODULES) and not isinstance(optimizer, torch.optim.LBFGS)


def is_wrapped(optimizer: Optimizer) -> bool:
    """Whether someone else's code stands around its `step`."""
    link: object = optimizer.step
    while link is not None:
        if not getattr(link, "__globals__", {}).get("__name__", "").startswith(_KNOWN_MODULES):
            return True
        link = getattr(link, "__wrapped__", None)
    return False


def hide_groups(optimizer: Optimizer, undo: Undo) -> None:
    """Leave torch's own Adam or SGD, or a Combined, nothing to do."""
    for part in parts(optimizer):
        undo.add(functools.partial(setattr, part, "param_groups", part.param_groups))
        part.param_groups = []


def hide_grads(optimizer: Optimizer, undo: Undo) -> None:
    """Leave any optimizer nothing to do."""
    for p in parameters(optimizer):
        undo.add(functools.partial(setattr, p, "grad", p.grad))
        p.grad = None


def hide_pre_hooks(optimizer: Optimizer, keys: list[int], undo: Undo) -> None:
    """For those that have run already. Their places are kept, so that one can still be removed."""
    table = _torch_shim.step_pre_hooks(optimizer)

    def put_back(hooks: dict[int, Any]) -> None:
        table.update({key: hook for key, hook in hooks.items() if key in table})

    hidden = {key: table[key] for key in keys if key in table}
    undo.add(functools.partial(put_back, hidden))
    table.update(dict.fromkeys(hidden, lambda *_: None))
