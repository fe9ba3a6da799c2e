"""Adagrad."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from precision_plugin._kernels.rules import ADAGRAD
from precision_plugin.optim._base import FusedOptimizer, require_not_negative


class FusedAdagrad(FusedOptimizer):
    """`torch.optim.Adagrad` in one pass (Duchi et al., JMLR 2011).

        g = g + weight_decay * p
        s = s + g**2
        p = p - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    With apex's `adagrad_w_mode`, the decay stays out of g, and p is first multiplied by 1 - lr * weight_decay.
    All but `lr` go by keyword, since torch and apex order them differently. `foreach` and `fused` change nothing.
    """

    _rule = ADAGRAD

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        adagrad_w_mode: bool = False,
        set_grad_none: bool = True,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        state_bits: int = 32,
        master_weights: bool = False,
    ) -> None:
        numbers = dict(
            lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, initial_accumulator_value=initial_accumulator_value,
            eps=eps,
        )  # fmt: skip
        require_not_negative(**numbers)
        flags = dict(adagrad_w_mode=adagrad_w_mode, maximize=maximize, foreach=foreach, fused=fused)
        super().__init__(
            params, {**numbers, **flags, "differentiable": False}, set_grad_none, state_bits, master_weights
        )
