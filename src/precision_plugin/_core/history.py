"""Follows the batches of a run, to update the loss scales and to count the skipped steps.

Reading a batch's results makes the host wait for the device, so they are read as late as possible.
"""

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

# How many batches the host may run ahead of the last one whose results it has read, if no scale depends on them.
# With this lag, the third skip in a row is still noticed in the batch in which it happens.
LAG = 2
_CAUSES = {
    "spike": "were spikes. Look for bad batches, or raise skip_spikes.",
    "scale": "had a finite loss, but overflowed under the loss scale. Lower init_scale or max_scale, or raise "
    "growth_interval.",
    "fixed scale": "overflowed under the fixed loss_scale. If their loss was finite, lower that scale, or drop the "
    "argument to have one found.",
    "batch": "were not finite, whatever the loss scale. Look for bad batches.",
}


def _warn_of_many_skips(counts: Counter[str]) -> None:
    if 10 * counts["skips"] > counts["steps"] and sys.exc_info()[0] is None:  # no warning if an error is raised
        causes = " ".join(f"{counts[cause]} of them {text}" for cause, text in _CAUSES.items() if counts[cause])
        warnings.warn(
            f"precision-plugin skipped {counts['skips']} of {counts['steps']} optimizer steps in this run. {causes} "
            "PrecisionReport shows when they came.",
            RuntimeWarning,
            stacklevel=2,
        )


class History:
    def __init__(self, scales: Scales, own_scales: Scales, ranks: Ranks) -> None:
        self.batch = Batch()
        self.streak = 0  # the longest current run of skipped steps of any optimizer, in the batches read so far
        self.scales, self._ranks = scales, ranks
        self.own_scales = own_scales  # for the backwards that user code starts, which each rank runs alone
        self._skipped_before = 0  # the steps skipped before this run, as a checkpoint gave them
        self._unread: deque[Batch] = deque()  # ended batches, whose results may still be on the device
        self._recent: deque[Batch] = deque(maxlen=LAG + 1)
        # Whether a streak of skips has been noticed. All ranks set this after the same batch, and from then on read
        # each batch as soon as it ends.
        self._watchful = False
        self._streaks: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._counts: Counter[str] = Counter()
        self._warn = functools.partial(_warn_of_many_skips, self._counts)

    def start_from(self, scales: dict[LossId, ScaleState], own: dict[LossId, ScaleState], skipped_steps: int) -> None:
        """Discard everything that has happened so far, and continue from saved scales and a saved count of skips."""
        self.conclude(warn=False)
        self.scales.load(scales)
        History.__init__(self, self.scales, self.own_scales, self._ranks)
        self.own_scales.load(own)
        self._skipped_before = skipped_steps

    def conclude(self, warn: bool) -> None:
        """Cancel the warning about many skipped steps that is due at exit. With `warn`, give that warning now."""
        atexit.unregister(self._warn)
        if warn:
            self._warn()

    def skips(self) -> int:
        """Return the total number of skipped steps. This waits for the device."""
        self.read()
        return self._skipped_before + self._counts["skips"] + self.batch.skips

    def note_step(self, optimizer: Optimizer, stats: GradStats) -> None:
        """Record a step of the current batch.

        If an optimizer steps again within one batch and overflows, the scale is lowered at once, so that its further
        steps need not wait for the end of the batch.
        """
        self._counts["steps"] += 1
        is_repeated = id(optimizer) in self.batch.stepped
        self.batch.stepped.add(id(optimizer))
        self.batch.steps.append((weakref.ref(optimizer), stats))
        if self.scales.policy.moving_scale and is_repeated and stats.found_inf:
            self.read()
            self.batch.update(self.scales, self._ranks, only_overflows=True)

    def end_batch(self) -> int:
        """End the current batch, and return the number of skips in a row, as far as all ranks know of them."""
        if is_capturing():  # a captured batch has not run, and the host will not see the graph's replays
            self._counts["steps"] -= len(self.batch.steps)
            self.batch = Batch()
            return 0
        policy = self.scales.policy
        self.read(wait=policy.moving_scale)
        self._unread.append(self.batch)
        self._recent.append(self.batch)
        self.batch = Batch()
        # All ranks must decide alike here, since the result leads to collective calls. So the decision must not depend
        # on what a rank happens to have read early, as when user code has asked it for the scale.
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
        """Apply the results of the batches that have ended to the scales and the counts.

        Without `wait`, stop at the first batch that is among the last LAG and whose results are still on the device.
        """
        while self._unread and not is_capturing():
            if not (wait or len(self._unread) > LAG or all([stats.on_host for _, stats in self._unread[0].steps])):
                return
            batch = self._unread.popleft()
            if batch.losses:
                batch.update(self.scales, self._ranks)
            if (skips := batch.skips) and not self._counts["skips"]:
                atexit.register(self._warn)  # in a plain loop, nothing else tells us that the run has ended
            self._counts["skips"] += skips
            if skips:
                self._counts.update(self._cause(batch, stats) for _, stats in batch.steps if stats.found_inf)
            if self.streak or skips:
                for ref, stats in batch.steps:
                    if (optimizer := ref()) is not None and stats.spike is None:
                        self._streaks[optimizer] = self._streaks.get(optimizer, 0) + 1 if stats.found_inf else 0
                self.streak = max(self._streaks.values(), default=0)

    def _cause(self, batch: Batch, skipped: GradStats) -> str:
        """Return a key of `_CAUSES`. Under a fixed scale, the run does not record whether a loss was finite."""
        policy = self.scales.policy
        if skipped.spike is not None:
            return "spike"
        if policy.moving_scale:
            return "scale" if batch.lowers_scale else "batch"
        return "fixed scale" if policy.is_scaled else "batch"
