"""Unscales what `retain_grad` keeps, whenever user code can read it."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from precision_plugin._core.grads import unscaled
from precision_plugin._shims.tensors import force_grad


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


_thread = _Thread()


class Retained:
    """For one backward. While autograd runs, the unscaled sums are set aside, and `.grad` holds only what is new."""

    def __init__(self, scale: float | None, is_trial: bool, outer: "Retained | None") -> None:
        self._scale, self._is_trial = scale, is_trial
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = (outer or _thread).tensors  # by id
        self._sums: dict[int, tuple[Tensor, Tensor]] = {}

    @staticmethod
    def note(tensor: Tensor, running: "Retained | None") -> None:
        """A running backward may repeat forwards on another thread, so its own list is used if there is one."""
        if not tensor.is_leaf:
            (running or _thread).tensors[id(tensor)] = tensor

    @contextmanager
    def scaled(self) -> Iterator[None]:
        """Surround autograd's work."""
        for tensor in list(self.tensors.values()):
            self.set_aside(tensor)
        try:
            yield
        finally:
            for tensor in list(self.tensors.values()):
                self.add_up(tensor)

    def set_aside(self, tensor: Tensor) -> None:
        if self._scale is not None and tensor.grad is not None:
            self._sums[id(tensor)], tensor.grad = (tensor, tensor.grad), None

    def add_up(self, tensor: Tensor) -> None:
        """Give it the sum that was set aside, together with what is new, unscaled."""
        if self._scale is not None:
            _, total = self._sums.pop(id(tensor), (None, None))
            if tensor.grad is not None and not self._is_trial:
                new = unscaled(tensor.grad, self._scale)
                total = new if total is None else total + new
            force_grad(tensor, total)
