"""SGD with momentum (Sutskever et al., ICML 2013), as torch defines it.

b = momentum * b + (1 - dampening) * g      (b = g at the first step)
p = p - lr * (g + momentum * b if nesterov else b)
"""

from typing import NamedTuple

from torch import Tensor

from precision_plugin._kernels.rules.rule import Operands, Options, Rule
from precision_plugin._shims.optimizers import fused
from precision_plugin._shims.tensors import foreach


class Settings(NamedTuple):
    momentum: float
    dampening: float
    weight_decay: float
    decoupled: bool
    maximize: bool
    nesterov: bool


def _settings(group: Options) -> Settings:
    return Settings(
        float(group["momentum"]), float(group["dampening"]), float(group["weight_decay"]),
        bool(group.get("wd_after_momentum")), bool(group.get("maximize")), bool(group["nesterov"]),
    )  # fmt: skip


def _formula(s: Settings, o: Operands) -> None:
    updates = o.decayed_grads(s)
    for buffers in o.moments:
        foreach.mul_(buffers, o.unless_skipped(s.momentum, 1.0))
        foreach.add_(buffers, updates, alpha=1 - s.dampening)
        # A sparse gradient can be added to a dense buffer, but not the reverse.
        updates = foreach.add(foreach.mul(buffers, s.momentum), updates) if s.nesterov else buffers
    o.shrink_weights(s)
    o.move_weights(foreach.mul(updates, 1.0))  # the product is a copy, since `move_weights` overwrites its argument


def _fused(s: Settings, o: Operands, grad_scale: Tensor | None) -> None:
    o.shrink_weights(s)
    fused("sgd")(
        o.weights, o.grads, o.moments[0] if o.moments else [],
        weight_decay=0.0 if s.decoupled else s.weight_decay, momentum=s.momentum, lr=o.lr, dampening=s.dampening,
        nesterov=s.nesterov, maximize=s.maximize, is_first_step=False, grad_scale=grad_scale, found_inf=o.found_inf,
    )  # fmt: skip


SGD = Rule(
    "Sgd",
    _settings,
    lambda group: (None, "momentum_buffer") if group["momentum"] else (),
    _formula,
    example=dict(lr=0.1, momentum=0.9, dampening=0.5, weight_decay=0.1, nesterov=False),
    fused=_fused,
    first_step=lambda settings: settings._replace(dampening=0.0),  # with a buffer of zeros, this gives b = g
    takes_sparse=True,
    coded_moments=1,
)
# With these settings, a step with a learning rate of 1 adds the gradients to the weights.
ADDING = _settings(dict(momentum=0, dampening=0, weight_decay=0, nesterov=False, maximize=True))
