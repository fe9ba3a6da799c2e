"""Finds a first loss scale by trial, so that no step is lost to the search.

A trial is `torch.autograd.grad` over the retained graph. It writes no `.grad`, and so DDP does not notice it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin import _kernels
from precision_plugin._gradients import graph
from precision_plugin._kernels.backend import LARGEST
from precision_plugin._shims.autograd import hook_tables, is_selectively_checkpointed
from precision_plugin._shims.fsdp import is_fully_sharded
from precision_plugin._shims.modules import own_buffers
from precision_plugin._undo import Undo

HEADROOM = 4.0  # a scale that only just holds would overflow at one of the next steps


def largest(grads: Any, peaks: bool = False) -> float:
    """Of the results of `torch.autograd.grad`; infinity if any is not finite."""
    values = [g.detach().coalesce().values() if g.is_sparse else g.detach() for g in grads if g is not None]
    return float(_kernels.measure(values, peaks=peaks)[0, LARGEST])


def highest_scale(holds: Callable[[float], bool], scale: float, floor: float) -> float:
    """By bisection. If even the floor overflows, the scale is not at fault, and it stays."""
    if holds(scale) or scale <= floor or not holds(floor):
        return scale
    too_few, enough = 0, math.ceil(math.log2(scale / floor))  # halvings
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if holds(scale / 2**middle) else (middle, enough)
    return max(scale / 2**enough / HEADROOM, floor)


def trial(outputs: list[Tensor], inputs: list[Any], grad_outputs: Any) -> Callable[[float], bool]:
    def holds(scale: float) -> bool:
        with torch.enable_grad():
            scaled = [output.to(torch.promote_types(output.dtype, torch.float32)) * scale for output in outputs]
        grads = torch.autograd.grad(scaled, inputs, grad_outputs, retain_graph=True, allow_unused=True)
        return largest(grads) < math.inf

    return holds


def first_scale(
    outputs: list[Tensor],
    inputs: list[Any],
    grad_outputs: Any,
    scale: float,
    floor: float,
    modules: list[nn.Module],
    harmless_nodes: set[str],
) -> float:
    """`scale`, or a lower one if that overflows. Where the backward cannot safely run twice, there is no trial.

    A node written in Python may write over what it has saved, or talk to other ranks, and so may FSDP's hooks.
    """
    leaves, python_nodes = graph.inspect(outputs)
    if python_nodes - harmless_nodes or any(map(is_fully_sharded, modules)):
        return scale
    if any(map(is_selectively_checkpointed, graph.graph_nodes(output.grad_fn for output in outputs))):
        return scale
    if not all(output.isfinite().all() for output in outputs):
        return scale
    try:
        with Undo() as undo:  # checkpointing runs forwards again, which move buffers and draw random numbers
            undo.keep_buffers([buffer for module in modules for buffer in own_buffers(module)])
            undo.keep_random_state(outputs[0].device)
            for table in hook_tables(leaves):
                undo.callback(table.update, dict(table))
                table.update(dict.fromkeys(table, lambda grad: None))
            return highest_scale(trial(outputs, inputs or leaves, grad_outputs), scale, floor)
    except RuntimeError:  # out of memory, or a graph that refuses. If the real backward fails too, it says why
        return scale
