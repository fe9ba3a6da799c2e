"""Takes each gradient from its parameter as soon as it is complete, and processes the gradients in buckets."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from precision_plugin._core.grads import with_grads
from precision_plugin._shims.tensors import as_stored, on_stored

# The number of buckets. With this many, one bucket of 16-bit gradients costs an eighth of a byte per parameter of the
# model.
_COUNT = 16


class Buckets:
    """Collects the gradients of one backward, and calls `use` with the parameters of each full bucket.

    Those parameters have their `.grad` only during that call. Afterwards the gradients are freed.
    """

    def __init__(
        self,
        params: list[Tensor],
        use: Callable[[list[Tensor]], None],
        shared: set[int],
        must_wait: Callable[[Tensor], bool] = lambda _: False,
    ) -> None:
        """`shared` holds the ids of the parameters whose gradient arrives in several parts.

        Those parameters, and any for which `must_wait` returns true, are not passed to `use` until `finish`.
        """
        self._params, self._use, self._shared, self._must_wait = params, use, shared, must_wait
        self._taken: set[int] = set()
        self._bucket: list[tuple[Tensor, Tensor]] = []
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._size = self._limit = 0
        self._lock = threading.Lock()  # autograd runs each device's hooks in a thread of its own

    @contextmanager
    def filled(self) -> Iterator[None]:
        """Surround the backward with this context, which registers the hooks that fill the buckets."""
        with ExitStack() as stack:
            with as_stored():
                trained = [p for p in self._params if p.requires_grad]
                self._limit = sum([p.numel() for p in trained]) // _COUNT
                for p in [p for p in trained if id(p) not in self._shared]:
                    stack.enter_context(p.register_post_accumulate_grad_hook(self._take))
            yield

    @on_stored
    def _take(self, p: Any) -> None:
        with self._lock:
            if id(p) in self._taken or p.grad is None:
                return
            self._taken.add(id(p))
            (self._waiting if self._must_wait(p) else self._bucket).append((p, p.grad))
            p.grad, self._size = None, self._size + p.numel()
            if self._size >= self._limit:
                self._hand_on(self._bucket)

    @on_stored
    def _hand_on(self, pairs: list[Any]) -> None:
        """Give each parameter its gradient back for one call of `use`, and empty the list of pairs."""
        params, later = [p for p, _ in pairs], [p.grad for p, _ in pairs]
        for p, grad in pairs:
            p.grad = grad
        pairs.clear()
        self._size = 0
        try:
            if params:
                self._use(params)
        finally:
            for p, grad in zip(params, later, strict=True):
                p.grad = grad

    @on_stored
    def finish(self) -> set[int]:
        """Pass the remaining gradients to `use`, after the backward.

        Return the ids of the parameters that received a further gradient after theirs had been taken. Those further
        gradients are dropped.
        """
        left: list[Any] = with_grads(self._params)
        repeated = {id(p) for p in left} & self._taken
        last = [*self._bucket, *self._waiting, *((p, p.grad) for p in left if id(p) not in repeated)]
        self._bucket, self._waiting = [], []
        for p in left:
            p.grad = None
        self._hand_on(last)
        return repeated
