"""The Trainer's plugin, as a mixin that each of Lightning's two namespaces completes."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from precision_plugin._autocast.casts import widened_results
from precision_plugin._core import checkpoint, compact
from precision_plugin._core.scales import LossId
from precision_plugin._core.stats import Clip, GradStats
from precision_plugin._core.step.calls import StepCall, StepOptions, no_closure
from precision_plugin._core.step.set_up import not_in_backward
from precision_plugin._hosts.lightning import averages, metrics, schedules
from precision_plugin._hosts.lightning.base import PluginBase, refuse_unsupported, unwrap
from precision_plugin._hosts.lightning.observers import (
    AFTER_BACKWARD,
    BEFORE_STEP,
    CLIPPING,
    check_step_in_backward,
    user_defines,
)
from precision_plugin._hosts.slow_choice import tell_if_slow
from precision_plugin._shims import lightning as shim
from precision_plugin._shims import methods
from precision_plugin._shims.tensors import is_sharded

_EVALUATION_ENDS = ["on_validation_end", "on_test_end", "on_predict_end"]


def _with_float32_outputs(strategy: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return widened_results(step(*args, **kwargs))


class _Run:
    """The state that lasts from a Trainer's set-up to its teardown."""

    def __init__(self, module: Any, sharded: bool) -> None:
        self.module: Any = weakref.proxy(module)
        self.sharded = sharded
        self.same_grads = False  # true if DDP leaves every rank with the same gradients
        self.in_training_step = False
        self.in_optimizer_step = False
        # A list while Lightning's own clipping can be deferred to the step, which collects the requested clips here.
        self.clips: list[Clip] | None = None
        self.put_off: list[Any] = []  # under `step_in_backward`, the deferred backward, until the step runs it
        self.until_next_batch = ExitStack()


class CheckedLoading:
    """A CheckpointIO mixin that checks the plugin's state as soon as a checkpoint is read.

    Lightning itself shows a plugin its state only after the weights have been loaded.
    """

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        saved: dict[str, Any] = super().load_checkpoint(*args, **kwargs)  # type: ignore[misc]
        if (key := checkpoint.find(saved)) is not None:
            checkpoint.parse(saved[key], key)
        for optimizer_state in saved.get("optimizer_states") or ():
            compact.readable(optimizer_state)
        return saved


