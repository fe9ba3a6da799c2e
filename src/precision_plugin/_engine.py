"""One training run's mixed precision. It holds the three owners, and is all that a front end sees of them."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin import _checkpoint, _compact, _watch
from precision_plugin._backwards import Backwards
from precision_plugin._diagnosis.review import Diagnosis
from precision_plugin._forward import autocast_rules
from precision_plugin._forward.buffers import Buffers
from precision_plugin._forward.dtype_errors import explained
from precision_plugin._forward.fitting import Models
from precision_plugin._forward.regions import autocast_disabled, drop_casts
from precision_plugin._gradients.graph import Graph
from precision_plugin._gradients.owner import Gradients
from precision_plugin._gradients.ranks import Ranks
from precision_plugin._gradients.running import Running
from precision_plugin._gradients.scales import MAX_LOSS_IDS, OWN_ID, LossId, Scales
from precision_plugin._gradients.stats import Clip, GradStats
from precision_plugin._gradients.tensors import union
from precision_plugin._gradients.zeroed import ZeroedGrads
from precision_plugin._hardware import is_capturing
from precision_plugin._policy import Policy
from precision_plugin._shims import methods
from precision_plugin._shims.backwards import Call, carry
from precision_plugin._step import set_up
from precision_plugin._step.calls import Closure, StepOptions
from precision_plugin._step.lineage import Lineage
from precision_plugin._step.owner import Steps
from precision_plugin._step.spikes import Norms, Spikes
from precision_plugin._trees import widened
from precision_plugin._undo import Undo
from precision_plugin._weights.exemptions import Exemptions, check_names
from precision_plugin._weights.owner import Weights
from precision_plugin._weights.true_weights import being_saved
from precision_plugin.optim._stepping import parameters


class Engine:
    """A front end makes four calls a batch: `forward`, `backward`, `step` and `end_batch`.

    An engine holds models and optimizers weakly. With `steps_end_batches`, for front ends that know no batches, each
    step ends one. Under `Policy.passthrough` each call does what plain torch would, and scales are only carried along.
    """

    def __init__(self, policy: Policy, steps_end_batches: bool = False) -> None:
        self.policy, self.steps_end_batches = policy, steps_end_batches
        self._ranks, self._weights = Ranks(), Weights(policy)
        self._gradients = Gradients(policy, self._ranks, self._weights)
        self._models = Models(policy, self._weights)
        self._spikes = Spikes(policy.skip_spikes, self._ranks, self._models)
        on_step = self.end_batch if steps_end_batches else lambda: None
        self._steps = Steps(policy, self._weights, self._gradients, self._spikes, self._models, on_step)
        self._history, self._diagnosis = self._gradients.history, Diagnosis(policy, self._models)
        parts = self._gradients, self._ranks, self._models, self._diagnosis
        self._backwards = Backwards(policy, *parts, self._parameters, knows_all=not steps_end_batches)
        self.around_own_backward: Callable[[], AbstractContextManager[Any]] = nullcontext  # for a host that refuses one
        self._batch, self._buffers = Undo(), Buffers()  # what a skipped batch puts back
        self._batch_is_captured = False  # a CUDA graph has recorded its forward
        self._lineage, self._zeroed = Lineage(), ZeroedGrads()
        self._wrapped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._model_parameters: list[Tensor] | None = None  # a list while a batch is under way

    # A batch.

    @contextmanager
    def autocast(self, device: torch.device) -> Iterator[None]:
        """The casts for any forward, in training or not."""
        if self.policy.compute_dtype is torch.float32:
            with _watch.inside(self.own_backward):
                yield
            return
        drop_casts()
        self._weights.close()
        casts = torch.autocast(device.type, self.policy.compute_dtype, cache_enabled=self.policy.cache_casts)
        with casts, autocast_rules.applied(), explained(self._models), _watch.inside(self.own_backward):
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
                stack.enter_context(self.training(OWN_ID))
                stack.enter_context(self._steps.watching_forward())
            else:
                stack.enter_context(autocast_rules.applied())
            yield functools.partial(self._after_forward, stack.enter_context(self._diagnosis.forward(model, inputs)))

    def _after_forward(self, diagnose: Callable[[Any], None], output: Any) -> None:
        _watch.claim(self, output)
        diagnose(output)

    def _begin_batch(self) -> None:
        if self._history.batch.steps:  # a module's own `optimizer_step` has stepped the bare optimizer
            self.end_batch()
        if self._model_parameters is None:
            modules, params = self._models.refresh()
            self._weights.has_begun, self._batch_is_captured = True, is_capturing()
            self._buffers.keep(self._batch, modules, lambda: self._history.batch.found_inf)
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
        if self.policy.passthrough:
            self._history.scales.use(loss_id)
            with carry(Running(None, torch.float32)):
                yield loss
            return
        with self._backwards.shared(Call.of(loss, _listed(inputs)), loss_id, unscale, guarded) as scale:
            yield widened(loss) * scale if scale != 1.0 else widened(loss)
            self._restore_zeroed()

    def _restore_zeroed(self) -> None:
        if self._zeroed.missing and not self.policy.step_in_backward:
            self._zeroed.restore(self._parameters())

    def training(self, loss_id: LossId) -> AbstractContextManager[None]:
        """In here the user's own backwards are part of the batch, and those into its parameters have this loss id."""
        return _watch.inside(functools.partial(self.own_backward, loss_id=loss_id))

    def own_backward(self, call: Call, graph: Graph, loss_id: LossId | None = None) -> Any:
        """The user has called `backward` or `torch.autograd.grad`. In a plain loop, the models say if it trains."""
        if self.policy.passthrough:
            return call.run()
        if loss_id is None and self.steps_end_batches and any([model.training for model in self.models] or [True]):
            loss_id = OWN_ID
        with self.around_own_backward():
            targets = call.inputs or graph.leaves
            is_shared = call.accumulate_grad and (
                self.reaches(targets, known=True) or (graph.python_nodes and not call.inputs)
            )
            if loss_id is None or not is_shared:
                return self._backwards.alone(call, graph, is_training=loss_id is not None)
            self._steps.reset()
            with self._backwards.shared(call, loss_id, unscale=True, graph=graph) as scale:
                results = call.run(scale)
                self._restore_zeroed()
                return results

    def reaches(self, tensors: Iterable[Any], known: bool = False) -> bool:
        """Whether one of these is a parameter of the run or, unless it must be `known`, has got a gradient from it."""
        ids = set(map(id, tensors))
        return not (ids.isdisjoint(map(id, self._parameters())) and (known or ids.isdisjoint(self._backwards.reached)))

    def note_zeroed(self, params: Iterable[Tensor]) -> None:
        """By `zero_grad`, which ends their overflows. Other zeros may be infinities that user code has replaced."""
        self._gradients.note_zeroed(params := list(params))
        self._zeroed.are_kept = self._zeroed.are_kept or self.reaches(params, known=True)

    def guard(self, optimizer: Optimizer) -> None:
        """For any optimizer that is about to step."""
        if self._steps.is_new(optimizer) and self.reaches(parameters(optimizer)):
            self._steps.watch_stranger(optimizer)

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
        if is_capturing() and not self._batch_is_captured:  # each replay would put back the buffers of this one batch
            self._batch.pop_all()
        self._batch.close()
        self._model_parameters, self._lineage.has_trained = None, True
        self._diagnosis.review(self._history.end_batch(), self._ranks.first_text)

    def _parameters(self, *more: Tensor) -> list[Tensor]:
        return union(self._model_parameters or self._models.parameters(), more, *map(parameters, self.optimizers))

    # For user code within a batch.

    def unscale(self) -> None:
        """Make all gradients true."""
        if not self.policy.passthrough:
            self._gradients.unscale(self._parameters())

    def leave_gradients(self) -> None:
        """After a backward that no step follows at once. They are made true if user code touches one."""
        if not self.policy.passthrough:
            self._gradients.leave(self._parameters())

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

    def clip_later(self, params: list[Tensor], max_norm: float) -> Tensor:
        """`clip_grad_norm_` for a host that calls it apart from the step. The step's kernels still do the clip."""
        return self._gradients.clip_later(params, max_norm).norm_on_device

    def one_step_takes_all(self) -> bool:
        """Whether all that trains is in one optimizer. Where steps end batches, only then may gradients stay scaled."""
        if len(optimizers := self.optimizers) != 1:
            return False
        own = set(map(id, parameters(optimizers[0])))
        return not any([p.requires_grad for p in self._models.parameters() if id(p) not in own])

    def grad(self, outputs: Any, inputs: Any, loss_id: LossId, training: bool, **kwargs: Any) -> Any:
        """`torch.autograd.grad` under a named scale. After an overflow all values are NaN, which no clamp hides."""
        if self.policy.passthrough:
            return torch.autograd.grad(outputs, inputs, **kwargs)

        def run(call: Call, graph: Graph) -> Any:
            with self.around_own_backward():
                return (
                    self._backwards.named_grad(call, loss_id) if training else self._backwards.alone(call, graph, False)
                )

        _watch.hold(self, [])
        with _watch.inside(run):
            return widened(torch.autograd.grad(outputs, inputs, **kwargs))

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
        if not self.policy.passthrough:
            _watch.hold(self, model.parameters())
        self._models.add(model)
        self._weights.settle()

    def add_copy(self, model: nn.Module) -> None:
        """A copy of a model that the run does not train, but whose weights it may average into."""
        if self.policy.compute_dtype is not torch.float32 or self.policy.widens:
            self._weights.watch_writes(model)

    def remove_model(self, model: nn.Module) -> None:
        self._models.release([model])

    def reload(self, model: nn.Module, saved: dict[str, Any]) -> None:
        """For a model that has loaded this state before it was added."""
        self._weights.reload(model, saved)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """From now on its own `step` is guarded too, and it loads compact state."""
        if optimizer not in self._wrapped:
            self._forget_what_is_not_for(optimizer)
        if not self.policy.passthrough:
            _watch.hold(self, [])
            self._steps.watch(optimizer)
        if optimizer not in self._wrapped:
            self._wrapped.add(optimizer)
            methods.wrap(optimizer, "load_state_dict", _compact.load_any)

    def _forget_what_is_not_for(self, optimizer: Optimizer) -> None:
        """A new model starts with new state, and a run with a new optimizer has no history of norms.

        Where the host has no runs, any optimizer may be a new model's. Else the first of a run decides.
        """
        is_first = not self._wrapped
        if (is_first or self.steps_end_batches) and self._lineage.is_new_model(optimizer):
            self.start_afresh()
        elif is_first and self._lineage.is_new_optimizer(optimizer):
            self._spikes.norms, self._zeroed = [], ZeroedGrads()
        self._lineage.add(optimizer, self._models)

    def allow_loss_ids(self, count: int) -> None:
        self._history.scales.limit = max(MAX_LOSS_IDS, count)

    def add_ddp(self, ddp: nn.parallel.DistributedDataParallel) -> None:
        """Agree with its other ranks, which have just sent each other the weights."""
        if not self.policy.passthrough and self._ranks.follow(ddp):
            self._weights.settle()

    def add_data_parallel(self, parallel: "nn.DataParallel[Any]") -> None:
        """For one that surrounds a model of the run."""
        self._models.follow_into_threads(parallel.module)

    def join_ranks(self, device: torch.device, sharded: bool) -> None:
        """Agree with all other ranks, where there is no DDP."""
        if not self.policy.passthrough:
            self._ranks.join(device, sharded=sharded)
            self._weights.settle()

    def close(self) -> None:
        """Give models and optimizers back, with true gradients, unrounded weights and no hooks."""
        self._history.read()
        _watch.let_go(self)
        for optimizer in self._wrapped:  # which may have been given more parameters
            self._lineage.add(optimizer, self._models)
        with self._gradients.true_at_the_end(self._parameters()):
            self._steps.release()
            self._models.release()
        for optimizer in self._wrapped:
            methods.unwrap_all(optimizer)
        self._model_parameters = None
        self._history.conclude(warn=self._ranks.is_first)

    def saving(self) -> AbstractContextManager[None]:
        """Surround a whole save, which then leaves no float32 weights behind."""
        return self._weights.closed_again()

    def weights_to_save(self, collect: Callable[[], Any]) -> Any:
        """`collect` gives a model's `state_dict`. Its float32 copies take none of a GPU's memory."""
        policy = self.policy
        with being_saved(policy.compact_checkpoints) as saving:
            weights = collect()
        if policy.compact_checkpoints:
            _compact.note_loaded_in_16_bits(weights, saving.as_loaded)
        is_narrow = policy.compact_checkpoints and policy.half_weights and not policy.master_weights
        return _compact.narrowed(weights, policy.compute_dtype) if is_narrow else weights

    def optimizer_to_save(self, collect: Callable[[], Any]) -> Any:
        return _compact.optimizer_state(collect) if self.policy.compact_checkpoints else collect()

    def state_dict(self) -> dict[str, Any]:
        norms = [dataclasses.asdict(one) for one in self._spikes.norms]
        scales, skips = self.scales().states, self.skipped_steps()
        version = _checkpoint.COMPACT if self.policy.compact_checkpoints else _checkpoint.PORTABLE
        zeroed = self._zeroed.places(self._parameters())
        optional = norms, self._weights.steps, self._history.own_scales.states, zeroed, version
        return _checkpoint.dump(_checkpoint.Saved(self.policy.precision, scales, skips, *optional))

    def load_state_dict(self, state: Any, path: str) -> None:
        self._start_from(_checkpoint.parse(state, path))

    def start_afresh(self) -> None:
        """With the scales and counts of a new plugin."""
        self._start_from(_checkpoint.Saved(None, {}, 0))
        self._spikes.forget_optimizers()

    def _start_from(self, saved: _checkpoint.Saved) -> None:
        scales, own = (_checkpoint.usable(some, self.policy.init_scale) for some in (saved.scales, saved.own_scales))
        self._history.start_from(scales, own, saved.skipped_steps)
        self._spikes.norms = [Norms(**one) for one in saved.norms if self.policy.skip_spikes]
        self._weights.steps, self._model_parameters = saved.rounded_steps, None
        self._lineage.has_trained, self._zeroed = False, ZeroedGrads(saved.zeroed_grads)
        self._batch.pop_all()

    def successor(self, policy: Policy) -> "Engine":
        """One with no model and no run under way, which goes on from this one's state and last steps."""
        engine = self.unpickled(dataclasses.asdict(policy), self.steps_end_batches, self.state_dict())
        engine._steps.last, engine._lineage = self._steps.last, self._lineage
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
