"""The metrics that the plugin sends to a Trainer's loggers."""

from typing import Any

from precision_plugin._core.stats import GradStats
from precision_plugin._engine import Engine
from precision_plugin._hosts.lightning.base import unwrap
from precision_plugin._shims import lightning as shim


def log(engine: Engine, trainer: Any, steps: list[GradStats]) -> None:
    """Log the metrics of a batch, whose optimizer steps are `steps`. A spike is logged even between logging steps."""
    if spikes := {f"amp/spike/{stats.spike.module}": stats.spike.norm for stats in steps if stats.spike}:
        for logger in trainer.loggers:
            logger.log_metrics(spikes, step=shim.batches_that_stepped(trainer))
    step = shim.logging_step(trainer)
    if step is None or engine.policy.passthrough:
        return
    scales, metrics = engine.scales(), {"amp/skipped_steps": float(engine.skipped_steps())}
    for loss_id in scales.in_use:
        metrics["amp/loss_scale" + ("" if loss_id == 0 else f"/{loss_id}")] = scales.get(loss_id)
    for index, optimizer in enumerate(trainer.optimizers):
        stats = engine.last_step(unwrap(optimizer))
        if stats is not None and not stats.found_inf:
            metrics["amp/grad_norm" + (f"/{index}" if len(trainer.optimizers) > 1 else "")] = stats.norm
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=step)