class TrainerPlugin(PluginBase):
    _lightning: Any  # the module `lightning.pytorch` or `pytorch_lightning`
    _run: _Run | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_run": None, "_connector": None}

    def convert_module(self, module: Any) -> nn.Module:
        trainer = module.trainer
        refuse_unsupported(trainer.strategy)
        self._choose_precision(trainer.strategy)
        if self._engine.policy.step_in_backward and trainer.state.fn == "fit":
            check_step_in_backward(self._lightning, module)
        engine = self._engine  # reading this property loads the state of any spawned workers
        if self._state_is_from_workers and trainer.state.fn == "fit":
            engine.start_afresh()
            self._state_is_from_workers = False
        sharded = any(map(is_sharded, module.parameters()))
        self._device = trainer.strategy.root_device
        tell_if_slow(engine, self._device)
        self._engine.add_model(module, training=trainer.state.fn == "fit")
        for _, average in averages.half_copies(trainer) if trainer.state.fn == "fit" else ():
            self._engine.add_copy(average)
        self._wrap_saving(trainer.strategy)
        if self._engine.policy.half_weights:
            methods.wrap(trainer, "save_checkpoint", self._save)
        if self._engine.policy.compute_dtype is not torch.float32:
            shim.wrap_strategy(trainer.strategy, shim.EVALUATION_STEPS, _with_float32_outputs)
        if self._engine.mender is not None and trainer.world_size > 1:
            shim.wrap_strategy(trainer.strategy, _EVALUATION_ENDS, self._share_float32_modules)
        self._run = _Run(module, sharded)
        return module  # type: ignore[no-any-return]

    def _share_float32_modules(self, _: Any, end: Callable[[], None]) -> None:
        """Ranks may evaluate different numbers of batches, so they can agree only at the end."""
        if (mender := self._own_engine.mender) is not None:
            mender.share()
        end()

    def connect(self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]) -> tuple[Any, ...]:
        assert self._run is not None
        trainer = self._run.module.trainer
        if isinstance(model, DistributedDataParallel):
            self._engine.add_ddp(model)
            self._run.same_grads = shim.averages_plainly(trainer.strategy)
        elif trainer.world_size > 1:
            self._engine.join_ranks(self._device, self._run.sharded)
        for optimizer in optimizers:
            self._engine.add_optimizer(optimizer)
        return model, optimizers, lr_schedulers

    def teardown(self) -> None:
        engine, run, self._run = self._engine, self._run, None
        self._own_engine = engine.successor(engine.policy)
        if run is not None:
            run.until_next_batch.close()
            methods.unwrap_all(run.module.trainer)
            methods.unwrap_all(strategy := run.module.trainer.strategy)
            if engine.policy.compact_checkpoints:  # the user may still save a checkpoint after the fit
                self._wrap_saving(strategy)
            if self._mailbox is not None and run.module.trainer.local_rank == 0:
                self._mailbox.post(self.state_dict())
        engine.close()  # this comes last, since a warnings filter may turn its warning about skips into an error

    def autocast_context_manager(self) -> Any:
        policy = self._own_engine.policy
        if policy.compute_dtype is torch.float32:
            return nullcontext()
        return torch.autocast(self._device.type, policy.compute_dtype, cache_enabled=policy.cache_casts)

    def forward_context(self) -> Any:
        return self._own_engine.autocast(self._device)

    @contextmanager
    def train_step_context(self) -> Iterator[None]:
        run = self._run
        assert run is not None
        run.until_next_batch.close()
        self._add_optimizers()
        with ExitStack() as stack:
            stack.callback(setattr, run, "in_training_step", False)
            run.in_training_step = True
            stack.enter_context(self.forward_context())
            stack.enter_context(self._own_engine.training_step())
            if (in_backward := self._own_engine.in_backward) is not None:
                stack.enter_context(in_backward.watching_forward())
            if not run.module.automatic_optimization:
                self._gate_schedulers(run.module.trainer, stack)
            yield
        if not run.module.automatic_optimization:
            self._end_batch(run.module.trainer)

    def _gate_schedulers(self, trainer: Any, until: ExitStack) -> None:
        for optimizer in map(unwrap, trainer.optimizers) if trainer.lr_scheduler_configs else ():
            for config in schedules.per_step(trainer, optimizer):
                schedules.gate(config, functools.partial(self.step_was_skipped, optimizer), until)

    def _add_optimizers(self) -> None:
        """Add the Trainer's optimizers that are new to the engine, since the user may add or replace optimizers."""
        assert self._run is not None
        for optimizer in self._run.module.trainer.optimizers:
            if optimizer not in self._own_engine.added_optimizers:
                self._own_engine.add_optimizer(unwrap(optimizer))

    def _around_manual_hooks(self, module: Any, hooks: tuple[str, ...]) -> AbstractContextManager[None]:
        """Return a context for hooks that manual optimization runs inside the training step, and so under autocast."""
        return self._own_engine.hooks(see_grads=user_defines(self._lightning, module, hooks) is not None)

    def _is_training(self) -> bool:
        return self._run is not None and self._run.in_training_step

    @torch.compiler.disable
    def backward(
        self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, loss_id: LossId = 0, **kwargs: Any
    ) -> None:
        self._add_optimizers()
        engine, manual = self._own_engine, not model.automatic_optimization
        if engine.policy.step_in_backward:
            if self._run is None or not self._run.in_optimizer_step:
                raise not_in_backward("a backward ran outside the optimizer's step. Step each batch, with its closure")
            self._run.put_off[:] = [engine.backward(tensor, loss_id, unscale=False)]
            return
        if user_defines(self._lightning, model, ("backward",)):
            with engine.training(loss_id):
                model.backward(tensor, *args, **kwargs)
            return
        with engine.backward(tensor, loss_id, unscale=manual, inputs=kwargs.get("inputs")) as scaled:
            model.backward(scaled, *args, **kwargs)
        if not manual and user_defines(self._lightning, model, AFTER_BACKWARD):
            engine.unscale()
        elif not manual and not (self._run is not None and self._run.in_optimizer_step):
            engine.leave_gradients()  # this batch only accumulates, or the module's `optimizer_step` ran the closure

    @torch.compiler.disable
    def post_backward(self, tensor: Tensor, module: Any) -> Tensor:
        with nullcontext() if module.automatic_optimization else self._around_manual_hooks(module, AFTER_BACKWARD):
            return self._lightning.plugins.Precision.post_backward(self, tensor, module)  # type: ignore[no-any-return]

    @torch.compiler.disable
    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:
        engine, run = self._own_engine, self._run
        assert run is not None
        automatic = model.automatic_optimization
        sees_grads = automatic and user_defines(self._lightning, model, BEFORE_STEP)
        clips_plainly = automatic and not (sees_grads and user_defines(self._lightning, model, CLIPPING))
        has_closure = closure is not self._lightning.core.optimizer.do_nothing_closure
        runs_user_code = sees_grads or user_defines(self._lightning, model, (*AFTER_BACKWARD, "backward"))
        may_differ = not automatic or not has_closure or runs_user_code or model.trainer.accumulate_grad_batches > 1

        def evaluate() -> Any:
            run.in_optimizer_step = True
            loss = closure()
            run.in_optimizer_step = False
            return loss

        def before_update() -> Clip:
            clips = [Clip()]
            if sees_grads:
                engine.unscale()
            run.clips = clips if clips_plainly else None
            with nullcontext() if automatic else self._around_manual_hooks(model, BEFORE_STEP):
                shim.run_hooks_and_clip(self, model, optimizer)
            run.clips = None
            return clips[-1]

        def step_in_backward(call: StepCall) -> GradStats | None:
            return engine.in_backward.step(call, run.put_off.pop()) if engine.in_backward and run.put_off else None

        own_update = step_in_backward if engine.in_backward else None
        options = StepOptions(kwargs, before_update, run.same_grads and not may_differ, own_update)
        value = engine.step(optimizer, evaluate if has_closure else no_closure, options)
        if automatic:
            for config in schedules.per_step(model.trainer, optimizer) if model.trainer.lr_scheduler_configs else ():
                if engine.was_skipped(optimizer):
                    schedules.hold(config, run.until_next_batch)
            self._end_batch(model.trainer)
        return value

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        self._clip(optimizer, Clip(max_norm=float(clip_val)))

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        self._clip(optimizer, Clip(max_value=float(clip_val)))

    @torch.compiler.disable
    def _clip(self, optimizer: Optimizer, clip: Clip) -> None:
        run = self._run
        if run is not None and run.clips is not None and shim.is_clipping(run.module):
            run.clips.append(clip)
        else:
            self._own_engine.clip(unwrap(optimizer), clip)

    def _end_batch(self, trainer: Any) -> None:
        steps = self._own_engine.end_batch()
        if trainer.loggers:
            metrics.log(self._own_engine, trainer, steps)
        averagers = [one for one in trainer.callbacks if isinstance(one, self._lightning.callbacks.WeightAveraging)]
        if averagers and steps and all([stats.found_inf for stats in steps]):
            shim.pass_over_step(averagers, trainer)

    def on_save_checkpoint(self, saved: dict[str, Any]) -> None:
        # Lightning saves a plugin's state under its class name, where this class would not find a subclass's state.
        saved[checkpoint.KEY] = self.state_dict()
        if for_lightning := self.scaler.state_dict():
            saved[checkpoint.LIGHTNING_KEY] = for_lightning

    def on_load_checkpoint(self, saved: dict[str, Any]) -> None:
        if self._run is not None:
            self._engine.reload(self._run.module, saved.get("state_dict", {}))
            averages.load_again(self._lightning, self._run.module.trainer, saved)
        # Lightning itself passes the state under "native_amp_scaling_state", or under this class's name, to
        # `load_state_dict` right after this call. So those two are not loaded here.
        key = checkpoint.find(saved)
        if key == "native_amp_scaling_state":
            checkpoint.parse(saved[key], key)
        elif key is not None and key != type(self).__qualname__:
            self._engine.load_state_dict(saved[key], key)
