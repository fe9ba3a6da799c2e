"""Builds an engine from the core and from the add-ons that its settings need. A host talks only to the engine.

`_core/engine.py` has the calls that make up one batch. This file adds those of a whole run: its set-up, its saved state
and its end.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin._activations import tracer
from precision_plugin._autocast.models import Models
from precision_plugin._autocast.promotions import Promotions
from precision_plugin._compat.backward_entry import Call
from precision_plugin._core import checkpoint, compact, runs
from precision_plugin._core.backwards import Backwards
from precision_plugin._core.engine import CoreEngine
from precision_plugin._core.gradients import Gradients
from precision_plugin._core.graph import Graph
from precision_plugin._core.history import History
from precision_plugin._core.lineage import Lineage
from precision_plugin._core.ranks import Ranks
from precision_plugin._core.scales import MAX_LOSS_IDS, LossId, Scales
from precision_plugin._core.stats import Clip
from precision_plugin._core.step import set_up
from precision_plugin._core.step.calls import Closure, StepOptions
from precision_plugin._core.zeroed import ZeroedGrads
from precision_plugin._extras.diagnosis.review import Diagnosis
from precision_plugin._extras.in_backward import InBackward
from precision_plugin._extras.mending.mender import Mender
from precision_plugin._extras.spikes import Norms, Spikes
from precision_plugin._half_weights.exemptions import Exemptions, check_names
from precision_plugin._half_weights.marks import widened_later
from precision_plugin._half_weights.parameters import COMPILED_CALLS
from precision_plugin._half_weights.purposes import being_saved
from precision_plugin._half_weights.weights import Weights
from precision_plugin._policy import Policy, make_policy
from precision_plugin._scaling import hooks
from precision_plugin._scaling.backwards import ScaledBackwards
from precision_plugin._scaling.schedules import MovingScales
from precision_plugin._shims import methods
from precision_plugin.optim._stepping import parameters


def new_engine(policy: Policy, steps_end_batches: bool = False) -> "Engine":
    return (Float32Engine if policy.passthrough else Engine)(policy, steps_end_batches)


def unpickled_engine(policy: dict[str, Any], steps_end_batches: bool, state: dict[str, Any]) -> "Engine":
    """Rebuild an engine from the data that `Engine.pickled` returned."""
    engine = new_engine(Policy(**policy), steps_end_batches)
    engine.load_state_dict(state, "state")
    return engine


def check_set_up(policy: Policy, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
    """Raise any error that adding these models and optimizers to an engine would raise, but change nothing."""
    rounded: set[int] = set()
    for model in models:
        check_names(model, policy)
        exemptions = Exemptions(model, policy)
        rounded |= {id(p) for p in model.parameters() if exemptions.dtype_of(p) is torch.bfloat16}
    for optimizer in optimizers:
        set_up.check(optimizer, policy, lambda p: id(p) in rounded)


class Engine(CoreEngine):
    _weights: Weights
    _models: Models
    mender: Mender | None

    def __init__(self, policy: Policy, steps_end_batches: bool) -> None:
        ranks, weights = Ranks(), Weights(policy)
        models = Models(policy, weights)
        # The scales of the user's own backwards are always dynamic. They begin at 1 if no search can be run.
        own_scales = MovingScales(make_policy(init_scale=1.0, growth_interval=policy.growth_interval))
        history = History((MovingScales if policy.moving_scale else Scales)(policy), own_scales, ranks)
        self._spikes = None if policy.skip_spikes is None else Spikes(policy.skip_spikes, ranks, models)
        self.in_backward = InBackward(policy, weights, models, self._spikes) if policy.step_in_backward else None

        # The user's hooks must not see the loss scale, and must not run in the backward that `step_in_backward` runs
        # only to measure. Under half weights, hooks must also see the earlier sum that accumulation has set aside.
        wraps_hooks = policy.is_scaled or policy.step_in_backward
        backwards = ScaledBackwards if wraps_hooks or policy.half_weights else Backwards
        self._patches = [*runs.FOR_EVERY_RUN]
        self._patches += [hooks.REGISTRATION] if wraps_hooks else []
        self._patches += [COMPILED_CALLS] if policy.half_weights else []
        self._patches += [runs.ZERO_GRAD] if policy.wraps_zero_grad else []

        gradients, diagnosis = Gradients(policy, ranks, weights, history), Diagnosis(policy, models)
        super().__init__(policy, steps_end_batches, gradients, weights, models, diagnosis, self._spikes, backwards)
        self.promotions = Promotions(is_half=policy.compute_dtype is not torch.float32)
        if policy.auto_float32 and policy.compute_dtype is torch.float16:
            self.mender = Mender(self.promotions, history, ranks, steps_end_batches)
            self.call_model = self.mender.call_model
        self._lineage = Lineage()
        self.added_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    # Set-up.

    def begin(self) -> None:
        """Install the patches that the run needs.

        If a patch fails its self-check, a run with a loss scale raises before anything changes. Any other run warns.
        """
        runs.add(self, self._patches)

    def add_model(self, model: nn.Module, training: bool = True) -> None:
        self.begin()
        self.backwards.watch(list(model.parameters()))
        self._weights.training = training
        self._models.add(model)
        self.promotions.add_model(model)
        if self.policy.recompute_activations and training:
            tracer.prepare(model, rounds=self.policy.activation_bits == 8)
        self._weights.settle()

    def add_copy(self, model: nn.Module) -> None:
        """Add a copy of a model that the run does not train, but into whose weights it may write a running average."""
        if self.policy.compute_dtype is not torch.float32 or self.policy.widens:
            self._weights.watch_writes(model)

    def remove_model(self, model: nn.Module) -> None:
        self._models.release([model])
        self.promotions.remove_model(model)

    def reload(self, model: nn.Module, saved: dict[str, Any]) -> None:
        """Load `saved` again into a model that loaded it before being added, and so may have rounded it to 16 bits."""
        self._weights.reload(model, saved)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """Add an optimizer. From now on direct calls of its `step` are guarded too, and it can load compact state."""
        if optimizer in self.added_optimizers:
            return
        self.begin()
        self._forget_what_is_not_for(optimizer)
        self._watch(optimizer)
        self.added_optimizers.add(optimizer)
        methods.wrap(optimizer, "load_state_dict", compact.load_any)

    def _watch(self, optimizer: Optimizer) -> None:
        self._steps.watch(optimizer)

    def _forget_what_is_not_for(self, optimizer: Optimizer) -> None:
        """Reset the engine's state if the optimizer trains a new model, or the history of norms if only it is new.

        If the host has no runs, as in a plain loop, any optimizer may belong to a new model. Otherwise the first
        optimizer of a run decides.
        """
        is_first = not self.added_optimizers
        if self._has_trained and (is_first or self.steps_end_batches) and self._lineage.is_new_model(optimizer):
            self.start_afresh()
            self.promotions.count_from(parameters(optimizer))
        elif self._has_trained and is_first and self._lineage.is_new_optimizer(optimizer):
            self._gradients.zeroed = ZeroedGrads()
            if self._spikes is not None:
                self._spikes.norms = []
        self._lineage.add(optimizer, self._models)

    def allow_loss_ids(self, count: int) -> None:
        self._history.scales.limit = max(MAX_LOSS_IDS, count)

    def add_ddp(self, ddp: nn.parallel.DistributedDataParallel) -> None:
        """Share decisions with the other ranks of this DDP wrapper, which has just broadcast the weights."""
        if self._ranks.follow(ddp):
            self._weights.settle()

    def add_data_parallel(self, parallel: "nn.DataParallel[Any]") -> None:
        """Make the run's autocast and operator rules apply in the threads where DataParallel runs the model."""
        self._models.follow_into_threads(parallel.module)

    def join_ranks(self, device: torch.device, sharded: bool) -> None:
        """Share decisions with all other ranks, in a distributed run that has no DDP wrapper."""
        self._ranks.join(device, sharded=sharded)
        self._weights.settle()

    def grad(self, outputs: Any, inputs: Any, loss_id: LossId, training: bool, **kwargs: Any) -> Any:
        self.begin()  # `plugin.grad` may be called outside a run
        return super().grad(outputs, inputs, loss_id, training, **kwargs)

    def close(self) -> None:
        """End the run. Its models and optimizers are left with unscaled gradients, unrounded weights and no hooks."""
        self._history.read()
        runs.remove(self)
        for optimizer in self.added_optimizers:  # an optimizer may have been given more parameters since it was added
            self._lineage.add(optimizer, self._models)
        with (
            self._gradients.unscaled_at_the_end(),
            widened_later(self._parameters() if self._weights.stochastic else []),
        ):
            self._steps.release()
            for model in self.promotions.roots:
                self.promotions.remove_model(model)
            self._models.release()
        for optimizer in self.added_optimizers:
            methods.unwrap_all(optimizer)
        self._model_parameters = None
        self._history.conclude(warn=self._ranks.is_first)

    # Saving and resuming.

    def saving(self) -> AbstractContextManager[None]:
        """Return a context for a whole save. Weights that the save has materialized in float32 are packed again."""
        return self._weights.packed_again()

    def weights_to_save(self, collect: Callable[[], Any]) -> Any:
        """Return the `state_dict` that `collect` gives, without spending GPU memory on float32 copies of weights."""
        policy = self.policy
        with being_saved(policy.compact_checkpoints) as saving:
            weights = collect()
        if policy.compact_checkpoints:
            compact.note_loaded_in_16_bits(weights, saving.as_loaded)
        is_narrow = policy.compact_checkpoints and policy.half_weights and not policy.master_weights
        return compact.narrowed(weights, policy.compute_dtype) if is_narrow else weights

    def optimizer_to_save(self, collect: Callable[[], Any]) -> Any:
        return compact.optimizer_state(collect) if self.policy.compact_checkpoints else collect()

    def state_dict(self) -> dict[str, Any]:
        norms = [dataclasses.asdict(one) for one in self._spikes.norms] if self._spikes else []
        scales, skips = self.scales().states, self.skipped_steps()
        version = checkpoint.COMPACT if self.policy.compact_checkpoints else checkpoint.PORTABLE
        zeroed = self._gradients.zeroed.places(self._parameters())
        optional = norms, self._weights.steps, self._history.own_scales.states, zeroed, self.promotions.names, version
        return checkpoint.dump(checkpoint.Saved(self.policy.precision, scales, skips, *optional))

    def load_state_dict(self, state: Any, path: str) -> None:
        self._start_from(checkpoint.parse(state, path))

    def start_afresh(self) -> None:
        """Reset the scales and the counts to those of a new plugin."""
        self._start_from(checkpoint.Saved(None, {}, 0))
        if self._spikes is not None:
            self._spikes.forget_optimizers()

    def _start_from(self, saved: checkpoint.Saved) -> None:
        scales, own = (checkpoint.usable(some, self.policy.init_scale) for some in (saved.scales, saved.own_scales))
        self._history.start_from(scales, own, saved.skipped_steps)
        self._gradients.overflows.end_batch()
        if self._spikes is not None:
            self._spikes.norms = [Norms(**one) for one in saved.norms]
        self._weights.steps, self._model_parameters = saved.rounded_steps, None
        self._has_trained, self._gradients.zeroed = False, ZeroedGrads(saved.zeroed_grads)
        self._undo_batch.pop_all()
        self.promotions.load(saved.float32_modules)
        if self.mender is not None:
            self.mender.start_afresh()

    def successor(self, policy: Policy) -> "Engine":
        """Return a new engine that has this engine's state and the results of its last steps, but no model or run."""
        engine = unpickled_engine(dataclasses.asdict(policy), self.steps_end_batches, self.state_dict())
        engine._updates.last, engine._lineage, engine._has_trained = (
            self._updates.last,
            self._lineage,
            self._has_trained,
        )
        return engine

    def pickled(self) -> tuple[dict[str, Any], bool, dict[str, Any]]:
        """Return the engine's settings and state as plain data, so that a host's pickle names no private class."""
        return dataclasses.asdict(self.policy), self.steps_end_batches, self.state_dict()


