"""Lion."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from precision_plugin._arguments import Betas, parsed
from precision_plugin._kernels.rules import LION
from precision_plugin.optim._base import FusedOptimizer


class FusedLion(FusedOptimizer):
    """Lion in one pass (Chen et al., arXiv:2302.06675).

        p = p * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)
        m = beta2 * m + (1 - beta2) * g

    Args:
        lr, betas, weight_decay: As above. Use a learning rate 3 to 10 times smaller than for AdamW, and a weight decay
            that is larger by the same factor.
        params, maximize, set_grad_none, state_bits, master_weights, stochastic_rounding: As in FusedAdam.
    """

    _rule = LION

    @parsed
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        set_grad_none: bool = True,
        state_bits: int = 32,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, weight_decay=weight_decay, maximize=maximize)
        super().__init__(params, defaults, set_grad_none, state_bits, master_weights, stochastic_rounding)
