"""LAMB."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from precision_plugin._arguments import Betas, parsed
from precision_plugin._kernels.rules import LAMB
from precision_plugin._trees import HALF
from precision_plugin.optim._base import FusedOptimizer
from precision_plugin.optim._stepping import parameters, refuse_shards


class FusedLAMB(FusedOptimizer):
    """LAMB as apex defines it (You et al., arXiv:1904.00962).

    With u as Adam's direction plus `weight_decay * p`, each tensor moves as follows. The ratio is 1 if a norm is 0.

        p = p - lr * u * norm(p) / norm(u)

    Args:
        max_grad_norm: The gradients of all groups are first clipped together to this norm. 0 or None does not clip.
        use_nvlamb: Apply the ratio in groups without decay too.
        grad_averaging: With False, the gradient is added to the first moment without the factor 1 - beta1.
        params, lr, betas, eps, weight_decay, adam_w_mode, bias_correction, maximize: As in FusedAdam.
        set_grad_none, state_bits, master_weights, stochastic_rounding: As in FusedAdam. amsgrad must stay False.
    """

    _rule = LAMB

    @parsed
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        maximize: bool = False,
        state_bits: int = 32,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        if amsgrad:
            raise ValueError("LAMB has no AMSGrad variant. Drop amsgrad=True, or use FusedAdamW.")
        defaults = dict(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, bias_correction=bias_correction,
            decoupled_weight_decay=adam_w_mode, grad_averaging=grad_averaging, max_grad_norm=max_grad_norm,
            use_nvlamb=use_nvlamb, maximize=maximize,
        )  # fmt: skip
        super().__init__(params, defaults, set_grad_none, state_bits, master_weights, stochastic_rounding)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        refuse_shards(self, type(self).__name__)


class FusedMixedPrecisionLamb(FusedLAMB):
    """FusedLAMB that keeps float32 masters of half parameters, and saves them in its state.

    Args:
        step: The step count that each parameter starts from.
        reduced_precision_dtype: Accepted, and without effect: all half parameters get masters.
        params, lr, options: As in FusedLAMB.
    """

    @parsed
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        step: float = 0,
        *,
        reduced_precision_dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        if reduced_precision_dtype not in (None, *HALF):
            raise ValueError(
                f"reduced_precision_dtype={reduced_precision_dtype!r} is invalid. "
                "Pass torch.float16, torch.bfloat16 or None."
            )
        super().__init__(params, lr, **{"master_weights": not options.get("stochastic_rounding"), **options})
        for p in parameters(self) if step else ():
            self.state[p]["step"] = torch.tensor(float(step), dtype=torch.float32, device="cpu")
