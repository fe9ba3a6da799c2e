"""Mixed precision for PyTorch Lightning that stays right, with fused optimizers underneath."""

from typing import TYPE_CHECKING, Any

from precision_plugin import _released_names

if TYPE_CHECKING:
    from precision_plugin._pytorch_lightning import AmpPrecision, PrecisionReport

__all__ = ["AmpPrecision", "PrecisionReport"]
__version__ = "0.2.0"

_released_names.install()


def __getattr__(name: str) -> Any:
    # On demand, so that `amp` and `optim` can be used without importing Lightning.
    if name in __all__:
        from precision_plugin import _pytorch_lightning

        return getattr(_pytorch_lightning, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
