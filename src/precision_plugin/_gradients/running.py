"""A backward that is running, and the user code that it calls.

Gradients flow and accumulate under the scale, on every rank alike. User code gets true float32 copies, and what it
returns or writes is scaled again. It is the same with `.grad`, which is marked meanwhile and copied only if touched.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from precision_plugin._gradients.marks import new_mark
from precision_plugin._gradients.retained import Retained
from precision_plugin._shims.backwards import carried, carry
from precision_plugin._shims.modules import is_distributed
from precision_plugin._shims.tensors import is_view, local, on_stored
from precision_plugin._trees import widened


def made_true(grad: Tensor, scale: Any) -> Tensor:
    return widened(grad) / scale  # type: ignore[no-any-return]


def scaled_again(result: Tensor, scale: Any, sources: list[Tensor]) -> Tensor:
    """In float32. It is not finite where the sources were not, so that no clamp hides an overflow."""
    if len(sources) == 1 and sources[0].shape == result.shape and not (sources[0].is_sparse or result.is_sparse):
        return widened(result) * scale + 0 * sources[0].detach().to(result.device)  # type: ignore[no-any-return]
    for source in sources:
        scale = scale + 0 * widened(local(source.detach())).sum().abs().to(result.device)
    return widened(result) * scale  # type: ignore[no-any-return]


class Running:
    """Without a `scale`, user code gets the gradients as they are. In a trial, hooks do not run."""

    def __init__(
        self,
        scale: float | None,
        dtype: torch.dtype,
        params: Iterable[Tensor] = (),
        earlier: dict[int, Tensor] | None = None,
        is_trial: bool = False,
    ) -> None:
        self.scale, self.dtype, self.is_trial = scale, dtype, is_trial
        self.params = self.waiting = list(params)  # those of `waiting` had no gradient when it was last looked for
        self.earlier = {} if earlier is None else earlier  # by parameter: what has been set aside, to be added later
        self.marked: dict[int, tuple[Tensor, Tensor]] = {}  # by gradient: it, and its parameter
        self.retained = Retained(scale, is_trial, getattr(running_now(), "retained", None))
        self.visits = self.nested = 0  # how often it has called user code, and another backward

    @contextmanager
    def entered(self) -> Iterator[None]:
        try:
            with self.retained.scaled(), carry(self):
                yield
        finally:
            for grad, _ in self.marked.values():
                grad.__class__ = Tensor

    def rehearsal(self) -> "Running":
        """One like it, in which hooks run, but `retain_grad` keeps nothing."""
        other = Running(self.scale, self.dtype, self.params)
        other.retained = Retained(self.scale or 1.0, True, self.retained)
        return other

    @on_stored
    def take_arrivals(self) -> list[Tensor]:
        """The parameters that have got a gradient since the last call."""
        if arrived := [p for p in self.waiting if p.grad is not None]:
            known = set(map(id, arrived))
            self.waiting = [p for p in self.waiting if id(p) not in known]
        return arrived

    @on_stored
    def mark(self, params: list[Any]) -> None:
        for p in params:
            if type(grad := p.grad) is Tensor and not grad.is_sparse:
                grad.__class__, self.marked[id(grad)] = _Mark, (grad, p)


class _Shown(NamedTuple):
    p: Tensor
    grad: Tensor  # the object that user code has got
    stored: Tensor  # the scaled values
    as_shown: Tensor | None  # a copy, for memory that DDP may be averaging, which is written only if need be


class _Waiting(TorchFunctionMode):
    """A collective must have written a true copy before that is scaled again, so none runs asynchronously."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(result := function(*args, **(kwargs or {})), torch.distributed.Work):
            result.wait()
        return result


class Visit:
    """One call of user code by a running backward."""

    def __init__(self, running: Running) -> None:
        self.running, self._shown = running, dict[int, _Shown]()
        self._stepped: set[int] = set()

    @contextmanager
    def entered(self, device: torch.device | None) -> Iterator[None]:
        running = self.running
        running.visits += 1
        running.mark(running.take_arrivals())
        try:
            with running.retained.true(), _Waiting() if is_distributed() else nullcontext(), carry(self):
                yield
        finally:
            self.hide(device)

    @contextmanager
    def left(self, device: torch.device | None) -> Iterator[None]:
        """For a backward that the user code runs."""
        self.hide(device)
        with self.running.retained.scaled(), carry(self.running):
            yield
        self.running.mark(self.running.take_arrivals())

    @on_stored
    def show(self, p: Any) -> None:
        """Make its gradient true until the visit ends."""
        if id(p) in self._shown or (grad := p.grad) is None:
            return
        if self.running.marked.pop(id(grad), None):
            grad.__class__ = Tensor
        earlier = self.running.earlier.get(id(p))
        true = made_true(grad if earlier is None else earlier + grad, self.running.scale or 1.0)
        if type(grad) is Tensor and not (grad.is_sparse or grad.requires_grad):
            self._shown[id(p)] = _Shown(p, grad, grad.data, true.clone() if is_view(grad) else None)
            grad.data = true
        else:
            self._shown[id(p)] = _Shown(p, true, grad, None)
            _set_grad(p, true)

    def show_for_step(self, params: list[Tensor]) -> None:
        """The step notes any overflow in these itself."""
        own = set(map(id, self.running.params))
        for p in [p for p in params if id(p) in own]:
            self._stepped.add(id(p))
            self.show(p)

    @on_stored
    def hide(self, device: torch.device | None) -> None:
        running, scale = self.running, self.running.scale or 1.0
        for p in running.take_arrivals():  # on another device, it is that thread's work
            if p.device == device and id(p) not in self._shown and p.grad is not None:
                _set_grad(p, widened(p.grad) * scale)
            running.mark([p])
        while self._shown:
            self._put_back(self._shown.popitem()[1], scale)

    def _put_back(self, shown: _Shown, scale: float) -> None:
        p, grad, stored, as_shown = shown
        running, now = self.running, p.grad
        now = grad.data if now is grad and as_shown is not None else now
        if as_shown is not None:
            grad.data = stored
        if now is None or id(p) in self._stepped:
            running.earlier.pop(id(p), None)
        if now is None:
            running.waiting.append(p)
            return
        guarded = [stored] if running.scale is not None and id(p) not in self._stepped else []
        new, earlier = scaled_again(now, scale, guarded), running.earlier.get(id(p))
        new = (new if earlier is None else new - earlier).to(stored.dtype)
        if as_shown is None:
            _set_grad(p, new)
        else:
            if not torch.equal(now, as_shown):
                stored.copy_(new)
            _set_grad(p, grad)
        running.mark([p])


def _set_grad(p: Tensor, grad: Tensor) -> None:
    if grad.dtype is not p.dtype:
        p.grad_dtype = None
    p.grad = grad


def _on_touch(grad: Tensor) -> None:
    """Outside user code, as in a Function that is given scaled gradients, it stays scaled."""
    if isinstance(visit := carried(), Visit) and id(grad) in visit.running.marked:
        visit.show(visit.running.marked[id(grad)][1])


_Mark = new_mark(_on_touch)


def running_now() -> Running | None:
    place = carried()
    return place.running if isinstance(place, Visit) else place


def note_retained(tensor: Tensor) -> None:
    Retained.note(tensor, getattr(running_now(), "retained", None))
