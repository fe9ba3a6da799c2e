"""Makes true what `retain_grad` keeps, whenever user code can read it."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from precision_plugin._shims.tensors import force_grad
from precision_plugin._trees import widened


class _Thread(threading.local):
    def __init__(self) -> None:
        self._tensors: list[weakref.ref[Tensor]] = []


_thread = _Thread()


class Retained:
    """For one backward. While autograd runs, the true sums stand aside, and `.grad` holds only what is new."""

    def __init__(self, scale: float | None, is_trial: bool, outer: "Retained | None") -> None:
        self._scale, self._is_trial = scale, is_trial
        self._tensors: list[weakref.ref[Tensor]] = (outer or _thread)._tensors
        self._sums: dict[int, tuple[Tensor, Tensor]] = {}

    @staticmethod
    def note(tensor: Tensor, running: "Retained | None") -> None:
        """A running backward may repeat forwards on another thread."""
        if not tensor.is_leaf:
            own = (running or _thread)._tensors
            own[:] = [*(ref for ref in own if ref() is not None and ref() is not tensor), weakref.ref(tensor)]

    @contextmanager
    def scaled(self) -> Iterator[None]:
        """Surround autograd's work."""
        self._set_aside()
        try:
            yield
        finally:
            self._add_up()

    @contextmanager
    def true(self) -> Iterator[None]:
        """Surround user code within that."""
        self._add_up()
        try:
            yield
        finally:
            self._set_aside()

    def _alive(self) -> list[Tensor]:
        return [tensor for ref in self._tensors if self._scale is not None and (tensor := ref()) is not None]

    def _set_aside(self) -> None:
        for tensor in self._alive():
            if tensor.grad is not None:
                self._sums[id(tensor)], tensor.grad = (tensor, tensor.grad), None

    def _add_up(self) -> None:
        for tensor in self._alive():
            _, total = self._sums.pop(id(tensor), (None, None))
            if tensor.grad is not None and not self._is_trial:
                new = widened(tensor.grad) / self._scale
                total = new if total is None else total + new
            force_grad(tensor, total)
