"""Takes the place of an Accelerator's own mixed precision, by wrapping public methods of that one object."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import SCALER_NAME
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from precision_plugin._autocast import module_hooks, regions
from precision_plugin._autocast.casts import widened_results
from precision_plugin._autocast.models import add_hooks
from precision_plugin._core import checkpoint
from precision_plugin._core.autocast_state import autocast_disabled
from precision_plugin._core.scales import LossId
from precision_plugin._core.step.calls import StepOptions
from precision_plugin._core.undo import Undo
from precision_plugin._engine import Engine, check_set_up
from precision_plugin._half_weights.weights import left_runnable
from precision_plugin._hosts import loops
from precision_plugin._hosts.scaler import Scaler
from precision_plugin._policy import make_policy
from precision_plugin._scaling.schedules import MovingScales
from precision_plugin._shims import methods

Method = Callable[..., Any]


class _Scaler(Scaler):
    def state_dict(self) -> dict[str, Any]:
        """Never return an empty dict, which GradScaler would refuse if a float16 run resumed without the plugin."""
        return super().state_dict() or checkpoint.as_grad_scaler(MovingScales(make_policy()))


class _Optimizer(AcceleratedOptimizer):  # type: ignore[misc]
    link: "Link"

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if not self.gradient_state.sync_gradients:
            return None
        return self.link.engine.step(self.optimizer, closure, StepOptions())

    @property
    def step_was_skipped(self) -> bool:
        return self.link.engine.was_skipped(self.optimizer)

    def state_dict(self) -> Any:
        """Return the optimizer's state with the plugin's state added under one more key.

        Both Accelerate and transformers' Trainer save this dict. Without the plugin, an optimizer ignores the key.
        """
        engine = self.link.engine
        return {**engine.optimizer_to_save(self.optimizer.state_dict), checkpoint.KEY: engine.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.link.scaler.load_state_dict(state_dict.get(checkpoint.KEY, {}))
        self.optimizer.load_state_dict({key: value for key, value in state_dict.items() if key != checkpoint.KEY})

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Make a copy or a pickle a plain AcceleratedOptimizer, with no link to the plugin."""
        state = {name: value for name, value in vars(self).items() if name != "link" and not callable(value)}
        return object.__new__, (AcceleratedOptimizer,), state


