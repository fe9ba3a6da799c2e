"""The patch that lets our plugin stand beside `precision=`, and the uses of Lightning's private names.

Lightning refuses `precision=` beside a precision plugin, yet `Trainer(precision=16,
plugins=[AmpPrecision()])` is how this package is used. `lift_refusals` wraps the method that
refuses. If one of our plugins is among the arguments, that plugin is handed the precision, and
Lightning is told that no precision was given. The plugin also supplies the default CheckpointIO.
Every other call passes through unchanged.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from precision_plugin._shims import methods, private


class Guest:
    """The base class of the plugins that Lightning is made to accept together with `precision=`."""

    _default_io: type  # the CheckpointIO to use where the user names none
    _enabled_in = ""  # the namespace, if `enable` has added the plugin, and not the program

    def _join_host(self, precision: object, strategy: object, connector: Any) -> None:
        raise NotImplementedError


_TRAINERS = "trainer.connectors.accelerator_connector:_AcceleratorConnector"
_HOSTS = {  # for each namespace: the class that refuses, and the module that has our plugin for it
    "pytorch_lightning": (_TRAINERS, "precision_plugin"),
    "lightning.pytorch": (_TRAINERS, "precision_plugin.lightning"),
    **dict.fromkeys(["lightning_fabric", "lightning.fabric"], ("connector:_Connector", "precision_plugin.fabric")),
}


def lift_refusals() -> None:
    """Patch each Lightning namespace that has been imported.

    All are patched so that a plugin that is passed to the wrong namespace gets a clear error too.
    """
    for namespace in _HOSTS.keys() & sys.modules.keys():
        _lift_refusal(namespace)


def _supply_io(plugin: Guest, namespace: str, strategy: object, connector: Any) -> None:
    """Use the plugin's CheckpointIO if the user names none. Fabric's ModelParallelStrategy writes its own files."""
    refuses = "fabric" in namespace and isinstance(strategy, sys.modules[namespace].strategies.ModelParallelStrategy)
    if connector.checkpoint_io is None and not refuses:
        connector.checkpoint_io = plugin._default_io()


def _held_plugin(strategy: object, name: str) -> Any:
    """Return the strategy's plugin. One that `enable` added for an earlier Trainer is no choice of the program's."""
    if getattr(getattr(strategy, name, None), "_enabled_in", ""):
        setattr(strategy, name, None)
    return getattr(strategy, name, None)


def _lift_refusal(namespace: str) -> None:
    connector = private(f"{namespace}.{_HOSTS[namespace][0]}")
    original = connector._check_config_and_set_final_flags
    if getattr(original, "_lifted", False):
        return

    @functools.wraps(original)
    def check(self: Any, *, strategy: Any, precision: Any, plugins: Any, **others: Any) -> None:
        if isinstance(plugins, Iterable) and not isinstance(plugins, str):
            plugins = list(plugins)
        given = plugins if isinstance(plugins, list) else [plugins]
        held = [_held_plugin(strategy, name) for name in ("_precision_plugin", "_precision")]
        ours = [plugin for plugin in (*given, *held) if isinstance(plugin, Guest)]
        for plugin in ours:
            if not isinstance(plugin, sys.modules[namespace].plugins.Precision):
                advice = f"from {_HOSTS[namespace][1]} import AmpPrecision"
                raise TypeError(f"This AmpPrecision was not made for {namespace}. Write `{advice}`.")
            plugin._join_host(precision, strategy, self)
        original(self, strategy=strategy, precision=None if ours else precision, plugins=plugins, **others)
        if ours:
            _supply_io(ours[0], namespace, strategy, self)

    check._lifted = True  # type: ignore[attr-defined]
    connector._check_config_and_set_final_flags = check


def checkpoint_io(strategy: Any) -> Any:
    """Return the strategy's CheckpointIO or None. The public property raises under Fabric's ModelParallelStrategy."""
    return strategy._checkpoint_io


def plugin_class(namespace: str) -> Any:
    return importlib.import_module(_HOSTS[namespace][1]).AmpPrecision


def asked_for(connector: Any) -> tuple[str, Any]:
    """Return the precision that the program has given its Trainer or Fabric, and its precision plugin or None."""
    if hasattr(connector, "_precision_flag"):
        return connector._precision_flag, connector._precision_plugin_flag
    return connector._precision_input, connector._precision_instance


def add_enabled(plugin: Guest, namespace: str, connector: Any) -> None:
    """Join a connector that has chosen its strategy already, whatever precision the program has asked for."""
    plugin._enabled_in = namespace
    plugin._join_host(None, connector.strategy, connector)
    _supply_io(plugin, namespace, connector.strategy, connector)


# The methods of a strategy that we wrap. Lightning calls no hook before it collects the weights for a checkpoint, and
# it does not show a plugin what a step returns.
COLLECT_WEIGHTS = ("lightning_module_state_dict", "get_module_state_dict")  # the Trainer's, and Fabric's
COLLECT_OPTIMIZER = ("optimizer_state", "get_optimizer_state")
EVALUATION_STEPS = ("validation_step", "test_step", "predict_step")


def wrap_strategy(strategy: Any, names: Iterable[str], around: Callable[..., Any]) -> None:
    for name in names:
        if hasattr(strategy, name):
            methods.wrap(strategy, name, around)


def run_hooks_and_clip(plugin: Any, model: Any, optimizer: Any) -> None:
    """Have Lightning call `on_before_optimizer_step`, and then `configure_gradient_clipping`."""
    plugin._after_closure(model, optimizer)


def is_clipping(module: Any) -> bool:
    """Whether `configure_gradient_clipping` is running, after which no hook sees the gradients."""
    return bool(module._current_fx_name == "configure_gradient_clipping")


def logging_step(trainer: Any) -> int | None:
    """Return the step number under which to log this batch, or None if the Trainer does not log this batch."""
    if not trainer._logger_connector.should_update_logs:
        return None
    return batches_that_stepped(trainer)


def batches_that_stepped(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def pass_over_step(averagers: list[Any], trainer: Any) -> None:
    """Make these `WeightAveraging` callbacks ignore this batch's step, by marking the step as already averaged.

    Under automatic optimization, `global_step` does not include the current step yet.
    """
    for callback in averagers:
        callback._latest_update_step = trainer.global_step + trainer.lightning_module.automatic_optimization


def shards_later(strategy: Any) -> bool:
    """Fabric's `ModelParallelStrategy` shards a module only after the precision plugin has converted it."""
    return hasattr(strategy, "_parallelize_fn")


def averages_plainly(strategy: Any) -> bool:
    """Whether the strategy is DDP without a communication hook. A hook may leave the ranks with different gradients."""
    return getattr(strategy, "_ddp_comm_hook", NotImplemented) is None


@contextmanager
def fabric_allows_backward(namespaces: list[str]) -> Iterator[None]:
    """Allow a direct backward. Fabric raises at a backward through its models unless it has set this flag itself."""
    modules: list[Any] = [importlib.import_module(f"{name}.wrappers") for name in namespaces]
    before = [module._in_fabric_backward for module in modules]
    try:
        for module in modules:
            module._in_fabric_backward = True
        yield
    finally:
        for module, flag in zip(modules, before, strict=True):
            module._in_fabric_backward = flag


def may_spawn(strategy: Any) -> bool:
    """Whether this strategy, an instance or a name, may train in child processes."""
    method = str(getattr(strategy, "_start_method", strategy)).lower()
    interactive = hasattr(sys, "ps1") or bool(sys.flags.interactive)
    return any(word in method for word in ("spawn", "fork", "notebook")) or (method == "auto" and interactive)
