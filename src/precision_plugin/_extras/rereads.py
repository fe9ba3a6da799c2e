"""Finds the weights that a backward may read again after their gradient is complete.

An activation checkpoint repeats its forward during the backward, and so does the Function of a reversible network.
If such a region reads a weight without giving it a gradient, as behind a `detach`, autograd does not wait for it.
`step_in_backward` must then leave that weight as it is until the backward ends.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from precision_plugin._shims.autograd import never_compile, never_compile_alone, repeatable_region
from precision_plugin._trees import tensors_in

_HOLD_NO_WEIGHT = frozenset({Tensor, int, float, bool, type(None), torch.Size})  # most operations take only these


class Rereads(TorchFunctionMode):
    """Surrounds one forward. It notes the weights that a repeatable region shares with any other part of it."""

    def __init__(self) -> None:
        super().__init__()
        self._first_regions: dict[int, Hashable] = {}  # by the id of a weight; None stands for no such region
        self._shared: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and (kwargs or not _HOLD_NO_WEIGHT.issuperset(map(type, args))):
            self._note(args, kwargs, result)
        return result

    def _note(self, args: Any, kwargs: Any, result: Any) -> None:
        weights = [tensor for tensor in tensors_in(args, kwargs) if isinstance(tensor, nn.Parameter)]
        if not weights or result is weights[0] or not tensors_in(result):  # it has only asked for a shape, say
            return
        if (region := repeatable_region()) is None and not any([one.requires_grad for one in tensors_in(result)]):
            return  # the backward neither repeats this nor passes through it
        self._shared.update(id(p) for p in weights if self._first_regions.setdefault(id(p), region) != region)

    def includes(self, p: Tensor) -> bool:
        return id(p) in self._shared


never_compile_alone(Rereads.__torch_function__)
never_compile(Rereads._note)
