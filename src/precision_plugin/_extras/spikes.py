"""Finds steps whose gradient norm is finite, but far above the recent ones."""

import logging
import math
import statistics
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._autocast.models import Models
from precision_plugin._core.grads import rescale
from precision_plugin._core.ranks import Ranks
from precision_plugin._core.stats import GradStats, Spike
from precision_plugin._kernels.backend import LARGEST, SQUARES
from precision_plugin.optim._stepping import parameters

_WARM_UP, _WINDOW = 20, 64  # the number of norms that are needed before any is judged, and the number that are kept
_PATIENCE = 8  # this many spikes are no accident, but a lasting rise of the norm, or a second kind of batch
_MEMORY = 256  # after this many steps without a high norm, the earlier high norms are forgotten
_LEAST_DEVIATION = 0.1  # without this floor, a run whose norm hardly varies would skip at the slightest rise
Squares = Callable[[list[Tensor]], list[float]]  # returns the squared norm of each parameter's gradient


def _squares(params: list[Tensor]) -> list[float]:
    return rescale(params, 1.0)[1:, SQUARES].tolist()


def _stands_out(value: float, among: list[float], deviations: float) -> bool:
    mean = statistics.fmean(among)
    deviation = math.sqrt(statistics.fmean([(one - mean) ** 2 for one in among]))
    return value > mean + deviations * max(deviation, _LEAST_DEVIATION)


@dataclass
class Norms:
    """The logarithms of one optimizer's recent gradient norms.

    Norms vary by factors, so on a linear scale even a healthy run would have outliers.
    """

    recent: list[float] = field(default_factory=list)  # the norms that were not high
    # the high norms, whose steps are skipped until such norms are common
    refused: list[float] = field(default_factory=list)
    calm: int = 0  # the number of steps since the last high norm

    def is_high(self, value: float, deviations: float) -> bool:
        return len(self.recent) >= _WARM_UP and _stands_out(value, self.recent, deviations)

    def is_spike(self, value: float, deviations: float) -> bool:
        is_common = len(self.refused) >= _PATIENCE and not _stands_out(value, self.refused, deviations)
        return self.is_high(value, deviations) and not is_common

    def add(self, value: float, deviations: float) -> None:
        if self.is_high(value, deviations):
            self.refused, self.calm = [*self.refused, value][-_WINDOW:], 0
        else:
            self.recent, self.calm = [*self.recent, value][-_WINDOW:], self.calm + 1
            self.refused = self.refused if self.calm < _MEMORY else []


class Spikes:
    def __init__(self, deviations: float, ranks: Ranks, models: Models) -> None:
        self.norms: list[Norms] = []  # by optimizer, in the order in which they were added
        self._deviations, self._ranks, self._models = deviations, ranks, models
        self._places: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def watch(self, optimizer: Optimizer) -> None:
        if optimizer not in self._places:
            self._places[optimizer] = max(self._places.values(), default=-1) + 1

    def forget_optimizers(self) -> None:
        self._places.clear()

    def _look(self, optimizer: Optimizer, stats: GradStats, same_on_all_ranks: bool) -> tuple[Norms, float] | None:
        """Return the optimizer's history and the logarithm of this step's norm. This waits for the device.

        Return None if the norm is zero or not finite. If the ranks' norms may differ, all ranks use the largest.
        """
        if stats.found_inf:
            return None
        norm = stats.norm if same_on_all_ranks or self._ranks.sharded else -self._ranks.smallest(-stats.norm)
        self.watch(optimizer)
        self.norms += [Norms() for _ in range(len(self.norms), self._places[optimizer] + 1)]
        return (self.norms[self._places[optimizer]], math.log(norm)) if norm else None

    def would_skip(self, optimizer: Optimizer, stats: GradStats) -> bool:
        found = self._look(optimizer, stats, same_on_all_ranks=False)
        return found is not None and found[0].is_spike(found[1], self._deviations)

    def checked(
        self, optimizer: Optimizer, stats: GradStats, same_on_all_ranks: bool, squares: Squares = _squares
    ) -> GradStats:
        """Take note of a step's norm, and return stats that skip the step if it is a spike."""
        if (found := self._look(optimizer, stats, same_on_all_ranks)) is None:
            return stats
        (norms, value), usual = found, found[0].recent
        is_spike = norms.is_spike(value, self._deviations)
        norms.add(value, self._deviations)
        if not is_spike:
            return stats
        spike = Spike(math.exp(value), math.exp(statistics.fmean(usual)), self._main_module(optimizer, squares))
        if self._ranks.is_first:
            logging.getLogger("precision_plugin").warning("precision-plugin skipped a spike: %s.", spike)
        measured = stats.measured.clone()
        measured[LARGEST] = math.inf
        return GradStats(measured, stats.unscale, spike)

    def _main_module(self, optimizer: Optimizer, squares: Squares) -> str:
        names = {id(p): name for root in self._models for name, p in root.named_parameters()}
        params, shares = parameters(optimizer), defaultdict[str, float](float)
        for index, (p, own) in enumerate(zip(params, squares(params), strict=True)):
            name = names.get(id(p), f"parameter {index}")
            shares[name.rpartition(".")[0] or name] += own
        return max(shares, key=shares.__getitem__)
