"""Lion (Chen et al., arXiv:2302.06675).

p = p * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)
m = beta2 * m + (1 - beta2) * g
"""

from typing import NamedTuple

from precision_plugin._kernels.rules.rule import Operands, Options, Rule
from precision_plugin._shims.tensors import foreach


class Settings(NamedTuple):
    beta1: float
    beta2: float
    weight_decay: float
    decoupled: bool
    maximize: bool


def _settings(group: Options) -> Settings:
    beta1, beta2 = group["betas"]
    return Settings(float(beta1), float(beta2), float(group["weight_decay"]), True, bool(group.get("maximize")))


def _formula(s: Settings, o: Operands) -> None:
    grads, (moments,) = o.decayed_grads(s), o.moments
    updates = foreach.mul(moments, s.beta1)
    foreach.add_(updates, grads, alpha=1 - s.beta1)
    foreach.sign_(updates)
    foreach.mul_(moments, o.unless_skipped(s.beta2, 1.0))
    foreach.add_(moments, grads, alpha=1 - s.beta2)
    o.shrink_weights(s)
    o.move_weights(updates)


LION = Rule(
    "Lion",
    _settings,
    lambda group: (None, "exp_avg"),
    _formula,
    example=dict(lr=0.1, betas=(0.9, 0.5), weight_decay=0.1),
    coded_moments=1,
    logarithmic=True,
)
