"""The plugin for Fabric, from `lightning.fabric` or `lightning_fabric`."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning_fabric.plugins import TorchCheckpointIO
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin._core.scales import LossId
from precision_plugin._core.step.calls import StepOptions
from precision_plugin._engine import check_set_up
from precision_plugin._hosts import loops
from precision_plugin._hosts.lightning.base import DirectSaving, PluginBase, refuse_unsupported, unwrap
from precision_plugin._hosts.lightning.safe_loading import allow_loading
from precision_plugin._shims.lightning import fabric_allows_backward, shards_later, wrap_strategy
from precision_plugin._shims.modules import is_distributed
from precision_plugin._shims.tensors import is_sharded
from precision_plugin._trees import cast
from precision_plugin.optim._stepping import parameters

__all__ = ["AmpPrecision"]

_NAMESPACES = ["lightning_fabric", *(["lightning.fabric"] if importlib.util.find_spec("lightning") else [])]
_BASES = tuple(importlib.import_module(f"{name}.plugins").Precision for name in _NAMESPACES)


class _CheckpointIO(DirectSaving, TorchCheckpointIO):
    pass


class AmpPrecision(PluginBase, *_BASES):  # type: ignore[misc]
    """`Fabric(precision=16, plugins=[AmpPrecision()])`.

    Gradients are unscaled as soon as `fabric.backward(loss, loss_id=...)` returns. Fabric has no notion of a batch, so
    the loss scales are updated at each optimizer step. To save the scales, put the plugin into the state that you pass
    to `fabric.save`.
    """

    _steps_end_batches = True
    _default_io = _CheckpointIO

    def _join_host(self, precision: object, strategy: object, connector: Any) -> None:
        if self._engine.policy.skip_together:
            raise ValueError("skip_together needs batches, which Fabric does not know. Use plugin.step_together.")
        if self._engine.policy.step_in_backward:
            raise ValueError(
                "step_in_backward needs to know the clip and the step before the backward, which Fabric does not "
                "tell. Drop step_in_backward, or use the Trainer."
            )
        super()._join_host(precision, strategy, connector)

    def convert_module(self, module: nn.Module) -> nn.Module:
        self._find_device()
        if self._connector is not None:
            refuse_unsupported(strategy := self._connector.strategy)
            self._choose_precision(strategy)
            self._engine.around_own_backward = functools.partial(fabric_allows_backward, _NAMESPACES)
            wrap_strategy(strategy, ["setup_module_and_optimizers"], self._checked_first)
            wrap_strategy(strategy, ["setup_optimizer"], self._with_optimizer)
            wrap_strategy(strategy, ["clip_gradients_norm", "clip_gradients_value"], self._unless_overflowed)
            wrap_strategy(strategy, ["setup_module"], self._with_module)
            self._wrap_saving(strategy)
            if self._engine.policy.half_weights:
                wrap_strategy(strategy, ["save_checkpoint"], self._save)
                if shards_later(strategy):
                    return module
        loops.adopt(self._engine, module, self._device.type)
        return module

    def _with_module(self, strategy: Any, set_up: Callable[[Any], nn.Module], module: nn.Module) -> nn.Module:
        if isinstance(module := set_up(module), nn.parallel.DistributedDataParallel):
            self._engine.add_ddp(module)
        elif isinstance(module, nn.DataParallel):
            self._engine.add_data_parallel(module)
        elif shards_later(strategy) and self._engine.policy.half_weights:
            loops.adopt(self._engine, module, self._device.type)
        return module

    def _checked_first(self, strategy: Any, set_up: Any, module: nn.Module, optimizers: list[Any], *more: Any) -> Any:
        """Check the set-up before Fabric goes on with it.

        Fabric shows the plugin the optimizers only after the module has been prepared. So if an optimizer is refused,
        the preparation of the module is undone.
        """
        try:
            check_set_up(self._engine.policy, [module], optimizers)
        except ValueError:
            self._engine.remove_model(module)
            raise
        return set_up(module, optimizers, *more)

    def _with_optimizer(self, _: Any, set_up: Callable[[Any], Optimizer], optimizer: Optimizer) -> Optimizer:
        # `_manage` does not add the optimizer in plain float32, but the engine must know it there too.
        self._engine.add_optimizer(optimizer := self._manage(set_up(optimizer)))
        return optimizer

    @torch.compiler.disable
    def _unless_overflowed(self, _: Any, clip: Any, module: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Clip only finite gradients. Fabric's clip would raise after an overflow, where the step should be skipped."""
        if self._engine.found_inf(self._manage(optimizer)):
            return torch.zeros((), device=self._device)
        return clip(module, optimizer, *args, **kwargs)

    def _find_device(self) -> None:
        if self._connector is not None:
            self._device = self._connector.strategy.root_device

    def forward_context(self) -> AbstractContextManager[Any]:
        self._find_device()
        # The user may enter `fabric.autocast()` before any module has been set up.
        if self._connector is not None and not is_distributed():
            self._choose_precision(self._connector.strategy)
        return self._engine.autocast(self._device)

    def convert_output(self, data: Any) -> Any:
        return data if self._engine.policy.passthrough else cast(data, torch.get_default_dtype())

    def _is_training(self) -> bool:
        return any(root.training for root in self._engine.models)

    @torch.compiler.disable
    def backward(self, tensor: Tensor, model: nn.Module | None, *args: Any, loss_id: LossId = 0, **kwargs: Any) -> None:
        with self._engine.backward(tensor, loss_id, inputs=kwargs.get("inputs")) as scaled:
            scaled.backward(*args, **kwargs)

    @torch.compiler.disable
    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        return self._engine.step(self._manage(optimizer), closure, StepOptions(kwargs))

    def step_together(self, *optimizers: Any) -> bool:
        """Step all of the optimizers or none, and return whether they stepped."""
        for optimizer in optimizers:
            self._manage(unwrap(optimizer))
        return super().step_together(*optimizers)

    def _manage(self, optimizer: Optimizer) -> Optimizer:
        """Add the optimizer to the engine if it is new: at its set-up, or else at its first clip or step."""
        if not self._engine.policy.passthrough and optimizer not in self._engine.optimizers:
            if any(is_sharded(p) for p in parameters(optimizer)):
                self._engine.join_ranks(self._device, sharded=True)
            self._engine.add_optimizer(optimizer)
        return optimizer


allow_loading(AmpPrecision)
