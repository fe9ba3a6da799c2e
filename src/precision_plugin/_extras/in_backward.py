"""Runs the optimizer's step inside the backward, so that the gradients are never all in memory at once.

Some steps depend on all gradients, for example to clip by their norm. In that case a first backward only measures the
gradients and keeps none of them, and a second backward updates the weights.
"""

import math
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from precision_plugin import _store as store
from precision_plugin._autocast.models import Models
from precision_plugin._compat import scope
from precision_plugin._compat.hook_registration import tables_of_leaf
from precision_plugin._core.backward_state import BackwardState
from precision_plugin._core.grads import rescale, with_grads
from precision_plugin._core.graph import Graph
from precision_plugin._core.stats import GradStats
from precision_plugin._core.step.calls import StepCall
from precision_plugin._core.step.set_up import not_in_backward
from precision_plugin._core.undo import Undo
from precision_plugin._extras.buckets import Buckets
from precision_plugin._extras.rereads import Rereads
from precision_plugin._extras.spikes import Spikes
from precision_plugin._half_weights import sums
from precision_plugin._half_weights.weights import Weights
from precision_plugin._kernels.backend import COLUMNS, LARGEST, SQUARES, Control, with_total
from precision_plugin._policy import Policy
from precision_plugin._scaling.search import without_a_trace
from precision_plugin._shims.autograd import is_selectively_checkpointed

# A reentrant checkpoint's node hides how many times each parameter receives a gradient.
_REENTRANT = "CheckpointFunctionBackward"
# The relative tolerance between the squared gradient norms of the two backwards. They differ a little on a GPU, where
# sums have no fixed order.
_AGREEMENT = 0.02


class _Measured:
    """Accumulates the gradient statistics of the step's pass one, bucket by bucket."""

    def __init__(self, peaks: bool) -> None:
        self.total = torch.zeros(COLUMNS, dtype=torch.float64, device="cpu")
        self._parts: list[tuple[list[Tensor], Tensor]] = []
        self._peaks = peaks

    def add(self, params: list[Tensor]) -> None:
        rows = rescale(params, 1.0, self._peaks)
        self.total = with_total(torch.stack([self.total.to(rows), rows[0]]))[0] if self._parts else rows[0]
        self._parts.append((params, rows))

    def squares(self, params: list[Tensor]) -> list[float]:
        found = {id(p): row[SQUARES] for some, rows in self._parts for p, row in zip(some, rows[1:], strict=True)}
        return [float(found.get(id(p), 0.0)) for p in params]