class Float32Engine(Engine):
    """The engine of a plain "32-true". Each call does what torch alone would. Loaded scales are kept, but not used."""

    def begin(self) -> None:
        pass

    def _watch(self, optimizer: Optimizer) -> None:
        pass

    def add_ddp(self, ddp: nn.parallel.DistributedDataParallel) -> None:
        pass

    def join_ranks(self, device: torch.device, sharded: bool) -> None:
        pass

    def autocast(self, device: torch.device) -> Any:
        # This keeps any other run of the process from taking this run's backwards for its own.
        return runs.handled_by(self.own_backward)

    def training_step(self) -> Any:
        return nullcontext()

    @contextmanager
    def backward(self, loss: Tensor, loss_id: LossId = 0, **_: Any) -> Iterator[Tensor]:
        self._history.scales.use(loss_id)
        with runs.handled_by(self.own_backward):
            yield loss

    def own_backward(self, call: Call, graph: Graph, loss_id: LossId | None = None) -> Any:
        return call.run()

    def grad(self, outputs: Any, inputs: Any, loss_id: LossId, training: bool, **kwargs: Any) -> Any:
        return torch.autograd.grad(outputs, inputs, **kwargs)

    def unscale(self) -> None:
        pass

    def leave_gradients(self) -> None:
        pass

    def hooks(self, see_grads: bool) -> Any:
        return nullcontext()

    def clip(self, optimizer: Optimizer, clip: Clip) -> None:
        if clip.max_norm:
            nn.utils.clip_grad_norm_(parameters(optimizer), clip.max_norm)
        elif clip.max_value:
            nn.utils.clip_grad_value_(parameters(optimizer), clip.max_value)

    def step(self, optimizer: Optimizer, closure: Closure | None, options: StepOptions) -> Any:
        def evaluate() -> Any:
            loss = closure and closure()
            self.clip(optimizer, options.before_update())
            return loss

        return optimizer.step(**options.arguments, **({} if closure is None else {"closure": evaluate}))

    def skip_together(self, optimizers: Sequence[Optimizer]) -> None:
        pass

    def found_inf(self, optimizer: Optimizer) -> bool:
        return False
