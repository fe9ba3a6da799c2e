"""Our hooks on a module, kept out of its copies, its pickles and TorchScript."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from precision_plugin._autocast.dtype_errors import explain
from precision_plugin._half_weights import pretrained
from precision_plugin._half_weights.parameters import HalfWeight
from precision_plugin._shims import methods
from precision_plugin._shims.accelerate import lineage, originals, share_hooks
from precision_plugin._shims.modules import (
    REPLICATE,
    change_id,
    copy_tables,
    hook_tables,
    own_parameters,
    run_always_called_hooks,
)

# Python and torch look these methods up on the instance, so we can override them without changing its class.
_PROTOCOLS = ("__reduce_ex__", "__deepcopy__", "__prepare_scriptable__")
_handles: "weakref.WeakKeyDictionary[nn.Module, list[RemovableHandle]]" = weakref.WeakKeyDictionary()
# For each model, the modules that `conceal` has seen. They lose our wrappers with it, even if they are no part of it.
_related: "weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[nn.Module]]" = weakref.WeakKeyDictionary()


def _ordinary(module: nn.Module) -> Any:
    """Return a shallow copy of the module without our hooks and wrappers."""
    twin = methods.unwrapped_copy(module)
    copy_tables(twin, without=_ids(module))
    pretrained.keep_safe(module, twin)
    return twin


def _ids(module: nn.Module) -> set[int]:
    """Return the ids of our hooks on the module, or on another module with which it shares its tables of hooks."""
    return {key for table in hook_tables(module).values() for key in table if key < 0}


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
    if module not in _handles:
        methods.wrap_like(module, module)  # a shallow copy may bring wrappers that are bound to its original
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
    """Bind our wrappers to DataParallel's replica, which would otherwise call the original module."""
    methods.wrap_like(replica := replicate(), module)
    return replica


def wrap_forward(module: nn.Module, around: Callable[..., Any], name: str = "forward") -> None:
    wrap(module, name, around)
    wrap(module, REPLICATE, _rewrapped_replica)


def guard(module: nn.Module) -> None:
    """Wrap the module's forward to explain errors about dtypes, and to run our closing hooks after Ctrl-C.

    After Ctrl-C torch itself runs no hook, not even those that restore autocast.
    """
    # If the user makes a shallow copy, Accelerate binds this wrapper to it. `follow` comes too late for the first call.
    methods.wrap(module, "forward", _guarded_forward, as_partial=True)
    wrap(module, REPLICATE, _rewrapped_replica)


def conceal(root: nn.Module, *others: nn.Module) -> None:
    """Keep our hooks out of the model's copies, pickles and scripts, and extend them to its shallow copies.

    Accelerate's regional compilation runs shallow copies in the place of a model's modules. Such copies are looked for
    in the model and in `others`. If the model was built from such copies, their originals are treated alike.
    """
    tops = [root, *others, *originals(root)]
    modules = [module for top in tops for module in top.modules()]
    hooked = {lineage(module): module for module in modules if module in _handles}
    family = [module for module in modules if lineage(module) in hooked]
    for module in family:
        if module not in _handles:
            share_hooks(module, hooked[lineage(module)])
            methods.wrap_like(module, hooked[lineage(module)])
    related = _related.setdefault(root, weakref.WeakSet())
    for top in tops:
        _conceal(top, set(family), related)


def follow(root: nn.Module, module: nn.Module) -> None:
    """Take in the module if it is a shallow copy of the model that the user has made during the run."""
    if module not in _related.get(root, [module]) and lineage(module) == lineage(root):
        conceal(root, module)


def _conceal(module: nn.Module, hooked: set[nn.Module], covered: "weakref.WeakSet[nn.Module]") -> bool:
    """Wrap the `_PROTOCOLS` of the hooked modules and of their ancestors, and return whether this is one of those.

    Without the ancestors, TorchScript would put a submodule's copy into the real parent.
    """
    if not any([*(_conceal(child, hooked, covered) for child in module.children()), module in hooked]):
        return False
    covered.add(module)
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
    with ExitStack() as stack:
        for table in list[Any]([_handles, _related]):
            stack.callback(table.update, {module: table.pop(module) for module in modules if module in table})
        yield


def remove(module: nn.Module) -> None:
    for handle in _handles.pop(module, ()):
        handle.remove()
    for one in (module, *(one for one in _related.pop(module, ()) if one not in _handles)):
        methods.unwrap_all(one)
