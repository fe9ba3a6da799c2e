"""Unscales what `retain_grad` keeps, whenever user code can read it."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from precision_plugin._core.grads import unscaled
from precision_plugin._shims.tensors import as_stored, force_grad


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


_thread = _Thread()


class Retained:
    """Manages the gradients that `retain_grad` keeps, for one backward.

    While autograd runs, each earlier unscaled sum is set aside, and `.grad` holds only the new, scaled gradient.
    """

    def __init__(self, scale: float | None, is_trial: bool, outer: "Retained | None") -> None:
        self._scale, self._is_trial = scale, is_trial
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = (outer or _thread).tensors  # by id
        self._sums: dict[int, tuple[Tensor, Tensor]] = {}

    @staticmethod
    def note(tensor: Tensor, running: "Retained | None") -> None:
        """Record a tensor on which `retain_grad` was called.

        A running backward may recompute a forward on another thread. So the tensor goes into that backward's table if
        there is one, and else into this thread's.
        """
        with as_stored():  # a subclass may have passed the call on to another tensor
            retains = tensor.retains_grad
        if retains:
            (running or _thread).tensors[id(tensor)] = tensor

    @contextmanager
    def scaled(self) -> Iterator[None]:
        """Surround autograd's work. The earlier sums are set aside on entry, and added to the new gradients on exit."""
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
        """Set the tensor's `.grad` to the sum that was set aside, plus the new gradient without its scale."""
        if self._scale is not None:
            _, total = self._sums.pop(id(tensor), (None, None))
            if tensor.grad is not None and not self._is_trial:
                new = unscaled(tensor.grad, self._scale)
                total = new if total is None else total + new
            force_grad(tensor, total)
