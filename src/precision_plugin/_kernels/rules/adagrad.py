"""Adagrad (Duchi et al., JMLR 2011), as torch defines it.

s = s + g**2
p = p - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)
"""

from typing import NamedTuple

import torch
from torch import Tensor

from precision_plugin._kernels.rules.rule import Operands, Options, Rule
from precision_plugin._shims.tensors import foreach


class Settings(NamedTuple):
    lr_decay: float
    eps: float
    weight_decay: float
    decoupled: bool
    maximize: bool


def _settings(group: Options) -> Settings:
    return Settings(
        float(group["lr_decay"]), float(group["eps"]), float(group["weight_decay"]),
        bool(group.get("adagrad_w_mode")), bool(group.get("maximize")),
    )  # fmt: skip


def _sparse_update(grad: Tensor, squares: Tensor, eps: float | Tensor) -> Tensor:
    """Add the squared gradient to `squares` and return the update, touching only the rows that have a gradient."""
    update = grad.coalesce().clone()
    squares.add_(update * update)
    update.values().div_(squares.sparse_mask(update).values().sqrt().add_(eps))
    return update


def _formula(s: Settings, o: Operands) -> None:
    grads, (sums,), eps = o.decayed_grads(s), o.moments, o.unless_skipped(s.eps, 1.0)
    if grads[0].is_sparse:
        updates = [_sparse_update(grad, squares, eps) for grad, squares in zip(grads, sums, strict=True)]
    else:
        foreach.addcmul_(sums, grads, grads)
        roots = foreach.sqrt(sums)
        # A tensor is passed as a list, because torch would read a single tensor's value to the host.
        foreach.add_(roots, [eps] * len(roots) if isinstance(eps, Tensor) else eps)
        updates = foreach.div(grads, roots)
    if s.lr_decay:
        steps = torch.stack(o.steps).view(-1).to(o.weights[0].dtype).clamp(min=1.0)
        foreach.div_(updates, (1 + (steps - 1) * s.lr_decay).unbind())
    o.shrink_weights(s)
    o.move_weights(updates)


ADAGRAD = Rule(
    "Adagrad",
    _settings,
    lambda group: ("step", "sum"),
    _formula,
    example=dict(lr=0.1, lr_decay=0.5, eps=1e-3, weight_decay=0.1),
    takes_sparse=True,
    initial=lambda defaults: float(defaults.get("initial_accumulator_value", 0.0)),
)
