"""Where the value of a half weight is: split into its two stored parts, or joined in one float32 tensor.

A weight is *closed* while its half tensor and its master hold the value. Products and kernels need it so.
User code needs real float32 memory, so a weight that it touches is *opened*: the parts are joined, and that tensor
is the truth until the weight is closed again. If someone still holds a view of that tensor by then, the weight
stays open, and each closing brings the parts up to date.

Only this file sets masters. It does so under the lock of the weight's Store, so any thread may read a weight.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from precision_plugin._kernels import layouts, noise
from precision_plugin._kernels.formats import ATTRIBUTE, belongs, blank_master, join, master_of, split, unrounded
from precision_plugin._kernels.torch_lists import bucket_size
from precision_plugin._shims.tensors import as_stored, is_aliased, on_stored, unobserved
from precision_plugin._trees import HALF

STORE, VALUE = "_amp_store", "_amp_value"  # attributes of a weight


class StoredParameter(nn.Parameter):
    """A parameter that may show user code something else, but whose own memory is what the back ends expect."""

    _amp_store: "Store"
    _amp_value: Tensor | None = None  # while it is open

    def __init_subclass__(cls) -> None:
        layouts.PLAIN.add(cls)


class Store:
    """The half weights of one run. Each knows its store, which holds none of them strongly."""

    def __init__(self, stochastic: bool) -> None:
        self.lock = threading.RLock()
        self.stochastic = stochastic  # a weight that trains has no master, and is rounded at random
        # Under stochastic rounding, the random bits follow from the run's steps and the backwards since the last one.
        self.steps = self.backwards = 0
        self.before_grad_is_read: Callable[[], None] | None = None  # set while a gradient is left scaled
        self._materialized: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._latest: dict[int, list[Tensor]] = {}  # by thread, within `one_at_a_time`

    def materialize(self, p: Tensor, beside: list[Tensor]) -> Tensor:
        """A view of the weight's float32 memory, which keeps it open. One operation needs it `beside` others."""
        with self.lock:
            if (latest := self._latest.get(threading.get_ident())) is not None:
                self.pack([one for one in latest if not any(one is other for other in beside) and not _is_held(one)])
                latest[:] = beside
            if (value := materialized_value(p)) is None:
                with unobserved():
                    value = fitted_master(p)
                    if value is None or not value.is_floating_point():
                        value = torch.empty_like(p, dtype=torch.float32)
                    _join_into(value, p)
                    self.hold(p, value)
            return value.data

    def hold(self, p: Tensor, value: Tensor) -> None:
        """Open the weight with this float32 tensor, which has its layout."""
        self._materialized[id(p)], vars(p)[VALUE] = p, value
        if master_of(p) is not None:  # a float16 weight's master is the value itself; a remainder would be in the way
            _set_master(p, value if stored_dtype(p) is torch.float16 else value.new_empty(0))

    def pack(self, weights: Iterable[Tensor] | None = None) -> None:
        """Those of them that are this store's, or else all."""
        with self.lock:
            for p in (
                () if not self._materialized else list(self._materialized.values()) if weights is None else weights
            ):
                if id(p) in self._materialized:
                    self._split(p, vars(p)[VALUE])
                    if not _is_held(p):
                        self.let_go(p)

    def let_go(self, p: Tensor) -> None:
        """Count the weight as closed, whoever holds its float32 memory."""
        vars(p).pop(VALUE, None)
        self._materialized.pop(id(p), None)

    @unobserved()
    def _split(self, p: Tensor, value: Tensor) -> None:
        for part, weight, master in _pieces(value, p.data, fitted_master(p)):
            if self.stochastic and master is None:  # what has only been read stays as it is
                part.copy_(noise.written_at_random(part, self.steps, self.backwards))
            split(part, weight, master)

    @contextmanager
    def packed(self, weights: list[Tensor]) -> Iterator[None]:
        """For code that writes their stored parts. The memory of those that stay open follows afterwards."""
        with self.lock:
            self.pack(weights)
            yield
            for p in weights if self._materialized else ():
                if id(p) in self._materialized:
                    with unobserved():
                        _join_into(vars(p)[VALUE], p)

    @contextmanager
    def packed_again(self) -> Iterator[None]:
        """Afterwards, close those that were opened in here."""
        before = set(self._materialized)
        try:
            yield
        finally:
            with self.lock:
                self.pack([p for key, p in list(self._materialized.items()) if key not in before])

    @contextmanager
    def one_at_a_time(self) -> Iterator[None]:
        """For code that goes through all weights once: in this thread, opening one closes the one before."""
        with ExitStack() as stack:
            if (thread := threading.get_ident()) not in self._latest:
                self._latest[thread] = []
                stack.callback(self._latest.pop, thread)
            yield

    def move(self, p: Tensor, device: torch.device) -> None:
        """As it is stored. Its master follows only when it is needed, which it is not for evaluation."""
        with self.lock, unobserved():
            self.pack([p])
            self.let_go(p)
            park_master(p)
            p.data = p.data.to(device)


