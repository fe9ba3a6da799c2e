"""Runs a function once a module has been imported, so that we never import a library that the program does not use."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_waiting: dict[str, Callable[[ModuleType], None]] = {}


class _Finder:
    """Leaves the search to Python's other finders, and adds our function to the loader that they choose."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _waiting:
            return None
        others = [finder for finder in sys.meta_path if finder is not cls and hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                # A loader may serve many modules, as that of a zip file does.
                if action := _waiting.pop(module.__name__, None):
                    action(module)

            spec.loader.exec_module = exec_module
        return spec


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` with the module: now if it has been imported, and else when it is. One action can wait per name."""
    if sys.modules.get(name) is not None:
        action(importlib.import_module(name))  # this waits if another thread is still importing the module
        return
    _waiting[name] = action
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
