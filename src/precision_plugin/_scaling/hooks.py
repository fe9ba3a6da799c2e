"""Wraps the user's hooks, so that a backward under a scale can hand them unscaled gradients."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from precision_plugin._compat import hook_registration, scope
from precision_plugin._compat.hook_registration import Table
from precision_plugin._compat.patching import Patch
from precision_plugin._half_weights.parameters import HalfWeight, with_float32_gradient
from precision_plugin._scaling.retained import Retained

# Hooks from these modules are part of the backward's own machinery, and must get the gradients still scaled.
_HOSTS = (
    *("precision_plugin.", "lightning_fabric.", "lightning.fabric.", "torch.nn.parallel.", "torch._"),
    *("torch.distributed.fsdp.", "torch.distributed.tensor.", "torch.distributed.algorithms."),
)
_COMPILED = "torch._higher_order_ops.register_hook"  # a hook of the user's that torch.compile has traced
# The tables of hooks that `wrap_for_good` has changed, by id.
_tables: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class _Hook:
    """Wraps one hook of the user's. Outside a backward of a run, the wrapper only calls that hook."""

    def __init__(self, hook: Callable[..., Any], after_accumulation: bool) -> None:
        self.hook, self._after_accumulation = hook, after_accumulation
        self.in_backward = hook  # what a backward of a run calls
        self.__name__ = getattr(hook, "__name__", "hook")
        if hasattr(hook, "__torch_unserializable__"):
            self.__torch_unserializable__ = True

    @torch.compiler.disable
    def __call__(self, *args: Any) -> Any:
        run_hook = getattr(scope.carried(), "run_hook", None)
        return self.hook(*args) if run_hook is None else run_hook(self.in_backward, args, self._after_accumulation)


def _wrap(table: Table, key: int, after_accumulation: bool) -> bool:
    """Wrap the hook if it is the user's and has no wrapper yet, and return whether that was so."""
    hook = table[key]
    home = str(getattr(getattr(hook, "func", hook), "__module__", ""))
    if is_new := not home.startswith(_HOSTS) or home == _COMPILED:
        table[key] = _Hook(hook, after_accumulation)
    return is_new


def _unwrap(table: Table) -> None:
    table.update({key: one.hook for key, one in table.items() if isinstance(one, _Hook)})


def wrap_for_one_backward(leaf: Tensor, undo: ExitStack) -> None:
    """Wrap a leaf's hooks until `undo` is closed. The leaf lists them all, even those from before the run."""
    tables = hook_registration.tables_of_leaf(leaf)
    for after_accumulation, table in enumerate(tables):
        if table and any([_wrap(table, key, bool(after_accumulation)) for key in list(table)]):
            undo.callback(_unwrap, table)
    # A hook may have its wrapper from `wrap_for_good` already, which does not know what the hook belongs to.
    for one in tables[0].values() if type(leaf) is HalfWeight else ():
        if isinstance(one, _Hook):
            one.in_backward = with_float32_gradient(one.hook)


def wrap_for_good(table: Table, key: int) -> None:
    """Wrap a hook until the patch is removed. Hooks on non-leaves and nodes need this, as no graph shows them."""
    if _wrap(table, key, after_accumulation=False):
        _tables[id(table)] = table


def _unwrap_all() -> None:
    for table in list(_tables.values()):  # during a garbage collection, the dict still counts tables that are dead
        _unwrap(table)
    _tables.clear()


def _note_retained(tensor: Tensor) -> None:
    state = scope.carried()
    Retained.note(tensor, getattr(getattr(state, "backward", state), "retained", None))


REGISTRATION = Patch(hook_registration, wrap_for_good, _note_retained, _unwrap_all)
