"""Keeps the value of a half weight, either split into two stored parts or joined in one float32 tensor.

The stored parts are the 16-bit tensor and its master, which holds the digits that 16 bits lack (see
`_kernels/formats.py`). A weight is *packed* while these parts hold its value. Matrix products and our kernels need it
in that form. User code needs real float32 memory, so a weight that user code touches is *materialized*: the parts are
joined, and the resulting tensor holds the value until the weight is packed again. If someone still holds a view of that
tensor by then, the weight stays materialized, and each packing only brings the stored parts up to date. An
operation that is known only to read a weight leaves it packed.

Only this file sets masters. Materializing and packing hold the lock of the weight's Store, so any thread may read a
weight.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from precision_plugin import _kernels
from precision_plugin._kernels import layouts
from precision_plugin._kernels.formats import ATTRIBUTE, belongs, blank_master, master_of, split
from precision_plugin._shims.tensors import as_stored, is_aliased, on_stored, unobserved, version
from precision_plugin._trees import HALF

STORE, VALUE = "_amp_store", "_amp_value"  # the names of two attributes that we set on a weight
_FEW_READS = 4  # enough for a penalty, an average and some logging
_UNSEEN_WRITE = (
    "The optimizer has written into the stored 16 bits of a weight, as a TorchScript function or a C++ extension does "
    "when it is passed the parameter itself. That rounds small updates away. Pass it parameter.data, which is float32, "
    'or keep the weights in float32 with "bf16-mixed" or "16-mixed".'
)


class StoredParameter(nn.Parameter):
    """A parameter that may show user code another dtype, but whose own memory is what the kernels expect."""

    _amp_store: "Store"
    _amp_value: Tensor | None = None  # the float32 tensor, while the weight is materialized

    def __init_subclass__(cls) -> None:
        layouts.PLAIN.add(cls)


class Store:
    """The half weights of one run. Each weight refers to its store, and the store holds no strong reference back."""

    def __init__(self, stochastic: bool) -> None:
        self.lock = threading.RLock()
        # Under stochastic rounding, a weight that trains has no master and is rounded at random.
        self.stochastic = stochastic
        # The random bits are derived from the run's count of steps, and the count of backwards since the last step.
        self.steps = self.backwards = 0
        self.before_grad_is_read: Callable[[], None] | None = None  # set while an unscale is pending
        self._materialized: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._reads: Counter[int] = Counter()  # each weight's copies since all were last packed, as before a forward
        # The memory of each weight's latest copy, for as long as any tensor uses it.
        self._copies: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
        # For each thread that is inside `one_at_a_time`, the weights of its latest operation.
        self._latest: dict[int, list[Tensor]] = {}
        self._untouched: dict[int, tuple[Tensor, tuple[int, int]]] = {}  # see `refusing_unseen_writes`

    def materialize(self, p: Tensor, beside: list[Tensor], only_reads: bool = False) -> Tensor:
        """Materialize the weight and return a view of its float32 memory. It stays materialized while the view lives.

        `beside` lists all weights that the current operation needs, so that `one_at_a_time` packs none of them.

        An operation that `only_reads`, and hands out no view, may get a copy instead, so that the weight stays packed.
        """
        with self.lock:
            if (latest := self._latest.get(threading.get_ident())) is not None:
                needed = set(map(id, beside))
                self.pack([one for one in latest if id(one) not in needed and not _is_held(one)])
                latest[:] = beside
            if (value := materialized_value(p)) is None:
                with unobserved():
                    value = master = fitted_master(p)
                    if value is None or not value.is_floating_point():
                        value = torch.empty_like(p, dtype=torch.float32)
                    _kernels.join(value, p.data, master)
                    if not (only_reads and self._note_copy(p, value)):
                        self.hold(p, value)
            return value.data

    def _note_copy(self, p: Tensor, value: Tensor) -> bool:
        """Return whether `value` is to be a copy. A weight that is read often is better materialized.

        Otherwise it would be joined for each read, and the copies that autograd saves would pile up.
        """
        self._reads[id(p)] += 1
        if self._reads[id(p)] > _FEW_READS or id(p) in self._copies:
            return False
        if value is not master_of(p):
            self._copies[id(p)] = value.untyped_storage()
        return True

    def hold(self, p: Tensor, value: Tensor) -> None:
        """Make `value` the float32 memory of the weight, which materializes it. The two must have the same layout."""
        self._materialized[id(p)], vars(p)[VALUE] = p, value
        self._untouched.pop(id(p), None)
        # The master of a float16 weight is the float32 value itself. That of a bfloat16 weight holds only the low bits,
        # which `value` now has too, so an empty tensor takes its place.
        if master_of(p) is not None:
            _set_master(p, value if stored_dtype(p) is torch.float16 else value.new_empty(0))

    def pack(self, weights: Iterable[Tensor] | None = None) -> None:
        """Pack these weights, or all materialized weights by default. Weights of other stores are ignored."""
        with self.lock:
            if weights is None:
                self._reads.clear()
            if not self._materialized or weights == []:
                return
            with unobserved():
                for p in list(self._materialized.values()) if weights is None else weights:
                    if id(p) in self._materialized:
                        self._split(p, vars(p)[VALUE])
                        if not _is_held(p):
                            self.let_go(p)

    def let_go(self, p: Tensor) -> None:
        """Mark the weight as packed, even if someone still holds its float32 memory. This writes no stored part."""
        vars(p).pop(VALUE, None)
        self._materialized.pop(id(p), None)

    def _split(self, p: Tensor, value: Tensor) -> None:
        if (master := master_of(p)) is not None and not master.numel() and p.dtype is torch.bfloat16:
            _set_master(p, master := torch.empty_like(p, dtype=torch.int16))  # a blank master would take a pass to fill
        else:
            master = fitted_master(p)
        at_random = (2**32 - 1 - self.backwards, self.steps) if self.stochastic and master is None else None
        _kernels.split(value, p.data, None if master is value else master, at_random)

    @contextmanager
    def packed(self, weights: list[Tensor]) -> Iterator[None]:
        """Pack the weights for code that writes their stored parts.

        Afterwards, the new values are copied into the float32 memory of any weight that has stayed materialized.
        """
        with self.lock:
            self.pack(weights)
            for p in weights if self._untouched else ():
                self._untouched.pop(id(p), None)
            yield
            for p in weights if self._materialized else ():
                if id(p) in self._materialized:
                    with unobserved():
                        _kernels.join(vars(p)[VALUE], p.data, fitted_master(p))

    @contextmanager
    def packed_again(self) -> Iterator[None]:
        """On exit, pack the weights that were materialized inside this context."""
        before = set(self._materialized)
        try:
            yield
        finally:
            with self.lock:
                self.pack([p for key, p in list(self._materialized.items()) if key not in before])

    @contextmanager
    def one_at_a_time(self) -> Iterator[None]:
        """Limit the float32 memory of code that visits each weight once.

        In this thread, materializing a weight packs the weights of the operation before, unless they are still in use.
        """
        with ExitStack() as stack:
            if (thread := threading.get_ident()) not in self._latest:
                self._latest[thread] = []
                stack.callback(self._latest.pop, thread)
            yield

    @contextmanager
    def refusing_unseen_writes(self, weights: list[Tensor]) -> Iterator[None]:
        """Raise on exit if code inside has written into the 16 bits of a weight, which loses its small updates.

        Code that sees a weight as float32 materializes it first, or, if it is compiled, writes the master too.
        TorchScript and C++ are handed the stored tensor, and do neither.
        """
        with as_stored():
            own = [p for p in weights if vars(p).get(STORE) is self and id(p) not in self._materialized]
            self._untouched = {id(p): (p, _versions(p)) for p in own if master_of(p) is not None or self.stochastic}
        try:
            yield
            with as_stored():
                now = [(_versions(p), before) for p, before in self._untouched.values()]
                if any([after[0] != before[0] and after[1] == before[1] for after, before in now]):
                    raise RuntimeError(_UNSEEN_WRITE)
        finally:
            self._untouched = {}

    def move(self, p: Tensor, device: torch.device) -> None:
        """Move the weight to the device in its packed form.

        The master waits on the host until it is needed. Evaluation never needs it.
        """
        with self.lock, unobserved():
            self.pack([p])
            self.let_go(p)
            park_master(p)
            p.data = p.data.to(device)


def _versions(p: Tensor) -> tuple[int, int]:
    return version(p), 0 if (master := master_of(p)) is None else version(master)


def stores_of(params: list[Tensor]) -> list[Store]:
    return sorted(filter(None, {vars(p).get(STORE) for p in params}), key=id)


@contextmanager
def packed(params: list[Tensor]) -> Iterator[None]:
    """Apply `Store.packed` to parameters that may belong to several stores, or to none."""
    with ExitStack() as stack:
        for store in stores_of(params):
            stack.enter_context(store.packed(params))
        yield


def stored_dtype(p: Tensor) -> torch.dtype:
    with as_stored():
        return p.dtype


def set_dtype(p: Tensor, value: Tensor) -> None:
    """Give a parameter data of another dtype.

    This replaces the parameter's gradient accumulator, so DDP must be set up afterwards.
    """
    with as_stored():
        grad, p.grad = p.grad, None
        p.data = value
        if p.grad_dtype is not p.dtype or grad is not None:
            # Once `grad_dtype` has been set it no longer follows the dtype, and torch cannot unset it. None allows any
            # dtype.
            p.grad_dtype = None
        p.grad = grad


def materialized_value(p: Tensor) -> Tensor | None:
    return vars(p).get(VALUE)


def _is_held(p: Tensor) -> bool:
    """Return whether the weight is materialized, and a view or another process may be using its float32 memory."""
    return (value := materialized_value(p)) is not None and (is_aliased(value) or (value.is_cpu and value.is_shared()))


def is_in_use(p: Tensor) -> bool:
    """Return whether another tensor shares the memory of this parameter, which need not be a half weight.

    An example is a detached alias of the parameter that an autograd graph has saved.
    """
    return is_aliased(p) or _is_held(p)


def _set_master(p: Tensor, master: Tensor | None) -> None:
    if master is None:
        vars(p).pop(ATTRIBUTE, None)
    else:
        vars(p)[ATTRIBUTE] = master


def fitted_master(p: Tensor) -> Tensor | None:
    """Return the weight's master, after adapting it to any change in the weight's device, layout, shape or dtype."""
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
    """Move the master of a packed weight to the host, where it stays until a step or user code needs it."""
    if (master := master_of(p)) is not None and materialized_value(p) is None:
        with unobserved():
            _set_master(p, master.cpu())


@on_stored
def give_masters(params: list[Tensor]) -> None:
    """Give a master to each 16-bit parameter that has none. The new master does not change the value."""
    for p in params:
        if ATTRIBUTE not in vars(p) and p.dtype in HALF:
            _set_master(p, blank_master(p))


def drop_masters(params: list[Tensor]) -> None:
    for p in params:
        _set_master(p, None)


def unrounded_copy(p: Tensor, device: torch.device | None = None) -> Tensor:
    """Return a copy of any tensor, with the digits of its master if it has one. No weight is materialized.

    The master itself is not moved, because the master of a frozen weight never needs to be kept on the GPU.
    """
    with as_stored(), _lock_of(p):
        device = device or p.device
        if (value := materialized_value(p)) is not None or p.dtype not in HALF:
            return (p if value is None else value).detach().to(device, copy=True)
        if (master := master_of(p)) is None or not belongs(master, p):
            return p.detach().to(device).float()
        with unobserved():
            value = torch.empty_like(p, dtype=torch.float32, device=device)
            _kernels.join(value, p.data.to(device), master.to(device))
        return value


def write(p: Tensor, value: Tensor) -> None:
    """Store `value` in the tensor and in its master, if it has one. This is the reverse of `unrounded_copy`."""
    with as_stored(), _lock_of(p), torch.no_grad():
        if (held := materialized_value(p)) is None:
            split(value.to(p.device), p, fitted_master(p))
        else:
            held.copy_(value)
            increment_version(p)


def _lock_of(p: Tensor) -> Any:
    return getattr(vars(p).get(STORE), "lock", None) or ExitStack()


def load_master(p: Tensor, value: Tensor) -> None:
    """Set the master from the digits of `value` that 16 bits lack. The weight itself may be loaded before or after."""
    give_masters([p])
    split(value.to(p.device), torch.empty_like(p), fitted_master(p))


@on_stored
def broadcast(params: list[Tensor], source: int, group: Any) -> None:
    """Send the parameters from the rank `source` to the other ranks, in their packed form and with their masters."""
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
