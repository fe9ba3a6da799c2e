"""Lets torch's AveragedModel keep a float32 average of half weights."""

from collections.abc import Callable

from torch import Tensor
from torch.optim.swa_utils import AveragedModel, get_swa_multi_avg_fn


class _OneByOne:
    def __init__(self, average_all: Callable[..., None] | None) -> None:
        self._average_all = average_all

    def __call__(self, average: Tensor, current: Tensor, count: Tensor | int) -> Tensor:
        if not average.is_floating_point() and self._average_all is None:
            return average + (current - average) / (count + 1)
        (self._average_all or get_swa_multi_avg_fn())([average], [current.to(average.dtype)], count)
        return average


def accept_half_weights(candidate: object) -> None:
    """torch's batched averaging refuses two dtypes, so have it average tensor by tensor."""
    if isinstance(candidate, AveragedModel) and candidate.avg_fn is None:
        candidate.avg_fn, candidate.multi_avg_fn = _OneByOne(candidate.multi_avg_fn), None
