"""Chooses the scale for each kind of backward, and repeats a backward whose scale has turned out wrong."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from precision_plugin._compat import hook_registration
from precision_plugin._compat.backward_entry import Call
from precision_plugin._core.backwards import Backwards
from precision_plugin._core.grads import largest, rescale, unscaled, unscaled_afterwards
from precision_plugin._core.graph import HARMLESS, Graph
from precision_plugin._core.scales import LossId
from precision_plugin._kernels.backend import LARGEST
from precision_plugin._policy import INIT_SCALE
from precision_plugin._scaling import hooks, search
from precision_plugin._scaling.schedules import TARGET, UNDERFLOWING, MovingScales
from precision_plugin._scaling.state import ScaledBackward, TracedBackward
from precision_plugin._shims import callers
from precision_plugin._shims.autograd import leave_graph_if_dynamo_asks, outside_checkpoint
from precision_plugin._shims.modules import is_distributed
from precision_plugin._trees import mapped, tensors_in

_COMPILED = "CompiledFunctionBackward"


class ScaledBackwards(Backwards):
    _state = ScaledBackward

    def watch(self, params: list[Tensor]) -> None:
        for p in params if self._policy.is_scaled else ():
            for table in hook_registration.tables_of_accumulator(p):
                for key in list(table):
                    hooks.wrap_for_good(table, key)

    def _scale_for(self, stack: ExitStack, call: Call, graph: Graph, loss_id: LossId) -> float:
        """Return the scale of `loss_id`. If no backward has succeeded with it yet, search for a good one first."""
        self._history.read(wait=self._policy.moving_scale)
        scales = self._history.scales
        scale = scales.use(loss_id)
        if call.create_graph and self._policy.is_scaled:
            stack.enter_context(outside_checkpoint())
        if not isinstance(scales, MovingScales):
            return scale
        self._history.batch.keep(loss_id, tensors_in(call.outputs))
        if (start := scales.to_search_from(loss_id)) is not None and not self._diagnosis.is_watching:
            scales.found(loss_id, self._gradients.ranks.smallest(self._search(call, graph, start, scales) or scale))
        if torch.is_anomaly_enabled() and self._may_only_overflow(call, graph, scale):
            stack.enter_context(torch.autograd.set_detect_anomaly(True, check_nan=False))
        return scales.get(loss_id)

    def _may_only_overflow(self, call: Call, graph: Graph, scale: float) -> bool:
        """Return whether any NaN in this backward may be due to the scale alone.

        Anomaly detection should raise at a NaN that every scale would give, but not at an overflow.
        """
        with self._trials(call, graph) as trial:
            return scale > 1.0 if trial is None else trial(self._policy.min_scale) < math.inf

    def of_user(self, call: Call, graph: Graph, is_training: bool) -> Any:
        if not (self._policy.is_scaled and (graph.function_nodes or graph.holds_float16())):
            return super().of_user(call, graph, is_training)
        with outside_checkpoint() if call.create_graph else nullcontext():
            return self._under_own_scale(call, graph, is_training)

    def _under_own_scale(self, call: Call, graph: Graph, is_training: bool) -> Any:
        """Run a backward of the user's under the scale that belongs to the line of user code which started it.

        If that scale turns out wrong, the backward runs again. If the backward overflows and cannot be repeated, its
        results are NaN. In training, the batch's next backward is then made NaN too, so that the step is skipped.
        """
        leaves, scales, site = self._leaves(call, graph), self._history.own_scales, callers.place_in_user_code()
        assert isinstance(scales, MovingScales)
        must_run_once = bool(graph.function_names - self._harmless())
        can_repeat = not (call.accumulate_grad or must_run_once)
        start = scales.to_search_from(site) if site in scales.states else INIT_SCALE
        if start is not None and must_run_once:
            scales.found(site, self._search_with_care(call, graph, scales.get(site), scales))
        elif start is not None or call.accumulate_grad:
            scales.found(site, self._search(call, graph, start or scales.get(site), scales) or scales.get(site))
        scale, call = scales.get(site), call._replace(retain_graph=call.retain_graph or can_repeat)
        results, peak, has_hooks = self._measured(call, graph, scale, leaves)
        is_at_fault = scale > 1.0  # whether an overflow would be the scale's fault, as far as is known
        if (peak == math.inf or 0 < peak < UNDERFLOWING) and can_repeat and not (has_hooks and is_training):
            better = self._search(call, graph, scale, scales)
            is_at_fault = is_at_fault and better is None and largest(call.outputs) < math.inf
            # Every scale overflows, so use none: the finite values fit best then.
            if peak == math.inf and better == scale:
                better = min(scale, 1.0)
            if better is not None and better != scale:
                scales.found(site, scale := better)
                results, peak, _ = self._measured(call, graph, scale, leaves)
        if peak < math.inf or is_at_fault:
            scales.update(site, peak == math.inf, peak / scale, call.create_graph)
        is_lost = peak == math.inf and is_at_fault
        self._gradients.overflows.spoils_backward |= is_lost and is_training
        return mapped(results, lambda grad: unscaled(grad, math.nan if is_lost else scale))

    def _measured(self, call: Call, graph: Graph, scale: float, leaves: list[Tensor]) -> tuple[Any, float, bool]:
        """Run the backward. Return its scaled results, their largest value, and whether it has called user code."""
        before = rescale(leaves, 1.0)[1:, LARGEST].tolist() if leaves else []
        # A gradient that was not finite before this backward says nothing about this backward's scale.
        judged = [leaf for leaf, size in zip(leaves, before, strict=True) if size < math.inf]
        with unscaled_afterwards(leaves, scale):
            with (state := ScaledBackward(self._shared, leaves, scale)).running(graph):
                results = call.run(scale)
            peak = largest(results or [leaf.grad for leaf in judged], self._policy.loss_scale == "adaptive")
        return results, peak, state.has_called_user_code

    def of_compiler(self, call: Call, graph: Graph) -> Any:
        if not self._policy.is_scaled:
            return super().of_compiler(call, graph)
        leave_graph_if_dynamo_asks(
            "precision-plugin runs torch.func outside the graph, so that its gradients do not underflow in float16.",
            'Drop fullgraph=True, or use "bf16-mixed", which has no loss scale.',
        )
        with TracedBackward(self._shared, (), 1.0, is_traced=True).running(graph):
            return call.run()

    # The search for a scale.

    def _search_with_care(self, call: Call, graph: Graph, start: float, scales: MovingScales) -> float:
        """Search for the scale of a backward that cannot be repeated.

        A compiled graph still allows trials, if they come before the real backward. Otherwise the trials stop in front
        of the nodes that must run only once, and the scale is chosen so that those nodes get gradients near 1.
        """
        harmless = self._harmless() | (set() if is_distributed() else {_COMPILED})
        if (found := self._search(call, graph, start, scales, harmless)) is not None:
            return found
        part = call._replace(inputs=graph.edges_into(graph.function_names - self._harmless()))
        found = self._search(part, graph, start, scales, graph.function_names) or start
        return max(found / TARGET, start) if found > start else found

    def _search(
        self, call: Call, graph: Graph, start: float, scales: MovingScales, harmless: set[str] | None = None
    ) -> float | None:
        if largest(call.outputs) < math.inf:
            # A trial may run out of memory, or the graph may refuse it. If the real backward fails too, it says why.
            with suppress(RuntimeError), self._trials(call, graph, harmless) as trial:
                limits = scales.policy.min_scale, scales.policy.max_scale
                return trial and search.fitting_scale(trial, start, *limits, call.create_graph)
        return None

    @contextmanager
    def _trials(self, call: Call, graph: Graph, harmless: set[str] | None = None) -> Iterator[search.Trial | None]:
        with search.trials(self._shared, call, graph, harmless or self._harmless()) as trial:
            yield trial

    def _harmless(self) -> set[str]:
        return HARMLESS | self._gradients.ranks.harmless_nodes()
