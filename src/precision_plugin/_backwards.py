"""Runs a backward, the host's or the user's own: outside autocast, under a scale that fits, and with true results."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin import _watch
from precision_plugin._diagnosis.review import Diagnosis
from precision_plugin._forward import autocast_rules
from precision_plugin._forward.dtype_errors import explained
from precision_plugin._forward.fitting import Models
from precision_plugin._forward.regions import autocast_disabled, drop_casts
from precision_plugin._gradients import search
from precision_plugin._gradients.graph import Graph
from precision_plugin._gradients.owner import Gradients
from precision_plugin._gradients.ranks import Ranks
from precision_plugin._gradients.running import Running, made_true
from precision_plugin._gradients.scales import FAINT, TARGET, LossId, Scales
from precision_plugin._gradients.tensors import rescale, true_afterwards
from precision_plugin._kernels.backend import LARGEST
from precision_plugin._policy import INIT_SCALE, Policy
from precision_plugin._shims import callers, fsdp
from precision_plugin._shims.autograd import tell_device_thread
from precision_plugin._shims.backwards import Call
from precision_plugin._shims.modules import is_distributed
from precision_plugin._trees import mapped, tensors_in
from precision_plugin._weights import sums

_HARMLESS = {sums.NODE, "BackwardHookFunctionBackward"}  # nodes in Python that only pass gradients on
_COMPILED = "CompiledFunctionBackward"


class Backwards:
    def __init__(
        self,
        policy: Policy,
        gradients: Gradients,
        ranks: Ranks,
        models: Models,
        diagnosis: Diagnosis,
        parameters: Callable[..., list[Tensor]],
        knows_all: bool,
    ) -> None:
        """`parameters` gives all of the run's, and its own arguments. With `knows_all`, the host steps no others."""
        self._policy, self._gradients, self._history, self._ranks = policy, gradients, gradients.history, ranks
        self._models, self._diagnosis, self._parameters = models, diagnosis, parameters
        self._knows_all = knows_all
        self.reached: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # leaves, by id

    @contextmanager
    def shared(
        self, call: Call, loss_id: LossId, unscale: bool, guarded: Sequence[Optimizer] = (), graph: Graph | None = None
    ) -> Iterator[float]:
        """Surround a backward into the run's parameters, which all ranks run. Yield what to multiply its seeds by."""
        with ExitStack() as stack:
            scale, batch = self._scale_for(stack, call, loss_id), self._history.batch
            self._gradients.reclaim()
            params, others = (self._reached_by(call, graph), []) if unscale else self._split(call)
            gathered, held_back = fsdp.held_back(self._models) if self._ranks.sharded else (set(), list)
            if gathered:
                params, others = ([p for p in some if id(p) not in gathered] for some in (params, others))
            stack.enter_context(self._diagnosis.backward(tensors_in(call.outputs), loss_id, scale))
            stack.enter_context(self._outside_autocast())
            stack.callback(sums.forget_uses, params)
            stack.enter_context(self._gradients.backward(params, others, held_back, loss_id, unscale, guarded))
            for output in tensors_in(call.outputs):
                if output.requires_grad and not output.is_cpu:
                    stack.enter_context(output.register_hook(tell_device_thread))
            is_lost, batch.has_lost_gradient = batch.has_lost_gradient, False
            yield math.nan if is_lost else scale

    def _reached_by(self, call: Call, graph: Graph | None) -> list[Tensor]:
        """All that this backward may give a gradient. Other gradients, if true, can stay as they are."""
        if not (self._policy.is_scaled or self._policy.half_weights or graph) and self._knows_all:
            return self._parameters()  # none needs a change
        graph = graph or Graph(call.outputs)
        found = [*graph.leaves, *(one for one in tensors_in(call.inputs) if one.is_leaf)]
        self._meet(found)
        if graph.python_nodes - _HARMLESS or is_distributed() or call.inputs or self._gradients.carried != 1.0:
            return self._parameters(*found)
        return found

    def _split(self, call: Call) -> tuple[list[Tensor], list[Tensor]]:
        """The run's parameters, and the other leaves, such as an input that requires grad."""
        params = self._parameters()
        if not self._policy.is_scaled:
            return params, []
        known = set(map(id, params))
        others = [leaf for leaf in Graph(call.outputs).leaves if id(leaf) not in known]
        self._meet(others)
        return params, others

    def _meet(self, leaves: list[Tensor]) -> None:
        new = [leaf for leaf in leaves if id(leaf) not in self.reached]
        self.reached.update({id(leaf): leaf for leaf in new})
        _watch.wrap_hooks_of(new)

    def _scale_for(self, stack: ExitStack, call: Call, loss_id: LossId) -> float:
        """For a backward that is about to run within the stack. A scale that has yet to hold is tried first."""
        self._history.read(wait=self._policy.moving_scale)
        scales = self._history.scales
        scale = scales.use(loss_id)
        if not self._policy.moving_scale:
            return scale
        self._history.batch.keep(loss_id, tensors_in(call.outputs))
        if (start := scales.to_search_from(loss_id)) is not None and not self._diagnosis.is_watching:
            scales.found(loss_id, self._ranks.smallest(self._search(call, Graph(call.outputs), start, scales) or scale))
        if torch.is_anomaly_enabled() and self._may_only_overflow(call, scale):
            stack.enter_context(torch.autograd.set_detect_anomaly(True, check_nan=False))
        return scales.get(loss_id)

    def _may_only_overflow(self, call: Call, scale: float) -> bool:
        """Anomaly detection is to raise at a NaN that any scale would give, and not at an overflow."""
        with self._trials(call, Graph(call.outputs)) as trial:
            return scale > 1.0 if trial is None else trial(self._policy.min_scale) < math.inf

    def _search_with_care(self, call: Call, graph: Graph, start: float, scales: Scales) -> float:
        """Where the backward cannot be repeated. A compiled graph still bears trials, if they come first.

        Else the trials stop in front of the nodes that must run once, and those get gradients near 1.
        """
        harmless = self._harmless() | (set() if is_distributed() else {_COMPILED})
        if (found := self._search(call, graph, start, scales, harmless)) is not None:
            return found
        part = call._replace(inputs=graph.edges_into(graph.python_nodes - self._harmless()))
        found = self._search(part, graph, start, scales, graph.python_nodes) or start
        return max(found / TARGET, start) if found > start else found

    def _search(
        self, call: Call, graph: Graph, start: float, scales: Scales, harmless: set[str] | None = None
    ) -> float | None:
        if search.largest(call.outputs) < math.inf:
            # Out of memory, or a graph that refuses. If the real backward fails too, it says why.
            with suppress(RuntimeError), self._trials(call, graph, harmless) as trial:
                limits = scales.policy.min_scale, scales.policy.max_scale
                return trial and search.fitting_scale(trial, start, *limits, call.create_graph)
        return None

    @contextmanager
    def _trials(self, call: Call, graph: Graph, harmless: set[str] | None = None) -> Iterator[search.Trial | None]:
        roots = list(self._models)
        with self._outside_autocast(), search.trials(call, graph, roots, harmless or self._harmless()) as trial:
            yield trial

    def _harmless(self) -> set[str]:
        return _HARMLESS | self._ranks.harmless_nodes()

    @contextmanager
    def _outside_autocast(self) -> Iterator[None]:
        """The rules are for the forwards that a backward repeats."""
        drop_casts()
        with autocast_disabled(), autocast_rules.applied(), explained(self._models):
            yield

    def named_grad(self, call: Call, loss_id: LossId) -> Any:
        """For `plugin.grad` in training, whose scale moves with the batch, on all ranks alike."""
        with ExitStack() as stack:
            scale = self._scale_for(stack, call, loss_id)
            found = stack.enter_context(self._diagnosis.backward(tensors_in(call.outputs), loss_id, scale))
            scaled, largest, _ = self._run(call, scale, [])
            results = mapped(scaled, lambda grad: made_true(grad, scale if largest < math.inf else math.nan))
        self._history.batch.note_largest(loss_id, largest / scale)
        if call.create_graph:
            self._history.batch.with_graph.add(loss_id)
        self._diagnosis.blame(tensors_in(results), found)
        return results

    def alone(self, call: Call, graph: Graph, is_training: bool) -> Any:
        """A backward that other ranks need not run. Each line of code that starts one has a scale of its own.

        If the scale turns out wrong, the backward runs again. Where it cannot, the results of an overflow are NaN,
        and the next backward of the batch is lost with them.
        """
        leaves = self._leaves(call, graph)
        if not (self._policy.is_scaled and graph.may_hold_float16()):
            return self._run(call, None, leaves)[0]
        scales, site = self._history.own_scales, callers.place_in_user_code()
        can_repeat = not (call.accumulate_grad or graph.python_nodes - self._harmless())
        start = scales.to_search_from(site) if site in scales.states else INIT_SCALE
        if start is not None and graph.python_nodes - self._harmless():
            scales.found(site, self._search_with_care(call, graph, scales.get(site), scales))
        elif start is not None or call.accumulate_grad:
            scales.found(site, self._search(call, graph, start or scales.get(site), scales) or scales.get(site))
        scale, call = scales.get(site), call._replace(retain_graph=call.retain_graph or can_repeat)
        results, largest, has_hooks = self._run(call, scale, leaves)
        is_at_fault = scale > 1.0  # for an overflow, as far as is known
        if (largest == math.inf or 0 < largest < FAINT) and can_repeat and not (has_hooks and is_training):
            better = self._search(call, graph, scale, scales)
            is_at_fault = is_at_fault and better is None and search.largest(call.outputs) < math.inf
            if largest == math.inf and better == scale:  # no scale helps, and without one the other values fit best
                better = min(scale, 1.0)
            if better is not None and better != scale:
                scales.found(site, scale := better)
                results, largest, _ = self._run(call, scale, leaves)
        if largest < math.inf or is_at_fault:
            scales.update(site, largest == math.inf, largest / scale, call.create_graph)
        is_lost = largest == math.inf and is_at_fault
        self._history.batch.has_lost_gradient |= is_lost and is_training
        return mapped(results, lambda grad: made_true(grad, math.nan if is_lost else scale))

    def _leaves(self, call: Call, graph: Graph) -> list[Tensor]:
        """Those whose `.grad` it may write."""
        if not call.accumulate_grad:
            return []
        self._gradients.reveal()
        self._meet(graph.leaves)
        if call.inputs:
            named = [one if isinstance(one, Tensor) else getattr(one.node, "variable", None) for one in call.inputs]
            return [one for one in tensors_in(named) if one.is_leaf]
        return self._parameters(*graph.leaves) if graph.python_nodes - _HARMLESS else graph.leaves

    def _run(self, call: Call, scale: float | None, leaves: list[Tensor]) -> tuple[Any, float, bool]:
        """Its results and their largest value, both scaled, and whether it has called user code."""
        running = Running(scale if self._policy.is_scaled else None, self._policy.compute_dtype, leaves)
        before = rescale(leaves, 1.0)[1:, LARGEST].tolist() if leaves and scale else []
        judged = [leaf for leaf, size in zip(leaves, before, strict=False) if size < math.inf]  # not an old overflow
        with self._outside_autocast(), true_afterwards(leaves, scale or 1.0):
            with running.entered():
                results = call.run(scale or 1.0)
            grads, peaks = results or [leaf.grad for leaf in judged], self._policy.loss_scale == "adaptive"
            return results, 0.0 if scale is None else search.largest(grads, peaks), running.visits > 0
