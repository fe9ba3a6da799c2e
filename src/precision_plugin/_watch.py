"""For as long as any run lasts, finds the user's own backwards, hooks and optimizers, and tells the run of each."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from precision_plugin._forward.regions import autocast_disabled
from precision_plugin._gradients import user_code
from precision_plugin._gradients.graph import Graph
from precision_plugin._gradients.nested import run_nested
from precision_plugin._gradients.running import note_retained
from precision_plugin._policy import Policy
from precision_plugin._shims import callers, entry_points
from precision_plugin._shims.autograd import is_recorded, outside_checkpoint
from precision_plugin._shims.backwards import Call, carried
from precision_plugin._shims.tensors import base_of
from precision_plugin._trees import tensors_in
from precision_plugin.optim._stepping import parameters

Handler = Callable[[Call, Graph], Any]
_CLAIM = "precision_plugin"  # a key in a node's metadata


class Run(Protocol):
    policy: Policy

    def reaches(self, tensors: Iterable[Tensor]) -> bool:
        """Whether it gives gradients to one of these."""

    def own_backward(self, call: Call, graph: Graph) -> Any: ...

    def note_zeroed(self, params: Iterable[Tensor]) -> None: ...

    def guard(self, optimizer: Optimizer) -> None:
        """For one that is about to step, and may be any optimizer of the process."""


class _Wrappers:
    """The runs share one, which puts torch back as it was when the last of them lets go of it."""

    def __init__(self) -> None:
        undo = ExitStack()
        weakref.finalize(self, undo.close).atexit = False
        undo.callback(user_code.unwrap_hooks)
        undo.enter_context(register_optimizer_step_pre_hook(_before_step))
        entry_points.route_backwards(undo, _backward)
        entry_points.watch_hooks(undo, user_code.wrap_hook, note_retained)
        entry_points.watch_zero_grad(undo, _after_zero_grad)
        entry_points.keep_out_of_graphs(undo, _any_is_scaled)
        entry_points.wrap_functions(undo, user_code.function_runner(_any_is_scaled))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.inside: list[Handler] = []


_runs: "weakref.WeakKeyDictionary[Run, _Wrappers]" = weakref.WeakKeyDictionary()
_lock, _thread = threading.RLock(), _Thread()


def hold(run: Run, params: Iterable[Tensor]) -> None:
    """These parameters may have hooks from before."""
    with _lock:
        if run not in _runs:
            _runs[run] = next(iter(_runs.values()), None) or _Wrappers()
    for p in params:
        _wrap([*entry_points.hook_tables(p), *entry_points.accumulator_tables(p)])


def let_go(run: Run) -> None:
    with _lock:
        _runs.pop(run, None)


def claim(run: Run, outputs: Any) -> None:
    """A backward through these is the run's, also if it reaches no parameter, as through a frozen model."""
    for output in tensors_in(outputs):
        if (node := base_of(output).grad_fn) is not None:
            node.metadata[_CLAIM] = weakref.ref(run)  # type: ignore[index]


def _run_of(graph: Graph) -> Run | None:
    runs = _all_runs()
    claimants = (ref() for node in graph.nodes if (ref := node.metadata.get(_CLAIM)))
    return next(chain((run for run in runs if run.reaches(graph.leaves)), filter(runs.__contains__, claimants)), None)


def wrap_hooks_of(leaves: Iterable[Tensor]) -> None:
    _wrap([table for leaf in leaves for table in entry_points.hook_tables(leaf)])


def _wrap(tables: list[tuple[entry_points.Table, bool]]) -> None:
    for table, after_accumulation in tables:
        for key in list(table):
            user_code.wrap_hook(table, key, after_accumulation)


@contextmanager
def inside(handler: Handler) -> Iterator[None]:
    """It gets every backward of this thread. Any other goes to the run whose parameters it reaches."""
    _thread.inside.append(handler)
    try:
        yield
    finally:
        _thread.inside.pop()


def _all_runs() -> list[Run]:
    with _lock:
        return list(_runs)[::-1]


def _any_is_scaled() -> bool:
    return any([run.policy.is_scaled for run in _all_runs()])


def _backward(call: Call) -> Any:
    if is_recorded(call.outputs):
        return call.run()
    for tensor in tensors_in(call.inputs) if call.accumulate_grad else ():
        if not tensor.is_leaf and tensor.requires_grad:
            tensor.retain_grad()  # as autograd is about to, out of our sight
    if (place := carried()) is not None and (call.accumulate_grad or not callers.is_repeated_forward()):
        with autocast_disabled():
            return run_nested(place, call)
    graph = Graph(call.outputs)
    with outside_checkpoint() if call.create_graph and _any_is_scaled() else nullcontext():
        if _thread.inside:
            return _thread.inside[-1](call, graph)
        return call.run() if (run := _run_of(graph)) is None else run.own_backward(call, graph)


@torch.compiler.disable
def _after_zero_grad(owner: nn.Module | Optimizer) -> None:
    for run in _all_runs():
        run.note_zeroed(owner.parameters() if isinstance(owner, nn.Module) else parameters(owner))


@torch.compiler.disable
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for run in _all_runs():
        run.guard(optimizer)
