"""The Trainer's plugin, as a mixin that each of Lightning's two namespaces completes."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from precision_plugin._core import checkpoint
from precision_plugin._core.judge import Clip
from precision_plugin._core.loss_scale import LossId
from precision_plugin._core.model.averages import accept_half_weights
from precision_plugin._core.model.half_weights import saved_to_host
from precision_plugin._core.model.regions import autocast_disabled, drop_casts
from precision_plugin._lightning import metrics, schedules, shim
from precision_plugin._lightning.observers import (
    AFTER_BACKWARD,
    AFTER_STEP,
    BEFORE_STEP,
    CLIPPING,
    overrides,
    user_defines,
)
from precision_plugin._lightning.plugin import PluginBase, refuse_unsupported, unwrap


class _Run:
    """What lasts from a Trainer's set-up to its teardown."""

    def __init__(self, module: Any) -> None:
        self.module = weakref.proxy(module)
        self.optimizers: list[Optimizer] = []  # those that the engine has been shown
        self.same_gradients = False
        self.in_training_step = False
        self.in_optimizer_step = False
        self.fold_clip = False
        self.until_next_batch = ExitStack()
        self.until_step_ends = ExitStack()


class CheckedLoading:
    """For a CheckpointIO. Lightning shows a plugin its state only after it has loaded the weights."""

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        saved: dict[str, Any] = super().load_checkpoint(*args, **kwargs)  # type: ignore[misc]
        if (key := checkpoint.find(saved)) is not None:
            checkpoint.parse(saved[key], key)
        return saved


