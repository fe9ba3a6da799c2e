"""NovoGrad (Ginsburg et al., arXiv:1905.11286), as apex defines it. The second moment is one number per tensor.

v = beta2 * v + (1 - beta2) * norm(g)**2      (v = norm(g)**2 at the first step)
m = beta1 * m + (1 - beta1) * g
p = p - lr * (m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * p)
"""

import math
from typing import NamedTuple

import torch

from precision_plugin._kernels.rules.adam import corrections
from precision_plugin._kernels.rules.rule import Operands, Options, Rule
from precision_plugin._shims.tensors import foreach


class Settings(NamedTuple):
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool  # if false, g is normalized and the decay is added before g enters m
    maximize: bool
    bias_correction: bool
    grad_averaging: bool
    by_largest: bool  # the norm is the largest magnitude, and its running mean is taken without squaring
    init_zero: bool


def _settings(group: Options) -> Settings:
    beta1, beta2 = group["betas"]
    return Settings(
        float(beta1), float(beta2), float(group["eps"]), float(group["weight_decay"]), not group["reg_inside_moment"],
        bool(group.get("maximize")), bool(group["bias_correction"]), bool(group["grad_averaging"]),
        group["norm_type"] != 2, bool(group["init_zero"]),
    )  # fmt: skip


def _formula(s: Settings, o: Operands) -> None:
    (moments,), old, dtype = o.moments, torch.stack(list(o.scalars)), o.weights[0].dtype
    filled = [grad if grad.numel() else grad.new_zeros(1) for grad in o.grads]
    norms = torch.stack(foreach.norm(filled, math.inf if s.by_largest else 2))
    is_first = (torch.stack(o.steps).view(-1) == 1) & (not s.init_zero)
    gain = torch.full_like(norms, 1 - s.beta2).masked_fill(is_first, 1.0)
    new = old.sqrt().to(dtype).lerp(norms, gain).square() if s.by_largest else old.to(dtype).lerp(norms.square(), gain)
    foreach.copy_(list(o.scalars), (new if o.skip is None else torch.where(o.skip, old, new)).unbind())
    correction1, correction2 = corrections(s, o)
    factors = (new.sqrt() / correction2 + o.unless_skipped(s.eps, 1.0)).reciprocal()
    grads = o.grads if s.decoupled else foreach.mul(o.grads, factors.unbind())
    foreach.mul_(moments, o.unless_skipped(s.beta1, 1.0))
    foreach.add_(moments, o._replace(grads=grads).decayed_grads(s), alpha=1 - s.beta1 if s.grad_averaging else 1.0)
    updates = foreach.mul(moments, ((factors if s.decoupled else 1.0) / correction1).unbind())
    o.shrink_weights(s)
    o.move_weights(updates)


NOVOGRAD = Rule(
    "NovoGrad",
    _settings,
    lambda group: ("step", "exp_avg"),
    _formula,
    example=dict(
        lr=0.1, betas=(0.9, 0.5), eps=1e-3, weight_decay=0.1, reg_inside_moment=False, bias_correction=True,
        grad_averaging=True, norm_type=2, init_zero=False,
    ),
    needs_whole_tensors=True,
    scalar="exp_avg_sq",
)  # fmt: skip
