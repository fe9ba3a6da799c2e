"""Support for hosts where the user writes the loop. Hooks on the model's forward enter the engine's `model_forward`."""

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from precision_plugin._autocast import module_hooks
from precision_plugin._autocast.casts import widened_results
from precision_plugin._autocast.models import add_hooks
from precision_plugin._autocast.regions import device_type_of
from precision_plugin._compat import scope
from precision_plugin._core.undo import Undo
from precision_plugin._engine import Engine
from precision_plugin._extras.mending.mender import Check, Mender
from precision_plugin._hosts.slow_choice import tell_if_slow
from precision_plugin._shims.modules import running_ddp
from precision_plugin._shims.repeats import has_earlier_forward_hook


class _Forward(NamedTuple):
    contexts: ExitStack
    show: Callable[[Any], None]  # this is to be called on the output
    mender: Mender | None
    calls: int  # the mender's count before the forward
    check: Check | None


def _repeated(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with Undo() as undo:
        undo.set(scope.thread, "place", scope.INNER)
        return widened_results(module.forward(*args, **kwargs))


class _Link:
    """A model's forward hooks. They do not keep the engine alive, and a copy of the model does not copy the engine."""

    def __init__(self, engine: Engine | None = None, model: nn.Module | None = None) -> None:
        self._model: Any = None if model is None else weakref.ref(model)
        self._engine: Callable[[], Engine | None] = (lambda: None) if engine is None else weakref.ref(engine)
        self._lock = threading.Lock()
        # For each thread, the forwards that are under way.
        self._running: dict[int, list[_Forward]] = defaultdict(list)
        self._is_compiled = True  # whether the last forward was part of a graph, and so passed the mender by

    def __reduce__(self) -> tuple[Any, ...]:
        return _Link, ()

    @torch.compiler.disable
    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if (engine := self._engine()) is None:
            return
        with self._lock, ExitStack() as stack:
            if (model := self._model()) is not module and model is not None:
                module_hooks.follow(model, module)
            if (ddp := running_ddp()) is not None:
                engine.add_ddp(ddp)
            show = stack.enter_context(engine.model_forward(module, args, device_type_of(module, args)))
            mender, check = engine.mender, None
            if mender is not None and self._is_compiled and not has_earlier_forward_hook(module):
                check = mender.begin(module, functools.partial(_repeated, module), args, kwargs)
            forward = _Forward(stack.pop_all(), show, mender, mender.calls if mender else 0, check)
            self._running[threading.get_ident()].append(forward)

    @torch.compiler.disable
    def after(self, module: nn.Module, args: Any, *rest: Any) -> Any:
        """`rest` holds the keywords and the output. After an error the output is None, and may come alone."""
        if not (own := self._running.pop(threading.get_ident(), None)):
            return None
        (contexts, show, mender, calls, check), result = own.pop(), [rest[-1]]
        if own:
            self._running[threading.get_ident()] = own
        with contexts:
            if mender is not None and result[0] is not None:
                self._is_compiled = mender.calls == calls
                if self._is_compiled and check is not None:  # other hooks may have changed the arguments
                    mender.review(check._replace(call=check.call._replace(args=args, kwargs=rest[0])), result)
            show(result[0])
        return None if result[0] is rest[-1] else result[0]


def adopt(engine: Engine, model: nn.Module, device_type: str, training: bool = True, under_amp: bool = False) -> bool:
    """Prepare the model, and return whether it is new to the engine."""
    tell_if_slow(engine, torch.device(device_type), under_amp)
    new = model not in engine.models
    engine.add_model(model, training)
    engine.use_device(device_type)  # now, since the loop may record an activation checkpoint before the first forward
    # Plain float32 needs no hooks, and hooks would cause graph breaks under torch.compile.
    if new and not engine.policy.passthrough:
        link = _Link(engine, model)
        before = model.register_forward_pre_hook(link.before, prepend=True, with_kwargs=True)
        add_hooks(model, [before, model.register_forward_hook(link.after, with_kwargs=True, always_call=True)])
    return new
