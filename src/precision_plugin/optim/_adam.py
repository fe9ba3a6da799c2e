"""Adam and AdamW."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from precision_plugin._arguments import Betas, parsed
from precision_plugin._kernels.rules import ADAM
from precision_plugin.optim._base import FusedOptimizer


class FusedAdam(FusedOptimizer):
    """Adam in one pass over memory (Kingma and Ba, arXiv:1412.6980).

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        p = p - lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)

    Args:
        params, lr, betas, eps, amsgrad, maximize, differentiable: As in `torch.optim.Adam`.
        weight_decay: Decoupled as in AdamW, which is apex's default, unless one of the next two arguments is False.
        adam_w_mode, decoupled_weight_decay: False adds the decay to the gradient, as `torch.optim.Adam` does.
        bias_correction: False leaves out the divisions by 1 - beta**t.
        set_grad_none: Whether `zero_grad` frees the gradients, or fills them with zeros.
        state_bits: 32, or 8 to keep the moments in 8 bits.
        master_weights: Give half parameters float32 masters, which the saved state then holds.
        stochastic_rounding: Round each updated bfloat16 parameter up or down at random, so that it needs no master.
        foreach, fused, capturable: Accepted, and without effect.
    """

    _rule = ADAM

    @parsed
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool | None = None,
        set_grad_none: bool = True,
        decoupled_weight_decay: bool | None = None,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_bits: int = 32,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        modes = {adam_w_mode, decoupled_weight_decay} - {None}
        if len(modes) > 1:
            raise ValueError("adam_w_mode and decoupled_weight_decay mean the same but disagree. Pass only one.")
        defaults = dict(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize,
            foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused,
            decoupled_weight_decay=modes != {False}, bias_correction=bias_correction,
        )  # fmt: skip
        super().__init__(params, defaults, set_grad_none, state_bits, master_weights, stochastic_rounding)


class FusedAdamW(FusedAdam):
    """`torch.optim.AdamW` in one pass (Loshchilov and Hutter, arXiv:1711.05101).

    Before Adam's update, p = p * (1 - lr * weight_decay). The arguments are FusedAdam's.
    """

    @parsed
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)
