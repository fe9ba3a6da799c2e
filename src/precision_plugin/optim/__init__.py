"""Fused optimizers. They work alone, under torch's GradScaler, and under the plugin."""

from precision_plugin.optim._adam import FusedAdam, FusedAdamW
from precision_plugin.optim._lamb import FusedLAMB
from precision_plugin.optim._larc import LARC
from precision_plugin.optim._sgd import FusedSGD

__all__ = ["LARC", "FusedAdam", "FusedAdamW", "FusedLAMB", "FusedSGD"]
