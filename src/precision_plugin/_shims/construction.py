"""The method of each host that runs while it is being built, and that `enable` wraps. This file imports no host."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from precision_plugin._shims.imports import after_import

_TRAINER = ("trainer.connectors.accelerator_connector", "_AcceleratorConnector", "_check_and_init_precision")
_FABRIC = ("connector", "_Connector", "_check_and_init_precision")
_METHODS = {  # for each namespace: a module in it, a class, and the method
    "pytorch_lightning": _TRAINER,
    "lightning.pytorch": _TRAINER,
    "lightning_fabric": _FABRIC,
    "lightning.fabric": _FABRIC,
    "accelerate": ("accelerator", "Accelerator", "__init__"),
    "transformers": ("trainer", "Trainer", "create_accelerator_and_postprocess"),
}
Around = Callable[[str, Any, Callable[[], Any]], Any]


def _wrap(namespace: str, around: Around, module: ModuleType) -> None:
    _, class_name, name = _METHODS[namespace]
    original = getattr(kind := getattr(module, class_name), name)

    @functools.wraps(original)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(namespace, self, functools.partial(original, self, *args, **kwargs))

    setattr(kind, name, wrapper)


@functools.cache
def wrap_construction(around: Around) -> None:
    """From now on, call `around(namespace, the object, its own method)` in the place of each of these methods."""
    for namespace, (module, *_) in _METHODS.items():
        after_import(f"{namespace}.{module}", functools.partial(_wrap, namespace, around))
