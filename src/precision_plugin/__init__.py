"""Mixed precision for PyTorch Lightning that stays right, with fused optimizers underneath."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from precision_plugin import _released_names

if TYPE_CHECKING:
    from precision_plugin._pytorch_lightning import AmpPrecision, PrecisionAudit, PrecisionReport
    from precision_plugin._tools.audit import audit

__all__ = ["AmpPrecision", "PrecisionAudit", "PrecisionReport", "audit"]
__version__ = "0.4.0"

sys.meta_path.insert(0, _released_names.Finder())


def __getattr__(name: str) -> Any:
    # On demand, so that `amp`, `optim` and `audit` can be used without importing Lightning.
    if name == "huggingface":
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:
        home = "_tools.audit" if name == "audit" else "_pytorch_lightning"
        return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
