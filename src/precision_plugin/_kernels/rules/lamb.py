"""LAMB (You et al., arXiv:1904.00962), as apex defines it.

u = Adam's direction + weight_decay * p
p = p - lr * u * norm(p) / norm(u)
"""

from typing import NamedTuple

import torch
from torch import Tensor

from precision_plugin._kernels.rules import adam
from precision_plugin._kernels.rules.rule import Operands, Options, Rule
from precision_plugin._shims.tensors import foreach


class Settings(NamedTuple):
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    maximize: bool
    bias_correction: bool
    grad_averaging: bool
    adapts: bool


def _settings(group: Options) -> Settings:
    adapts = bool(group["weight_decay"] or group.get("use_nvlamb"))
    return Settings(*adam.settings(group), bool(group["grad_averaging"]), adapts)


def _formula(s: Settings, o: Operands) -> None:
    updates = adam.direction(s, o, 1 - s.beta1 if s.grad_averaging else 1.0)
    if s.weight_decay and s.decoupled:
        foreach.add_(updates, o.weights, alpha=s.weight_decay)
    _move(s, o, updates)


def _fused(s: Settings, o: Operands, grad_scale: Tensor | None) -> None:
    """Compute LAMB's direction with torch's fused Adam: a step with a learning rate of -1 adds Adam's direction."""
    updates = list(foreach.mul(o.weights, s.weight_decay))
    plain = adam.Settings(s.beta1, s.beta2, s.eps, 0.0, True, s.maximize, s.bias_correction)
    adam.fused_step(plain, o._replace(weights=updates, lr=-1.0), grad_scale)
    _move(s, o, updates)


def _move(s: Settings, o: Operands, updates: list[Tensor]) -> None:
    if not s.adapts:
        o.move_weights(updates)
        return
    weight_norms, update_norms = torch.stack(foreach.norm(o.weights)), torch.stack(foreach.norm(updates))
    ratios = torch.where((weight_norms > 0) & (update_norms > 0), weight_norms / update_norms, 1.0)
    foreach.mul_(updates, (ratios * o.unless_skipped(o.lr, 0.0)).unbind())
    foreach.sub_(o.weights, updates)


LAMB = Rule(
    "Lamb",
    _settings,
    lambda group: ("step", "exp_avg", "exp_avg_sq"),
    _formula,
    example={**adam.ADAM.example, "grad_averaging": True},
    fused=_fused,
    can_fuse=lambda s: s.grad_averaging and (s.decoupled or not s.weight_decay),
    max_norm=lambda group: group["max_grad_norm"] or 0.0,
    needs_whole_tensors=True,
    coded_moments=2,
)
