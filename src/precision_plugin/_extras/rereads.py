"""Finds the weights that a backward may read again after their gradient is complete.

An activation checkpoint repeats its forward during the backward, and so does the Function of a reversible network. Such
a repeatable region may read a weight without giving it a gradient, for example behind a `detach`. Autograd then reports
the weight's gradient as complete without waiting for the region. So `step_in_backward` must not update that weight
until the backward ends.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from precision_plugin._shims.autograd import never_compile, never_compile_alone, repeatable_region
from precision_plugin._trees import tensors_in

# The types of arguments that cannot be or contain a weight. Most operations take only these.
_HOLD_NO_WEIGHT = frozenset({Tensor, int, float, bool, type(None), torch.Size})


class Rereads(TorchFunctionMode):
    """Watches one forward, and notes each weight that is used both in a repeatable region and outside that region."""

    def __init__(self) -> None:
        super().__init__()
        # The region that first used each weight, by the weight's id. None stands for a use outside all regions.
        self._first_regions: dict[int, Hashable] = {}
        self._shared: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and (kwargs or not _HOLD_NO_WEIGHT.issuperset(map(type, args))):
            self._note(args, kwargs, result)
        return result

    def _note(self, args: Any, kwargs: Any, result: Any) -> None:
        weights = [tensor for tensor in tensors_in(args, kwargs) if isinstance(tensor, nn.Parameter)]
        # The operation used no weight, or did not compute with it, as when it only asks for a shape.
        if not weights or result is weights[0] or not tensors_in(result):
            return
        if (region := repeatable_region()) is None and not any([one.requires_grad for one in tensors_in(result)]):
            return  # the backward neither repeats this operation nor passes through it
        self._shared.update(id(p) for p in weights if self._first_regions.setdefault(id(p), region) != region)

    def includes(self, p: Tensor) -> bool:
        return id(p) in self._shared


never_compile_alone(Rereads.__torch_function__)
never_compile(Rereads._note)
