"""Finds the values that are not finite among what a call takes, returns, and saves for its backward."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin._core.graph import graph_nodes
from precision_plugin._shims.repeats import saved_tensors
from precision_plugin._shims.tensors import has_storage, local, unobserved
from precision_plugin._trees import tensors_in

NAN, HIGH, LOW, SAVED = "NaN", "inf", "-inf", "saved for backward"


def faults_in(data: Any) -> set[str]:
    """Return which of NAN, HIGH and LOW the data holds. This waits for the device."""
    with unobserved():
        tensors = [
            local(one) for one in tensors_in(data) if one.is_floating_point() and not isinstance(one, nn.Parameter)
        ]
        plain = [one for one in tensors if one.layout is torch.strided and not (one.is_nested or one.is_meta)]
        ends = [end for one in plain if one.numel() and one.itemsize > 1 and has_storage(one) for end in one.aminmax()]
        values = torch.stack([end.to(ends[0].device) for end in ends]).tolist() if ends else []
    return {NAN if math.isnan(value) else HIGH if value > 0 else LOW for value in values if not math.isfinite(value)}


def nodes_between(inputs: Any, result: Any) -> list[Any]:
    """Return the autograd nodes that a call has made."""
    known = {one.grad_fn for one in tensors_in(inputs)}
    return graph_nodes([one.grad_fn for one in tensors_in(result)], known)


def saved_faults(nodes: Iterable[Any]) -> set[str]:
    """Return SAVED if a float16 tensor that these nodes have saved has overflowed.

    The result of `x / inf` is finite, but its gradient is NaN at any loss scale. Healthy masks hold -inf, which
    therefore does not count.
    """
    saved = [one for node in nodes for one in saved_tensors(node) if type(one) is Tensor and one.dtype is torch.float16]
    return {SAVED} if faults_in(saved) - {LOW} else set()
