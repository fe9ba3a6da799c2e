"""One training run's mixed precision. Front ends translate their host's calls into these."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin import _kernels
from precision_plugin._core import checkpoint
from precision_plugin._core import grads as gradients
from precision_plugin._core.diagnosis.review import Diagnosis
from precision_plugin._core.distributed import Ranks
from precision_plugin._core.judge import Clip, Judge, Verdict
from precision_plugin._core.loss_scale import LossId, Scales
from precision_plugin._core.model.fitting import Models
from precision_plugin._core.model.regions import autocast_disabled, drop_casts
from precision_plugin._core.model.statistics import Statistics
from precision_plugin._core.policy import Policy
from precision_plugin._core.step import optimizers
from precision_plugin._core.step.batch import Batch
from precision_plugin._core.step.stepper import Record, Stepper
from precision_plugin._kernels.backend import LARGEST
from precision_plugin._kernels.formats import HALF

# How many batches the host may run ahead of the last verdict that it has read, while no scale depends on it.
# The third skip in a row is then still noticed when it happens.
LAG = 2


def _float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


class Engine:
    """Holds models and optimizers weakly.

    With `steps_end_batches`, for hosts that know no batches, each step calls `end_batch`.
    """

    def __init__(self, policy: Policy, steps_end_batches: bool = False) -> None:
        self.policy = policy
        self.models = Models(policy)
        self.ranks = Ranks()
        self.diagnosis = Diagnosis(policy, lambda: self.models.roots)
        self._scales = Scales(policy)
        self._ledger = gradients.Gradients(by_size=policy.loss_scale == "adaptive")
        self._judge = Judge(self._ledger, self.ranks, self.parameters)
        self.stepper = Stepper(policy, self._judge, self._on_step)
        self.backward_overflowed: Tensor | bool = False  # the last one that revealed its gradients, on this rank
        self._steps_end_batches = steps_end_batches
        self._batch = Batch()
        self._unread: deque[Batch] = deque()  # their verdicts may still be on their way from the device
        self._recent: deque[Batch] = deque(maxlen=LAG + 1)
        self._watchful = False  # a streak of skips has been noticed, by all ranks after the same batch
        self._statistics = Statistics()
        self._begun = False
        self._model_parameters: list[Tensor] = []
        self._skipped_steps = 0
        self._streak = 0  # the longest of any optimizer

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.policy, self._steps_end_batches, self.state_dict())

    @property
    def scales(self) -> Scales:
        self._settle()
        return self._scales

    @property
    def skipped_steps(self) -> int:
        self._settle()
        return self._skipped_steps + self._batch.skipped

    def parameters(self, *more: Tensor) -> list[Tensor]:
        found = [*(self._model_parameters or self.models.parameters()), *more]
        for optimizer in self.stepper.records:
            found += optimizers.parameters(optimizer)
        return list(dict(zip(map(id, found), found, strict=True)).values())

    @property
    def has_stepped(self) -> bool:
        return bool(self._batch.steps)

    def begin_batch(self) -> None:
        """Before a training forward. Further calls before `end_batch` do nothing."""
        if not self._begun and not self.policy.passthrough:
            modules, params = self.models.refresh()
            self._statistics.save(modules)
            self._begun = True
            if not self._steps_end_batches:  # there a batch may never end, and the model must stay collectable
                self._model_parameters = params

    @contextmanager
    def backward(
        self, loss: Tensor, loss_id: LossId, reveal: bool, inputs: Any = None, shown: bool = True
    ) -> Iterator[Tensor]:
        """Yield the loss to call backward on, in float32 if it is scaled or `shown` to user code.

        With `reveal`, gradients are true on exit and this backward alone moves its scale.
        Without, they stay scaled for the step, whose verdict moves it.
        """
        self._settle(wait=self.policy.moving_scale)
        scale = self._scales.use(loss_id)
        if self.policy.passthrough:
            yield loss
            return
        self.stepper.abandon()
        with self.diagnosis.backward([loss], loss_id, scale), autocast_disabled():
            drop_casts()
            params = self._reached_by(loss, inputs) if reveal else self.parameters()
            if self.policy.moving_scale:
                self._batch.keep(loss_id, [loss])
            if not reveal:
                self._batch.judged_by_step = loss_id
            # Without a scale to move, an earlier overflow is worth a look only where there has been one.
            alone = reveal and bool(self.policy.moving_scale or self._streak or self._ledger.overflows.certain)
            if shown or scale != 1.0:
                loss = _float32(loss)
            try:
                with self._ledger.backward(params, scale, alone, self.ranks.syncs()):
                    yield loss * scale if scale != 1.0 else loss
            finally:
                if reveal:
                    self.backward_overflowed, largest = self.reveal(params)
                    self._batch.note(loss_id, self.backward_overflowed, largest)

    def _reached_by(self, loss: Tensor, inputs: Any) -> list[Tensor]:
        """All that this backward may give a gradient. Other gradients, if true, can stay as they are."""
        if self.policy.loss_scale is None and not (self.policy.half_weights or self._steps_end_batches):
            return self.parameters()  # none needs a change, and a Trainer has shown all that it will step
        inputs = _as_list(inputs)
        found, complete = gradients.leaves(loss)
        if complete and not inputs and self._ledger.carried == 1.0:
            return found
        return self.parameters(*found, *inputs)

    def reveal(self, params: list[Tensor] | None = None) -> tuple[Tensor | bool, float]:
        """Make all gradients true, for user code to see."""
        widen = self.policy.master_weights or self.policy.loss_scale is not None
        return self._ledger.reveal(self.parameters() if params is None else params, widen)

    def clip(self, optimizer: Optimizer, clip: Clip) -> Verdict:
        """Clip now. The verdict holds the norm from before."""
        params = optimizers.parameters(optimizer)
        verdict = self._judge.verdict(params, doomed=False)
        self._judge.make_true(params, verdict, clip)
        return verdict

    def overflowed(self, optimizer: Optimizer) -> bool:
        """Whether a backward on this rank has left a non-finite gradient for the optimizer."""
        return bool(self._ledger.overflowed(optimizers.parameters(optimizer)))

    def grad(self, outputs: Any, inputs: Any, loss_id: LossId, training: bool, **kwargs: Any) -> Any:
        """`torch.autograd.grad` under a scale. After an overflow every value is NaN, so no clamp hides it."""
        scale = self.scales.use(loss_id) if training else self.scales.get(loss_id)
        if self.policy.passthrough:
            return torch.autograd.grad(outputs, inputs, **kwargs)
        outputs = _as_list(outputs)
        if not training:  # there is no step to skip, so search for a scale here
            kwargs["retain_graph"] = True
        with self.diagnosis.backward(outputs, loss_id, scale) as found, autocast_disabled():
            while True:
                scaled = torch.autograd.grad([_float32(out) * scale for out in outputs], inputs, **kwargs)
                present = [
                    g.detach().coalesce().values() if g.is_sparse else g.detach()
                    for g in _as_list(scaled)
                    if g is not None
                ]
                largest = float(_kernels.measure(present, peaks=self._ledger.by_size)[0, LARGEST]) / scale
                if training or largest < math.inf or scale <= self.policy.min_scale:
                    break
                scale /= 4
            factor = 1.0 / scale if largest < math.inf else math.nan
            results = [None if g is None else _float32(g) * factor for g in _as_list(scaled)]
        if training:
            self._batch.keep(loss_id, outputs)
            self._batch.note(loss_id, largest == math.inf, largest)
        if found and self.diagnosis.probe is not None:
            self.diagnosis.probe.blame([g for g in results if g is not None], found[0])
        return dict(zip(scaled, results, strict=True)) if isinstance(scaled, dict) else tuple(results)

    def doom_together(self, together: Sequence[Optimizer]) -> None:
        """If one of these would skip its next step, all will."""
        if not self.policy.passthrough and any([self.stepper.verdict(one).skipped for one in together]):
            for optimizer in together:
                self.stepper.watch(optimizer).doomed = True

    def step_was_skipped(self, optimizer: Optimizer) -> bool:
        return optimizer in self.stepper.last and self.stepper.last[optimizer].skipped

    def _on_step(self, record: Record, verdict: Verdict) -> None:
        self._batch.steps.append((record, verdict))
        self.stepper.doom_all |= self.policy.skip_together and verdict.skipped
        if self._steps_end_batches:
            self.end_batch()

    def end_batch(self) -> None:
        """Move the scales, and raise if too many steps have been skipped."""
        self._settle(wait=self.policy.moving_scale)
        batch, self._batch = self._batch, Batch()
        self._unread.append(batch)
        self._recent.append(batch)
        self.stepper.doom_all = False
        if self._statistics:
            self._statistics.restore_if(batch.bad())
        self._begun, self._model_parameters = False, []
        if self._must_read_now():
            self._settle()
            self._watchful = self._streak > 0
        self.diagnosis.review(self._streak if self._watchful else 0, self.ranks.first_text)

    def _must_read_now(self) -> bool:
        """All ranks answer alike, whatever each has been asked meanwhile, since collectives follow from it."""
        return (
            self._watchful
            or (self.ranks.size > 1 and self.policy.moving_scale)
            or (self.policy.max_consecutive_skips or math.inf) <= LAG + 1
            or (len(self._recent) > LAG and self._recent[0].skipped > 0)
        )

    def _settle(self, wait: bool = True) -> None:
        """Learn from the batches that have ended; without `wait`, only from those that are old or at hand."""
        while self._unread and (wait or len(self._unread) > LAG or self._unread[0].at_hand):
            batch = self._unread.popleft()
            batch.teach(self._scales, self.ranks)
            self._skipped_steps += (skipped := batch.skipped)
            for record, verdict in batch.steps:
                record.streak = record.streak + 1 if verdict.skipped else 0
            if self._streak or skipped:
                self._streak = max((record.streak for record in self.stepper.records.values()), default=0)

    def release(self) -> None:
        """Give models and optimizers back, with true gradients, unrounded weights and no hooks."""
        self._settle()
        self.stepper.abandon()
        with torch.inference_mode(False):
            self._judge.unscale_all_but([])
        for optimizer in list(self.stepper.records):
            self.stepper.forget(optimizer)
        self.models.release()

    def successor(self, policy: Policy) -> "Engine":
        """An engine with this one's scales and count, but with no model and no run under way."""
        engine = _rebuild(policy, self._steps_end_batches, self.state_dict())
        engine.stepper.last = self.stepper.last
        return engine

    def state_dict(self) -> dict[str, Any]:
        return checkpoint.dump(self.scales, self.skipped_steps)

    def load_state_dict(self, state: Any, path: str) -> None:
        saved = checkpoint.parse(state, path)
        self.scales.load(checkpoint.usable(saved.scales, self.policy.init_scale))
        self._skipped_steps, self._batch, self._begun = saved.skipped_steps, Batch(), False
        self._streak, self._watchful = 0, False
        self._recent.clear()
        self._statistics.discard()
        for record in self.stepper.records.values():
            record.streak = 0


def _rebuild(policy: Policy, steps_end_batches: bool, state: dict[str, Any]) -> Engine:
    engine = Engine(policy, steps_end_batches)
    engine.load_state_dict(state, "state")
    return engine
