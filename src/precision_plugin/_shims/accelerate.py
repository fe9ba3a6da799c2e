"""The inside of an Accelerator."""

from typing import Any

SAVE_SCALER = "_save_scaler"  # the method by which transformers' Trainer writes a checkpoint's scaler.pt


def has_prepared(accelerator: Any) -> bool:
    """A model or an optimizer, that is."""
    return bool(accelerator._models or accelerator._optimizers)
