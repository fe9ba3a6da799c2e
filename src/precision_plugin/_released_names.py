"""Keeps the private modules of earlier releases importable, because pickles name the classes in them.

A model, optimizer or plugin that was saved with `torch.save` refers to our hooks and helpers by module and name.
So when such a class or function moves, its old module goes into this table. It keeps its own name.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    **dict.fromkeys(["_core", "_core.averages", "_core.engine", "_core.half_weights"], "_released_pickles"),
    **dict.fromkeys(["_core.models", "_core.policy", "_lightning.plugin", "_lightning.shim"], "_released_pickles"),
    "optim._update": "_released_pickles",
    "_core.grad_stats": "_gradients.stats",
    "_core.loops": "_loops",
    "_core.regions": "_forward.regions",
    "_mailbox": "_lightning.mailbox",
    "_report_page": "_tools.report_page",
    "_plugin": "_lightning.base",
}
_PREFIX = "precision_plugin."


class Finder:
    """Imports the new module only when it is asked for, since some of them import Lightning."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        moved = name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in _MOVED
        return ModuleSpec(name, self) if moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_PREFIX + _MOVED[module.__name__.removeprefix(_PREFIX)])
