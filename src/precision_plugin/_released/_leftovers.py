"""The private names in the pickles of earlier releases. The names, and the attributes that they get, are fixed.

A module that version 0.1 saved during a run opens as an ordinary float32 one.
"""

import dataclasses
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim.swa_utils import get_swa_multi_avg_fn

from precision_plugin import _policy
from precision_plugin._autocast.regions import in_weight_dtype
from precision_plugin._half_weights.parameters import give_back
from precision_plugin._store import unrounded_copy
from precision_plugin._trees import HALF

__all__ = ["Policy", "_Fitting", "_Masters", "_OneByOne", "_Wrapped", "_load", "_save", "saved_to_host"]


class Policy:
    pass


class _Wrapped:
    """A method of a strategy."""

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self._strategy), self._name)(self._strategy, *args, **kwargs)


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
                give_back(p, unrounded_copy(p))


def _does_nothing(*_: object) -> None:
    pass


_save = _load = saved_to_host = _does_nothing
follow_autocast = _does_nothing  # this hook cast the input of an LSTM, which an operator rule now does


def _arguments(*args: Any, **kwargs: Any) -> Any:
    return args, kwargs


def follow_weight(module: Any, args: Any, kwargs: Any) -> Any:
    return in_weight_dtype(module, _arguments, *args, **kwargs)


class _OneByOne:
    """The `avg_fn` of an AveragedModel."""

    _average_all: Any

    def __call__(self, average: Tensor, current: Tensor, count: Tensor | int) -> Tensor:
        if not average.is_floating_point() and self._average_all is None:
            return average + (current - average) / (count + 1)
        (self._average_all or get_swa_multi_avg_fn())([average], [current.to(average.dtype)], count)
        return average
