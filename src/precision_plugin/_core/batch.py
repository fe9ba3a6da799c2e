"""What one batch did, and what that means for the scales."""

import math
import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._core.ranks import Ranks
from precision_plugin._core.scales import LossId, Scales
from precision_plugin._core.stats import GradStats


@dataclass
class Batch:
    """In automatic optimization, a whole accumulation window."""

    losses: dict[LossId, list[Tensor]] = field(default_factory=dict)  # kept only for a scale that moves
    # The largest unscaled gradient, or infinity, of each loss that this rank measured after its backward.
    largest: dict[LossId, float] = field(default_factory=dict)
    with_graph: set[LossId] = field(default_factory=set)  # those of `plugin.grad` with `create_graph`
    left_scaled: LossId | None = None  # the loss whose gradients only the step measures
    steps: list[tuple[weakref.ref[Optimizer], GradStats]] = field(default_factory=list)
    stepped: set[int] = field(default_factory=set)  # the ids of those optimizers

    def keep(self, loss_id: LossId, losses: list[Tensor]) -> None:
        """As copies: a CUDA graph writes over its outputs when it is replayed, and so may the user."""
        self.losses.setdefault(loss_id, []).extend([loss.detach().clone() for loss in losses])

    @property
    def skips(self) -> int:
        return sum(stats.found_inf for _, stats in self.steps)

    def update(self, scales: Scales, ranks: Ranks, only_overflows: bool = False) -> None:
        """Move each scale once, and forget what moved it.

        A loss that was itself not finite, on any rank, says nothing about its scale. Nor does a spike.
        """
        ids = sorted((i for i in self.losses if i in self.largest or self.steps), key=repr)
        if not ids:
            return
        usual = [stats for _, stats in self.steps if stats.spike is None]
        by_step = max((math.inf if stats.found_inf else stats.largest for stats in usual), default=0.0)
        largest = [max(self.largest.get(i, 0.0), by_step if i == self.left_scaled else 0.0) for i in ids]
        share = ranks.size > 1 and (bool(self.largest) or by_step == math.inf)
        broken = [
            float((share or value == math.inf) and not all(loss.isfinite().all() for loss in self.losses[loss_id]))
            for loss_id, value in zip(ids, largest, strict=True)
        ]
        if share:
            largest, broken = ranks.largest(torch.tensor([largest, broken], dtype=torch.float64, device="cpu")).tolist()
        for loss_id, value, bad_loss in zip(ids, largest, broken, strict=True):
            if value < math.inf and only_overflows:
                continue
            says_nothing = len(usual) < len(self.steps) if value < math.inf else bad_loss
            if not says_nothing:
                scales.update(loss_id, value == math.inf, value, loss_id in self.with_graph)
            del self.losses[loss_id]
            self.largest.pop(loss_id, None)
