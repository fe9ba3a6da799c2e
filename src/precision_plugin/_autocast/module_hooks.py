"""Our hooks on a module, kept out of its copies, its pickles and TorchScript."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from precision_plugin._autocast.dtype_errors import explain
from precision_plugin._half_weights import pretrained
from precision_plugin._half_weights.parameters import HalfWeight
from precision_plugin._shims import methods
from precision_plugin._shims.modules import REPLICATE, change_id, copy_tables, own_parameters, run_always_called_hooks

# Python and torch look these methods up on the instance, so we can override them without changing its class.
_PROTOCOLS = ("__reduce_ex__", "__deepcopy__", "__prepare_scriptable__")
_handles: "weakref.WeakKeyDictionary[nn.Module, list[RemovableHandle]]" = weakref.WeakKeyDictionary()


def _ordinary(module: nn.Module) -> Any:
    """Return a shallow copy of the module without our hooks and wrappers."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    methods.unwrap_all(twin)
    copy_tables(twin, without=_ids(module))
    pretrained.keep_safe(module, twin)
    return twin


def _ids(module: nn.Module) -> set[int]:
    return {handle.id for handle in _handles.get(module, ())}


def _on_twin(protocol: str, module: nn.Module, method: Any, *args: Any) -> Any:
    """Carry out one of the `_PROTOCOLS` on a shallow copy of the module that lacks our hooks."""
    twin = _ordinary(module)
    if protocol == "__deepcopy__":
        args[0][id(module)] = result = copy.deepcopy(twin, *args)
        return result
    if protocol == "__prepare_scriptable__" and any(isinstance(p, HalfWeight) for p in own_parameters(module)):
        raise RuntimeError(
            "TorchScript would see this module's weights as they are stored during the run, in 16 bits. "
            "Script a copy instead, which has float32 weights: torch.jit.script(copy.deepcopy(model))."
        )
    return getattr(twin, protocol, lambda: twin)(*args)


def add(module: nn.Module, handles: list[RemovableHandle]) -> None:
    """Record these hooks as ours, and renumber them.

    torch takes hook ids from one counter for the whole process. Our hooks get the same ids in every run, so that
    compiled graphs stay valid.
    """
    own = _handles.setdefault(module, [])
    for handle in handles:
        change_id(handle, -1 - len(own))
        own.append(handle)


def wrap(module: nn.Module, name: str, around: Callable[..., Any]) -> None:
    add(module, [])
    methods.wrap(module, name, around)


def _guarded_forward(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return forward(*args, **kwargs)
    except Exception as error:
        explain(error, [module])
        raise
    except BaseException:
        run_always_called_hooks(module, _ids(module))
        raise


def _rewrapped_replica(module: nn.Module, replicate: Any) -> Any:
    """Bind our wrappers of `forward` to DataParallel's replica, which would otherwise call the original module."""
    replica = replicate()
    methods.unwrap_all(replica)
    for around in methods.wrappers(module, "forward"):
        methods.wrap(replica, "forward", around)
    return replica


def wrap_forward(module: nn.Module, around: Callable[..., Any]) -> None:
    wrap(module, "forward", around)
    wrap(module, REPLICATE, _rewrapped_replica)


def guard(module: nn.Module) -> None:
    """Wrap the module's forward to explain errors about dtypes, and to run our closing hooks after Ctrl-C.

    After Ctrl-C torch itself runs no hook, not even those that restore autocast.
    """
    wrap_forward(module, _guarded_forward)


def conceal(module: nn.Module) -> bool:
    """Keep our hooks out of the module's copies, pickles and scripts. Return whether it or a submodule has any.

    The ancestors of a hooked module are covered too, since TorchScript would otherwise put the submodule's copy into
    the real parent.
    """
    if not any([*map(conceal, module.children()), module in _handles]):
        return False
    for name in _PROTOCOLS:
        if name != "__deepcopy__" or hasattr(type(module), name):
            methods.wrap(module, name, functools.partial(_on_twin, name))
    return True


@contextmanager
def forgotten(modules: list[nn.Module]) -> Iterator[None]:
    """Take our hooks and wrappers off the modules for a while.

    The caller must have saved the modules' attributes, and must restore them afterwards.
    """
    for module in modules:
        methods.unwrap_all(module)
        copy_tables(module, without=_ids(module))
    aside = {module: _handles.pop(module) for module in modules if module in _handles}
    try:
        yield
    finally:
        _handles.update(aside)


def remove(module: nn.Module) -> None:
    for handle in _handles.pop(module, ()):
        handle.remove()
    methods.unwrap_all(module)
