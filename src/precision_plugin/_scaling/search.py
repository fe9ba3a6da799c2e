"""Finds a loss scale by trial backwards, so that no step has to be skipped in order to find one.

A trial is a call of `torch.autograd.grad` on the retained graph. It writes no `.grad`, and so DDP does not notice it.
Each parameter's gradient is dropped as soon as it has been measured.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from precision_plugin import _kernels
from precision_plugin._compat.backward_entry import Call
from precision_plugin._core.backward_state import Shared
from precision_plugin._core.grads import largest
from precision_plugin._core.graph import Graph
from precision_plugin._core.undo import Undo
from precision_plugin._kernels.backend import LARGEST
from precision_plugin._scaling.schedules import TARGET, UNDERFLOWING, raised, with_room
from precision_plugin._scaling.state import ScaledBackward
from precision_plugin._shims.autograd import is_selectively_checkpointed
from precision_plugin._shims.fsdp import is_fully_sharded
from precision_plugin._shims.modules import contents, own_buffers
from precision_plugin._shims.tensors import unobserved

HEADROOM = 4.0  # a scale that only just holds would overflow at one of the next steps
Trial = Callable[[float], float]  # runs a backward at the given scale, and returns the largest scaled gradient


def _highest(trial: Trial, too_high: float, floor: float) -> float:
    """Find by bisection the highest scale that does not overflow, and return it divided by HEADROOM.

    The caller knows that `too_high` overflows and that `floor` does not. The result is never below `floor`.
    """
    too_few, enough = 0, math.ceil(math.log2(too_high / floor))  # numbers of times that `too_high` is halved
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if trial(too_high / 2**middle) < math.inf else (middle, enough)
    return max(too_high / 2**enough / HEADROOM, floor)


def fitting_scale(trial: Trial, start: float, floor: float, ceiling: float, creates_graph: bool) -> float:
    """Return a scale at which the gradients neither overflow nor underflow. That is `start` if possible.

    If the gradients overflow even at `floor`, or are zero at every scale that does not overflow, then the scale is not
    at fault, and the result is `start` too.
    """
    scale, found = start, trial(start)
    if found == math.inf:
        return _highest(trial, start, floor) if start > floor and trial(floor) < math.inf else start
    if creates_graph and (lower := with_room(start, found / start)) < start:
        return max(lower, floor)
    while found < UNDERFLOWING and scale < ceiling:
        higher = min(raised(scale, found / scale), ceiling)
        if (found := trial(higher)) == math.inf:
            ceiling = higher = _highest(trial, higher, scale)
            found = trial(higher)
        scale = higher
    if scale > start and found > 2 * TARGET:
        scale = max(raised(scale, found / scale), start)
    return scale if found else start


def _is_plain(grad: Tensor | None) -> bool:
    return type(grad) is Tensor and not grad.is_sparse


@contextmanager
def trials(shared: Shared, call: Call, graph: Graph, harmless_nodes: set[str]) -> Iterator[Trial | None]:
    """Yield a function that runs one trial, or None if the backward cannot safely run twice.

    An autograd node that is written in Python may overwrite what it has saved, or communicate with other ranks, and so
    may FSDP's hooks. Selective activation checkpointing allows only one backward.
    """
    roots = list(shared.models)
    if graph.function_names - harmless_nodes or any(is_fully_sharded(one) for root in roots for one in root.modules()):
        yield None
        return
    if any(map(is_selectively_checkpointed, graph.nodes)) or not graph.leaves:
        yield None
        return
    inputs = call.inputs or tuple(graph.leaves)
    again = Call(call.outputs, call.seeds, True, False, inputs, allow_unreachable=True, accumulate_grad=False)

    found: list[Tensor] = []

    def measure_and_drop(grad: Tensor | None) -> Tensor | None:
        if grad is None or not _is_plain(grad):
            return None
        found.append(_kernels.measure([grad])[0, LARGEST])
        return grad.new_zeros(()).expand_as(grad)

    def trial(scale: float) -> float:
        found.clear()
        with ScaledBackward(shared, (), scale, is_trial=True).running(graph):
            grads = again.run(scale)
        kept = [grad for grad in grads if call.inputs or not _is_plain(grad)]
        return max([largest(kept), *map(float, found)])

    with without_a_trace(roots, graph.leaves[0].device), ExitStack() as stack:
        stack.enter_context(torch.autograd.set_detect_anomaly(False, torch.is_anomaly_check_nan_enabled()))
        for leaf in () if call.inputs else graph.leaves:
            stack.enter_context(leaf.register_hook(measure_and_drop))
        yield trial


@contextmanager
def without_a_trace(roots: list[nn.Module], device: torch.device) -> Iterator[Undo]:
    """Surround a backward that must have no side effects, and restore buffers and random state afterwards.

    Activation checkpoints repeat their forwards during a backward, which updates buffers and draws random numbers.
    """
    with Undo() as undo:
        with unobserved():
            undo.keep_buffers([buffer for root in roots for one in contents(root)[0] for buffer in own_buffers(one)])
            undo.keep_random_state(device)
        try:
            yield undo
        finally:
            with unobserved():
                undo.close()
