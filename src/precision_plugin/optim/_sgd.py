"""SGD with momentum."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from precision_plugin._arguments import parsed
from precision_plugin._kernels.rules import SGD
from precision_plugin.optim._base import FusedOptimizer


class FusedSGD(FusedOptimizer):
    """`torch.optim.SGD` in one pass (Sutskever et al., ICML 2013).

        g = g + weight_decay * p
        b = momentum * b + (1 - dampening) * g      (b = g at the first step)
        p = p - lr * (g + momentum * b if nesterov else b)

    Args:
        params, lr, momentum, dampening, weight_decay, nesterov, maximize, differentiable: As in `torch.optim.SGD`.
        wd_after_momentum: Apply the weight decay in the last line of the formula, so that the decay stays out of b.
        set_grad_none, state_bits, master_weights, stochastic_rounding: As in FusedAdam.
        foreach, fused, materialize_master_grads: Accepted, and without effect.
    """

    _rule = SGD

    @parsed
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        *,
        materialize_master_grads: bool = True,
        set_grad_none: bool = True,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        state_bits: int = 32,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum needs a momentum above 0 and dampening=0.")
        defaults = dict(
            lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov,
            maximize=maximize, foreach=foreach, differentiable=differentiable, fused=fused,
            wd_after_momentum=wd_after_momentum,
        )  # fmt: skip
        super().__init__(params, defaults, set_grad_none, state_bits, master_weights, stochastic_rounding)
