"""One batch of a run, in four calls: `training_step`, `backward`, `step` and `end_batch`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin._compat import scope
from precision_plugin._compat.backward_entry import Call
from precision_plugin._core import runs
from precision_plugin._core.add_ons import Diagnosis, Mender, Models, Spikes, Weights
from precision_plugin._core.autocast_state import autocast_disabled, drop_casts
from precision_plugin._core.backwards import Backwards
from precision_plugin._core.buffers import Buffers
from precision_plugin._core.gradients import Gradients
from precision_plugin._core.graph import Graph
from precision_plugin._core.scales import OWN_ID, LossId, Scales
from precision_plugin._core.stats import Clip, Flag, GradStats, either
from precision_plugin._core.step.calls import Closure, StepOptions
from precision_plugin._core.step.steps import Steps
from precision_plugin._core.step.update import Updates
from precision_plugin._core.undo import Undo
from precision_plugin._hardware import is_capturing
from precision_plugin._policy import Policy
from precision_plugin._shims.modules import with_buffers
from precision_plugin._trees import widened
from precision_plugin.optim._stepping import parameters


class CoreEngine:
    """The calls by which a host runs one batch. The engine holds models and optimizers by weak references.

    `steps_end_batches` is for hosts that do not say where a batch ends, such as a plain loop. With it, each optimizer
    step ends a batch.
    """

    def __init__(
        self,
        policy: Policy,
        steps_end_batches: bool,
        gradients: Gradients,
        weights: Weights,
        models: Models,
        diagnosis: Diagnosis,
        spikes: Spikes | None,
        backwards: type[Backwards],
    ) -> None:
        self.policy, self.steps_end_batches = policy, steps_end_batches
        self._gradients, self._history, self._ranks = gradients, gradients.history, gradients.ranks
        self._weights, self._models, self._diagnosis = weights, models, diagnosis
        self._updates = Updates(weights, gradients, spikes, self.end_batch if steps_end_batches else None)
        self._steps = Steps(policy, self._updates)
        self.backwards = backwards(policy, gradients, models, diagnosis, self._parameters)
        # A host that refuses the user's own backwards, as Fabric does, sets this to a context that allows them.
        self.around_own_backward: Callable[[], AbstractContextManager[Any]] = nullcontext
        # An add-on may set this to surround each eager call of a model by the user's step (see `scope.thread`).
        self.call_model: Callable[..., Any] | None = None
        self.mender: Mender | None = None
        self._undo_batch, self._buffers = Undo(), Buffers()  # these restore the buffers after a skipped batch
        # While this is false, the state is new or has just been loaded, and belongs to whichever model trains next.
        self._has_trained = False
        self._streak = 0  # the number of steps in a row that had been skipped at the end of the last batch
        self._batch_is_captured = False  # true if a CUDA graph has captured this batch's forward
        self._model_parameters: list[Tensor] | None = None  # this is None between batches

    # The forward.

    @contextmanager
    def autocast(self, device: torch.device) -> Iterator[None]:
        """Surround any forward, in training or not, with autocast and the run's scope."""
        policy, casts = self.policy, nullcontext[Any]()
        if policy.compute_dtype is not torch.float32:
            drop_casts()
            if device.type not in self._models.device_types:
                self._models.use_rules(device.type)
            casts = torch.autocast(device.type, policy.compute_dtype, cache_enabled=policy.cache_casts)  # type: ignore
        if self._weights.may_be_packed:
            self._weights.pack()
        place = scope.INNER if scope.thread.place == scope.INNER else scope.STEP  # a model may enter this again
        try:
            with (
                casts,
                scope.entered(self._models.settings, place, self.call_model),
                runs.handled_by(self.own_backward),
            ):
                yield
        except Exception as error:
            self._models.explain(error)
            raise

    @contextmanager
    def training_step(self) -> Iterator[None]:
        """Surround a host's training step, inside `autocast`."""
        self._begin_batch()
        watching: AbstractContextManager[Any]
        watching = self._diagnosis.forward(None, None) if self._diagnosis.is_watching else nullcontext()
        # The diagnosis runs the step eagerly too.
        if self.mender is not None and self.mender.is_eager and not self._diagnosis.is_watching:
            watching = torch.compiler.set_stance("force_eager")
        scope.thread.in_training_step = True
        try:
            with runs.handled_by(functools.partial(self.own_backward, loss_id=OWN_ID)), watching:
                yield
        finally:
            scope.thread.in_training_step = False
            if self._steps.hooked.progress is not None:
                self._steps.hooked.unwind_failed_step()

    @contextmanager
    def model_forward(self, model: nn.Module, inputs: Any, device_type: str) -> Iterator[Callable[[Any], None]]:
        """Surround a model's forward in a plain loop. The function that this yields is to be called on the output."""

        def on_output(output: Any) -> None:
            runs.claim(self, output)
            diagnose(output)

        if model.training:
            self._begin_batch()
        self._weights.pack()
        self.use_device(device_type)
        with (
            scope.entered(self._models.settings, scope.STEP, self.call_model),
            self._diagnosis.forward(model, inputs) as diagnose,
        ):
            yield on_output

    def use_device(self, device_type: str) -> None:
        """Register the operator rules for a type of device on which the run's forwards will run."""
        if self.policy.compute_dtype is not torch.float32:
            self._models.use_rules(device_type)

    def _begin_batch(self) -> None:
        if self._history.batch.steps:  # a module's own `optimizer_step` has called the optimizer's `step` directly
            self.end_batch()
        if self._model_parameters is None:
            modules, params = self._models.refresh()
            self._weights.has_begun, self._batch_is_captured = True, is_capturing()
            if owners := with_buffers(modules):
                self._buffers.keep(self._undo_batch, owners, self._has_overflowed)
            # In a plain loop a batch may never end, so the engine must not hold on to the model's parameters.
            self._model_parameters = [] if self.steps_end_batches else params

    def _has_overflowed(self) -> Flag:
        """Return a flag that says whether anything in this batch has overflowed, without waiting for the device."""
        flags = [stats.found_inf_flag for _, stats in self._history.batch.steps]
        return functools.reduce(either, flags, self._gradients.overflows.in_batch)

    # The backward.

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
        """Surround a host's backward, and yield the scaled loss on which to call it.

        With `unscale`, the gradients are unscaled on exit, and only this backward's own gradients decide how its scale
        changes. Without `unscale`, they stay scaled for the step. If the backward overflows for one of the `guarded`
        optimizers, then each of those optimizers skips its next step.
        """
        call = Call((loss,), inputs=() if inputs is None else _listed(inputs))
        if self._steps.hooked.progress is not None:
            self._steps.hooked.unwind_failed_step()
        with self.backwards.of_batch(call, Graph([loss]), loss_id, unscale, guarded) as scale:
            yield widened(loss) * scale if scale != 1.0 else widened(loss)

    def training(self, loss_id: LossId) -> AbstractContextManager[None]:
        """Return a context in which the user's own backwards are part of the batch.

        A backward into the run's parameters uses the scale of `loss_id` there.
        """
        return runs.handled_by(functools.partial(self.own_backward, loss_id=loss_id))

    def own_backward(self, call: Call, graph: Graph, loss_id: LossId | None = None) -> Any:
        """Run a backward that the user has started with `backward` or `torch.autograd.grad`.

        `loss_id` is None outside a training step. A plain loop has no such step, so there the backward counts as
        training if any of the models is in training mode.
        """
        if loss_id is None and self.steps_end_batches and any([model.training for model in self._models] or [True]):
            loss_id = OWN_ID
        may_hide_parameters = graph.function_nodes and not call.inputs
        is_of_batch = call.accumulate_grad and (may_hide_parameters or self.reaches(call.inputs or graph.leaves, True))
        with self.around_own_backward():
            if loss_id is None or not is_of_batch:
                return self.backwards.of_user(call, graph, is_training=loss_id is not None)
            self._steps.hooked.unwind_failed_step()
            with self.backwards.of_batch(call, graph, loss_id, unscale=True) as scale:
                return call.run(scale)

    def grad(self, outputs: Any, inputs: Any, loss_id: LossId, training: bool, **kwargs: Any) -> Any:
        """Run `torch.autograd.grad` under the scale of `loss_id`.

        After an overflow all returned values are NaN, because a clamp in user code could hide an infinity.
        """

        def run(call: Call, graph: Graph) -> Any:
            with self.around_own_backward():
                if training:
                    return self.backwards.of_loss_id(call, graph, loss_id)
                return self.backwards.of_user(call, graph, is_training=False)

        with runs.handled_by(run):
            return widened(torch.autograd.grad(outputs, inputs, **kwargs))

    def reaches(self, tensors: Iterable[Any], known: bool = False) -> bool:
        """Return whether one of the tensors is a parameter of the run.

        Unless `known` is true, any other leaf to which a backward of the run has given a gradient counts too.
        """
        ids = set(map(id, tensors))
        if not known and any([key in self.backwards.reached for key in ids]):
            return True
        return not ids.isdisjoint(map(id, self._parameters()))

    def _parameters(self, *more: Tensor) -> list[Tensor]:
        of_optimizers = [p for optimizer in self._steps.managed for p in parameters(optimizer)]
        found = (*(self._model_parameters or self._models.parameters()), *more, *of_optimizers)
        return list({id(p): p for p in found}.values())

    # User code between the backward and the step.

    def unscale(self) -> None:
        """Unscale the gradients now, because user code is about to read them."""
        self._gradients.unscale(self._parameters())

    def leave_gradients(self) -> None:
        """Hand the gradients to user code, which may or may not read them, if no step follows a backward at once."""
        self._gradients.leave(self._parameters())

    @contextmanager
    def hooks(self, see_grads: bool) -> Iterator[None]:
        """Surround hooks that run between a backward and its step.

        `see_grads` says that the hooks hold user code, which could hide an overflow by changing the gradients.
        """
        with autocast_disabled(), self._gradients.overflows.kept_through_hooks() if see_grads else nullcontext():
            yield

    def note_zeroed(self, params: Iterable[Tensor]) -> None:
        """Note that `zero_grad` has filled these parameters' gradients with zeros, which ends their overflows."""
        self._gradients.overflows.forget(params := list(params))
        zeroed = self._gradients.zeroed
        zeroed.are_kept = zeroed.are_kept or self.reaches(params, known=True)

    def clip(self, optimizer: Optimizer, clip: Clip) -> None:
        params = parameters(optimizer)
        self._gradients.unscale_and_clip(params, self._gradients.measure(params), clip)

    def clip_by_norm(self, params: list[Tensor], max_norm: float) -> Tensor:
        """Do the work of `clip_grad_norm_`, for a host that clips in a separate call before the step."""
        return self._gradients.clip_by_norm(params, max_norm).norm_on_device

    def one_step_takes_all(self) -> bool:
        """Return whether a single optimizer has all trainable parameters.

        In a plain loop, only then does the step measure all gradients, so that it can decide on the loss scale.
        """
        if len(optimizers := self.optimizers) != 1:
            return False
        own = set(map(id, parameters(optimizers[0])))
        return not any([p.requires_grad for p in self._models.parameters() if id(p) not in own])

    # The step.

    def step(self, optimizer: Optimizer, closure: Closure | None, options: StepOptions) -> Any:
        """Step the optimizer, and return what `optimizer.step` would return."""
        return self._steps.step(optimizer, closure, options)

    def guard(self, optimizer: Optimizer) -> None:
        """Guard an unmanaged optimizer if it steps tensors of the run. This runs before every step in the process."""
        if self._steps.hooked.is_unguarded(optimizer) and self.reaches(parameters(optimizer)):
            self._steps.watch_unmanaged(optimizer)

    def skip_together(self, optimizers: Sequence[Optimizer]) -> None:
        """Make all of these optimizers skip their next step if any of them would skip it."""
        self._updates.skip_together(optimizers)

    def end_batch(self) -> list[GradStats]:
        """Update the scales, and raise if too many steps have been skipped. Return the stats of the batch's steps."""
        # Only the step is being captured. Each replay would restore the buffers that were saved for this one batch.
        if not self._batch_is_captured and is_capturing():
            self._undo_batch.pop_all()
        self._undo_batch.close()
        self._gradients.overflows.end_batch()
        self._has_trained = True
        batch = self._history.batch
        self._model_parameters, steps = None, [stats for _, stats in batch.steps]
        streak_before, self._streak = self._streak, self._history.end_batch()
        if self.mender is not None:
            self.mender.end_batch(batch)
        if self._streak or streak_before:
            self._diagnosis.review(self._streak, self._ranks.first_text)
        return steps

    # Queries. Each of these may wait for the device.

    def found_inf(self, optimizer: Optimizer) -> bool:
        """Whether a backward has left the optimizer a gradient that is not finite."""
        return self._gradients.found_inf(optimizer)

    def last_step(self, optimizer: Optimizer) -> GradStats | None:
        return self._updates.last.get(optimizer)

    def was_skipped(self, optimizer: Optimizer, since_backward: bool = False) -> bool:
        stats = self.last_step(optimizer) if self._gradients.stepped or not since_backward else None
        return stats is not None and stats.found_inf

    def scales(self) -> Scales:
        """Return the loss scales, brought up to date. The caller must not change them."""
        self._history.read()
        return self._history.scales

    def skipped_steps(self) -> int:
        return self._history.skips()

    @property
    def models(self) -> list[nn.Module]:
        return list(self._models)

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers that the host knows, without the unmanaged ones."""
        return list(self._steps.managed)


def _listed(inputs: Any) -> tuple[Any, ...]:
    """Return the tensors, or the edges of the graph, that `backward(inputs=...)` names."""
    values = inputs.values() if isinstance(inputs, dict) else inputs if isinstance(inputs, list | tuple) else [inputs]
    return tuple(values)


def _rebuild(policy: object, steps_end_batches: bool, state: dict[str, Any]) -> tuple[Any, ...]:
    """The pickles of versions 0.1 and 0.2 name this function. It returns what `Engine.pickled` does."""
    names = {field.name for field in dataclasses.fields(Policy)}
    return {name: value for name, value in vars(policy).items() if name in names}, steps_end_batches, state
