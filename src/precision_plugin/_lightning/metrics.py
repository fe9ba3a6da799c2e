"""What the plugin tells a Trainer's loggers."""

from typing import Any

from precision_plugin._core.engine import Engine
from precision_plugin._lightning import shim
from precision_plugin._lightning.plugin import unwrap


def log(engine: Engine, trainer: Any) -> None:
    step = shim.logging_step(trainer)
    if step is None:
        return
    metrics = {"amp/skipped_steps": float(engine.skipped_steps)}
    for loss_id in engine.scales.in_use:
        metrics["amp/loss_scale" + ("" if loss_id == 0 else f"/{loss_id}")] = engine.scales.get(loss_id)
    for index, optimizer in enumerate(trainer.optimizers):
        verdict = engine.stepper.last.get(unwrap(optimizer))
        if verdict is not None and not verdict.skipped:
            metrics["amp/grad_norm" + (f"/{index}" if len(trainer.optimizers) > 1 else "")] = verdict.norm
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=step)
