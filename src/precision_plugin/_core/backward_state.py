"""A backward of a run while it is under way, and the one place from which all of them run."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_plugin._compat import function_nodes, scope
from precision_plugin._compat.backward_entry import Call
from precision_plugin._core.add_ons import Models
from precision_plugin._core.autocast_state import autocast_disabled, drop_casts
from precision_plugin._core.function_context import Attempts
from precision_plugin._core.graph import Graph
from precision_plugin._core.undo import Undo
from precision_plugin._policy import Policy
from precision_plugin._trees import HALF, tensors_in

Backward = Callable[..., Any]  # a Function's, which takes the gradients
Way = Callable[[Attempts, Backward, tuple[Any, ...]], Any]


class Shared(NamedTuple):
    """What all backwards of one run have in common."""

    policy: Policy
    models: Models
    # For each Function, by the dtypes of its gradients: the place among `BackwardState.ways` of the one that works.
    known_ways: "weakref.WeakKeyDictionary[type, dict[Any, int]]"


@dataclass(eq=False)
class BackwardState:
    """This class has no loss scale, so user code gets the gradients as they are. `_scaling/state.py` adds one."""

    shared: Shared
    leaves: Sequence[Tensor] = ()  # those whose `.grad` it may write
    scale: float | None = None
    set_aside: dict[int, Tensor] = field(default_factory=dict)  # by parameter: an earlier sum, to be added later
    nested: int = 0  # how many backwards have started inside it
    _nodes: set[Any] = field(default_factory=set)  # those of the graphs that it is running

    @contextmanager
    def running(self, graph: Graph) -> Iterator[None]:
        """Surround autograd's work on this graph. The scope is for the forwards that a checkpoint repeats."""
        policy, models, _ = self.shared
        drop_casts()
        with ExitStack() as undo:
            self._nodes.update(graph.nodes)
            undo.callback(self._nodes.difference_update, graph.nodes)
            for node in filter(function_nodes.runs_user_code, graph.function_nodes):
                function_nodes.wrap(undo, node, _run_function)
            try:
                with autocast_disabled(), scope.entered(bool(models.device_types), policy.is_scaled), scope.carry(self):
                    yield
            except Exception as error:
                models.explain(error)
                raise

    def run_nested(self, call: Call, scale: float = 1.0) -> Any:
        """Run a backward that starts inside this one. The seeds of a host or of a checkpoint need no scale."""
        self.nested += 1
        with self.running(Graph(call.outputs, self._nodes)):
            return call.run(scale)

    def rehearsing(self) -> AbstractContextManager[Any]:
        """Surround a nested backward that is to leave nothing in what `retain_grad` keeps."""
        return nullcontext()

    def ways(self) -> list[Way]:
        """The ways in which a Function's backward can run, the preferred one first."""
        return [_as_it_is, self._under_autocast] if self.shared.policy.compute_dtype in HALF else [_as_it_is]

    def _under_autocast(
        self, attempts: Attempts, backward: Backward, grads: tuple[Any, ...], way: Way | None = None
    ) -> Any:
        """For a backward that mixes dtypes, as it may if it lacks `custom_bwd`."""
        with torch.autocast(tensors_in(grads)[0].device.type, self.shared.policy.compute_dtype):
            return (way or _as_it_is)(attempts, backward, grads)

    def run_function(self, node: Any, backward: Backward, grads: tuple[Any, ...]) -> Any:
        """If one way fails before it has changed anything, the next is tried. If all fail, torch's error is raised."""
        given, ways, nested = tensors_in(grads), self.ways(), self.nested
        known = self.shared.known_ways.setdefault(function_nodes.function_of(node), {})
        key = tuple([grad.dtype for grad in given])
        with Undo() as undo:
            attempts = Attempts(node, given, undo)
            for place in range(known.get(key, 0), len(ways)):
                try:
                    results = ways[place](attempts, backward, grads)
                except Exception as error:
                    if isinstance(error, torch.OutOfMemoryError) or attempts.have_written() or self.nested != nested:
                        raise
                    attempts.note_failure(ways[place], error)
                else:
                    known[key] = place
                    return results
            raise attempts.errors.get(_as_it_is) or attempts.errors[ways[-1]]


def _as_it_is(attempts: Attempts, backward: Backward, grads: tuple[Any, ...]) -> Any:
    return backward(*grads)


def _run_function(node: Any, backward: Backward, *grads: Any) -> Any:
    state = scope.carried()
    if not isinstance(state, BackwardState) or not tensors_in(grads):
        return backward(*grads)
    return state.run_function(node, backward, grads)
