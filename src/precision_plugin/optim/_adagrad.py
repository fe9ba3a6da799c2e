"""Adagrad."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from precision_plugin._arguments import parsed
from precision_plugin._kernels.rules import ADAGRAD
from precision_plugin.optim._base import FusedOptimizer


class FusedAdagrad(FusedOptimizer):
    """`torch.optim.Adagrad` in one pass (Duchi et al., JMLR 2011).

        g = g + weight_decay * p
        s = s + g**2
        p = p - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    Args:
        params, lr, lr_decay, weight_decay, initial_accumulator_value, eps, maximize: As in `torch.optim.Adagrad`.
            The arguments after `lr` are keyword-only, since torch and apex order them differently.
        adagrad_w_mode: Keep the decay out of g, and first multiply p by 1 - lr * weight_decay.
        set_grad_none, state_bits, master_weights, stochastic_rounding: As in FusedAdam.
        foreach, fused: Accepted, and without effect.
    """

    _rule = ADAGRAD

    @parsed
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
        stochastic_rounding: bool = False,
    ) -> None:
        defaults = dict(
            lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, initial_accumulator_value=initial_accumulator_value,
            eps=eps, adagrad_w_mode=adagrad_w_mode, maximize=maximize, foreach=foreach, fused=fused,
        )  # fmt: skip
        super().__init__(
            params,
            {**defaults, "differentiable": False},
            set_grad_none,
            state_bits,
            master_weights,
            stochastic_rounding,
        )
