"""Adam and AdamW (Kingma and Ba, arXiv:1412.6980; Loshchilov and Hutter, arXiv:1711.05101).

m = beta1 * m + (1 - beta1) * g
v = beta2 * v + (1 - beta2) * g**2
p = p - lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_plugin._kernels.rules.rule import Operands, Options, Rule
from precision_plugin._shims.optimizers import fused
from precision_plugin._shims.tensors import foreach


class Settings(NamedTuple):
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    maximize: bool
    bias_correction: bool


def settings(group: Options) -> Settings:
    beta1, beta2 = group["betas"]
    return Settings(
        float(beta1), float(beta2), float(group["eps"]), float(group["weight_decay"]),
        bool(group["decoupled_weight_decay"]), bool(group.get("maximize")), bool(group.get("bias_correction", True)),
    )  # fmt: skip


def _state(group: Options) -> tuple[str, ...]:
    return ("step", "exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group.get("amsgrad") else []))


def corrections(s: Any, o: Operands) -> tuple[Tensor, Tensor]:
    """Return 1 - beta1**t and sqrt(1 - beta2**t) for each tensor, computed so that they stay accurate in float32."""
    steps = torch.stack(o.steps).view(-1).to(o.weights[0].dtype).clamp(min=1.0 if s.bias_correction else math.inf)
    first, second = (-torch.expm1(steps * (math.log(beta) if beta else -math.inf)) for beta in (s.beta1, s.beta2))
    return first, second.sqrt()


def _spare(tensors: list[Tensor]) -> list[Tensor]:
    """Return copies of the tensors in a differentiable step, where autograd needs values that will be overwritten."""
    return [tensor.clone() for tensor in tensors] if torch.is_grad_enabled() else list(tensors)


def direction(s: Any, o: Operands, gain1: float) -> list[Tensor]:
    """Update the moments, and return the direction that Adam multiplies by the learning rate."""
    grads, (first, second, *peak) = o.decayed_grads(s), o.moments
    foreach.mul_(first, o.unless_skipped(s.beta1, 1.0))
    foreach.add_(first, grads, alpha=gain1)
    foreach.mul_(second, o.unless_skipped(s.beta2, 1.0))
    foreach.addcmul_(second, grads, grads, value=1 - s.beta2)
    if peak:
        foreach.maximum_(peak[0], _spare(second))
    correction1, correction2 = corrections(s, o)
    result = _spare(foreach.sqrt(peak[0] if peak else second))
    foreach.add_(result, (s.eps * correction2).unbind())
    foreach.reciprocal_(result)
    foreach.mul_(result := _spare(result), _spare(first))
    foreach.mul_(result, (correction2 / correction1).unbind())
    return result


def _formula(s: Settings, o: Operands) -> None:
    updates = direction(s, o, 1 - s.beta1)
    o.shrink_weights(s)
    o.move_weights(updates)


def fused_step(s: Settings, o: Operands, grad_scale: Tensor | None) -> None:
    first, second, *peak = o.moments
    # A huge step count makes both bias corrections equal to 1.
    steps = o.steps if s.bias_correction else [torch.full_like(o.steps[0], 1e30)] * len(o.steps)
    fused("adamw" if s.decoupled else "adam")(
        o.weights, o.grads, first, second, peak[0] if peak else [], steps,
        lr=o.lr, beta1=s.beta1, beta2=s.beta2, weight_decay=s.weight_decay, eps=s.eps,
        amsgrad=bool(peak), maximize=s.maximize, grad_scale=grad_scale, found_inf=o.found_inf,
    )  # fmt: skip


ADAM = Rule(
    "Adam",
    settings,
    _state,
    _formula,
    example=dict(lr=0.1, betas=(0.9, 0.5), eps=1e-3, weight_decay=0.1, decoupled_weight_decay=True),
    fused=fused_step,
    coded_moments=2,
)
