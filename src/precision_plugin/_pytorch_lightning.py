"""The plugin and its callbacks for `pytorch_lightning`."""

import pytorch_lightning as pl

from precision_plugin._extras.audit_callback import AuditCallback
from precision_plugin._extras.report import ReportCallback
from precision_plugin._hosts.lightning.base import DirectSaving
from precision_plugin._hosts.lightning.safe_loading import allow_loading
from precision_plugin._hosts.lightning.trainer import CheckedLoading, TrainerPlugin

__all__ = ["AmpPrecision", "PrecisionAudit", "PrecisionReport"]


class _CheckpointIO(CheckedLoading, DirectSaving, pl.plugins.TorchCheckpointIO):
    pass


class AmpPrecision(TrainerPlugin, pl.plugins.MixedPrecision):  # type: ignore[misc, override]
    """`Trainer(precision=16, plugins=[AmpPrecision()])`."""

    _lightning = pl
    _default_io = _CheckpointIO
    # MixedPrecision overrides these two methods for its GradScaler, so the base class's versions are restored.
    pre_backward, clip_gradients = pl.plugins.Precision.pre_backward, pl.plugins.Precision.clip_gradients


allow_loading(AmpPrecision)


class PrecisionAudit(AuditCallback, pl.Callback):
    """`Trainer(callbacks=[PrecisionAudit()])`."""


class PrecisionReport(ReportCallback, pl.Callback):
    """`Trainer(callbacks=[PrecisionReport("report.html")])`."""
