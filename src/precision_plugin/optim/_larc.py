"""LARC."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin import _kernels
from precision_plugin._arguments import parsed
from precision_plugin._kernels.backend import SQUARES
from precision_plugin.optim._base import OptimizerWrapper
from precision_plugin.optim._stepping import refuse_shards


class LARC(OptimizerWrapper):
    """Layer-wise rate control around another optimizer (You et al., arXiv:1708.03888).

    Each tensor whose weight and gradient are not zero gets

        a = trust_coefficient * norm(p) / (norm(g) + weight_decay * norm(p) + eps)
        a = min(a / lr, 1)      (with `clip`)
        g = a * (g + weight_decay * p)

    Args:
        optimizer: The optimizer to wrap. It steps without weight decay, since the decay is already part of g.
        trust_coefficient, clip, eps: As above.
    """

    @parsed
    def __init__(
        self, optimizer: Optimizer, trust_coefficient: float = 0.02, clip: bool = True, eps: float = 1e-8
    ) -> None:
        super().__init__(optimizer)
        refuse_shards(optimizer, "LARC")
        self.trust_coefficient, self.clip, self.eps = trust_coefficient, clip, eps

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Adapt the gradients in place, step the inner optimizer, and return what `closure` returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            self._adapt(group)
        with ExitStack() as stack:
            for group in [group for group in self.param_groups if "weight_decay" in group]:
                stack.callback(group.update, weight_decay=group["weight_decay"])
                group["weight_decay"] = 0.0
            self.optimizer.step()
        return loss

    @torch.no_grad()
    def _adapt(self, group: dict[str, Any]) -> None:
        params = [p for p in group["params"] if p.grad is not None]
        if any(p.grad.is_sparse for p in params):
            raise RuntimeError("LARC does not support sparse gradients. Make the embedding dense.")
        norms: Tensor = _kernels.measure(params + [p.grad for p in params])[1:, SQUARES].sqrt()
        weight_norms, grad_norms = norms[: len(params)], norms[len(params) :]
        decay = group.get("weight_decay", 0.0)
        rates = self.trust_coefficient * weight_norms / (grad_norms + decay * weight_norms + self.eps)
        if self.clip:
            rates = (rates / group["lr"]).clamp(max=1.0)
        adapted = (weight_norms > 0) & (grad_norms > 0)
        for p, rate, applies in zip(params, rates.tolist(), adapted.tolist(), strict=True):
            if applies:
                (p.grad.add_(p, alpha=decay) if decay else p.grad).mul_(rate)
