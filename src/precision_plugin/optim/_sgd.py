"""SGD with momentum."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from precision_plugin._kernels.rules import SGD
from precision_plugin.optim._base import FusedOptimizer, require_not_negative


class FusedSGD(FusedOptimizer):
    """`torch.optim.SGD` in one pass (Sutskever et al., ICML 2013).

        g = g + weight_decay * p
        b = momentum * b + (1 - dampening) * g      (b = g at the first step)
        p = p - lr * (g + momentum * b if nesterov else b)

    With apex's `wd_after_momentum`, the decay is added in the last line and stays out of b.
    `foreach`, `fused` and apex's `materialize_master_grads` are accepted and change nothing.
    """

    _rule = SGD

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
    ) -> None:
        require_not_negative(lr=lr, momentum=momentum, weight_decay=weight_decay)
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum needs a momentum above 0 and dampening=0.")
        defaults = dict(
            lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov,
            maximize=maximize, foreach=foreach, differentiable=differentiable, fused=fused,
            wd_after_momentum=wd_after_momentum,
        )  # fmt: skip
        super().__init__(params, defaults, set_grad_none, state_bits, master_weights)
