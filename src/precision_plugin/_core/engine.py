"""One training run's mixed precision. float32_engine.py describes each call."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin._core import checkpoint, graph, search
from precision_plugin._core.diagnosis.review import Diagnosis
from precision_plugin._core.distributed import Ranks
from precision_plugin._core.float32_engine import Float32Engine
from precision_plugin._core.grad_stats import Clip, Flag, GradStats
from precision_plugin._core.grads import Grads, with_grads
from precision_plugin._core.loss_scale import LossId, Scales
from precision_plugin._core.model import autocast_rules, gradient_sums
from precision_plugin._core.model.dtype_errors import explained
from precision_plugin._core.model.half_weights import drop_masters
from precision_plugin._core.model.regions import autocast_disabled, drop_casts
from precision_plugin._core.model.statistics import Statistics
from precision_plugin._core.policy import Policy
from precision_plugin._core.step import optimizers
from precision_plugin._core.step.history import History
from precision_plugin._core.step.options import Closure, StepOptions, StepResult
from precision_plugin._core.step.spikes import Norms, Spikes
from precision_plugin._core.step.stepper import Stepper
from precision_plugin._kernels.formats import HALF
from precision_plugin._kernels.half_weight import close_all
from precision_plugin._torch_shim import tell_device_thread

Engine = Float32Engine  # for annotations: the mixed one is its subclass


def make_engine(policy: Policy, steps_end_batches: bool = False) -> Engine:
    return (Float32Engine if policy.passthrough else MixedEngine)(policy, steps_end_batches)


def successor(earlier: Engine, policy: Policy) -> Engine:
    """An engine with no model and no run under way."""
    engine = make_engine(policy, earlier.steps_end_batches)
    engine.take_over(earlier)
    return engine


def _rebuild(policy: Policy, steps_end_batches: bool, state: dict[str, Any]) -> Engine:
    """Pickles name this function."""
    engine = make_engine(policy, steps_end_batches)
    engine.load_state_dict(state, "state")
    return engine


def _float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


class MixedEngine(Float32Engine):
    def __init__(self, policy: Policy, steps_end_batches: bool = False) -> None:
        super().__init__(policy, steps_end_batches)
        self._ranks = Ranks()
        self._diagnosis = Diagnosis(policy, lambda: self._models.roots)
        self._grads = Grads(policy, self._ranks, self._parameters)
        self._spikes = Spikes(policy.skip_spikes, self._ranks, lambda: self._models.roots)
        self._stepper = Stepper(policy, self._grads, self._spikes, self)
        self._history = History(self._scales, self._ranks)
        self._statistics = Statistics()
        self._must_skip: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._model_parameters: list[Tensor] | None = None  # a list while a batch is under way

    @contextmanager
    def forward(self, model: nn.Module | None = None, inputs: Any = None) -> Iterator[Callable[[Any], None]]:
        training = model is None or model.training
        if training and self._history.batch.steps:  # a module's own `optimizer_step` has stepped the bare optimizer
            self.end_batch()
        if training and self._model_parameters is None:
            modules, params = self._models.refresh()
            self._statistics.save(modules)
            # Where a batch may never end, the model must stay collectable.
            self._model_parameters = [] if self.steps_end_batches else params
        close_all()
        with ExitStack() as stack:
            if model is None:  # a whole training step, in which a bare `optimizer.step()` may raise
                stack.callback(self._stepper.reset)
            else:
                stack.enter_context(autocast_rules.applied())
            yield stack.enter_context(self._diagnosis.forward(model, inputs))

    @contextmanager
    def backward(
        self,
        loss: Tensor,
        loss_id: LossId = 0,
        *,
        unscale: bool = True,
        inputs: Any = None,
        guarded: Sequence[Optimizer] = (),
    ) -> Iterator[Tensor]:
        self._stepper.reset()
        for optimizer in self.optimizers if self.policy.stochastic_rounding else ():
            drop_masters(optimizers.parameters(optimizer))  # before the gradients need the room
        scale, batch, grads = self._scale_for([loss], loss_id, inputs), self._history.batch, self._grads
        params = self._reached_by(loss, inputs) if unscale else self._parameters()
        if not unscale:
            batch.left_scaled = loss_id
        found_inf: list[Flag] = []

        def note(largest: float) -> None:
            batch.note_largest(loss_id, largest)
            found_inf.append(largest == math.inf)

        def unscale_now() -> None:
            found_inf.append(grads.unscale(params))
            batch.note_found_inf(found_inf[0])

        with self._diagnosis.backward([loss], loss_id, scale), autocast_disabled(), ExitStack() as stack:
            stack.enter_context(self._explained())
            stack.enter_context(autocast_rules.applied())  # for the forwards that it repeats
            drop_casts()
            # Without a scale to move, an earlier overflow is worth a wait only where there has been one.
            if unscale and (self.policy.moving_scale or self._history.streak or grads.has_overflowed):
                stack.enter_context(grads.lone_backward(params, scale, note))
            else:
                if unscale:
                    stack.callback(unscale_now)
                stack.enter_context(grads.backward(params, scale))
            scaled = _float32(loss) * scale if scale != 1.0 else _float32(loss)
            if scaled.requires_grad and not scaled.is_cpu:
                stack.enter_context(scaled.register_hook(tell_device_thread))
            yield scaled
        gradient_sums.forget_uses(params)
        if guarded and found_inf[0] and any(map(self.found_inf, guarded)):
            self._must_skip.update(guarded)

    def step(self, optimizer: Optimizer, closure: Closure | None, options: StepOptions) -> StepResult:
        return self._stepper.step(optimizer, closure, options)

    def end_batch(self) -> None:
        if self._statistics:
            self._statistics.restore_if(self._history.batch.found_inf)
        self._model_parameters = None
        self._diagnosis.review(self._history.end_batch(), self._ranks.first_text)

    def _scale_for(self, outputs: list[Tensor], loss_id: LossId, inputs: Any, grad_outputs: Any = None) -> float:
        """For a backward that is about to run. Until a scale has held once, it is tried first."""
        self._history.read(wait=self.policy.moving_scale)
        scale = self._scales.use(loss_id)
        if not self.policy.moving_scale:
            return scale
        self._history.batch.keep(loss_id, outputs)
        if self._scales.has_held(loss_id) or self._diagnosis.is_watching:
            return scale
        modules = [module for root in self.models for module in root.modules()]
        with autocast_disabled(), self._explained():
            floor, harmless = self.policy.min_scale, {gradient_sums.NODE, *self._ranks.harmless_nodes()}
            scale = search.first_scale(outputs, _as_list(inputs), grad_outputs, scale, floor, modules, harmless)
        self._scales.lower(loss_id, self._ranks.smallest(scale))
        return self._scales.get(loss_id)

    def _explained(self) -> AbstractContextManager[None]:
        return explained(lambda: self._models.roots)

    def _parameters(self, *more: Tensor) -> list[Tensor]:
        found = [*(self._model_parameters or self._models.parameters()), *more]
        for optimizer in self.optimizers:
            found += optimizers.parameters(optimizer)
        return list({id(p): p for p in found}.values())

    def _reached_by(self, loss: Tensor, inputs: Any) -> list[Tensor]:
        """All that this backward may give a gradient. Other gradients, if true, can stay as they are."""
        if self.policy.loss_scale is None and not (self.policy.half_weights or self.steps_end_batches):
            return self._parameters()  # none needs a change, and a Trainer has shown all that it will step
        leaves, python_nodes = graph.inspect([loss])
        if (
            python_nodes - {gradient_sums.NODE}
            or graph.is_distributed()
            or inputs is not None
            or self._grads.scale != 1.0
        ):
            return self._parameters(*leaves, *_as_list(inputs))
        return leaves

    def _force_skip(self, optimizer: Optimizer) -> Flag:
        batch = self._history.batch
        if optimizer in self._must_skip:
            return True
        if self.policy.skip_together and batch.skips and with_grads(optimizers.parameters(optimizer)):
            return True
        return batch.hooks_found_inf

    def _after_step(self, optimizer: Optimizer, stats: GradStats) -> None:
        self._must_skip.discard(optimizer)
        self._last[optimizer] = StepResult(None, stats)
        self._grads.after_step(functools.partial(optimizers.parameters, optimizer), may_wait=self._history.streak > 0)
        self._history.note_step(optimizer, stats)
        if self.steps_end_batches:
            self.end_batch()

    def unscale(self) -> None:
        self._history.batch.note_unscaled(self._grads.unscale(self._parameters()))

    @contextmanager
    def hooks(self, see_grads: bool) -> Iterator[None]:
        with autocast_disabled(), self._grads.overflows_kept() if see_grads else nullcontext():
            yield

    def clip(self, optimizer: Optimizer, clip: Clip) -> None:
        params = optimizers.parameters(optimizer)
        self._grads.unscale_and_clip(params, self._grads.stats(params), clip)

    def grad(self, outputs: Any, inputs: Any, loss_id: LossId, training: bool, **kwargs: Any) -> Any:
        """After an overflow every value is NaN, so that no clamp hides it."""
        outputs, grad_outputs = _as_list(outputs), kwargs.get("grad_outputs")
        if training:
            scale = self._scale_for(outputs, loss_id, inputs, grad_outputs)
        else:  # there is no step to skip, so an overflow gets a search, for this call alone
            scale, kwargs["retain_graph"] = self.scales().get(loss_id), True

        def run(scale: float) -> tuple[Any, float]:
            scaled = torch.autograd.grad([_float32(out) * scale for out in outputs], inputs, **kwargs)
            return scaled, search.largest(_as_list(scaled), peaks=self.policy.loss_scale == "adaptive") / scale

        with self._diagnosis.backward(outputs, loss_id, scale) as found, autocast_disabled(), self._explained():
            scaled, largest = run(scale)
            if largest == math.inf and not training:
                scale = search.highest_scale(lambda tried: run(tried)[1] < math.inf, scale, self.policy.min_scale)
                scaled, largest = run(scale)
            factor = 1.0 / scale if largest < math.inf else math.nan
            results = [None if g is None else _float32(g) * factor for g in _as_list(scaled)]
        if training:
            self._history.batch.note_largest(loss_id, largest)
        self._diagnosis.blame([g for g in results if g is not None], found)
        return dict(zip(scaled, results, strict=True)) if isinstance(scaled, dict) else tuple(results)

    def skip_together(self, together: Sequence[Optimizer]) -> None:
        found = [(one, self._grads.stats(optimizers.parameters(one), self._force_skip(one))) for one in together]
        spiked = [one for one, stats in found if self._spikes.would_skip(one, stats)]
        if spiked or any([stats.found_inf for _, stats in found]):
            self._must_skip.update(one for one in together if one not in spiked)  # each of those notes its own spike

    def found_inf(self, optimizer: Optimizer) -> bool:
        params = optimizers.parameters(optimizer)
        return self._grads.stats(params).found_inf if self._ranks.sharded else bool(self._grads.overflowed(params))

    def steps_of_batch(self) -> list[GradStats]:
        return [stats for _, stats in self._history.batch.steps]

    def scales(self) -> Scales:
        self._history.read()
        return self._scales

    def skipped_steps(self) -> int:
        return self._skipped_before + self._history.skips()

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._stepper.optimizers

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._stepper.watch(optimizer)

    def add_ddp(self, ddp: nn.parallel.DistributedDataParallel) -> None:
        if self._ranks.follow(ddp):
            self.settle()

    def join_ranks(self, device: torch.device, sharded: bool) -> None:
        self._ranks.join(device, sharded=sharded)

    def release(self) -> None:
        self._stepper.reset()
        self._history.read()
        self._model_parameters = self._parameters()
        self._stepper.release()
        super().release()
        with torch.inference_mode(False):
            self._grads.unscale_all_but([])  # last, so that float32 gradients never stand beside half weights
        self._model_parameters = None
        self._history.conclude(warn=self._ranks.is_first)

    def state_dict(self) -> dict[str, Any]:
        norms = [dataclasses.asdict(one) for one in self._spikes.norms]
        return {**super().state_dict(), **({checkpoint.NORMS_KEY: norms} if norms else {})}

    def load_state_dict(self, state: Any, path: str) -> None:
        super().load_state_dict(state, path)
        self._spikes.norms = [Norms(**one) for one in checkpoint.parse(state, path).norms if self.policy.skip_spikes]
        self._history.conclude(warn=False)
        self._history, self._model_parameters = History(self._scales, self._ranks), None
        self._statistics.discard()
