"""Our hooks on a module, kept out of its copies, its pickles and TorchScript."""

import copy
import weakref
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from precision_plugin import _torch_shim

# Python and torch look these up on the instance.
_PROTOCOLS = ("__reduce_ex__", "__deepcopy__", "__prepare_scriptable__")
_handles: "weakref.WeakKeyDictionary[nn.Module, list[RemovableHandle]]" = weakref.WeakKeyDictionary()


def _ordinary(module: nn.Module) -> Any:
    """A shallow copy without anything of ours."""
    twin = object.__new__(type(module))
    vars(twin).update({name: value for name, value in vars(module).items() if not isinstance(value, _OnTwin)})
    _torch_shim.copy_tables(twin, without={handle.id for handle in _handles.get(module, ())})
    return twin


class _OnTwin:
    """Answers one of the protocols with the module's ordinary twin."""

    def __init__(self, module: nn.Module, protocol: str) -> None:
        self._module, self._protocol = weakref.ref(module), protocol

    def __call__(self, *args: Any) -> Any:
        module = self._module()
        assert module is not None
        twin = _ordinary(module)
        if self._protocol == "__deepcopy__":
            args[0][id(module)] = result = copy.deepcopy(twin, *args)
            return result
        return getattr(twin, self._protocol, lambda: twin)(*args)


def add(module: nn.Module, handles: list[RemovableHandle]) -> None:
    _handles.setdefault(module, []).extend(handles)


def has_any(module: nn.Module) -> bool:
    return module in _handles


def conceal(module: nn.Module) -> bool:
    """Say whether it or one of its parts has hooks. TorchScript would put a part's twin into the real parent."""
    if not any([*map(conceal, module.children()), has_any(module)]):
        return False
    protocols = [name for name in _PROTOCOLS if name != "__deepcopy__" or hasattr(type(module), name)]
    vars(module).update({name: _OnTwin(module, name) for name in protocols})
    return True


def remove(module: nn.Module) -> None:
    for handle in _handles.pop(module, ()):
        handle.remove()
    for name in [name for name, value in vars(module).items() if isinstance(value, _OnTwin)]:
        del vars(module)[name]
