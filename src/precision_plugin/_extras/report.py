"""The callback that collects the data for the HTML report. `report_page.py` draws the page."""

import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from precision_plugin._arguments import parse_count
from precision_plugin._core.grads import values
from precision_plugin._core.stats import Spike
from precision_plugin._extras import report_page
from precision_plugin._extras.audit import Audit
from precision_plugin._extras.audit_callback import AuditCallback
from precision_plugin._extras.report_page import HIGHEST, LOWEST, Layer, Point
from precision_plugin._hosts.lightning.base import PluginBase, unwrap

_MAX_POINTS = 2000


class ReportCallback:
    def __init__(self, path: str | os.PathLike[str] = "precision-report.html", every_n_steps: int = 50) -> None:
        """Writes one self-contained HTML page when training ends, even if an error ends it.

        Args:
            path: The file to write.
            every_n_steps: How often the gradients of each layer are sampled.
        """
        self._path = Path(path)
        self._every = parse_count("every_n_steps", every_n_steps)
        self._points: list[Point] = []
        self._layers: dict[str, Layer] = {}
        self._spikes: list[tuple[int, Spike]] = []  # each with the number of its batch
        self._batches = 0
        self._stride = 1
        self._all_steps = self._skipped_before = 0
        self._steps: dict[int, int] = {}  # the steps since the last sample, by the optimizer's id

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not isinstance(trainer.precision_plugin, PluginBase):
            raise ValueError("PrecisionReport reports on AmpPrecision. Add plugins=[AmpPrecision()] to the Trainer.")
        if self._path.is_dir():
            raise ValueError(f"PrecisionReport's path {str(self._path)!r} is a folder. Name a file in it.")
        self._path.parent.mkdir(parents=True, exist_ok=True)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._all_steps, self._skipped_before = 0, trainer.precision_plugin.skipped_steps

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._all_steps += 1
        waited = self._steps.get(id(optimizer), self._every)
        self._steps[id(optimizer)] = waited + 1
        if waited < self._every or not trainer.is_global_zero:
            return
        own = {id(p) for group in optimizer.param_groups for p in group["params"]}
        grads = {name: values(p) for name, p in pl_module.named_parameters() if id(p) in own and p.grad is not None}
        if all(grad.isfinite().all() for grad in grads.values()):  # otherwise the next step is sampled
            self._steps[id(optimizer)] = 1
            scale = min(self._scales(trainer).values())
            for name, grad in grads.items():
                self._layers.setdefault(name.rpartition(".")[0] or name, Layer()).add(*_histogram(grad, scale))

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._batches += 1
        for optimizer in trainer.optimizers:
            stats = trainer.precision_plugin._engine.last_step(unwrap(optimizer))
            if stats is not None and stats.spike and all(stats.spike is not known for _, known in self._spikes):
                self._spikes.append((self._batches, stats.spike))
        if self._batches % self._stride == 0:
            self._points.append(self._point(trainer))
        if len(self._points) >= _MAX_POINTS:
            self._points, self._stride = self._points[1::2], 2 * self._stride

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._write(trainer, None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if isinstance(trainer.precision_plugin, PluginBase) and self._batches:
            self._write(trainer, f"{type(exception).__name__}: {exception}")

    @staticmethod
    def _scales(trainer: Any) -> dict[str, float]:
        scales = trainer.precision_plugin._engine.scales()
        return {repr(loss_id): scales.get(loss_id) for loss_id in scales.in_use or [0]}

    def _point(self, trainer: Any) -> Point:
        return Point(self._batches, self._scales(trainer), trainer.precision_plugin.skipped_steps)

    def _faults(self, trainer: Any, audit: Audit | None) -> list[str]:
        """Return a message for each problem of the run. Each message says what went wrong, and what to change."""
        plugin, faults = trainer.precision_plugin, []
        policy, skipped = plugin._engine.policy, plugin.skipped_steps - self._skipped_before - len(self._spikes)
        if skipped > max(2, self._all_steps / 10):
            faults.append(
                f"{skipped} of {self._all_steps} steps were skipped, since their gradients were not finite. Look for "
                "batches with NaN in them where the chart below rises, and read the run's warnings, which name the "
                "module." + (' Or try "bf16-mixed", which has more range.' if policy.loss_scale else "")
            )
        if len(self._spikes) > max(2, self._all_steps / 10):
            faults.append(
                f"{len(self._spikes)} of {self._all_steps} steps were skipped as spikes. Look at the batches and the "
                "modules in the table below, or raise skip_spikes."
            )
        underflowing = [name for name, layer in self._layers.items() if layer.is_underflowing()]
        silent = bool(self._layers) and not any(any(layer.counts) for layer in self._layers.values())
        if policy.compute_dtype is torch.float16 and (underflowing or silent):
            fix = "a higher max_scale" if policy.loss_scale == "adaptive" else 'loss_scale="adaptive"'
            place = (
                "every layer"
                if silent
                else f"{len(underflowing)} of {len(self._layers)} layers, first in {underflowing[0]}"
            )
            faults.append(f'Gradients are too small for float16 in {place}. Pass {fix}, or use "bf16-mixed".')
        if audit is not None and not audit._healthy:
            faults.append(f"The audit found lost accuracy. {audit._verdict} Use {audit._line}.")
        return faults

    def _write(self, trainer: Any, error: str | None) -> None:
        if trainer.is_global_zero:
            title = f"{type(trainer.lightning_module).__name__} in {trainer.precision_plugin.precision}"
            audit = next((one.result for one in trainer.callbacks if isinstance(one, AuditCallback)), None)
            faults = ([f"Training stopped. {error}"] if error else []) + self._faults(trainer, audit)
            points = [*self._points, self._point(trainer)]
            page = report_page.render(title, faults, str(audit or ""), points, self._spikes, self._layers)
            self._path.write_text(page, encoding="utf-8")


def _histogram(grad: Tensor, scale: float) -> tuple[list[int], int]:
    """Count the scaled gradient's values in each power of two from LOWEST to HIGHEST, and count its zeros."""
    magnitudes = grad.detach().abs().flatten().float()
    present = magnitudes[magnitudes > 0]
    powers = (present.log2() + math.log2(scale)).floor().clamp(LOWEST, HIGHEST).long()
    return torch.bincount(powers - LOWEST, minlength=HIGHEST - LOWEST + 1).tolist(), len(magnitudes) - len(present)
