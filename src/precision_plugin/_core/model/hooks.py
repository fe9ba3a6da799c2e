"""Our hooks on a module, kept out of its copies, its pickles and TorchScript."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from precision_plugin import _torch_shim
from precision_plugin._core.model.dtype_errors import explain

# Python and torch look these up on the instance.
_PROTOCOLS = ("__reduce_ex__", "__deepcopy__", "__prepare_scriptable__")
_handles: "weakref.WeakKeyDictionary[nn.Module, list[RemovableHandle]]" = weakref.WeakKeyDictionary()


def _ordinary(module: nn.Module) -> Any:
    """A shallow copy without anything of ours."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    _take_off_methods(twin)
    _torch_shim.copy_tables(twin, without=_ids(module))
    return twin


def _ids(module: nn.Module) -> set[int]:
    return {handle.id for handle in _handles.get(module, ())}


def _take_off_methods(module: nn.Module) -> None:
    for name, value in list(vars(module).items()):
        if isinstance(value, _Wrapped) and value.earlier is not None:
            vars(module)[name] = value.earlier
        elif isinstance(value, _Wrapped | _OnTwin):
            del vars(module)[name]


class _Wrapped:
    """A method of one module, for what no hook can do. `around` gets the module, the method and its arguments."""

    def __init__(self, module: nn.Module, name: str, around: Callable[..., Any]) -> None:
        self._module, self._name, self._around = weakref.ref(module), name, around
        self.earlier = vars(module).get(name)

    @property
    def __wrapped__(self) -> Any:
        module = self._module()
        return self.earlier or getattr(type(module), self._name).__get__(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._module(), self.__wrapped__, args, kwargs)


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


def wrap(module: nn.Module, name: str, around: Callable[..., Any]) -> None:
    add(module, [])
    if not isinstance(vars(module).get(name), _Wrapped):
        vars(module)[name] = _Wrapped(module, name, around)


def _guarded_forward(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
    try:
        return forward(*args, **kwargs)
    except Exception as error:
        explain(error, [module])
        raise
    except BaseException:
        _torch_shim.run_always_called_hooks(module, _ids(module))
        raise


def _unguarded_replica(module: nn.Module, replicate: Any, args: Any, kwargs: Any) -> Any:
    replica = replicate(*args, **kwargs)
    _take_off_methods(replica)
    return replica


def guard(module: nn.Module) -> None:
    """After Ctrl-C, torch runs no hook, not even those that restore autocast."""
    wrap(module, "forward", _guarded_forward)
    wrap(module, _torch_shim.REPLICATE, _unguarded_replica)


def has_any(module: nn.Module) -> bool:
    return module in _handles


def conceal(module: nn.Module) -> bool:
    """Say whether it or one of its parts has hooks. TorchScript would put a part's twin into the real parent."""
    if not any([*map(conceal, module.children()), has_any(module)]):
        return False
    protocols = [name for name in _PROTOCOLS if name != "__deepcopy__" or hasattr(type(module), name)]
    vars(module).update({name: _OnTwin(module, name) for name in protocols})
    return True


@contextmanager
def forgotten(modules: list[nn.Module]) -> Iterator[None]:
    """Take ours off for a while. The caller has saved the modules' attributes, and restores them."""
    for module in modules:
        _take_off_methods(module)
        _torch_shim.copy_tables(module, without=_ids(module))
    aside = {module: _handles.pop(module) for module in modules if module in _handles}
    try:
        yield
    finally:
        _handles.update(aside)


def remove(module: nn.Module) -> None:
    for handle in _handles.pop(module, ()):
        handle.remove()
    _take_off_methods(module)
