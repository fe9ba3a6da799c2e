"""The state of a backward while it is running. Every backward of a run goes through `BackwardState.running`."""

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
from precision_plugin._core.function_context import Attempts, NotLinear
from precision_plugin._core.graph import Graph
from precision_plugin._core.undo import Undo
from precision_plugin._policy import Policy
from precision_plugin._shims.tensors import as_shown
from precision_plugin._trees import HALF, tensors_in

Backward = Callable[..., Any]  # the backward of an autograd Function, which takes the gradients
Way = Callable[[Attempts, Backward, tuple[Any, ...]], Any]


class Shared(NamedTuple):
    """What all backwards of one run have in common."""

    policy: Policy
    models: Models
    # For each Function, and each tuple of gradient dtypes: the index in `BackwardState.ways` of the way that works.
    known_ways: "weakref.WeakKeyDictionary[type, dict[Any, int]]"


@dataclass(eq=False)
class BackwardState:
    """A running backward without a loss scale, so user code gets gradients as they are. See `ScaledBackward` too."""

    shared: Shared
    leaves: Sequence[Tensor] = ()  # the tensors whose `.grad` this backward may write
    scale: float | None = None
    # By the id of a parameter: the sum of its earlier gradients, which is added back after this backward.
    set_aside: dict[int, Tensor] = field(default_factory=dict)
    is_traced: bool = False  # true if torch.compile is tracing this backward
    nested: int = 0  # how many backwards have started inside this one
    _nodes: set[Any] = field(default_factory=set)  # the nodes of the graphs that are running

    @contextmanager
    def running(self, graph: Graph) -> Iterator[None]:
        """Surround autograd's work on this graph. The scope is entered for the forwards that checkpoints recompute."""
        models = self.shared.models
        drop_casts()
        with ExitStack() as undo:
            self._nodes.update(graph.nodes)
            undo.callback(self._nodes.difference_update, graph.nodes)
            for node in filter(function_nodes.runs_user_code, graph.function_nodes):
                function_nodes.wrap(undo, node, _run_function)
            if not self.is_traced:
                # A loss that is a tensor subclass turns `__torch_function__` off for its whole backward.
                undo.enter_context(as_shown())
            try:
                with autocast_disabled(), scope.entered(models.settings), scope.carry(self):
                    yield
            except Exception as error:
                models.explain(error)
                raise

    def run_nested(self, call: Call, scale: float = 1.0) -> Any:
        """Run a backward that starts inside this one.

        The seeds that a host or an activation checkpoint passes carry the scale already, so `scale` is 1 for them.
        """
        self.nested += 1
        with self.running(Graph(call.outputs, self._nodes)):
            return call.run(scale)

    def rehearsing(self) -> AbstractContextManager[Any]:
        """Surround a nested backward that must not change the gradients which `retain_grad` keeps."""
        return nullcontext()

    def ways(self) -> list[Way]:
        """Return the ways in which a Function's backward can be run, with the preferred one first."""
        return [self._as_it_is, self._under_autocast] if self.shared.policy.compute_dtype in HALF else [self._as_it_is]

    def _as_it_is(self, attempts: Attempts, backward: Backward, grads: tuple[Any, ...]) -> Any:
        return backward(*grads)

    def _under_autocast(
        self, attempts: Attempts, backward: Backward, grads: tuple[Any, ...], way: Way | None = None
    ) -> Any:
        """Run a Function's backward under autocast. It may mix dtypes, and so need this, if it lacks `custom_bwd`."""
        with torch.autocast(tensors_in(grads)[0].device.type, self.shared.policy.compute_dtype):
            return (way or self._as_it_is)(attempts, backward, grads)

    def run_function(self, node: Any, backward: Backward, grads: tuple[Any, ...]) -> Any:
        """Run a Function's backward in the first way that works.

        If a way fails before it has changed anything, the next is tried. If all fail, the error that is raised is the
        one that the backward gave when it ran as torch would run it. A backward that has worked on unscaled gradients
        gets scaled ones only if it has reached a kernel that needs them. Any other error of such a backward is its own.
        """
        given, ways = tensors_in(grads), self.ways()
        known = self.shared.known_ways.setdefault(function_nodes.function_of(node), {})
        key = tuple([grad.dtype for grad in given])
        with Undo() as undo:
            attempts, nested = Attempts(node, given, undo), self.nested
            for place in range(known.get(key, 0), len(ways)):
                if ways[place] == self._as_it_is and key in known and attempts.errors and not attempts.need_half():
                    raise next(iter(attempts.errors.values()))
                try:
                    results = ways[place](attempts, backward, grads)
                except (torch.OutOfMemoryError, NotLinear):
                    raise
                except Exception as error:
                    if attempts.have_written() or self.nested != nested:
                        raise
                    attempts.note_failure(ways[place], error)
                else:
                    known[key] = place
                    return results
            raise attempts.errors.get(self._as_it_is) or attempts.errors[ways[-1]]


def _run_function(node: Any, backward: Backward, *grads: Any) -> Any:
    state = scope.carried()
    if not isinstance(state, BackwardState) or not tensors_in(grads):
        return backward(*grads)
    return state.run_function(node, backward, grads)
