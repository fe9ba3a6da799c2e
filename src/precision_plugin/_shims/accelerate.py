"""Private names of Accelerate and of transformers' Trainer, and what Accelerate's shallow copies of a module share."""

from typing import Any

from torch import nn

from precision_plugin._shims.modules import COMPILED_CHILD, hook_tables

SAVE_SCALER = "_save_scaler"  # the method by which transformers' Trainer writes a checkpoint's scaler.pt
WRAP_MODEL = "_wrap_model"  # the one by which it builds a DataParallel, of which it tells no Accelerator


def tell_of_plain_gradients(trainer: Any) -> None:
    """Tell transformers' Trainer that no gradient is sharded.

    The Trainer would otherwise read each `.grad` to find out, and that read converts float16 gradients to float32.
    """
    if getattr(trainer, "_mixed_mesh_grads", False) is None:
        trainer._mixed_mesh_grads = False


def has_prepared(accelerator: Any) -> bool:
    """Whether the Accelerator has already prepared a model or an optimizer."""
    return bool(accelerator._models or accelerator._optimizers)


def prepared_optimizers(accelerator: Any) -> list[Any]:
    return list(accelerator._optimizers)


def lineage(module: nn.Module) -> int:
    """Return a number that only the module and its shallow copies have. They share their table of parameters."""
    return id(module._parameters)


def originals(root: nn.Module) -> list[nn.Module]:
    """Return the modules from which `compile_regions` has made the model or parts of it."""
    return [vars(module)[COMPILED_CHILD] for module in root.modules() if COMPILED_CHILD in vars(module)]


def share_hooks(copy: nn.Module, module: nn.Module) -> None:
    """Make a shallow copy share the module's tables of hooks, as it would have if it had been made outside a run."""
    for name, table in hook_tables(module).items():
        table.update(vars(copy)[name])
        vars(copy)[name] = table
