"""For hosts that leave the loop to the user: the model's own forward tells the engine what is going on."""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from precision_plugin._core.engine import Engine
from precision_plugin._core.model.fitting import add_hooks
from precision_plugin._torch_shim import running_ddp


class _Link:
    """Hooks that neither keep the engine alive nor drag it into a copy of the model."""

    def __init__(self, engine: Engine | None = None) -> None:
        self._engine: Callable[[], Engine | None] = (lambda: None) if engine is None else weakref.ref(engine)
        self._lock = threading.Lock()
        self._observing: dict[int, ExitStack] = {}  # by thread

    def __reduce__(self) -> tuple[Any, ...]:
        return _Link, ()

    @torch.compiler.disable
    def before(self, module: nn.Module, args: Any) -> None:
        engine = self._engine()
        if engine is None:
            return
        with self._lock:
            if (ddp := running_ddp()) is not None:
                engine.ranks.follow(ddp)
            if module.training:
                engine.begin_batch()
        probe = engine.diagnosis.probe
        if probe is not None and not probe.active and module in engine.models.roots:
            probe.tag(args)
            stack = self._observing[threading.get_ident()] = ExitStack()
            stack.enter_context(probe.observing(inside=module))

    @torch.compiler.disable
    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        stack = self._observing.pop(threading.get_ident(), None)
        engine = self._engine()
        if stack is not None:
            with stack:
                if engine is not None and (probe := engine.diagnosis.probe) is not None:
                    probe.tag(output)
                    probe.latest = probe.origin(output)  # the loss itself is computed out of sight


def adopt(engine: Engine, model: nn.Module) -> bool:
    """Fit the model, and say whether it is new to the engine."""
    new = model not in engine.models.roots
    engine.models.add(model)
    if new and not engine.policy.passthrough:
        link = _Link(engine)
        before = model.register_forward_pre_hook(link.before, prepend=True)
        add_hooks(model, [before, model.register_forward_hook(link.after, always_call=True)])
    return new
