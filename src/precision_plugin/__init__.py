"""Mixed precision for PyTorch Lightning that stays right, with fused optimizers underneath."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from precision_plugin._version import __version__ as __version__

if TYPE_CHECKING:
    from precision_plugin._enable import enable
    from precision_plugin._extras.audit import audit
    from precision_plugin._pytorch_lightning import AmpPrecision, PrecisionAudit, PrecisionReport

__all__ = ["AmpPrecision", "PrecisionAudit", "PrecisionReport", "audit", "enable"]

# The pickles of earlier releases name private modules that have since moved. This folder has a stub for each.
__path__.append(str(Path(__file__).parent / "_released"))


def __getattr__(name: str) -> Any:
    # On demand, so that `amp`, `optim`, `audit` and `enable` can be used without importing Lightning.
    if name == "huggingface":
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:
        home = {"audit": "_extras.audit", "enable": "_enable"}.get(name, "_pytorch_lightning")
        return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
