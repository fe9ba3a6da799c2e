"""Unscales the `.grad` that user code reads in the middle of a backward, and scales it again afterwards.

Gradients must accumulate under the scale on every rank alike, whatever hooks a rank has. So a hook or a Function is
shown an unscaled float32 copy of each gradient that it asks for. The other gradients cost nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from precision_plugin._compat import scope
from precision_plugin._compat.backward_entry import Call
from precision_plugin._core.grads import scaled_again, unscaled, unscaled_afterwards
from precision_plugin._core.graph import Graph
from precision_plugin._scaling.retained import Retained
from precision_plugin._shims.autograd import never_compile, never_compile_alone
from precision_plugin._shims.tensors import GRAD_ATTRIBUTES, is_view, without_torch_function
from precision_plugin._trees import mapped, tensors_in, widened


class Backward(Protocol):
    """The part of `ScaledBackward` that a HookScope uses."""

    scale: float | None
    retained: Retained
    set_aside: dict[int, Tensor]

    @property
    def owners(self) -> dict[int, Tensor]: ...

    def run_nested(self, call: Call, scale: float = 1.0) -> Any: ...


class _Shown(NamedTuple):
    p: Tensor
    grad: Tensor | None  # the object that user code has got
    stored: Tensor | None  # the scaled values. None if there was no gradient, and user code has assigned one
    # If the gradient is a view, DDP may be averaging its memory, so it is written only if user code has changed it.
    # This copy of the values that were shown serves to detect such a change.
    as_shown: Tensor | None


class HookScope(TorchFunctionMode):
    """Surrounds one call of user code by a running backward, and sees each use of a gradient in it."""

    def __init__(self, backward: Backward) -> None:
        super().__init__()
        self.backward, self._scale = backward, backward.scale or 1.0
        self._shown: dict[int, _Shown] = {}
        self._retained: dict[int, Tensor] = {}  # the tensors whose `retain_grad` sum is being shown, by id
        self._stepped: set[int] = set()

    @contextmanager
    def entered(self) -> Iterator[None]:
        try:
            with scope.carry(self), self:
                yield
        finally:
            self._hide()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            self._show_what_is_used(function, args, kwargs)
        result = function(*args, **(kwargs or {}))
        if torch.distributed.is_available() and isinstance(result, torch.distributed.Work):
            result.wait()  # an asynchronous collective must finish writing the copy before it is scaled again
        return result

    def _show_what_is_used(self, function: Any, args: Any, kwargs: Any) -> None:
        owners = self.backward.owners
        if getattr(function, "__self__", None) not in GRAD_ATTRIBUTES:
            for tensor in tensors_in(args, kwargs):  # user code may hold a gradient from before this backward
                if (owner := owners.get(id(tensor), tensor)) is not tensor:
                    self.show(owner)
        elif (key := id(tensor := args[0])) in owners:
            self.show(tensor, is_assigned=function.__name__ != "__get__")
        elif key in self.backward.retained.tensors and key not in self._retained:
            self._retained[key] = tensor
            self.backward.retained.add_up(tensor)

    def show(self, p: Any, is_assigned: bool = False) -> None:
        """Replace the gradient of `p` with an unscaled copy until the scope ends."""
        with without_torch_function():
            if id(p) in self._shown or ((grad := p.grad) is None and not is_assigned):
                return
            if grad is None:
                self._shown[id(p)] = _Shown(p, None, None, None)
                return
            earlier = self.backward.set_aside.get(id(p))
            copy = unscaled(grad if earlier is None else earlier + grad, self._scale)
            if type(grad) is Tensor and not (grad.is_sparse or grad.requires_grad):
                self._shown[id(p)] = _Shown(p, grad, grad.data, copy.clone() if is_view(grad) else None)
                grad.data = copy
            else:
                self._shown[id(p)] = _Shown(p, copy, grad, None)
                _set_grad(p, copy)

    def show_for_step(self, params: Sequence[Tensor]) -> None:
        """Show these parameters' gradients to a step inside the hook. That step records any overflow in them itself."""
        for p in params:
            if id(p) in self.backward.owners:
                self._stepped.add(id(p))
                self.show(p)

    def run_nested(self, call: Call) -> Any:
        """Run a backward that user code starts inside this scope. Its seeds are unscaled, and so are its results."""
        leaves = Graph(call.outputs).leaves if call.accumulate_grad else []
        self._hide()
        with unscaled_afterwards([leaf for leaf in leaves if id(leaf) not in self.backward.owners], self._scale):
            results = self.backward.run_nested(call, self._scale)
        return mapped(results, lambda grad: unscaled(grad, self._scale))

    def _hide(self) -> None:
        with without_torch_function():
            while self._retained:
                self.backward.retained.set_aside(self._retained.popitem()[1])
            while self._shown:
                self._put_back(*self._shown.popitem()[1])

    def _put_back(self, p: Tensor, grad: Any, stored: Any, as_shown: Tensor | None) -> None:
        now: Any = p.grad
        set_aside = self.backward.set_aside
        if stored is None:
            return None if now is None else _set_grad(p, widened(now) * self._scale)
        if as_shown is not None:
            now, grad.data = grad.data if now is grad else now, stored
        if now is None or id(p) in self._stepped:
            set_aside.pop(id(p), None)
        if now is None:
            return None
        guarded = [stored] if self.backward.scale is not None and id(p) not in self._stepped else []
        new, earlier = scaled_again(now, self._scale, guarded), set_aside.get(id(p))
        new = (new if earlier is None else new - earlier).to(stored.dtype)
        if as_shown is not None and not torch.equal(now, as_shown):
            stored.copy_(new)
        return _set_grad(p, new if as_shown is None else grad)


never_compile_alone(HookScope.__torch_function__)
never_compile(HookScope._show_what_is_used)


def _set_grad(p: Tensor, grad: Tensor) -> None:
    if grad.dtype is not p.dtype:
        p.grad_dtype = None
    p.grad = grad
