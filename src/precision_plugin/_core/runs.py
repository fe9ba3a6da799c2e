"""Finds the run, if there is one, to which a backward or an optimizer of the user's own belongs."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin._compat import backward_entry, function_nodes, scope, step_hook, zero_grad
from precision_plugin._compat.backward_entry import Call
from precision_plugin._compat.patching import Patch
from precision_plugin._core.backwards import Backwards
from precision_plugin._core.graph import Graph
from precision_plugin._hardware import is_capturing
from precision_plugin._policy import Policy
from precision_plugin._shims import callers
from precision_plugin._shims.autograd import is_traced
from precision_plugin._shims.tensors import base_of
from precision_plugin._trees import tensors_in
from precision_plugin.optim._stepping import parameters

Handler = Callable[[Call, Graph], Any]
_CLAIM = "precision_plugin"  # a key in a node's metadata


class Run(Protocol):
    policy: Policy
    backwards: Backwards

    def reaches(self, tensors: Iterable[Tensor]) -> bool:
        """Return whether the run gives gradients to one of these tensors."""

    def own_backward(self, call: Call, graph: Graph) -> Any: ...

    def note_zeroed(self, params: Iterable[Tensor]) -> None: ...

    def guard(self, optimizer: Optimizer) -> None:
        """Guard the optimizer if it steps tensors of the run. This is called before any step in the process."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.handlers: list[Handler] = []


_runs: "weakref.WeakKeyDictionary[Run, list[Patch]]" = weakref.WeakKeyDictionary()
_lock, _thread = threading.RLock(), _Thread()


def add(run: Run, patches: list[Patch]) -> None:
    """Tell the run of backwards and optimizer steps from now on. It holds the patches until it is removed or freed."""
    with ExitStack() as undo:
        for patch in patches:
            patch.hold(run, run.policy.is_scaled)
            undo.callback(patch.let_go, run)
        undo.pop_all()
    with _lock:
        _runs.setdefault(run, patches)


def remove(run: Run) -> None:
    with _lock:
        patches = _runs.pop(run, ())
    for patch in patches:
        patch.let_go(run)


def _latest_first() -> list[Run]:
    with _lock:
        return list(_runs)[::-1]


@contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    """Send every backward that this thread starts to `handler`.

    Outside such a context, a backward goes to the run whose parameters it reaches.
    """
    _thread.handlers.append(handler)
    try:
        yield
    finally:
        _thread.handlers.pop()


def claim(run: Run, outputs: Any) -> None:
    """Assign any backward through these outputs to the run, even if it reaches no parameter, as in a frozen model."""
    for output in tensors_in(outputs):
        if (node := base_of(output).grad_fn) is not None:
            node.metadata[_CLAIM] = weakref.ref(run)  # type: ignore[index]


def _run_of(graph: Graph) -> Run | None:
    runs = _latest_first()
    claimants = (ref() for node in graph.nodes if (ref := node.metadata.get(_CLAIM)))
    return next(chain((run for run in runs if run.reaches(graph.leaves)), filter(runs.__contains__, claimants)), None)


def _route_backward(call: Call) -> Any:
    if is_traced(call.outputs):
        return _route_traced(call)
    if is_capturing():  # each replay of a CUDA graph must do the same, and the host cannot read values
        return call.run()
    for tensor in tensors_in(call.inputs) if call.accumulate_grad and call.inputs else ():
        if not tensor.is_leaf and tensor.requires_grad:
            tensor.retain_grad()  # autograd is about to do this too, but bypasses our patch
    if (outer := scope.carried()) is not None and (call.accumulate_grad or not callers.is_repeated_forward()):
        return outer.run_nested(call)
    graph = Graph(call.outputs)
    if _thread.handlers:
        return _thread.handlers[-1](call, graph)
    return call.run() if (run := _run_of(graph)) is None else run.own_backward(call, graph)


def _route_traced(call: Call) -> Any:
    """Route a backward that the compiler is tracing.

    A graph that is compiled in a scope will serve every run whose scope has the same sign, so any of those runs can
    trace it. Outside a scope, only a graph with float16 gradients needs to know of a scale. Such a graph belongs to
    the run that its inputs come from.
    """
    graph = Graph(call.outputs)
    if scope.is_inside():
        run = next((run for run in _latest_first() if run.policy.is_scaled == scope.is_scaled()), None)
    else:
        run = _run_of(Graph(function_nodes.inputs_being_compiled())) if graph.holds_float16() else None
    return call.run() if run is None else run.backwards.of_compiler(call, graph)


@torch.compiler.disable
def _after_zero_grad(owner: nn.Module | Optimizer) -> None:
    for run in _latest_first():
        run.note_zeroed(owner.parameters() if isinstance(owner, nn.Module) else parameters(owner))


@torch.compiler.disable
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for run in _latest_first():
        run.guard(optimizer)


FOR_EVERY_RUN = [
    Patch(scope),
    Patch(function_nodes),
    Patch(backward_entry, _route_backward),
    Patch(step_hook, _before_step),
]
ZERO_GRAD = Patch(zero_grad, _after_zero_grad)
