"""Support for hosts where the user writes the loop. Hooks on the model's forward enter the engine's `model_forward`."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from precision_plugin._autocast import module_hooks
from precision_plugin._autocast.models import add_hooks
from precision_plugin._autocast.regions import device_type_of
from precision_plugin._engine import Engine
from precision_plugin._shims.modules import running_ddp


class _Link:
    """A model's forward hooks. They do not keep the engine alive, and a copy of the model does not copy the engine."""

    def __init__(self, engine: Engine | None = None, model: nn.Module | None = None) -> None:
        self._model: Any = None if model is None else weakref.ref(model)
        self._engine: Callable[[], Engine | None] = (lambda: None) if engine is None else weakref.ref(engine)
        self._lock = threading.Lock()
        # For each thread, the forwards that are under way: their contexts, and the functions to call on their outputs.
        self._running: dict[int, list[tuple[ExitStack, Callable[[Any], None]]]] = defaultdict(list)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Link, ()

    @torch.compiler.disable
    def before(self, module: nn.Module, args: Any) -> None:
        if (engine := self._engine()) is None:
            return
        with self._lock, ExitStack() as stack:
            if (model := self._model()) is not module and model is not None:
                module_hooks.follow(model, module)
            if (ddp := running_ddp()) is not None:
                engine.add_ddp(ddp)
            show = stack.enter_context(engine.model_forward(module, args, device_type_of(module, args)))
            self._running[threading.get_ident()].append((stack.pop_all(), show))

    @torch.compiler.disable
    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        if own := self._running.pop(threading.get_ident(), None):
            stack, show = own.pop()
            if own:
                self._running[threading.get_ident()] = own
            with stack:
                show(output)


def adopt(engine: Engine, model: nn.Module, device_type: str, training: bool = True) -> bool:
    """Prepare the model, and return whether it is new to the engine."""
    new = model not in engine.models
    engine.add_model(model, training)
    engine.use_device(device_type)  # now, since the loop may record an activation checkpoint before the first forward
    # Plain float32 needs no hooks, and hooks would cause graph breaks under torch.compile.
    if new and not engine.policy.passthrough:
        link = _Link(engine, model)
        before = model.register_forward_pre_hook(link.before, prepend=True)
        add_hooks(model, [before, model.register_forward_hook(link.after, always_call=True)])
    return new
