"""One training run's mixed precision. It holds the three owners, and is all that a front end sees of them."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin import _checkpoint
from precision_plugin._diagnosis.review import Diagnosis
from precision_plugin._forward import autocast_rules, statistics
from precision_plugin._forward.dtype_errors import explained
from precision_plugin._forward.fitting import Models
from precision_plugin._forward.regions import autocast_disabled, drop_casts
from precision_plugin._gradients import graph, search
from precision_plugin._gradients.owner import Gradients
from precision_plugin._gradients.ranks import Ranks
from precision_plugin._gradients.scales import MAX_LOSS_IDS, LossId, Scales
from precision_plugin._gradients.stats import Clip, GradStats
from precision_plugin._policy import Policy
from precision_plugin._shims.autograd import tell_device_thread
from precision_plugin._shims.modules import is_distributed
from precision_plugin._step import set_up
from precision_plugin._step.owner import Closure, StepOptions, Steps
from precision_plugin._step.spikes import Norms, Spikes
from precision_plugin._trees import leaves, mapped, widened
from precision_plugin._undo import Undo
from precision_plugin._weights import sums
from precision_plugin._weights.exemptions import Exemptions, check_names
from precision_plugin._weights.owner import Weights
from precision_plugin.optim._stepping import parameters


class Engine:
    """A front end makes four calls a batch: `forward`, `backward`, `step` and `end_batch`.

    An engine holds models and optimizers weakly. With `steps_end_batches`, for front ends that know no batches, each
    step ends one. Under `Policy.passthrough` each call does what plain torch would, and scales are only carried along.
    """

    def __init__(self, policy: Policy, steps_end_batches: bool = False) -> None:
        self.policy, self.steps_end_batches = policy, steps_end_batches
        self._ranks, self._weights = Ranks(), Weights(policy)
        self._gradients = Gradients(policy, self._ranks)
        self._models = Models(policy, self._weights)
        self._spikes = Spikes(policy.skip_spikes, self._ranks, self._models)
        on_step = self.end_batch if steps_end_batches else lambda: None
        self._steps = Steps(policy, self._weights, self._gradients, self._spikes, on_step)
        self._history, self._diagnosis = self._gradients.history, Diagnosis(policy, self._models)
        self._batch = Undo()  # what a skipped batch puts back
        self._model_parameters: list[Tensor] | None = None  # a list while a batch is under way

    # A batch.

    @contextmanager
    def autocast(self, device: torch.device) -> Iterator[None]:
        """The casts for any forward, in training or not."""
        if self.policy.compute_dtype is torch.float32:
            yield
            return
        drop_casts()
        self._weights.close()
        casts = torch.autocast(device.type, self.policy.compute_dtype, cache_enabled=self.policy.cache_casts)
        with casts, autocast_rules.applied(), explained(self._models):
            yield

    @contextmanager
    def forward(self, model: nn.Module | None = None, inputs: Any = None) -> Iterator[Callable[[Any], None]]:
        """Surround a training step, or else one model's forward, whose output the result is to be called on."""
        if not self.policy.passthrough and (model is None or model.training):
            self._begin_batch()
        self._weights.close()
        with ExitStack() as stack:
            if model is None:  # a whole training step, in which a bare `optimizer.step()` may raise
                stack.callback(self._steps.reset)
            else:
                stack.enter_context(autocast_rules.applied())
            yield stack.enter_context(self._diagnosis.forward(model, inputs))

    def _begin_batch(self) -> None:
        if self._history.batch.steps:  # a module's own `optimizer_step` has stepped the bare optimizer
            self.end_batch()
        if self._model_parameters is None:
            modules, params = self._models.refresh()
            statistics.keep(self._batch, modules, lambda: self._history.batch.found_inf)
            # Where a batch may never end, the model must stay collectable.
            self._model_parameters = [] if self.steps_end_batches else params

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
        """Yield the loss to call backward on.

        With `unscale`, gradients are true on exit, and this backward alone moves its scale. Without, they stay scaled
        for the step. If it overflows for one of the `guarded` optimizers, the next step of all is skipped.
        """
        self._steps.reset()
        scale = self._scale_for([loss], loss_id, inputs)
        if self.policy.passthrough:
            yield loss
            return
        params = self._reached_by(loss, inputs) if unscale else self._parameters()
        with self._diagnosis.backward([loss], loss_id, scale), self._outside_autocast(), ExitStack() as stack:
            stack.callback(sums.forget_uses, params)
            stack.enter_context(self._gradients.backward(params, loss_id, unscale, guarded))
            scaled = widened(loss) * scale if scale != 1.0 else widened(loss)
            if scaled.requires_grad and not scaled.is_cpu:
                stack.enter_context(scaled.register_hook(tell_device_thread))
            yield scaled

    def step(self, optimizer: Optimizer, closure: Closure | None, options: StepOptions) -> Any:
        """Return what `optimizer.step` returned."""
        if not self.policy.passthrough:
            return self._steps.step(optimizer, closure, options)

        def evaluate() -> Any:
            loss = closure and closure()
            self.clip(optimizer, options.before_update())
            return loss

        return optimizer.step(**options.arguments, **({} if closure is None else {"closure": evaluate}))

    def end_batch(self) -> None:
        """Move the scales, and raise if too many steps have been skipped."""
        self._batch.close()
        self._model_parameters = None
        self._diagnosis.review(self._history.end_batch(), self._ranks.first_text)

    @contextmanager
    def _outside_autocast(self) -> Iterator[None]:
        """For a backward. The rules are for the forwards that it repeats."""
        drop_casts()
        with autocast_disabled(), autocast_rules.applied(), explained(self._models):
            yield

    def _scale_for(self, outputs: list[Tensor], loss_id: LossId, inputs: Any, grad_outputs: Any = None) -> float:
        """For a backward that is about to run. Until a scale has held once, it is tried first."""
        self._history.read(wait=self.policy.moving_scale)
        scales = self._history.scales
        scale = scales.use(loss_id)
        if self.policy.moving_scale:
            self._history.batch.keep(loss_id, outputs)
            if not (scales.has_held(loss_id) or self._diagnosis.is_watching):
                modules = [module for root in self.models for module in root.modules()]
                floor, harmless = self.policy.min_scale, {sums.NODE, *self._ranks.harmless_nodes()}
                with self._outside_autocast():
                    scale = search.first_scale(outputs, _listed(inputs), grad_outputs, scale, floor, modules, harmless)
                scales.lower(loss_id, self._ranks.smallest(scale))
        return scales.get(loss_id)

    def _parameters(self, *more: Tensor) -> list[Tensor]:
        found = [*(self._model_parameters or self._models.parameters()), *more]
        for optimizer in self.optimizers:
            found += parameters(optimizer)
        return list({id(p): p for p in found}.values())

    def _reached_by(self, loss: Tensor, inputs: Any) -> list[Tensor]:
        """All that this backward may give a gradient. Other gradients, if true, can stay as they are."""
        if self.policy.loss_scale is None and not (self.policy.half_weights or self.steps_end_batches):
            return self._parameters()  # none needs a change, and a Trainer has shown all that it will step
        found, python_nodes = graph.inspect([loss])
        if python_nodes - {sums.NODE} or is_distributed() or inputs is not None or self._gradients.carried != 1.0:
            return self._parameters(*found, *_listed(inputs))
        return found

    # For user code within a batch.

    def unscale(self) -> None:
        """Make all gradients true."""
        if not self.policy.passthrough:
            self._gradients.unscale(self._parameters())

    @contextmanager
    def hooks(self, see_grads: bool) -> Iterator[None]:
        """Surround user code that runs between a backward and its step, and may see gradients that it left true."""
        casts: AbstractContextManager[Any] = nullcontext() if self.policy.passthrough else autocast_disabled()
        with casts, self._gradients.overflows_kept() if see_grads else nullcontext():
            yield

    def clip(self, optimizer: Optimizer, clip: Clip) -> None:
        params = parameters(optimizer)
        if not self.policy.passthrough:
            self._gradients.unscale_and_clip(params, self._gradients.measure(params), clip)
        elif clip.max_norm:
            nn.utils.clip_grad_norm_(params, clip.max_norm)
        elif clip.max_value:
            nn.utils.clip_grad_value_(params, clip.max_value)

    def grad(self, outputs: Any, inputs: Any, loss_id: LossId, training: bool, **kwargs: Any) -> Any:
        """`torch.autograd.grad` under a scale. After an overflow every value is NaN, so that no clamp hides it."""
        if self.policy.passthrough:
            return torch.autograd.grad(outputs, inputs, **kwargs)
        outputs = _listed(outputs)
        if training:
            scale = self._scale_for(outputs, loss_id, inputs, kwargs.get("grad_outputs"))
        else:  # there is no step to skip, so an overflow gets a search, for this call alone
            scale, kwargs["retain_graph"] = self.scales().get(loss_id), True

        def run(scale: float) -> tuple[Any, float]:
            scaled = torch.autograd.grad([out * scale for out in widened(outputs)], inputs, **kwargs)
            return scaled, search.largest(leaves(scaled), peaks=self.policy.loss_scale == "adaptive") / scale

        with self._diagnosis.backward(outputs, loss_id, scale) as found, self._outside_autocast():
            scaled, largest = run(scale)
            if largest == math.inf and not training:
                scale = search.highest_scale(lambda tried: run(tried)[1] < math.inf, scale, self.policy.min_scale)
                scaled, largest = run(scale)
            results = mapped(scaled, lambda grad: widened(grad) * (1.0 / scale if largest < math.inf else math.nan))
        if training:
            self._history.batch.note_largest(loss_id, largest)
        self._diagnosis.blame(_listed(results), found)
        return results

    def skip_together(self, optimizers: Sequence[Optimizer]) -> None:
        """If one of these would skip its next step, all will."""
        if not self.policy.passthrough:
            self._steps.skip_together(optimizers)

    # Questions, which wait for the device.

    def found_inf(self, optimizer: Optimizer) -> bool:
        """Whether a backward has left the optimizer a gradient that is not finite."""
        return not self.policy.passthrough and self._gradients.found_inf(optimizer)

    def last_step(self, optimizer: Optimizer) -> GradStats | None:
        return self._steps.last.get(optimizer)

    def was_skipped(self, optimizer: Optimizer, since_backward: bool = False) -> bool:
        stats = self.last_step(optimizer) if self._gradients.stepped or not since_backward else None
        return stats is not None and stats.found_inf

    def steps_of_batch(self) -> list[GradStats]:
        """Those that the batch has taken so far."""
        return [stats for _, stats in self._history.batch.steps]

    def scales(self) -> Scales:
        """Up to date, and for reading only."""
        self._history.read()
        return self._history.scales

    def skipped_steps(self) -> int:
        return self._history.skips()

    # A run.

    @property
    def models(self) -> list[nn.Module]:
        return list(self._models)

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._steps.optimizers

    @staticmethod
    def check(policy: Policy, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        """Raise what adding them would, and change nothing."""
        rounded: set[int] = set()
        for model in models:
            check_names(model, policy)
            exemptions = Exemptions(model, policy)
            rounded |= {id(p) for p in model.parameters() if exemptions.dtype_of(p) is torch.bfloat16}
        for optimizer in optimizers:
            set_up.check(optimizer, policy, lambda p: id(p) in rounded)

    def add_model(self, model: nn.Module, training: bool = True) -> None:
        self._weights.training = training
        self._models.add(model)
        self._weights.settle()

    def remove_model(self, model: nn.Module) -> None:
        self._models.release([model])

    def reload(self, model: nn.Module, saved: dict[str, Any]) -> None:
        """For a model that has loaded this state before it was added."""
        self._weights.reload(model, saved)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """From now on its own `step` is guarded too."""
        if not self.policy.passthrough:
            self._steps.watch(optimizer)

    def allow_loss_ids(self, count: int) -> None:
        self._history.scales.limit = max(MAX_LOSS_IDS, count)

    def add_ddp(self, ddp: nn.parallel.DistributedDataParallel) -> None:
        """Agree with its other ranks, which have just sent each other the weights."""
        if not self.policy.passthrough and self._ranks.follow(ddp):
            self._weights.settle()

    def join_ranks(self, device: torch.device, sharded: bool) -> None:
        """Agree with all other ranks, where there is no DDP."""
        if not self.policy.passthrough:
            self._ranks.join(device, sharded=sharded)
            self._weights.settle()

    def close(self) -> None:
        """Give models and optimizers back, with true gradients, unrounded weights and no hooks."""
        self._history.read()
        self._steps.release()
        self._models.release()
        with torch.inference_mode(False):
            self._gradients.unscale_all_but([])  # last, so that float32 gradients never stand beside half weights
        self._model_parameters = None
        self._history.conclude(warn=self._ranks.is_first)

    def state_dict(self) -> dict[str, Any]:
        norms = [dataclasses.asdict(one) for one in self._spikes.norms]
        scales, skips = self.scales().states, self.skipped_steps()
        return _checkpoint.dump(_checkpoint.Saved(self.policy.precision, scales, skips, norms, self._weights.steps))

    def load_state_dict(self, state: Any, path: str) -> None:
        saved = _checkpoint.parse(state, path)
        self._history.start_from(_checkpoint.usable(saved.scales, self.policy.init_scale), saved.skipped_steps)
        self._spikes.norms = [Norms(**one) for one in saved.norms if self.policy.skip_spikes]
        self._weights.steps, self._model_parameters = saved.rounded_steps, None
        self._batch.pop_all()

    def successor(self, policy: Policy) -> "Engine":
        """One with no model and no run under way, which goes on from this one's state and last steps."""
        engine = self.unpickled(dataclasses.asdict(policy), self.steps_end_batches, self.state_dict())
        engine._steps.last = self._steps.last
        return engine

    def pickled(self) -> tuple[dict[str, Any], bool, dict[str, Any]]:
        """Plain data, so that a front end's pickle names no private class."""
        return dataclasses.asdict(self.policy), self.steps_end_batches, self.state_dict()

    @staticmethod
    def unpickled(policy: dict[str, Any], steps_end_batches: bool, state: dict[str, Any]) -> "Engine":
        engine = Engine(Policy(**policy), steps_end_batches)
        engine.load_state_dict(state, "state")
        return engine


def _listed(data: Any) -> list[Any]:
    """Tensors, or edges of the graph."""
    values = data.values() if isinstance(data, dict) else data if isinstance(data, list | tuple) else [data]
    return [value for value in values if value is not None]
