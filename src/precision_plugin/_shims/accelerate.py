"""The inside of an Accelerator."""

from typing import Any

SAVE_SCALER = "_save_scaler"  # the method by which transformers' Trainer writes a checkpoint's scaler.pt


def tell_of_plain_gradients(trainer: Any) -> None:
    """transformers' Trainer would read each `.grad` to see if it is sharded, which makes float16 ones float32."""
    if getattr(trainer, "_mixed_mesh_grads", False) is None:
        trainer._mixed_mesh_grads = False


def has_prepared(accelerator: Any) -> bool:
    """A model or an optimizer, that is."""
    return bool(accelerator._models or accelerator._optimizers)
