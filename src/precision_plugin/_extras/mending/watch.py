"""Decides from the skipped steps in which batches the calls of a model are checked. All ranks decide alike.

A check makes the host wait for the device, so a healthy run has none. Time is counted in batches that have stepped.
"""

import math
from collections import deque

from precision_plugin._core.batch import Batch
from precision_plugin._core.history import LAG, History
from precision_plugin._core.ranks import Ranks

_LEAST = 200  # a loss that is not finite begins a watch of at least this many batches
_GAPS = 10  # a watch lasts this many times as long as the time between the last two skips
_CLOSE = 100  # a loss scale that only probes its limit overflows less often than once in this many batches


class Watch:
    def __init__(self, history: History, ranks: Ranks) -> None:
        self._history, self._ranks = history, ranks
        self._ended: deque[Batch] = deque()
        self._now = 0
        self.rest()

    def rest(self) -> None:
        self._until = self._deep_until = self._eager_until = 0.0
        self._bad_loss_at = self._bad_gradient_at = -math.inf
        self._eager_was_vain, self._in_a_row = False, 0

    @property
    def is_on(self) -> bool:
        return self._now < max(self._until, self._deep_until)

    @property
    def is_deep(self) -> bool:
        """Whether the tensors that a call has saved for backward are checked too."""
        return self._now < self._deep_until

    @property
    def is_eager(self) -> bool:
        """Whether a compiled training step is to run eagerly, because a call inside a graph cannot be checked."""
        return self._now < self._eager_until

    def note(self, batch: Batch) -> None:
        """Take in a batch that has ended. Its results are read no earlier than the history reads them anyway."""
        self._ended.append(batch)
        moving = self._history.scales.policy.moving_scale
        is_on_cpu = bool(batch.steps) and all([stats.measured.is_cpu for _, stats in batch.steps])
        is_free = is_on_cpu or (moving and self._ranks.size > 1)
        while len(self._ended) > (lag := 0 if is_free or self.is_on else 1 if moving else LAG):
            if not lag:
                self._history.read()
            self._review(self._ended.popleft(), moving)

    def _review(self, batch: Batch, moving: bool) -> None:
        was_eager, was_on = self.is_eager, self.is_on
        self._now += bool(batch.steps)
        # Under a fixed scale, the run does not record whether a loss was finite.
        is_unknown = not moving and any([stats.found_inf and stats.spike is None for _, stats in batch.steps])
        if batch.lowers_scale or is_unknown:
            gap, self._bad_gradient_at = max(self._now - self._bad_gradient_at, 1), self._now
            self._deep_until = self._now + _GAPS * gap if gap <= _CLOSE else self._deep_until
        if batch.has_bad_loss or is_unknown:
            gap, self._bad_loss_at = max(self._now - self._bad_loss_at, 1), self._now
            self._until = self._now + (_LEAST if gap == math.inf else max(_LEAST, _GAPS * gap))
            self._in_a_row = self._in_a_row + 1 if gap == 1 else 1
            # Eager code is slow. Once it has been in vain, it runs only at the start of a streak of skips.
            if was_eager:
                self._eager_until, self._eager_was_vain = 0, True
            elif was_on and gap < math.inf and (not self._eager_was_vain or self._in_a_row == 2):
                self._eager_until = self._now + _GAPS * gap

    def note_cure(self) -> None:
        """Go on watching for a while, since other modules may overflow too, but let compiled code run again."""
        self.rest()
        self._until = self._now + _LEAST
