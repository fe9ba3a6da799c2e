"""The plugin and its callbacks for `pytorch_lightning`."""

import pytorch_lightning as pl

from precision_plugin._lightning.base import DirectSaving
from precision_plugin._lightning.trainer import CheckedLoading, TrainerPlugin
from precision_plugin._tools.audit_callback import AuditCallback
from precision_plugin._tools.report import ReportCallback

__all__ = ["AmpPrecision", "PrecisionAudit", "PrecisionReport"]


class _CheckpointIO(CheckedLoading, DirectSaving, pl.plugins.TorchCheckpointIO):
    pass


class AmpPrecision(TrainerPlugin, pl.plugins.MixedPrecision):  # type: ignore[misc, override]
    """`Trainer(precision=16, plugins=[AmpPrecision()])`."""

    _lightning = pl
    _default_io = _CheckpointIO


class PrecisionAudit(AuditCallback, pl.Callback):
    """`Trainer(callbacks=[PrecisionAudit()])`."""


class PrecisionReport(ReportCallback, pl.Callback):
    """`Trainer(callbacks=[PrecisionReport("report.html")])`."""
