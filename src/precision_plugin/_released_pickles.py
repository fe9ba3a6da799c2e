"""What the pickles of version 0.1 name. A module that was saved during a run opens as an ordinary float32 one.

The names, and the attributes that the classes are given, are fixed by those files.
"""

from typing import Any

from torch import Tensor
from torch.optim.swa_utils import get_swa_multi_avg_fn

from precision_plugin._core.model.true_weights import give_back
from precision_plugin._kernels.formats import HALF, unrounded


class _Leftover:
    """It stays behind as an attribute of the module, but goes into no further copy."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


class _Fitting(_Leftover):
    def __setstate__(self, state: dict[str, Any]) -> None:
        for hook in state["hooks"]:
            hook.remove()


class _Masters(_Leftover):
    def __setstate__(self, state: dict[str, Any]) -> None:
        for p in state["params"]:
            if p.dtype in HALF:
                give_back(p, unrounded(p))


def _save(*_: object) -> None:
    """A hook, which `_Fitting` removes."""


def _load(*_: object) -> None:
    """A hook, which `_Fitting` removes."""


class _OneByOne:
    """The `avg_fn` of an AveragedModel."""

    _average_all: Any

    def __call__(self, average: Tensor, current: Tensor, count: Tensor | int) -> Tensor:
        if not average.is_floating_point() and self._average_all is None:
            return average + (current - average) / (count + 1)
        (self._average_all or get_swa_multi_avg_fn())([average], [current.to(average.dtype)], count)
        return average
