"""Pass one over an optimizer's gradients, and what follows from it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_plugin._core import grads as gradients
from precision_plugin._core.distributed import Ranks
from precision_plugin._core.grads import Gradients
from precision_plugin._kernels.backend import FLOAT32_MAX, LARGEST, SQUARES, Control

Total = Callable[[], Tensor | None]


class Clip(NamedTuple):
    max_norm: float = 0.0
    max_value: float = 0.0


class Verdict:
    """Pass one's result. It stays on the device, where pass two reads it.

    Only the properties wait for it. From a GPU a copy is sent to the host at once, so that wait
    ends with pass one, and the device still has pass two, or the next forward, to work on.
    """

    def __init__(self, measured: Tensor, unscale: float) -> None:
        self.measured = self._copy = measured
        self.unscale = unscale
        self._arrived = None
        self._read = measured.tolist() if measured.is_cpu else None
        if measured.is_cuda:
            self._copy = measured.to("cpu", non_blocking=True)
            self._arrived = torch.cuda.current_stream(measured.device).record_event()

    @property
    def at_hand(self) -> bool:
        return self._read is not None

    @property
    def _sums(self) -> list[float]:
        if self._read is None:
            if self._arrived is not None and not self._arrived.query():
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
        return self.skipped if self.at_hand else ~(self.measured[LARGEST] * self.unscale <= FLOAT32_MAX)


def _unless(skipped: Tensor | bool, value: Tensor | float, otherwise: float) -> Tensor | float:
    """A number where that needs no wait, and else a tensor on the device."""
    if isinstance(skipped, Tensor):
        return torch.where(skipped, otherwise, value)
    return otherwise if skipped else value.item() if isinstance(value, Tensor) and value.is_cpu else value


class Judge:
    def __init__(self, ledger: Gradients, ranks: Ranks, all_parameters: Callable[[], list[Tensor]]) -> None:
        self.ledger, self._ranks, self._all_parameters = ledger, ranks, all_parameters

    def verdict(self, params: list[Tensor], doomed: bool, planned: Total | None = None) -> Verdict:
        """The same on every rank. Nothing is changed. `planned` may have pass one's total more cheaply."""
        overflows = self.ledger.overflows
        total = None if planned is None or overflows or self._ranks.sharded else planned()
        if total is None:
            total = (sums := gradients.rescale(params, 1.0, self.ledger.by_size))[0]
        if doomed:
            total[LARGEST] = math.inf
        elif overflows:
            total[LARGEST].masked_fill_(overflows.any_left(params, sums), math.inf)
        if self._ranks.sharded:
            total = self._ranks.over_shards(params, sums)
        elif self._ranks.size > 1 and not self._ranks.same_gradients:
            total[LARGEST] = self._ranks.largest(total[LARGEST : LARGEST + 1])[0]
        return Verdict(total, 1.0 / self.ledger.carried)

    def make_true(self, params: list[Tensor], verdict: Verdict, clip: Clip) -> None:
        """Unscale and clip in place. Gradients that are not finite stay unclipped, so that they stay so."""
        held = gradients.holders(params)
        self.unscale_all_but(held)
        skipped = verdict.skipped_without_waiting()
        clipping = Control(verdict.measured, verdict.unscale, clip.max_norm).clipping()
        factor = verdict.unscale * (_unless(skipped, clipping, 1.0) if clip.max_norm else 1.0)
        if isinstance(factor, Tensor) or factor != 1.0:
            gradients.rescale(held, factor)
        if clip.max_value:
            limit = _unless(skipped, clip.max_value, math.inf)
            for p in held:
                own: Any = limit.to(p.device) if isinstance(limit, Tensor) else limit
                gradients.values(p).detach().clamp_(-own, own)

    def unscale_all_but(self, params: list[Tensor]) -> None:
        """For a caller that unscales `params` itself."""
        if self.ledger.carried != 1.0:
            known = set(map(id, params))
            others = gradients.holders([p for p in self._all_parameters() if id(p) not in known])
            gradients.rescale(others, 1.0 / self.ledger.carried)
            self.ledger.carried = 1.0