class Link:
    """Connects an Accelerator to its engine. In a search over hyperparameters, each trial has a new Accelerator.

    A method that is named like one of the Accelerator's wraps that method. It is given the accelerator, the original
    method, and the arguments of the call.
    """

    def __init__(self, engine: Engine, device: torch.device) -> None:
        self.engine, self.device = engine, device
        self.trainer_runs = False  # true inside a Trainer's `train`, `evaluate` or `predict`
        self.trains = True  # false while a Trainer only evaluates
        self._after_run = ExitStack()
        self.scaler = _Scaler(lambda: self.engine)

    def connect(self, accelerator: Accelerator) -> None:
        self.device, accelerator.scaler, accelerator.native_amp = accelerator.device, self.scaler, False
        for name in (
            "prepare prepare_model prepare_optimizer autocast backward clip_grad_norm_ get_state_dict save_state "
            "load_state free_memory end_training"
        ).split():
            methods.wrap_for_good(accelerator, name, getattr(self, name))

    # The start and end of a run.

    def adopt(self, model: nn.Module) -> None:
        """Prepare the model, so that its `forward` and `generate` run under autocast and return float32."""
        if model in self.engine.models:
            return
        self._after_run.enter_context(left_runnable(model))
        loops.adopt(self.engine, model, self.device.type, self.trains)
        if (dtype := self.engine.policy.compute_dtype) is not torch.float32:
            region = regions.Region(dtype, uncached=not self.engine.policy.cache_casts)
            add_hooks(model, region.install(model))
            if hasattr(type(model), "generate"):  # `generate` calls parts of the model directly, such as the encoder
                module_hooks.wrap(model, "generate", self._in_autocast)

    def _in_autocast(self, _: nn.Module, method: Method, *args: Any, **kwargs: Any) -> Any:
        with self.engine.autocast(self.device):
            return widened_results(method(*args, **kwargs))

    def close(self) -> None:
        engine, self.engine = self.engine, self.engine.successor(self.engine.policy)
        with self._after_run:
            engine.close()

    def prepare(self, accelerator: Accelerator, prepare: Method, *objects: Any, **kwargs: Any) -> Any:
        models = [one for one in objects if isinstance(one, nn.Module)]
        optimizers = [_inner(one) for one in objects if isinstance(one, torch.optim.Optimizer)]
        check_set_up(self.engine.policy, [self.unwrapped(accelerator, model) for model in models], optimizers)
        return prepare(*objects, **kwargs)

    def unwrapped(self, accelerator: Accelerator, model: nn.Module) -> nn.Module:
        inner: nn.Module = accelerator.unwrap_model(model, keep_torch_compile=False)
        if inner not in self.engine.models and any(isinstance(one, DistributedDataParallel) for one in model.modules()):
            raise ValueError(
                "This model is inside DistributedDataParallel already, which would stop averaging once its weights "
                "are cast. Pass the model itself: Accelerate wraps it."
            )
        return inner

    def prepare_model(
        self, accelerator: Accelerator, prepare: Method, model: nn.Module, *args: Any, **kwargs: Any
    ) -> Any:
        self.adopt(self.unwrapped(accelerator, model))
        return self.follow(accelerator, prepare(model, *args, **kwargs))

    def follow(self, accelerator: Accelerator, outer: nn.Module) -> nn.Module:
        """Extend the run to the wrappers and the shallow copies in which a prepared model is going to run."""
        for module in outer.modules():
            if isinstance(module, DistributedDataParallel):
                self.engine.add_ddp(module)
            elif isinstance(module, nn.DataParallel) and self.engine.policy.half_weights:
                # Outside autocast, the first device's replica would get float32 views, and so materialize each weight.
                methods.wrap(module, "replicate", self._in_autocast)
        module_hooks.conceal(self.unwrapped(accelerator, outer), outer)
        return outer

    def prepare_optimizer(self, accelerator: Accelerator, prepare: Method, *args: Any, **kwargs: Any) -> Any:
        prepared = prepare(*args, **kwargs)
        if accelerator.has_lomo_optimizer:
            raise ValueError("LOMO runs its own backward, with its own loss scale. Choose another optimizer.")
        return self.manage(prepared)

    def manage(self, prepared: Any) -> Any:
        prepared.__class__, prepared.link, prepared.scaler = _Optimizer, self, None
        self.engine.add_optimizer(prepared.optimizer)
        return prepared

    def free_memory(self, _: Accelerator, free: Method, *objects: Any) -> Any:
        """Free memory without ending the run, since training loops also call this between batches."""
        self.engine.unscale()  # gradients that are still scaled keep their parameters alive
        return free(*objects)

    def end_training(self, _: Accelerator, end: Method) -> None:
        try:
            self.close()
        finally:
            end()

    # A batch.

    @contextmanager
    def autocast(self, accelerator: Accelerator, _: Method, autocast_handler: Any = None) -> Iterator[None]:
        is_on = getattr(autocast_handler or accelerator.autocast_handler, "enabled", True)
        with self.engine.autocast(self.device) if is_on else autocast_disabled():
            yield

    @torch.compiler.disable
    def backward(self, accelerator: Accelerator, _: Method, loss: Tensor, loss_id: LossId = 0, **kwargs: Any) -> None:
        engine, loss = self.engine, loss / accelerator.gradient_accumulation_steps
        stays_scaled = engine.one_step_takes_all()
        try:
            with engine.backward(loss, loss_id, unscale=not stays_scaled, inputs=kwargs.get("inputs")) as scaled:
                scaled.backward(**kwargs)
        finally:  # the user's loop may catch an error, and go on to read what has accumulated
            if stays_scaled:
                engine.leave_gradients()

    @torch.compiler.disable
    def clip_grad_norm_(self, _: Accelerator, clip: Method, parameters: Any, max_norm: Any, norm_type: Any = 2) -> Any:
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if self.engine.policy.passthrough or float(norm_type) != 2 or not max_norm > 0:
            return clip(params, max_norm, norm_type)
        return self.engine.clip_by_norm(params, float(max_norm))

    # Saving and loading.

    def get_state_dict(self, _: Accelerator, collect: Method, *args: Any, **kwargs: Any) -> Any:
        return self.engine.weights_to_save(functools.partial(collect, *args, **kwargs))

    def save_state(self, _: Accelerator, save: Method, *args: Any, **kwargs: Any) -> Any:
        with self.engine.saving():
            return save(*args, **kwargs)

    def load_state(self, accelerator: Accelerator, load: Method, *args: Any, **kwargs: Any) -> Any:
        with self.engine.saving(), Undo() as undo:
            # With a scaler, Accelerate would insist on a scaler file, which only float16 runs have.
            undo.set(accelerator, "scaler", None)
            undo.enter_context(accelerator.register_load_state_pre_hook(self._load_scaler))
            return load(*args, **kwargs)

    def _load_scaler(self, models: list[nn.Module], folder: str) -> None:
        if (path := Path(folder, SCALER_NAME)).exists():
            self.scaler.load_state_dict(torch.load(path, weights_only=True))


def _inner(optimizer: Any) -> Any:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
