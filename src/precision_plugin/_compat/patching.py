"""Installs a patch for as long as a run needs it, and only after it has been seen to work."""

import threading
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from precision_plugin._shims import TESTED

_lock = threading.RLock()


def replace(undo: ExitStack, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    """Replace the attribute `name` of `owner` with `wrap(its current value)`, until `undo` is closed.

    If another library has wrapped our function by then, both wrappers stay. Ours then passes calls on unchanged.
    """
    earlier, ours = vars(owner).get(name), wrap(getattr(owner, name))

    def restore() -> None:
        if vars(owner).get(name) is ours:
            delattr(owner, name) if earlier is None else setattr(owner, name, earlier)

    setattr(owner, name, ours)
    undo.callback(restore)


def one_number() -> Tensor:
    """Return a scalar leaf tensor for a self-check to differentiate."""
    return torch.ones((), dtype=torch.float32, device="cpu", requires_grad=True)


def _works(patch: ModuleType, is_scaled: bool) -> bool:
    """Run the check in a new thread, which has none of the caller's modes, autocast or inference mode."""
    with ThreadPoolExecutor(1) as pool:
        check = pool.submit(patch.check)
    if check.exception() is None and check.result():
        return True
    problem = f"Under torch {torch.__version__}, precision-plugin cannot ensure that {patch.GUARANTEE}."
    upgrade = f"upgrade precision-plugin, or use {TESTED}."
    if is_scaled:
        advice = f'Use "bf16-mixed" or "bf16-true", which need no loss scale, or {upgrade}'
        raise RuntimeError(f"{problem} {advice}") from check.exception()
    warnings.warn(f"{problem} The run goes on without that. To have it, {upgrade}", RuntimeWarning, stacklevel=2)
    return False


class _Installation:
    """An installed patch, which all runs that need it share.

    The patch is removed when the last of those runs has let go of this object, or has been freed.
    """

    def __init__(self, patch: ModuleType, callbacks: tuple[Any, ...]) -> None:
        undo = ExitStack()
        weakref.finalize(self, undo.close).atexit = False
        if hasattr(patch, "install"):
            patch.install(undo, *callbacks)


class Patch:
    """One module of this package, together with the callbacks that its `install` takes."""

    def __init__(self, module: ModuleType, *callbacks: Any) -> None:
        self._module, self._callbacks = module, callbacks
        self._holders: weakref.WeakKeyDictionary[object, _Installation | None] = weakref.WeakKeyDictionary()

    def hold(self, run: object, is_scaled: bool) -> None:
        """Keep the patch installed for `run`. If its check fails, raise if the run has a loss scale, or else warn."""
        with _lock:
            if run in self._holders:
                return
            shared = next(filter(None, self._holders.values()), None)
            if shared is None and _works(self._module, is_scaled):
                shared = _Installation(self._module, self._callbacks)
            self._holders[run] = shared

    def let_go(self, run: object) -> None:
        with _lock:
            self._holders.pop(run, None)
