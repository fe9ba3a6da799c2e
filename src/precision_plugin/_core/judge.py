"""Pass one over an optimizer's gradients, and what follows from it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from precision_plugin._core import gradients
from precision_plugin._core.gradients import Gradients
from precision_plugin._core.ranks import Ranks
from precision_plugin._kernels.interface import FLOAT32_MAX, LARGEST, SQUARES, Control


class Clip(NamedTuple):
    max_norm: float = 0.0
    max_value: float = 0.0


class Verdict:
    """Pass one's result. It stays on the device, where pass two reads it.

    A copy is sent to the host at once, but only the properties wait for it. That wait ends
    with pass one, so the device still has pass two, or the next forward, to work on.
    """

    def __init__(self, measured: Tensor, unscale: float) -> None:
        self.measured = measured
        self.unscale = unscale
        self._arrived = None
        self._read = None if measured.is_cuda else measured.tolist()
        if self._read is None:
            self._copy = measured.to("cpu", non_blocking=True)
            self._arrived = torch.cuda.current_stream(measured.device).record_event()

    @property
    def _sums(self) -> list[float]:
        if self._read is None:
            assert self._arrived is not None
            self._arrived.synchronize()
            self._read = self._copy.tolist()
        return self._read

    @property
    def skipped(self) -> bool:
        return not self.largest <= FLOAT32_MAX

    @property
    def largest(self) -> float:
        return self._sums[LARGEST] * self.unscale

    @property
    def norm(self) -> float:
        return math.inf if self.skipped else math.sqrt(self._sums[SQUARES]) * self.unscale

    def skipped_without_waiting(self) -> Tensor | bool:
        return self.skipped if self._arrived is None else ~(self.measured[LARGEST] * self.unscale <= FLOAT32_MAX)


class Judge:
    def __init__(self, ledger: Gradients, ranks: Ranks, all_parameters: Callable[[], list[Tensor]]) -> None:
        self.ledger, self._ranks, self._all_parameters = ledger, ranks, all_parameters

    def verdict(self, params: list[Tensor], doomed: bool, total: Tensor | None = None) -> Verdict:
        """The same on every rank. Nothing is changed. `total` is pass one's, if it is at hand."""
        if total is None or self._ranks.sharded:
            total = (sums := gradients.rescale(params, 1.0))[0]
        if doomed or self.ledger.tainted_among(params):
            total[LARGEST] = math.inf
        if self._ranks.sharded:
            total = self._ranks.over_shards(params, sums)
        elif self._ranks.size > 1 and not self._ranks.same_gradients:
            total[LARGEST] = self._ranks.largest(total[LARGEST : LARGEST + 1])[0]
        return Verdict(total, 1.0 / self.ledger.carried)

    def make_true(self, params: list[Tensor], verdict: Verdict, clip: Clip) -> None:
        """Unscale and clip in place. Gradients that are not finite stay unclipped, so that they stay so."""
        factors = Control(verdict.measured, verdict.unscale, clip.max_norm).factors()
        held = gradients.holders(params)
        self.unscale_all_but(held)
        factor = verdict.unscale * (1.0 if factors is None else factors[1])
        if factor != 1.0:
            gradients.rescale(held, factor)
        if clip.max_value and factors is not None:
            for p in held:
                gradients.values(p).detach().clamp_(-clip.max_value, clip.max_value)

    def unscale_all_but(self, params: list[Tensor]) -> None:
        """For a caller that unscales `params` itself."""
        if self.ledger.carried != 1.0:
            known = set(map(id, params))
            others = gradients.holders([p for p in self._all_parameters() if id(p) not in known])
            gradients.rescale(others, 1.0 / self.ledger.carried)
            self.ledger.carried = 1.0
