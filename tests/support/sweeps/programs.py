"""What a sweep hands to the runner."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn


class Case(NamedTuple):
    """The cells of one case differ only in their precision, and so share one run in float32."""

    name: str
    variant: str
    sample: int | None = None


@dataclass
class Program:
    """One batch of one model.

    `step(net, batch)` returns a loss and the outputs. `stage` is "train" for one step of SGD, "no_grad" for the
    validation after a step of size zero, or "predict". The weights of `under_test` are those that the report counts.
    `lazy_weights` has the first values of the parameters that do not exist yet, by their names in `net`.
    """

    net: nn.Module
    batch: Any
    step: Callable
    stage: str
    under_test: nn.Module
    lazy_weights: dict = field(default_factory=dict)


def as_variant(module, variant, backend):
    """Compile the module if the variant asks for that."""
    if not variant.startswith("compiled"):
        return module
    torch.compiler.reset()
    return torch.compile(module, fullgraph=True, backend=backend)


def rounded(tensor):
    """Return values that 16 bits hold exactly, so that a tie or a threshold falls alike in every precision."""
    return tensor.detach().bfloat16().half().float()


def round_weights(module):
    for p in module.parameters():
        if p.is_floating_point():
            p.data = rounded(p)


def shuffled(items, *seed):
    items = list(items)
    random.Random(repr(seed)).shuffle(items)
    return items
