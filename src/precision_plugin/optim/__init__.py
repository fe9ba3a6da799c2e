"""Fused optimizers. They work alone, under torch's GradScaler, and under the plugin."""

from precision_plugin.optim._adagrad import FusedAdagrad
from precision_plugin.optim._adam import FusedAdam, FusedAdamW
from precision_plugin.optim._combined import Combined
from precision_plugin.optim._lamb import FusedLAMB, FusedMixedPrecisionLamb
from precision_plugin.optim._larc import LARC
from precision_plugin.optim._lion import FusedLion
from precision_plugin.optim._novograd import FusedNovoGrad
from precision_plugin.optim._sgd import FusedSGD

__all__ = [
    "LARC", "Combined", "FusedAdagrad", "FusedAdam", "FusedAdamW", "FusedLAMB", "FusedLion", "FusedMixedPrecisionLamb",
    "FusedNovoGrad", "FusedSGD",
]  # fmt: skip
