"""Records what one batch did, and updates the loss scales from that record."""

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
    """The losses and steps of one batch. In automatic optimization, a whole accumulation window counts as one batch."""

    losses: dict[LossId, list[Tensor]] = field(default_factory=dict)  # kept only if the loss scale can change
    # For each loss whose gradients this rank measured right after its backward: the largest unscaled gradient, or
    # infinity after an overflow.
    largest: dict[LossId, float] = field(default_factory=dict)
    with_graph: set[LossId] = field(default_factory=set)  # the loss ids for which `plugin.grad` used `create_graph`
    left_scaled: LossId | None = None  # the loss whose gradients stay scaled, and are measured only by the step
    steps: list[tuple[weakref.ref[Optimizer], GradStats]] = field(default_factory=list)
    stepped: set[int] = field(default_factory=set)  # the ids of the optimizers in `steps`
    lowers_scale: bool = False  # true once a loss is known to have been finite while its gradients overflowed
    has_bad_loss: bool = False  # true once a loss is known to have been not finite on some rank

    def keep(self, loss_id: LossId, losses: list[Tensor]) -> None:
        """Record copies of the losses, since a CUDA graph's replay overwrites its outputs, and so may user code."""
        self.losses.setdefault(loss_id, []).extend([loss.detach().clone() for loss in losses])

    @property
    def skips(self) -> int:
        return sum(stats.found_inf for _, stats in self.steps)

    def update(self, scales: Scales, ranks: Ranks, only_overflows: bool = False) -> None:
        """Update the scale of each loss once, and then forget that loss, so that it is not counted twice.

        An overflow says nothing about the scale if the loss itself was not finite on some rank. Nor does a batch with a
        spike. In both cases the scale is left alone. With `only_overflows`, the losses that have not overflowed are
        kept for a later call.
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
            self.has_bad_loss |= value == math.inf and bool(bad_loss)
            if not says_nothing:
                self.lowers_scale |= value == math.inf
                scales.update(loss_id, value == math.inf, value, loss_id in self.with_graph)
            del self.losses[loss_id]
            self.largest.pop(loss_id, None)
