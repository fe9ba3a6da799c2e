"""Wraps hooks and autograd Functions, so that a backward under a scale hands them true gradients."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from precision_plugin._gradients.running import Running, Visit, made_true, scaled_again
from precision_plugin._shims.backwards import carried
from precision_plugin._shims.entry_points import Table, kept_by
from precision_plugin._shims.tensors import version
from precision_plugin._trees import HALF, leaves, mapped, tensors_in
from precision_plugin._weights.true_weights import is_dtype_error

# Their hooks belong to the backward itself, and want its gradients as they are.
_HOSTS = (
    *("precision_plugin.", "lightning_fabric.", "lightning.fabric.", "torch.nn.parallel.", "torch._"),
    *("torch.distributed.fsdp.", "torch.distributed.tensor.", "torch.distributed.algorithms."),
)
_tables: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_return_half: "weakref.WeakSet[type]" = weakref.WeakSet()  # Functions that have been seen to
_need_autocast: "weakref.WeakSet[type]" = weakref.WeakSet()


class _Hook:
    """On a tensor or a node. Its first argument is the gradient, or the tuple of them, that it may replace."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook = hook
        self.__name__ = getattr(hook, "__name__", "hook")
        if hasattr(hook, "__torch_unserializable__"):
            self.__torch_unserializable__ = True

    @torch.compiler.disable
    def __call__(self, *args: Any) -> Any:
        if not isinstance(running := carried(), Running):
            return self.hook(*args)
        return None if running.is_trial else self._visit(running, *args)

    def _visit(self, running: Running, *args: Any) -> Any:
        if running.scale is None:
            return self.hook(*args)
        true, given = mapped(args, lambda grad: made_true(grad, running.scale)), tensors_in(args)
        with Visit(running).entered(given[0].device if given else None):
            result = self.hook(*true)
        result = true[0] if result is None else result  # it may have written into them
        if isinstance(args[0], tuple) and isinstance(result, tuple) and len(result) == len(args[0]):
            return tuple(_in_place_of(old, new, running.scale) for old, new in zip(args[0], result, strict=True))
        return _in_place_of(args[0], result, running.scale)


def _in_place_of(old: Any, new: Any, scale: float) -> Any:
    if not isinstance(new, Tensor):
        return new
    return scaled_again(new, scale, [old]).to(old.dtype) if isinstance(old, Tensor) else new * scale


class _HookAfterAccumulation(_Hook):
    def _visit(self, running: Running, *args: Any) -> Any:
        if running.scale is None and not running.earlier:
            return self.hook(*args)
        with (visit := Visit(running)).entered(args[0].device):
            visit.show(args[0])
            return self.hook(*args)


def wrap_hook(table: Table, key: int, after_accumulation: bool) -> None:
    hook = table[key]
    if not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_HOSTS):
        table[key], _tables[id(table)] = (_HookAfterAccumulation if after_accumulation else _Hook)(hook), table


def unwrap_hooks() -> None:
    for table in list(_tables.values()):
        table.update({key: one.hook for key, one in table.items() if isinstance(one, _Hook)})
    _tables.clear()


def _has_half(*values: Any) -> bool:
    dtypes = [value.dtype if isinstance(value, Tensor) else value for value in leaves(*values)]
    return any([dtype is half for dtype in dtypes for half in HALF])


def function_runner(is_scaled: Callable[[], bool]) -> Callable[..., Any]:
    """A Function that has kept half tensors may hand them to a kernel of its own, so its gradients stay scaled."""
    is_scaled = torch.compiler.assume_constant_result(is_scaled)

    def run(kind: type, backward: Callable[..., Any], context: Any, grads: Any) -> Any:
        if not torch.compiler.is_compiling():
            return _eager(kind, backward, context, grads)
        if is_scaled() and not _has_half(context.saved_tensors):
            given = tensors_in(grads)
            scale = _running_scale(given[0].detach())
            results = backward(context, *mapped(grads, lambda grad: made_true(grad, scale)))
            if not _has_half(results):
                return mapped(results, lambda result: scaled_again(result, scale, given))
        return backward(context, *grads)

    return run


def _eager(kind: type, backward: Callable[..., Any], context: Any, grads: Any) -> Any:
    """One that fails for mixed dtypes, before it has changed anything, runs again as its forward did."""
    if not isinstance(running := carried(), Running) or not (given := tensors_in(grads)):
        return backward(context, *grads)
    before = running.nested, [*map(version, given)]
    if not (kind in _need_autocast and running.dtype in HALF and _has_half(given, kept_by(context))):
        try:
            if running.scale is None or kind in _return_half or _has_half(kept_by(context)):
                return backward(context, *grads)
            with Visit(running).entered(given[0].device):
                results = backward(context, *mapped(grads, lambda grad: made_true(grad, running.scale)))
            if _has_half(results):
                _return_half.add(kind)
            return mapped(results, lambda result: scaled_again(result, running.scale, given))
        except RuntimeError as error:
            is_unchanged = before == (running.nested, [*map(version, given)])
            if not (is_dtype_error(error) and is_unchanged and running.dtype in HALF):
                raise
    with torch.autocast(given[0].device.type, running.dtype):
        results = backward(context, *grads)
    _need_autocast.add(kind)
    return results


@torch.library.custom_op("precision_plugin::running_scale", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _running_scale(grad: Tensor) -> Tensor:
    """For a compiled backward. It takes a gradient, so that the compiler cannot move it into the forward."""
    return grad.new_full((), getattr(carried(), "scale", None) or 1.0, dtype=torch.float32)


_running_scale.register_fake(lambda grad: grad.new_empty((), dtype=torch.float32))
