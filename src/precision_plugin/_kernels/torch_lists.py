"""An optimizer's tensors as the parallel lists that torch's foreach and fused operations take."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_plugin._kernels import layouts
from precision_plugin._kernels.formats import MASTER_DTYPES, master_of
from precision_plugin._kernels.rules import Group, State
from precision_plugin._trees import HALF


def bucket_size(device: torch.device) -> int:
    """Return how many values to copy at a time: as many as fit in a CPU's cache, or enough to keep a GPU busy."""
    return 2**18 if device.type == "cpu" else 2**25


def in_pieces(value: Tensor, weight: Tensor, master: Tensor | None) -> Iterable[tuple[Any, Any, Any]]:
    """Cut the three tensors into matching pieces of one bucket each, unless they are small or laid out differently."""
    size, tensors = bucket_size(weight.device), [value, weight, *([] if master is None else [master])]
    if weight.numel() <= size or not layouts.all_dense_alike(*([tensor] for tensor in tensors)):
        return [(value, weight, master)]
    values, weights, *masters = (layouts.flat(tensor).split(size) for tensor in tensors)
    return zip(values, weights, masters[0] if masters else [None] * len(values), strict=True)


class Lists(NamedTuple):
    """The tensors of parameters that are stored alike. A list is empty if the parameters have no such tensors."""

    weights: list[Tensor]
    grads: list[Tensor]
    masters: list[Tensor]
    steps: list[Tensor]
    scalars: list[Tensor]
    moments: list[list[Tensor]]

    @staticmethod
    def of(params: list[Tensor], group: Group, state: State, unwrap: Callable[[Any], Any]) -> "Lists":
        """Collect the tensors of these parameters. Missing state is listed as None.

        If any parameter is of a tensor subclass that is not plain, `unwrap` is applied to every tensor.
        """
        own: list[Any] = [state.get(p, {}) for p in params] if group.keys else []
        keys = group.keys if group.codes_of(params[0], state) is None else group.keys[:1]
        scalars, steps, *moments = [
            [one.get(key) for one in own] if key else [] for key in (group.scalar, *(keys or [None]))
        ]
        has_masters = params[0].dtype in HALF and master_of(params[0]) is not None
        grads: list[Any] = [p.grad for p in params]
        masters: list[Any] = [master_of(p) for p in params] if has_masters else []
        lists = Lists(params, grads, masters, steps, scalars, moments)
        if {type(p) for p in params} <= layouts.PLAIN:
            return lists
        return lists._each(lambda tensors: [unwrap(t) for t in tensors])

    def _each(self, change: Callable[[list[Tensor]], list[Tensor]]) -> "Lists":
        weights, grads, masters, steps, scalars = (change(own) if own else own for own in self[:5])
        return Lists(weights, grads, masters, steps, scalars, [change(own) for own in self.moments])

    def take(self, indices: Iterable[int]) -> "Lists":
        return self._each(lambda tensors: [tensors[index] for index in indices])

    def fit(self, device: torch.device) -> bool:
        """Whether torch's fused optimizers can take these tensors. They check less, and could read out of bounds."""
        dtype, grad_dtype, float32 = self.weights[0].dtype, self.grads[0].dtype, torch.float32
        typed = [(self.weights, dtype), (self.grads, grad_dtype), (self.masters, MASTER_DTYPES.get(dtype))]
        typed += [(tensors, float32) for tensors in (self.steps, self.scalars, *self.moments)]
        return (
            dtype in (float32, *HALF)
            and grad_dtype in (dtype, float32)
            and all(layouts.all_plain(tensors, device, wanted) for tensors, wanted in typed if tensors)
            and not any([grad.is_neg() for grad in self.grads])
            and not any([one.ndim for one in (*self.steps, *self.scalars)])
            and layouts.all_dense_alike(self.weights, self.grads, *filter(None, [self.masters]), *self.moments)
        )

    def pieces(self, size: int | None) -> "Lists":
        """Flatten every tensor, and cut it into pieces of at most `size` values, which share its step count."""

        def cut(tensor: Tensor) -> tuple[Tensor, ...]:
            return (layouts.flat(tensor),) if size is None else layouts.flat(tensor).split(size)

        counts = [len(cut(weight)) for weight in self.weights]
        steps = [step for step, count in zip(self.steps, counts, strict=False) for _ in range(count)]
        pieces = self._replace(steps=[], scalars=[])._each(lambda own: [piece for t in own for piece in cut(t)])
        # An update rule with scalars needs whole tensors, so its tensors were not cut.
        return pieces._replace(steps=steps, scalars=self.scalars)

    def buckets(self, size: int) -> Iterator["Lists"]:
        """Yield runs of consecutive tensors with at most `size` values in all. A larger tensor is yielded alone."""
        begin, filled = 0, 0
        for index, weight in enumerate(self.weights):
            if filled and filled + weight.numel() > size:
                yield self.take(range(begin, index))
                begin, filled = index, 0
            filled += weight.numel()
        yield self.take(range(begin, len(self.weights)))
