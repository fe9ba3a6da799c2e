"""Gives the plugin to Trainers that other code builds: `enable`, and the command `precision-plugin run`.

Each Python process under `run` imports this file as it starts. So torch and the hosts are imported only on demand.
"""

import threading
from collections.abc import Callable
from typing import Any

from precision_plugin._enable import environment
from precision_plugin._enable.settings import Enabled, current
from precision_plugin._shims.construction import wrap_construction

_lock = threading.Lock()


def enable(precision: str | int | None = None, **plugin_arguments: Any) -> Enabled:
    """Give the plugin to each Trainer, Fabric and Accelerator that is built from now on, whoever builds it.

        precision_plugin.enable("bf16-mixed")
        model.fit(series)  # the library builds its own Trainer

    In a `with` statement, this lasts until the block ends. What was built inside the block keeps its plugin.

    Args:
        precision: As for AmpPrecision. It wins over the program's own. None takes the program's precision if that has
            16 bits, and else "16-mixed".
        plugin_arguments: Further keywords of AmpPrecision.
    """
    from precision_plugin._enable.arguments import check

    check(precision, plugin_arguments)
    return start(precision, plugin_arguments)


def start(precision: str | int | None, arguments: dict[str, Any]) -> Enabled:
    """Enable the plugin with settings that have been checked."""
    with _lock:
        wrap_construction(_around_construction)
    return Enabled(precision, arguments)


def _around_construction(namespace: str, host: Any, build: Callable[[], Any]) -> Any:
    if (enabled := current()) is None:
        return build()
    environment.note_trainer()
    if "lightning" in namespace:
        from precision_plugin._enable.lightning import choose_plugin

        return choose_plugin(enabled, namespace, host, build)
    from precision_plugin._enable import huggingface

    return (huggingface.build_accelerator if namespace == "accelerate" else huggingface.build_trainer)(
        enabled, host, build
    )
