"""Follows the batches of a run: it moves the scales and counts the skips, as late as that may be done."""

import atexit
import functools
import math
import sys
import warnings
import weakref
from collections import Counter, deque

from torch.optim import Optimizer

from precision_plugin._core.batch import Batch
from precision_plugin._core.ranks import Ranks
from precision_plugin._core.scales import LossId, Scales, ScaleState
from precision_plugin._core.stats import GradStats
from precision_plugin._hardware import is_capturing

# How many batches the host may run ahead of the last one that it has read, while no scale depends on it.
# The third skip in a row is then still noticed when it happens.
LAG = 2


def _warn_of_many_skips(counts: Counter[str]) -> None:
    if 10 * counts["skips"] > counts["steps"] and sys.exc_info()[0] is None:  # an error says more
        warnings.warn(
            f"precision-plugin skipped {counts['skips']} of {counts['steps']} optimizer steps in this run, because "
            "their gradients were not finite, or spikes. Look for bad batches; PrecisionReport shows when they came.",
            RuntimeWarning,
            stacklevel=2,
        )


class History:
    def __init__(self, scales: Scales, own_scales: Scales, ranks: Ranks) -> None:
        self.batch = Batch()
        self.streak = 0  # the most skips in a row of any optimizer, as far as they have been read
        self.scales, self._ranks = scales, ranks
        self.own_scales = own_scales  # of the backwards that this rank runs alone
        self._skipped_before = 0  # this run
        self._unread: deque[Batch] = deque()  # their sums may still be on their way from the device
        self._recent: deque[Batch] = deque(maxlen=LAG + 1)
        self._watchful = False  # a streak has been noticed, by all ranks after the same batch
        self._streaks: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._counts: Counter[str] = Counter()
        self._warn = functools.partial(_warn_of_many_skips, self._counts)

    def start_from(self, scales: dict[LossId, ScaleState], own: dict[LossId, ScaleState], skipped_steps: int) -> None:
        """Saved ones, in the place of all that has happened so far."""
        self.conclude(warn=False)
        self.scales.load(scales)
        History.__init__(self, self.scales, self.own_scales, self._ranks)
        self.own_scales.load(own)
        self._skipped_before = skipped_steps

    def conclude(self, warn: bool) -> None:
        atexit.unregister(self._warn)
        if warn:
            self._warn()

    def skips(self) -> int:
        """This waits for the device."""
        self.read()
        return self._skipped_before + self._counts["skips"] + self.batch.skips

    def note_step(self, optimizer: Optimizer, stats: GradStats) -> None:
        """An optimizer that steps again within a batch need not wait for its end to get a lower scale."""
        self._counts["steps"] += 1
        is_repeated = id(optimizer) in self.batch.stepped
        self.batch.stepped.add(id(optimizer))
        self.batch.steps.append((weakref.ref(optimizer), stats))
        if self.scales.policy.moving_scale and is_repeated and stats.found_inf:
            self.read()
            self.batch.update(self.scales, self._ranks, only_overflows=True)

    def end_batch(self) -> int:
        """Return the streak of skips that all ranks know of."""
        if is_capturing():  # the batch has not run, and its replays will pass the host by
            self._counts["steps"] -= len(self.batch.steps)
            self.batch = Batch()
            return 0
        policy = self.scales.policy
        self.read(wait=policy.moving_scale)
        self._unread.append(self.batch)
        self._recent.append(self.batch)
        self.batch = Batch()
        # All ranks must decide alike, whatever each has been asked meanwhile, since collectives follow from it.
        if (
            self._watchful
            or (self._ranks.size > 1 and policy.moving_scale)
            or (policy.max_consecutive_skips or math.inf) <= LAG + 1
            or (len(self._recent) > LAG and self._recent[0].skips > 0)
        ):
            self.read()
            self._watchful = self.streak > 0
        return self.streak if self._watchful else 0

    def read(self, wait: bool = True) -> None:
        """Take in the batches that have ended; without `wait`, only those that are old or on the host."""
        while self._unread and not is_capturing():
            if not (wait or len(self._unread) > LAG or all([stats.on_host for _, stats in self._unread[0].steps])):
                return
            batch = self._unread.popleft()
            if batch.losses:
                batch.update(self.scales, self._ranks)
            if (skips := batch.skips) and not self._counts["skips"]:
                atexit.register(self._warn)  # a plain loop has no other end that we are told of
            self._counts["skips"] += skips
            if self.streak or skips:
                for ref, stats in batch.steps:
                    if (optimizer := ref()) is not None and stats.spike is None:
                        self._streaks[optimizer] = self._streaks.get(optimizer, 0) + 1 if stats.found_inf else 0
                self.streak = max(self._streaks.values(), default=0)
