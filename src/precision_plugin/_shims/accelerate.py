"""The inside of an Accelerator."""

from typing import Any


def has_prepared(accelerator: Any) -> bool:
    """A model or an optimizer, that is."""
    return bool(accelerator._models or accelerator._optimizers)
