"""What `enable` does for a Lightning Trainer or a Fabric."""

from collections.abc import Callable
from typing import Any

from precision_plugin._enable.settings import Enabled, leave_alone
from precision_plugin._hosts.lightning.base import refuse_unsupported
from precision_plugin._policy import AUTO
from precision_plugin._shims import lightning as shim


def _check(connector: Any) -> None:
    """Raise if the program has to keep its own precision."""
    precision, plugin = shim.asked_for(connector)
    if plugin is not None:
        raise ValueError(f"It has a precision plugin of its own, {type(plugin).__name__}. Remove that to use ours.")
    if precision == "64-true":
        raise ValueError(
            "It asks for 64-true, so its data and constants may be float64, which 16-bit layers refuse. Give the "
            "program float32 data and a precision of 32 bits. In darts, use series.astype('float32')."
        )
    if precision.startswith("transformer-engine"):
        raise ValueError(f"It asks for {precision}, which replaces the model's layers. Drop that to use ours.")
    refuse_unsupported(connector.strategy)


def choose_plugin(enabled: Enabled, namespace: str, connector: Any, lightnings_choice: Callable[[], Any]) -> Any:
    """Return the precision plugin for a connector that has chosen its strategy."""
    host = "Fabric" if "fabric" in namespace else "Trainer"
    try:
        _check(connector)
    except ValueError as reason:
        leave_alone(host, reason)
        return lightnings_choice()
    programs, _ = shim.asked_for(connector)
    plugin = shim.plugin_class(namespace)(**enabled.plugin_arguments(programs))
    shim.add_enabled(plugin, namespace, connector)
    policy = plugin._engine.policy
    enabled.tell_of_plugin(host, AUTO if policy.is_auto else policy.precision, programs)
    return plugin
