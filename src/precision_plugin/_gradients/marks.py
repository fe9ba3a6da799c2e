"""Marks a gradient whose memory is not yet true, so that it can be made so when user code first touches it.

A mark is the tensor's class. So it is also found through a reference that was taken earlier, and costs no memory.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from precision_plugin._shims import callers
from precision_plugin._shims.tensors import as_stored, on_stored, owns_its_memory, unobserved
from precision_plugin._trees import tensors_in


def new_mark(on_touch: Callable[[Tensor], None]) -> type[Tensor]:
    """`on_touch` gets the marked gradient before the operation does, and may take the mark off."""

    class Gradient(Tensor):
        @classmethod
        @torch.compiler.disable
        def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            tensors = tensors_in(args, kwargs)
            for tensor in tensors:
                if type(tensor) is cls:
                    on_touch(tensor)
            with as_stored() if cls in map(type, tensors) or not tensors else nullcontext():
                return function(*args, **(kwargs or {}))

    return Gradient


def _widen(grad: Tensor) -> None:
    grad.__class__ = Tensor
    with unobserved():
        grad.data = grad.float()


_Narrow = new_mark(_widen)


@contextmanager
def widened_later(params: list[Any]) -> Iterator[Callable[[], None]]:
    """Take away their bfloat16 gradients while they become float32, and yield what puts those back."""
    with as_stored():
        taken = [(p, p.grad) for p in params if owns_its_memory(p.grad) and p.grad.dtype is torch.bfloat16]
        for p, _ in taken:
            p.grad = None

    def put_back() -> None:
        for p, grad in taken:
            p.grad_dtype, p.grad = None, grad

    yield put_back
    for p, grad in taken:
        grad.__class__ = _Narrow if p.dtype is torch.float32 else Tensor


class Marks:
    """Those on the gradients of some parameters, all at once."""

    def __init__(self, on_touch: Callable[[], None]) -> None:
        # A Trainer moves the module to the host before the run ends, when float32 gradients would add to its peak.
        self._mark = new_mark(lambda _: None if callers.is_module_cpu() else on_touch())
        self._params: list[Tensor] = []
        self._grads: list[weakref.ref[Tensor]] = []

    def __bool__(self) -> bool:
        return bool(self._params)

    @on_stored
    def put(self, params: list[Any]) -> bool:
        """Say whether all could be marked. If not, none is.

        A view, such as DDP's of its bucket, can be read under another name. A shard has a class of its own.
        """
        grads = [p.grad for p in params]
        if not all(map(owns_its_memory, grads)):
            return False
        self._params, self._grads = params, list(map(weakref.ref, grads))
        for grad in grads:
            grad.__class__ = self._mark
        return True

    @on_stored
    def are_in_place(self) -> bool:
        """Whether each parameter still has the gradient that was marked."""
        return all([p.grad is ref() and p.grad is not None for p, ref in zip(self._params, self._grads, strict=True)])

    @on_stored
    def take_off(self) -> list[tuple[Tensor, Tensor]]:
        """For each gradient that still exists: its parameter, and a tensor whose `.grad` it now is.

        The two differ if the parameter has lost the gradient, and user code has kept it.
        """
        found = []
        for p, ref in zip(self._params, self._grads, strict=True):
            if (grad := ref()) is not None:
                grad.__class__ = Tensor
                found.append((p, holder := p if p.grad is grad else grad.detach()))
                if holder is not p:
                    holder.grad = grad
        self._params, self._grads = [], []
        return found
