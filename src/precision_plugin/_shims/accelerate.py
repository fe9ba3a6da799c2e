"""Private names of Accelerate and of transformers' Trainer."""

from typing import Any

SAVE_SCALER = "_save_scaler"  # the method by which transformers' Trainer writes a checkpoint's scaler.pt


def tell_of_plain_gradients(trainer: Any) -> None:
    """Tell transformers' Trainer that no gradient is sharded.

    The Trainer would otherwise read each `.grad` to find out, and that read converts float16 gradients to float32.
    """
    if getattr(trainer, "_mixed_mesh_grads", False) is None:
        trainer._mixed_mesh_grads = False


def has_prepared(accelerator: Any) -> bool:
    """Whether the Accelerator has already prepared a model or an optimizer."""
    return bool(accelerator._models or accelerator._optimizers)
