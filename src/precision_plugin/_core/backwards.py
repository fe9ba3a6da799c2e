"""Runs each kind of backward, and works out which gradients that backward may change."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._compat.backward_entry import Call
from precision_plugin._core.add_ons import Diagnosis, Models
from precision_plugin._core.backward_state import BackwardState, Shared
from precision_plugin._core.gradients import Gradients
from precision_plugin._core.grads import largest, unscaled
from precision_plugin._core.graph import HARMLESS, Graph
from precision_plugin._core.scales import LossId
from precision_plugin._policy import Policy
from precision_plugin._shims import fsdp
from precision_plugin._shims.modules import is_distributed
from precision_plugin._trees import mapped, tensors_in


class Backwards:
    """The backwards of a run without a loss scale. `_scaling/backwards.py` adds the choice of a scale to each kind."""

    _state: type[BackwardState] = BackwardState

    def __init__(
        self,
        policy: Policy,
        gradients: Gradients,
        models: Models,
        diagnosis: Diagnosis,
        parameters: Callable[..., list[Tensor]],
    ) -> None:
        """`parameters(*more)` returns all parameters of the run, together with the tensors in `more`."""
        self._policy, self._gradients, self._history = policy, gradients, gradients.history
        self._models, self._diagnosis, self._parameters = models, diagnosis, parameters
        self._shared = Shared(policy, models, weakref.WeakKeyDictionary())
        # The leaves that a backward of the run has reached, by id.
        self.reached: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def watch(self, params: list[Tensor]) -> None:
        """Take note of parameters that have joined the run, and may have hooks that were registered earlier."""

    def _scale_for(self, stack: ExitStack, call: Call, graph: Graph, loss_id: LossId) -> float:
        """Return the scale of a backward that is about to run. Contexts that it needs are entered on `stack`."""
        return self._history.scales.use(loss_id)

    @contextmanager
    def of_batch(
        self, call: Call, graph: Graph, loss_id: LossId, unscale: bool, guarded: Sequence[Optimizer] = ()
    ) -> Iterator[float]:
        """Surround a backward into the run's parameters, which all ranks run. Yield the factor for its seeds."""
        gradients = self._gradients
        with ExitStack() as stack:
            scale = self._scale_for(stack, call, graph, loss_id)
            gradients.reclaim()
            params, others = self._targets(call, graph, unscale)
            gathered, held_back = fsdp.held_back(self._models) if gradients.ranks.sharded else (set(), list)
            if gathered:
                params, others = ([p for p in some if id(p) not in gathered] for some in (params, others))
            if self._diagnosis.is_watching:
                stack.enter_context(self._diagnosis.backward(tensors_in(call.outputs), loss_id, scale))
            set_aside = stack.enter_context(
                gradients.backward(params, others, held_back, loss_id, scale, unscale, guarded)
            )
            is_spoiled, gradients.overflows.spoils_backward = gradients.overflows.spoils_backward, False
            with self._state(self._shared, params + others, scale, set_aside).running(graph):
                yield math.nan if is_spoiled else scale
                if gradients.zeroed.missing and not self._policy.step_in_backward:
                    gradients.zeroed.restore(self._parameters())

    def _targets(self, call: Call, graph: Graph, unscale: bool) -> tuple[list[Tensor], list[Tensor]]:
        """Return the parameters that this backward may reach, and the other leaves, which must not stay scaled."""
        if not (unscale or self._policy.is_scaled):
            return self._parameters(), []  # no gradient needs a change
        found = [*graph.leaves, *(one for one in tensors_in(call.inputs) if one.is_leaf)]
        self._note_reached(found)
        if not unscale:
            known = set(map(id, params := self._parameters()))
            return params, [leaf for leaf in graph.leaves if id(leaf) not in known]
        if graph.function_names - HARMLESS or is_distributed() or call.inputs or self._gradients.carried != 1.0:
            return self._parameters(*found), []
        return found, []

    def _note_reached(self, leaves: list[Tensor]) -> None:
        self.reached.update({id(leaf): leaf for leaf in leaves if id(leaf) not in self.reached})

    def of_user(self, call: Call, graph: Graph, is_training: bool) -> Any:
        """Run a backward that other ranks need not run, such as that of a gradient penalty."""
        with self._state(self._shared, self._leaves(call, graph)).running(graph):
            return call.run()

    def _leaves(self, call: Call, graph: Graph) -> list[Tensor]:
        """Return the tensors whose `.grad` this backward may write, after applying any pending unscale."""
        if not call.accumulate_grad:
            return []
        self._gradients.finish_pending()
        self._note_reached(graph.leaves)
        if call.inputs:
            named = [one if isinstance(one, Tensor) else getattr(one.node, "variable", None) for one in call.inputs]
            return [one for one in tensors_in(named) if one.is_leaf]
        return self._parameters(*graph.leaves) if graph.function_names - HARMLESS else graph.leaves

    def of_loss_id(self, call: Call, graph: Graph, loss_id: LossId) -> Any:
        """Run `plugin.grad` in training. Its scale is updated at the end of the batch, on all ranks alike."""
        with ExitStack() as stack:
            scale = self._scale_for(stack, call, graph, loss_id)
            found = stack.enter_context(self._diagnosis.backward(tensors_in(call.outputs), loss_id, scale))
            with self._state(self._shared, (), scale).running(graph):
                scaled = call.run(scale)
            peak = largest(scaled, self._policy.loss_scale == "adaptive")
            results = mapped(scaled, lambda grad: unscaled(grad, scale if peak < math.inf else math.nan))
        self._gradients.note_largest(loss_id, peak / scale)
        if call.create_graph:
            self._history.batch.with_graph.add(loss_id)
        self._diagnosis.blame(tensors_in(results), found)
        return results

    def of_compiler(self, call: Call, graph: Graph) -> Any:
        """Run a backward that torch.compile is tracing, which would otherwise keep the autocast of its forward."""
        with self._state(self._shared, is_traced=True).running(graph):
            return call.run()