class InBackward:
    def __init__(self, policy: Policy, weights: Weights, models: Models, spikes: Spikes | None) -> None:
        self._policy, self._weights, self._models, self._spikes = policy, weights, models, spikes
        self._shared: set[int] = set()
        self._has_begun, self._rereads = False, Rereads()

    def watching_forward(self) -> AbstractContextManager[object]:
        self._rereads = Rereads()
        return self._rereads

    def step(self, call: StepCall, backward: AbstractContextManager[Tensor]) -> GradStats:
        """Run the batch's backward, and update the weights during it.

        `backward` is the context that must surround the batch's backward. It yields the scaled loss.
        """
        self._check(call)
        stats, seen = None, _Measured(self._policy.loss_scale == "adaptive")

        def update(params: list[Tensor]) -> None:
            """Update one bucket. Once a gradient is not finite, this bucket and all later ones are skipped."""
            seen.add(params)
            total, found_inf = seen.total if stats is None else stats.measured, seen.total[LARGEST] == math.inf
            self._update(call, params, Control(total, unscale, *call.clip, found_inf=found_inf))

        buckets = Buckets(call.params, update, self._shared, lambda p: store.is_in_use(p) or self._rereads.includes(p))
        with torch.enable_grad(), backward as loss:
            running, graph = scope.carried(), Graph([loss])
            unscale = 1.0 / (running.scale or 1.0)
            if self._needs_whole(call) or _REENTRANT in graph.function_names:
                stats = self._measure(call, loss, graph, running)
            if stats is not None and stats.found_inf:
                return stats
            sums.forget_uses(call.params)
            with buckets.filled():
                loss.backward()
        if buckets.finish():
            raise RuntimeError(
                "step_in_backward has updated a weight, and then a custom autograd Function added to its gradient. "
                "Pass gradient_clip_val, whose first backward finds such weights, or drop step_in_backward."
            )
        if stats is None or seen.total[LARGEST] == math.inf:
            return GradStats(seen.total, unscale)
        if not math.isclose(seen.total[SQUARES], stats.measured[SQUARES], rel_tol=_AGREEMENT):
            raise RuntimeError(
                "step_in_backward got other gradients from the second backward than from the first, so this step was "
                "wrong. A hook or custom autograd Function does not bear running twice. Drop step_in_backward."
            )
        return stats

    def _check(self, call: StepCall) -> None:
        if not call.only_kernels_see_grads:
            raise not_in_backward("a step hook of the optimizer may read `.grad`. Remove it")
        if any([tables_of_leaf(p)[1] for p in call.params]):
            raise not_in_backward("a parameter has a hook after accumulation, which reads `.grad`. Use register_hook")
        if with_grads(call.params):
            raise not_in_backward("a parameter has a gradient before the backward. Return all losses as one sum")
        if call.has_rule_that_clips and (len(call.rules) > 1 or call.clip.max_value):
            raise not_in_backward("an optimizer clips by a norm of its own. Give it max_grad_norm=None")

    def _needs_whole(self, call: StepCall) -> bool:
        """Return whether the step must measure all gradients before it may update any weight."""
        judges = self._policy.moving_scale or self._policy.skip_spikes is not None
        return bool(judges or call.clip.max_norm or call.has_rule_that_clips)

    def _measure(self, call: StepCall, loss: Tensor, graph: Graph, running: BackwardState) -> GradStats:
        """Run a backward that only measures the gradients.

        If a parameter turns out to receive its gradient in several parts, it is noted as shared, and the backward runs
        again.
        """
        if not self._has_begun and any(map(is_selectively_checkpointed, graph.nodes)):
            raise not_in_backward("selective activation checkpointing allows no second backward. Drop its context_fn")
        self._has_begun, stepped, known = True, set(map(id, call.params)), set(map(id, self._models.parameters()))
        others = {id(leaf): leaf for leaf in (*running.leaves, *graph.leaves) if id(leaf) not in stepped}
        inputs = [leaf for key, leaf in others.items() if key not in known and running.scale is not None]
        while True:
            measured = _Measured(self._policy.loss_scale == "adaptive")
            buckets = Buckets(call.params, measured.add, self._shared)
            # This makes each backward round its sums in the same way, however many have run before it.
            sums.forget_uses(call.params)
            with Undo() as undo, without_a_trace(list(self._models), loss.device) as traces:
                for leaf in others.values():
                    undo.set(leaf, "grad", None)
                with buckets.filled(), running.rehearsing():
                    loss.backward(retain_graph=True)
                if not (repeated := buckets.finish()):
                    if inputs and rescale(inputs, 1.0)[0, LARGEST] == math.inf:
                        measured.total[LARGEST] = math.inf
                    stats = GradStats(measured.total, 1.0 / (running.scale or 1.0))
                    if self._spikes is not None:
                        stats = self._spikes.checked(call.optimizer, stats, True, measured.squares)
                    if stats.found_inf:
                        traces.pop_all()  # no second backward follows, so this one's side effects are kept
                    return stats
            self._shared |= repeated

    def _update(self, call: StepCall, params: list[Tensor], control: Control) -> None:
        with store.packed(params):
            to_round = self._weights.settle_masters(params)
            if to_round and not control.skips():
                store.drop_masters(to_round)
            for part in call.rules:
                call.plan(part, self._weights, params).run(control)