class TrainerPlugin(PluginBase):
    _lightning: Any  # the namespace
    _run: _Run | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_run": None}

    def convert_module(self, module: Any) -> nn.Module:
        trainer = module.trainer
        refuse_unsupported(trainer.strategy)
        sharded = self._refuse_half_shards(module)
        self._device = trainer.strategy.root_device
        self._engine.models.add(module)
        for callback in trainer.callbacks if self._engine.policy.half_weights else ():
            for value in vars(callback).values():
                accept_half_weights(value)
        if self._engine.policy.half_weights:
            shim.collect_weights_within(trainer.strategy, saved_to_host)
        self._engine.ranks.sharded = sharded and trainer.world_size > 1
        self._run = _Run(module)
        return module  # type: ignore[no-any-return]

    def connect(self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]) -> tuple[Any, ...]:
        assert self._run is not None
        trainer, ranks = self._run.module.trainer, self._engine.ranks
        if isinstance(model, DistributedDataParallel):
            ranks.follow(model)
            self._run.same_gradients = shim.averages_plainly(trainer.strategy)
        elif trainer.world_size > 1:
            ranks.join(self._device)
        for optimizer in optimizers:
            self._engine.stepper.watch(optimizer)
        return model, optimizers, lr_schedulers

    def teardown(self) -> None:
        engine, run, self._run = self._engine, self._run, None
        engine.release()
        self._own_engine = engine.successor(engine.policy)
        if run is not None:
            run.until_next_batch.close()
            shim.collect_weights_within(run.module.trainer.strategy, None)
            if self._mailbox is not None and run.module.trainer.local_rank == 0:
                self._mailbox.post(self.state_dict())

    def autocast_context_manager(self) -> Any:
        return self._autocast()

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        drop_casts()
        with self._autocast():
            yield

    @contextmanager
    def train_step_context(self) -> Iterator[None]:
        run, engine = self._run, self._engine
        assert run is not None
        run.until_next_batch.close()
        if engine.has_stepped:  # the module's own `optimizer_step` stepped the bare optimizer
            engine.end_batch()
        self._watch_optimizers()
        engine.begin_batch()
        with run.until_step_ends as stack:
            run.in_training_step = True
            stack.callback(setattr, run, "in_training_step", False)
            stack.enter_context(self.forward_context())
            stack.callback(engine.stepper.abandon)
            if engine.diagnosis.probe is not None:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(engine.diagnosis.probe.observing())
            if not run.module.automatic_optimization and not engine.policy.passthrough:
                self._gate_schedulers(run)
            yield
        if not run.module.automatic_optimization:
            self._end_batch(run.module.trainer)

    def _gate_schedulers(self, run: _Run) -> None:
        trainer = run.module.trainer
        for optimizer in run.optimizers if trainer.lr_scheduler_configs else ():
            for config in schedules.per_step(trainer, optimizer):
                schedules.gate(config, functools.partial(self.step_was_skipped, optimizer), run.until_step_ends)

    def _watch_optimizers(self) -> None:
        """The user may have added or replaced some."""
        assert self._run is not None
        if (now := list(self._run.module.trainer.optimizers)) != self._run.optimizers:
            self._run.optimizers = now
            for optimizer in now:
                self._engine.stepper.watch(unwrap(optimizer))

    def _is_training(self) -> bool:
        return self._run is not None and self._run.in_training_step

    def _user_overrides(self, module: Any, hooks: tuple[str, ...]) -> bool:
        return user_defines(self._lightning, module, hooks)

    def pre_backward(self, tensor: Tensor, module: Any) -> Tensor:
        return self._lightning.plugins.Precision.pre_backward(self, tensor, module)  # type: ignore[no-any-return]

    @torch.compiler.disable
    def backward(
        self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, loss_id: LossId = 0, **kwargs: Any
    ) -> None:
        engine, manual = self._engine, not model.automatic_optimization
        self._watch_optimizers()
        shown = overrides(model, self._lightning.LightningModule, "backward")
        with engine.backward(tensor, loss_id, reveal=manual, inputs=kwargs.get("inputs"), shown=shown) as scaled:
            model.backward(scaled, *args, **kwargs)
        if manual or engine.policy.passthrough:
            return
        # A module's own `optimizer_step` may run the closure itself, and then look.
        inside = self._run is not None and self._run.in_optimizer_step
        if self._user_overrides(model, AFTER_BACKWARD if inside else (*AFTER_BACKWARD, "optimizer_step")):
            engine.reveal()

    @torch.compiler.disable
    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:
        engine, run = self._engine, self._run
        assert run is not None
        if engine.policy.passthrough:
            return self._lightning.plugins.Precision.optimizer_step(self, optimizer, model, closure, **kwargs)
        automatic = model.automatic_optimization
        looks = automatic and self._user_overrides(model, BEFORE_STEP)
        no_closure = closure is self._lightning.core.optimizer.do_nothing_closure
        may_differ = not automatic or no_closure or looks or self._user_overrides(model, AFTER_BACKWARD)
        engine.ranks.same_gradients = run.same_gradients and not may_differ
        later = (*AFTER_STEP, "on_train_epoch_end") if model.trainer.is_last_batch else AFTER_STEP
        engine.stepper.watch(optimizer).keep_grads = automatic and self._user_overrides(model, later)

        def evaluate() -> Any:
            run.in_optimizer_step = True
            loss = closure()
            run.in_optimizer_step = False
            if looks:
                engine.reveal()
            run.fold_clip = automatic and not (looks and self._user_overrides(model, CLIPPING))
            with autocast_disabled():
                shim.run_hooks_and_clip(self, model, optimizer)
            run.fold_clip = False
            return loss

        result = engine.stepper.step(optimizer, evaluate, closure_first=automatic or no_closure, **kwargs)
        if automatic:
            for config in schedules.per_step(model.trainer, optimizer):
                if engine.step_was_skipped(optimizer):
                    schedules.hold(config, run.until_next_batch)
            self._end_batch(model.trainer)
        return result

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        self._clip(optimizer, Clip(max_norm=float(clip_val)), "clip_grad_by_norm")

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        self._clip(optimizer, Clip(max_value=float(clip_val)), "clip_grad_by_value")

    @torch.compiler.disable
    def _clip(self, optimizer: Optimizer, clip: Clip, method: str) -> None:
        engine = self._engine
        if engine.policy.passthrough:
            getattr(self._lightning.plugins.Precision, method)(self, optimizer, max(clip))
        elif self._run is not None and self._run.fold_clip and shim.is_clipping(self._run.module):
            engine.stepper.watch(unwrap(optimizer)).clip = clip
        else:
            engine.clip(unwrap(optimizer), clip)

    def clip_gradients(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        self._lightning.plugins.Precision.clip_gradients(self, optimizer, *args, **kwargs)

    def _end_batch(self, trainer: Any) -> None:
        engine = self._engine
        if not engine.policy.passthrough:
            engine.end_batch()
            metrics.log(engine, trainer)

    def on_save_checkpoint(self, saved: dict[str, Any]) -> None:
        saved[checkpoint.KEY] = self.state_dict()  # a subclass's own key would hide it from this class
        if for_lightning := self.scaler.state_dict():
            saved[checkpoint.LIGHTNING_KEY] = for_lightning

    def on_load_checkpoint(self, saved: dict[str, Any]) -> None:
        # Lightning itself hands these two keys to `load_state_dict`, right after this call.
        key = checkpoint.find(saved)
        if key == "native_amp_scaling_state":
            checkpoint.parse(saved[key], key)
        elif key is not None and key != type(self).__qualname__:
            self._engine.load_state_dict(saved[key], key)
