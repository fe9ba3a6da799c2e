"""Finds steps whose gradient norm is finite, but far above the recent ones."""

import logging
import math
import statistics
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn
from torch.optim import Optimizer

from precision_plugin._core.distributed import Ranks
from precision_plugin._core.grad_stats import GradStats, Spike
from precision_plugin._core.grads import rescale
from precision_plugin._core.step import optimizers
from precision_plugin._kernels.backend import LARGEST, SQUARES

_WARM_UP, _WINDOW = 20, 64  # in steps
_PATIENCE = 8  # so many spikes in a row are a lasting rise
_LEAST_DEVIATION = 0.1  # or a run whose norm hardly varies would skip at the slightest rise


@dataclass
class Norms:
    """One optimizer's, as logarithms. Norms vary by factors, so on a linear scale a healthy run has outliers."""

    recent: list[float] = field(default_factory=list)
    refused: list[float] = field(default_factory=list)  # in a row

    def is_spike(self, value: float, deviations: float) -> bool:
        if len(self.recent) < _WARM_UP:
            return False
        mean = statistics.fmean(self.recent)
        deviation = math.sqrt(statistics.fmean([(one - mean) ** 2 for one in self.recent]))
        return value > mean + deviations * max(deviation, _LEAST_DEVIATION)

    def add(self, value: float, is_spike: bool) -> None:
        self.refused = [*self.refused, value] if is_spike else []
        if len(self.refused) == _PATIENCE:
            self.recent, self.refused = self.refused, []  # the warm-up begins anew, at that level
        elif not is_spike:
            self.recent = [*self.recent, value][-_WINDOW:]


class Spikes:
    def __init__(self, deviations: float | None, ranks: Ranks, roots: Callable[[], list[nn.Module]]) -> None:
        self.norms: list[Norms] = []  # by optimizer, in the order in which they were added
        self._deviations, self._ranks, self._roots = deviations, ranks, roots
        self._places: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def watch(self, optimizer: Optimizer) -> None:
        if optimizer not in self._places and self._deviations is not None:
            self._places[optimizer] = max(self._places.values(), default=-1) + 1

    def _look(self, optimizer: Optimizer, stats: GradStats, same_on_all_ranks: bool) -> tuple[Norms, float] | None:
        """This waits for the device."""
        if self._deviations is None or stats.found_inf:
            return None
        norm = stats.norm if same_on_all_ranks or self._ranks.sharded else -self._ranks.smallest(-stats.norm)
        self.watch(optimizer)
        self.norms += [Norms() for _ in range(len(self.norms), self._places[optimizer] + 1)]
        return (self.norms[self._places[optimizer]], math.log(norm)) if norm else None

    def would_skip(self, optimizer: Optimizer, stats: GradStats) -> bool:
        found = self._look(optimizer, stats, same_on_all_ranks=False)
        return found is not None and found[0].is_spike(found[1], self._deviations or 0.0)

    def checked(self, optimizer: Optimizer, stats: GradStats, same_on_all_ranks: bool) -> GradStats:
        """Take note of a step's norm, and return stats that skip the step if it is a spike."""
        if (found := self._look(optimizer, stats, same_on_all_ranks)) is None:
            return stats
        (norms, value), usual = found, found[0].recent
        norms.add(value, is_spike := norms.is_spike(value, self._deviations or 0.0))
        if not is_spike:
            return stats
        spike = Spike(math.exp(value), math.exp(statistics.fmean(usual)), self._main_module(optimizer))
        if self._ranks.is_first:
            logging.getLogger("precision_plugin").warning("precision-plugin skipped a spike: %s.", spike)
        measured = stats.measured.clone()
        measured[LARGEST] = math.inf
        return GradStats(measured, stats.unscale, spike)

    def _main_module(self, optimizer: Optimizer) -> str:
        names = {id(p): name for root in self._roots() for name, p in root.named_parameters()}
        params, shares = optimizers.parameters(optimizer), defaultdict[str, float](float)
        for index, (p, squares) in enumerate(zip(params, rescale(params, 1.0)[1:, SQUARES].tolist(), strict=True)):
            name = names.get(id(p), f"parameter {index}")
            shares[name.rpartition(".")[0] or name] += squares
        return max(shares, key=shares.__getitem__)
