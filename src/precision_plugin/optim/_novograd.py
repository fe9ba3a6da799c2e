"""NovoGrad."""

import math
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from precision_plugin._arguments import Betas, parsed
from precision_plugin._kernels.rules import NOVOGRAD
from precision_plugin.optim._base import FusedOptimizer
from precision_plugin.optim._stepping import refuse_shards


class FusedNovoGrad(FusedOptimizer):
    """NovoGrad as apex defines it (Ginsburg et al., arXiv:1905.11286), with one second moment per tensor.

        v = beta2 * v + (1 - beta2) * norm(g)**2      (at the first step v = norm(g)**2, unless `init_zero`)
        d = sqrt(v / (1 - beta2**t)) + eps
        m = beta1 * m + (1 - beta1) * g
        p = p - lr * (m / (1 - beta1**t) / d + weight_decay * p)

    Args:
        lr, betas, eps, weight_decay, init_zero: As above. amsgrad must stay False.
        reg_inside_moment: As in the paper, m takes g / d + weight_decay * p, and p moves by m alone.
        grad_averaging: With False, g is added to m without the factor 1 - beta1.
        norm_type: 2 for the Euclidean norm. With 0 or infinity, sqrt(v) is the running mean of g's largest magnitude.
        params, bias_correction, maximize, set_grad_none: As in FusedAdam.
        state_bits, master_weights, stochastic_rounding: As in FusedAdam.
    """

    _rule = NOVOGRAD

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
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: float = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
        maximize: bool = False,
        state_bits: int = 32,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        if amsgrad:
            raise ValueError("NovoGrad has no AMSGrad variant. Drop amsgrad=True, or use FusedAdamW.")
        if norm_type not in (0, 2, math.inf):
            raise ValueError(f"norm_type={norm_type!r} is invalid. Pass 2, or 0 for the largest magnitude.")
        defaults = dict(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, bias_correction=bias_correction,
            reg_inside_moment=reg_inside_moment, grad_averaging=grad_averaging, norm_type=norm_type,
            init_zero=init_zero, maximize=maximize,
        )  # fmt: skip
        super().__init__(params, defaults, set_grad_none, state_bits, master_weights, stochastic_rounding)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        refuse_shards(self, "FusedNovoGrad")
