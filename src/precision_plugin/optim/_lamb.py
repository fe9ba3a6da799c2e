"""LAMB."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from precision_plugin._kernels.formats import HALF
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
        state_bits: int = 32,
        master_weights: bool = False,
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
        super().__init__(params, defaults, set_grad_none, state_bits, master_weights)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        refuse_shards(self, type(self).__name__)


class FusedMixedPrecisionLamb(FusedLAMB):
    """FusedLAMB that keeps float32 masters of half parameters, and saves them in its state.

    `step` is the count that each parameter starts from. All half parameters get masters, whatever
    `reduced_precision_dtype` says. The keywords are FusedLAMB's.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        step: int = 0,
        *,
        reduced_precision_dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        require_not_negative(step=step)
        if reduced_precision_dtype not in (None, *HALF):
            raise ValueError(
                f"reduced_precision_dtype={reduced_precision_dtype!r} is invalid. "
                "Pass torch.float16, torch.bfloat16 or None."
            )
        super().__init__(params, lr, **{"master_weights": True, **options})
        for p in [p for group in self.param_groups for p in group["params"] if step]:
            self.state[p]["step"] = torch.tensor(float(step), dtype=torch.float32, device="cpu")
