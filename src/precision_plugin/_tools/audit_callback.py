"""Audits a LightningModule on its first batch."""

import copy
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from precision_plugin._arguments import parse_positive
from precision_plugin._lightning.base import PluginBase
from precision_plugin._tools.audit import Audit, refusal, run_audit

_SILENCED = ("log", "log_dict", "print", "clip_gradients", "toggle_optimizer", "untoggle_optimizer")


class _IdleOptimizer(torch.optim.Optimizer):
    """Stands in for an optimizer, or for a scheduler."""

    def __init__(self) -> None:
        super().__init__([torch.zeros(1)], {"lr": 0.0})

    def step(self, closure: Any = None, **kwargs: Any) -> Any:
        return closure() if callable(closure) else None

    def get_last_lr(self) -> list[float]:
        return [0.0]


def _idle(count: int) -> Any:
    return None if count == 0 else _IdleOptimizer() if count == 1 else [_IdleOptimizer() for _ in range(count)]


def _loss(trainer: Any, module: Any, arguments: tuple[Any, ...]) -> Any:
    """It runs in the sandbox, which takes the stand-ins away again. In manual optimization it is the sum of all."""
    losses: list[Tensor] = []
    vars(module).update(
        dict.fromkeys(_SILENCED, lambda *_, **__: None),
        manual_backward=lambda loss, *_, **__: losses.append(loss.sum()),
        optimizers=lambda *_, **__: _idle(len(trainer.optimizers)),
        lr_schedulers=lambda: _idle(len(trainer.lr_scheduler_configs)),
    )
    result = module.training_step(*copy.deepcopy(arguments))
    if not module.automatic_optimization:
        return sum(losses)
    return result.get("loss") if isinstance(result, Mapping) else result


class AuditCallback:
    def __init__(self, tolerance: float = 0.05) -> None:
        """Audits the first training batch, prints the table, and keeps it in `result`. Training goes on unchanged.

        Args:
            tolerance: The highest gradient error that counts as healthy.
        """
        self._tolerance, self._is_due = parse_positive("tolerance", tolerance), True
        self.result: Audit | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not isinstance(trainer.precision_plugin, PluginBase):
            raise ValueError(
                "PrecisionAudit audits AmpPrecision's settings. Add plugins=[AmpPrecision()] to the Trainer."
            )
        self._is_due = True

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if not self._is_due:
            return
        self._is_due, plugin = False, trainer.precision_plugin
        if reason := refusal(pl_module):
            warnings.warn(f"PrecisionAudit did not run. {reason}", RuntimeWarning, stacklevel=2)
            return
        takes_index = len(inspect.signature(pl_module.training_step).parameters) > 1
        defaults = inspect.signature(PluginBase.__init__).parameters
        given = {name: value for name, value in plugin._arguments.items() if value != defaults[name].default}
        given.pop("precision", None)
        self.result = run_audit(
            pl_module,
            lambda: _loss(trainer, pl_module, (batch, batch_idx) if takes_index else (batch,)),
            plugin.precision,
            self._tolerance,
            given,
            agree=trainer.strategy.broadcast,
            quiet=not trainer.is_global_zero,
        )
        trainer.print(self.result)
