"""Mixed precision for PyTorch Lightning that stays right, with fused optimizers underneath."""

import importlib.metadata
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from precision_plugin._pytorch_lightning import AmpPrecision, PrecisionReport

__all__ = ["AmpPrecision", "PrecisionReport"]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.metadata.version("precision-plugin")
    # On demand, so that `amp` and `optim` can be used without importing Lightning.
    if name in __all__:
        from precision_plugin import _pytorch_lightning

        return getattr(_pytorch_lightning, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
