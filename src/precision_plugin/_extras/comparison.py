"""Measures how far a result in half precision is from the result in float32."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from precision_plugin._trees import tensors_in

_SAMPLE = 4096  # about this many values of each large module output are compared


def relative_error(pairs: Iterable[tuple[Tensor | None, Tensor]]) -> float:
    """Return the norm of the differences over the norm of the expected values. Each pair is (actual, expected)."""
    error = size = 0.0
    for actual, expected in pairs:
        difference = actual.float() - expected if actual is not None and actual.shape == expected.shape else expected
        error += float(difference.norm(dtype=torch.float64)) ** 2
        size += float(expected.norm(dtype=torch.float64)) ** 2
    if not math.isfinite(error):
        return math.inf
    return math.sqrt(error / size) if size else 0.0


def sample(output: Any) -> Tensor:
    """Return evenly spaced values from the output's first floating-point tensor that has several values.

    That choice passes over the scalar loss that a model may return beside its logits.
    """
    floats = [t for t in tensors_in(output) if t.is_floating_point()]
    tensors = [t for t in floats if t.numel() > 1] or floats
    if not tensors or tensors[0].layout is not torch.strided or tensors[0].is_nested:
        return torch.zeros(0)
    values = tensors[0].detach().flatten()
    return values[:: (len(values) // _SAMPLE) | 1].to("cpu", copy=True)


def output_error(actual: Tensor | None, expected: Tensor) -> float:
    """Return the relative error over the values that are finite in float32, since a mask may hold infinities."""
    finite = expected.isfinite()
    return relative_error(
        [(actual[finite] if actual is not None and actual.shape == expected.shape else None, expected[finite])]
    )
