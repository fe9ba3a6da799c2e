"""Has autograd sum a half weight's gradient in float32 where one batch adds to it many times."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from precision_plugin._shims.autograd import in_backward, in_transform
from precision_plugin._shims.tensors import is_view, unobserved, version

_USES = "_amp_uses"  # an attribute of the weight, so that a backward finds it from any thread
FEW = 8  # a sum of this many terms in half precision loses about one bit


class Alias(torch.autograd.Function):
    """Returns `value`, and sends its gradient to `source`. Autograd converts the gradient to the dtype of `source`."""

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

    @classmethod
    def apply(cls, source: Tensor, value: Tensor) -> Any:
        """Outside `torch.func`, skip torch's Python wrapper, whose look at the signature costs more than the rest."""
        return super(Alias if in_transform() else torch.autograd.Function, cls).apply(source, value)  # type: ignore[misc]


@dataclass(slots=True)
class _LaterUses:
    """The uses of one weight by one thread, beyond the first `FEW`."""

    # A weak reference to a float32 tensor that takes no memory, and in whose node the gradients of these uses are
    # summed. The graph of these uses keeps it alive.
    total: Callable[[], Tensor | None] = field(default=lambda: None)
    additions: int | None = None  # the version of `.grad` at the last use


def forget_uses(weights: list[Tensor]) -> None:
    """Reset the counts of uses. This is called after the weights' backward."""
    for weight in weights:
        vars(weight).pop(_USES, None)


def _source(weight: Tensor) -> Tensor:
    """Count a use, and return the tensor that its gradient is to go to."""
    # Each thread has a count of its uses since the weight's last backward, until there are more than a few.
    by_thread, thread = vars(weight).setdefault(_USES, {}), threading.get_ident()
    if type(uses := by_thread.get(thread, 0)) is int:
        if uses < FEW:
            by_thread[thread] = uses + 1
            return weight
        uses = by_thread[thread] = _LaterUses()
    # Only the thread that runs the backward may touch `.grad`.
    if in_backward() and weight.is_leaf and (grad := weight.grad) is not None:
        # Each reentrant checkpoint runs a backward of its own, which adds directly to `.grad`. So `.grad` becomes
        # float32 once it is seen to change. A view of DDP's bucket is left alone: it must stay a view, and its version
        # counts the additions to the whole bucket.
        if uses.additions not in (None, version(grad)) and not is_view(grad):
            weight.grad_dtype = None
            weight.grad = grad.float()
        uses.additions = version(grad)
    if (total := uses.total()) is None:
        with unobserved():
            blank = weight.new_zeros((), dtype=torch.float32).expand(weight.shape)
        uses.total = weakref.ref(total := Alias.apply(weight, blank))
    return total  # type: ignore[no-any-return]


def _alias(source: Tensor, value: Tensor) -> Tensor:
    alias: Tensor = Alias.apply(source, value)
    if alias.grad_fn is not None and not source.is_leaf:
        alias.grad_fn.metadata["source"] = source  # type: ignore[index]
    return alias


def in_place_of(weight: Tensor, value: Tensor) -> Tensor:
    """Return `value`, connected to autograd so that its gradient reaches `weight`."""
    return _alias(_source(weight), value) if weight.requires_grad and torch.is_grad_enabled() else value


def stand_ins(weights: list[Tensor]) -> dict[int, Tensor]:
    """Return a stand-in, by id, for each weight that has been used more than `FEW` times, as in an unrolled RNN.

    The gradients of a weight's stand-ins are summed in float32.
    """
    found = {}
    for p in weights if torch.is_grad_enabled() else ():
        if p.requires_grad and (source := _source(p)) is not p:
            found[id(p)] = _alias(source, p.detach())
    return found


def is_stand_in(tensor: Tensor) -> bool:
    return tensor.dtype is not torch.float32 and "source" in getattr(tensor.grad_fn, "metadata", ())


def embedding(call: Callable[[Any], Tensor], args: Any, kwargs: Any) -> Any:
    """Look up an embedding so that the gradients of a repeated row are summed in float32.

    The rows are first looked up in the sorted order of the indices, and widened. Each index then reads the first copy
    of its row from that float32 tensor, so all gradients of the row meet there.
    """
    if len(args) < 2 or args[0].is_floating_point() or not (args[1].requires_grad and torch.is_grad_enabled()):
        return call((args, kwargs))
    indices, weight = args[0].contiguous(), args[1]
    has_options = kwargs.get("padding_idx") is not None or kwargs.get("sparse") or kwargs.get("scale_grad_by_freq")
    if weight.is_cpu and type(indices) is Tensor and indices.dtype is torch.int64 and not (has_options or args[2:]):
        # On a CPU the backward of this operator sums in float32 by itself, which its operator rule checks.
        return weight[...].index_select(0, indices.flatten()).view(*indices.shape, weight.shape[1])
    ordered = indices.flatten().sort().values
    rows = call(((ordered, *args[1:]), kwargs)).float()
    return torch.nn.functional.embedding(torch.searchsorted(ordered, indices), rows).to(weight.dtype)
