"""What one batch did, and what the scales learn from it."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from precision_plugin._core.distributed import Ranks
from precision_plugin._core.judge import Verdict
from precision_plugin._core.loss_scale import LossId, Scales
from precision_plugin._core.step.stepper import Record


def _either(one: Tensor | bool, other: Tensor | bool) -> Tensor | bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor) and not other.is_cpu:
        one = one.to(other.device, non_blocking=True)
    return other if one is False else one | other


@dataclass
class Batch:
    """In automatic optimization, a whole accumulation window."""

    losses: dict[LossId, list[Tensor]] = field(default_factory=dict)  # kept only for a scale that moves
    found_inf: Tensor | bool = False  # after a backward on this rank
    # The largest true gradient, or infinity, of each loss that this rank measured after its backward.
    largest: dict[LossId, float] = field(default_factory=dict)
    judged_by_step: LossId | None = None  # the loss whose gradients stayed scaled until the step
    steps: list[tuple[Record, Verdict]] = field(default_factory=list)

    def keep(self, loss_id: LossId, losses: list[Tensor]) -> None:
        """As copies: a CUDA graph writes over its outputs when it is replayed, and so may the user."""
        self.losses.setdefault(loss_id, []).extend([loss.detach().clone() for loss in losses])

    def note(self, loss_id: LossId, found_inf: Tensor | bool, largest: float) -> None:
        self.found_inf = _either(self.found_inf, found_inf)
        self.largest[loss_id] = max(largest, self.largest.get(loss_id, 0.0))

    @property
    def skipped(self) -> int:
        return sum(verdict.skipped for _, verdict in self.steps)

    @property
    def at_hand(self) -> bool:
        return all([verdict.at_hand for _, verdict in self.steps])

    def bad(self) -> Tensor | bool:
        """Whether anything overflowed, without waiting for the device."""
        flag = self.found_inf
        for _, verdict in self.steps:
            flag = _either(flag, verdict.skipped_without_waiting())
        return flag

    def teach(self, scales: Scales, ranks: Ranks) -> None:
        """Move each scale once. A loss that was itself not finite, on any rank, says nothing about it."""
        ids = sorted((i for i in self.losses if i in self.largest or self.steps), key=repr)
        if not ids or not scales.policy.moving_scale:
            return
        by_step = max((math.inf if v.skipped else v.largest for _, v in self.steps), default=0.0)
        largest = [max(self.largest.get(i, 0.0), by_step if i == self.judged_by_step else 0.0) for i in ids]
        share = ranks.size > 1 and (bool(self.largest) or by_step == math.inf)
        broken = [
            float((share or value == math.inf) and not all(loss.isfinite().all() for loss in self.losses[loss_id]))
            for loss_id, value in zip(ids, largest, strict=True)
        ]
        if share:
            own = torch.tensor([largest, broken], dtype=torch.float64, device="cpu")
            largest, broken = ranks.largest(own).tolist()
        for loss_id, value, bad_loss in zip(ids, largest, broken, strict=True):
            if value < math.inf or not bad_loss:
                scales.move(loss_id, value == math.inf, value)
