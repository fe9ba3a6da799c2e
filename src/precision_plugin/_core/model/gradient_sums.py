"""Has autograd sum a half weight's gradient in float32 where one batch adds to it many times."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from precision_plugin._torch_shim import unobserved

FEW = 8  # so many terms lose about one bit when they are summed in half precision


class Alias(torch.autograd.Function):
    """`value`, with its gradient sent to `source`. Autograd converts that to the dtype of `source`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(source: Tensor, value: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


NODE = f"{Alias.__name__}Backward"


@dataclass
class _Uses:
    weight: Tensor  # so that its id stays its own
    count: int = 0
    total: Tensor | None = None  # a float32 node, with no memory, in which the later uses meet


class _Thread(threading.local):
    def __init__(self) -> None:
        self.uses: dict[int, _Uses] | None = None  # a dict during a batch


_thread = _Thread()


def begin() -> None:
    _thread.uses = {}


def end() -> None:
    _thread.uses = None


def _source(weight: Tensor) -> Tensor:
    """Count a use, and return the tensor that its gradient is to go to."""
    if (table := _thread.uses) is None:
        return weight
    uses = table.get(id(weight)) or table.setdefault(id(weight), _Uses(weight))
    uses.count += 1
    if uses.count > FEW and uses.total is None:
        with unobserved():
            blank = weight.new_zeros((), dtype=torch.float32).expand(weight.shape)
        uses.total = Alias.apply(weight, blank)
    return weight if uses.total is None else uses.total


def in_place_of(weight: Tensor, value: Tensor) -> Tensor:
    return Alias.apply(_source(weight), value) if weight.requires_grad and torch.is_grad_enabled() else value


def stand_ins(weights: list[Tensor]) -> dict[int, Tensor]:
    """By id, for those that have been used more than a few times, as in an unrolled recurrence."""
    if not torch.is_grad_enabled():
        return {}
    sources = [(weight, _source(weight)) for weight in weights if weight.requires_grad]
    return {id(weight): Alias.apply(source, weight.detach()) for weight, source in sources if source is not weight}


def embedding(call: Callable[[Any, Any], Tensor], args: Any, kwargs: Any) -> Tensor:
    """Each use of a row is led to its first place among the sorted indices, so they meet in a float32 tensor."""
    if len(args) < 2 or args[0].is_floating_point() or not (args[1].requires_grad and torch.is_grad_enabled()):
        return call(args, kwargs)
    indices, weight = args[0].contiguous(), args[1]
    ordered = indices.flatten().sort().values
    rows = call((ordered, *args[1:]), kwargs).float()
    return torch.nn.functional.embedding(torch.searchsorted(ordered, indices), rows).to(weight.dtype)
