"""Audits a LightningModule on some of its training batches."""

import contextlib
import copy
import functools
import inspect
import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from precision_plugin._arguments import parse_count, parse_flag, parse_positive
from precision_plugin._extras.audit import Audit, refusal, run_audit
from precision_plugin._hosts.lightning.base import PluginBase

_SILENCED = ("log", "log_dict", "print", "clip_gradients", "toggle_optimizer", "untoggle_optimizer")


class _IdleOptimizer(torch.optim.Optimizer):
    """Stands in for an optimizer or a scheduler during the audit, and updates nothing."""

    def __init__(self) -> None:
        super().__init__([torch.zeros(1)], {"lr": 0.0})

    def step(self, closure: Any = None, **kwargs: Any) -> Any:
        return closure() if callable(closure) else None

    def get_last_lr(self) -> list[float]:
        return [0.0]


def _idle(count: int) -> Any:
    return None if count == 0 else _IdleOptimizer() if count == 1 else [_IdleOptimizer() for _ in range(count)]


def _loss(trainer: Any, module: Any, arguments: tuple[Any, ...]) -> Any:
    """Run the module's `training_step`, and return its loss. In manual optimization, return the sum of all its losses.

    Logging, optimizers and `manual_backward` are first replaced by stand-ins. This function runs inside the sandbox,
    which removes the stand-ins again.
    """
    losses: list[Tensor] = []
    vars(module).update(
        dict.fromkeys(_SILENCED, lambda *_, **__: None),
        manual_backward=lambda loss, *_, **__: losses.append(loss.sum()),
        optimizers=lambda *_, **__: _idle(len(trainer.optimizers)),
        lr_schedulers=lambda: _idle(len(trainer.lr_scheduler_configs)),
    )
    result = module.training_step(*copy.deepcopy(arguments))
    if not module.automatic_optimization:
        result = sum(losses)
    loss = result.get("loss") if isinstance(result, Mapping) else result
    if not getattr(loss, "requires_grad", False):
        raise ValueError("training_step neither returns a loss that requires grad, nor passes one to manual_backward.")
    return loss


class _FailedElsewhere(Exception):
    pass


def _agree(strategy: Any, value: Any) -> Any:
    """Return the first rank's value. A rank on which the audit has failed tells the others here."""
    if not strategy.reduce_boolean_decision(True):
        raise _FailedElsewhere("It failed on another rank.")
    return strategy.broadcast(value)


class AuditCallback:
    def __init__(
        self, tolerance: float = 0.05, batches: int = 3, every_n_steps: int | None = None, apply: bool = False
    ) -> None:
        """Audits the first training batches, prints the table, and keeps it in `result`.

        Args:
            tolerance: The highest error that counts as healthy.
            batches: How many batches to audit. The audit runs when the last of them has arrived.
            every_n_steps: Repeat the audit after this many steps, since a model may lose accuracy only as it learns.
            apply: Run the modules that the audit names in float32 from then on. Otherwise training goes on unchanged.
        """
        self._tolerance, self._batches = parse_positive("tolerance", tolerance), parse_count("batches", batches)
        self._every = math.inf if every_n_steps is None else parse_count("every_n_steps", every_n_steps)
        self._applies = parse_flag("apply", apply)
        self._due_at: float = 0
        self._collected: list[tuple[Any, ...]] = []
        self.result: Audit | None = None  # the result of the latest audit

    def __setstate__(self, state: dict[str, Any]) -> None:
        AuditCallback.__init__(self)  # a pickle from an earlier release lacks some of the attributes
        vars(self).update(state)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not isinstance(trainer.precision_plugin, PluginBase):
            raise ValueError(
                "PrecisionAudit audits AmpPrecision's settings. Add plugins=[AmpPrecision()] to the Trainer."
            )
        self._due_at, self._collected = 0, []

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if trainer.global_step < self._due_at:
            return
        takes_index = len(inspect.signature(pl_module.training_step).parameters) > 1
        arguments = (batch, batch_idx) if takes_index else (batch,)
        with contextlib.suppress(Exception):  # the audit will meet the same error, and report it on all ranks
            arguments = copy.deepcopy(arguments)
        self._collected.append(arguments)
        if len(self._collected) >= self._batches:
            self._audit(trainer, pl_module)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._collected:
            self._audit(trainer, pl_module)

    def _audit(self, trainer: Any, module: Any) -> None:
        collected, self._collected, self._due_at = self._collected, [], trainer.global_step + self._every
        if reason := refusal(module) or self._attempt(trainer, module, collected):
            warnings.warn(f"PrecisionAudit did not run. {reason}", RuntimeWarning, stacklevel=2)
            self._due_at = math.inf
        else:
            trainer.print(f"Precision audit at step {trainer.global_step}:\n{self.result}")
            if self._applies and self.result is not None:
                promotions = trainer.precision_plugin._engine.promotions
                names = promotions.names_of([module.get_submodule(name) for name in self.result.keep_float32])
                promotions.add(names, "the audit advises it", tell=trainer.is_global_zero)

    def _attempt(self, trainer: Any, module: Any, collected: list[tuple[Any, ...]]) -> str | None:
        """Run the audit, and return the reason if it fails. The fit must go on, since it needs no audit."""
        plugin, defaults = trainer.precision_plugin, inspect.signature(PluginBase.__init__).parameters
        given = {name: value for name, value in plugin._arguments.items() if value != defaults[name].default}
        given.pop("precision", None)
        known = plugin._engine.promotions.candidates()
        if promoted := [name for name, one in module.named_modules() if known.get(one) in plugin.float32_modules]:
            given["keep_float32"] = [*plugin._engine.policy.keep_float32, *promoted]
        batches = [functools.partial(_loss, trainer, module, arguments) for arguments in collected]
        agree, quiet = functools.partial(_agree, trainer.strategy), not trainer.is_global_zero
        try:
            result = run_audit(module, batches, plugin.precision, self._tolerance, given, agree, quiet)
            agree(None)
        except _FailedElsewhere as error:
            return str(error)
        except Exception as error:
            trainer.strategy.reduce_boolean_decision(False)
            return f"It runs training_step several times on copies of a batch, which failed with {error!r}"
        self.result = result
        return None
