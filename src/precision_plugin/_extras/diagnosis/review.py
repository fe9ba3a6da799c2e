"""Decides when skipped steps call for a probe, a warning, or the end of the run."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin._autocast.models import Models
from precision_plugin._core.scales import LossId
from precision_plugin._extras.diagnosis.findings import Cause, Finding
from precision_plugin._extras.diagnosis.probe import Probe
from precision_plugin._policy import Policy

# The first probe runs after this many skips in a row. It is repeated each time that the number has doubled.
FIRST_PROBE = 3


class Diagnosis:
    def __init__(self, policy: Policy, models: Models) -> None:
        self._probe: Probe | None = None
        self.is_watching = False  # whether a probe is active
        self._policy, self._models = policy, models
        self._due = FIRST_PROBE
        self._armed_at = 0
        self._patience = 0
        self._report: tuple[Finding, str] | None = None
        self._warned: set[tuple[object, ...]] = set()

    @contextmanager
    def forward(self, model: nn.Module | None, inputs: Any) -> Iterator[Callable[[Any], None]]:
        """Watch a training step, or one model's forward, if a probe is due."""
        probe = self._probe
        if probe is None or probe.active or (model is not None and model not in self._models):
            yield lambda output: None
            return

        def show(output: Any) -> None:
            probe.tag(output)
            probe.latest = probe.origin(output)  # in a plain loop, the probe does not see the loss being computed

        probe.tag(inputs)
        with torch.compiler.set_stance("force_eager") if model is None else nullcontext(), probe.observing(model):
            yield show

    def blame(self, tensors: list[Tensor], found: list[Finding]) -> None:
        """Attach a backward's finding to the tensors that it produced, so that a loss made from them inherits it."""
        if found and self._probe is not None:
            self._probe.blame(tensors, found[0])

    @contextmanager
    def backward(self, losses: list[Tensor], loss_id: LossId, scale: float) -> Iterator[list[Finding]]:
        """Watch a backward if a probe is due. The yielded list holds the findings once the backward has ended."""
        found: list[Finding] = []
        if (probe := self._probe) is None:
            yield found
            return
        with probe.pausing():
            bad = next((loss for loss in losses if not loss.isfinite().all()), None)
            if bad is not None:
                worst = bad.detach().abs().max().item()
                unseen = Finding(None, "forward", "the loss function", f"the loss is {worst}", Cause.LOSS)
                found.append(probe.origin(bad) or probe.latest or unseen)
        lowest = self._policy.min_scale if self._policy.moving_scale else scale
        with probe.backward(losses, scale, lowest, found):
            yield found
        if found and not (self._report and self._report[0].certain):
            self._report = found[0], found[0].describe(loss_id, scale)

    def review(self, streak: int, agree: Callable[[str | None], str | None]) -> None:
        """At the end of a batch, start or stop a probe, warn, or end the run.

        `streak` is the number of skipped steps in a row. `agree` takes this rank's report, and returns another rank's
        report if this rank has none.
        """
        limit = self._policy.max_consecutive_skips
        if streak == 0:
            self._rest()
            return
        if limit is not None and streak >= limit:
            report = agree(self._report[1] if self._report else None) or self._no_finding()
            self._rest()
            raise FloatingPointError(
                f"Training stopped after {streak} skipped steps in a row (max_consecutive_skips={limit}). "
                f"The weights are those of the last good step. {report}"
            )
        # The probe stays on until the optimizer that skips has stepped again, but only for a limited number of batches.
        self._patience -= 1
        if self._probe is not None and (streak != self._armed_at or self._patience == 0):
            self._probe = None
            self._warn(streak)
        last_chance = streak + 1 == limit and streak != self._armed_at
        if self._policy.diagnose and self._probe is None and (streak >= self._due or last_chance):
            self._patience = 32
            self._probe, self._armed_at, self._due = Probe(list(self._models)), streak, 2 * streak
        self.is_watching = self._probe is not None

    def _rest(self) -> None:
        self._probe, self._report, self._due, self._armed_at = None, None, FIRST_PROBE, 0
        self.is_watching = False

    def _warn(self, streak: int) -> None:
        if self._report is not None and self._report[0].certain:
            finding, text = self._report
            key = (finding.module, finding.phase)
            if key not in self._warned:
                self._warned.add(key)
                warnings.warn(f"precision-plugin skipped {streak} steps in a row. {text}", RuntimeWarning, stacklevel=2)

    def _no_finding(self) -> str:
        if not self._policy.diagnose or self._policy.max_consecutive_skips == 1:
            return "To learn why, run with diagnose=True and max_consecutive_skips above 1."
        return "The last forward and backward were finite, so check any code that changes the gradients."