def stores_of(params: list[Tensor]) -> list[Store]:
    return sorted(filter(None, {vars(p).get(STORE) for p in params}), key=id)


@contextmanager
def packed(params: list[Tensor]) -> Iterator[None]:
    """`Store.packed` for any parameters."""
    with ExitStack() as stack:
        for store in stores_of(params):
            stack.enter_context(store.packed(params))
        yield


def stored_dtype(p: Tensor) -> torch.dtype:
    with as_stored():
        return p.dtype


def set_dtype(p: Tensor, value: Tensor) -> None:
    """Give a parameter data of another dtype. DDP must be set up afterwards, as this replaces its accumulator."""
    with as_stored():
        grad, p.grad = p.grad, None
        p.data = value
        if p.grad_dtype is not p.dtype or grad is not None:
            p.grad_dtype = None  # once set, it no longer follows the dtype, and torch cannot unset it
        p.grad = grad


def materialized_value(p: Tensor) -> Tensor | None:
    return vars(p).get(VALUE)


def _is_held(p: Tensor) -> bool:
    return (value := materialized_value(p)) is not None and is_aliased(value)


def is_in_use(p: Tensor) -> bool:
    """Whether another tensor shares any weight's memory, as one that a graph has saved detached does."""
    return is_aliased(p) or _is_held(p)


def _pieces(value: Tensor, weight: Tensor, master: Tensor | None) -> Iterable[tuple[Any, Any, Any]]:
    """Small enough that the temporaries of joining and splitting do not count."""
    size, tensors = bucket_size(weight.device), [value, weight, *([] if master is None else [master])]
    if weight.numel() <= size or not layouts.all_dense_alike(*([tensor] for tensor in tensors)):
        return [(value, weight, master)]
    values, weights, *masters = (layouts.flat(tensor).split(size) for tensor in tensors)
    return zip(values, weights, masters[0] if masters else [None] * len(values), strict=True)


def _join_into(value: Tensor, p: Tensor) -> None:
    for part, weight, master in _pieces(value, p.data, fitted_master(p)):
        part.copy_(join(weight, master))


def _set_master(p: Tensor, master: Tensor | None) -> None:
    vars(p).pop(ATTRIBUTE, None) if master is None else vars(p).update({ATTRIBUTE: master})


def fitted_master(p: Tensor) -> Tensor | None:
    """The master, after it has followed its weight to another device, layout, shape or dtype."""
    if (master := master_of(p)) is None:
        return None
    if p.dtype not in HALF:
        master = None
    elif not belongs(master, p):
        master = blank_master(p)
    elif master.device != p.device or master.stride() != p.stride():
        master = torch.empty_like(p, dtype=master.dtype).copy_(master, non_blocking=master.is_cpu)
    _set_master(p, master)
    return master


def park_master(p: Tensor) -> None:
    """On the host, until a step or user code needs it."""
    if (master := master_of(p)) is not None and materialized_value(p) is None:
        with unobserved():
            _set_master(p, master.cpu())


@on_stored
def give_masters(params: list[Tensor]) -> None:
    """To the half ones that have none."""
    for p in params:
        if ATTRIBUTE not in vars(p) and p.dtype in HALF:
            _set_master(p, blank_master(p))


def drop_masters(params: list[Tensor]) -> None:
    for p in params:
        _set_master(p, None)


def unrounded_copy(p: Tensor, device: torch.device | None = None) -> Tensor:
    """A new tensor with any tensor's whole value. This opens nothing."""
    with as_stored(), _lock_of(p):
        if (value := materialized_value(p)) is None and p.dtype in HALF:
            return unrounded(p, device)
        return (p if value is None else value).detach().to(device or p.device, copy=True)


def write(p: Tensor, value: Tensor) -> None:
    """The reverse of `unrounded_copy`."""
    with as_stored(), _lock_of(p), torch.no_grad():
        if (held := materialized_value(p)) is None:
            split(value.to(p.device), p, fitted_master(p))
        else:
            held.copy_(value)
            increment_version(p)


def _lock_of(p: Tensor) -> Any:
    return vars(p)[STORE].lock if STORE in vars(p) else ExitStack()


def load_master(p: Tensor, value: Tensor) -> None:
    """The digits of `value` that a half weight lacks. The weight itself may be loaded before this or after."""
    give_masters([p])
    split(value.to(p.device), torch.empty_like(p), fitted_master(p))


@on_stored
def broadcast(params: list[Tensor], source: int, group: Any) -> None:
    """From one rank to the others, as they are stored, and with their masters."""
    with packed(params):
        tensors = [tensor for p in params for tensor in (p.data, fitted_master(p)) if tensor is not None]
        as_bytes = [layouts.flat(t).view(torch.uint8) if t.dtype is torch.int16 else t for t in tensors]
        for work in [dist.broadcast(tensor, source, group, async_op=True) for tensor in as_bytes]:
            work.wait()


@on_stored
def widen_grad(p: Tensor) -> None:
    """Let a half parameter hold its gradient in float32."""
    if p.grad is not None and p.grad.dtype in HALF:
        p.grad_dtype = None
        p.grad = p.grad.float()
