"""The plugin and its callbacks for `pytorch_lightning`."""

import pytorch_lightning as pl

from precision_plugin._lightning.trainer import CheckedLoading as _CheckedLoading
from precision_plugin._lightning.trainer import TrainerPlugin as _TrainerPlugin
from precision_plugin._tools.audit_callback import AuditCallback as _AuditCallback
from precision_plugin._tools.report import ReportCallback as _ReportCallback

__all__ = ["AmpPrecision", "PrecisionAudit", "PrecisionReport"]


class _CheckpointIO(_CheckedLoading, pl.plugins.TorchCheckpointIO):
    pass


class AmpPrecision(_TrainerPlugin, pl.plugins.MixedPrecision):  # type: ignore[misc, override]
    """`Trainer(precision=16, plugins=[AmpPrecision()])`."""

    _lightning = pl
    _default_io = _CheckpointIO


class PrecisionAudit(_AuditCallback, pl.Callback):
    """`Trainer(callbacks=[PrecisionAudit()])`."""


class PrecisionReport(_ReportCallback, pl.Callback):
    """`Trainer(callbacks=[PrecisionReport("report.html")])`."""
