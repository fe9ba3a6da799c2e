"""LAMB."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from precision_plugin._kernels.rules import LAMB
from precision_plugin.optim._base import FusedOptimizer, checked_betas, require_not_negative
from precision_plugin.optim._update import refuse_shards


class FusedLAMB(FusedOptimizer):
    """LAMB as apex defines it (You et al., arXiv:1904.00962).

    The gradients of all groups are clipped together to `max_grad_norm` (0 or None: not at all).
    With u as Adam's direction plus `weight_decay * p`, each tensor then moves by

        p = p - lr * u * norm(p) / norm(u)

    The ratio is 1 where either norm is 0, and in groups without decay unless `use_nvlamb`.
    """

    _rule = LAMB

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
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
    ) -> None:
        betas = checked_betas(betas)
        require_not_negative(lr=lr, eps=eps, weight_decay=weight_decay, max_grad_norm=max_grad_norm or 0.0)
        if amsgrad:
            raise ValueError("LAMB has no AMSGrad variant. Drop amsgrad=True, or use FusedAdamW.")
        defaults = dict(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, bias_correction=bias_correction,
            decoupled_weight_decay=adam_w_mode, grad_averaging=grad_averaging, max_grad_norm=max_grad_norm,
            use_nvlamb=use_nvlamb, maximize=maximize,
        )  # fmt: skip
        super().__init__(params, defaults, set_grad_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        refuse_shards(self, "FusedLAMB")
