"""The operator rule for a cross-entropy over many classes, as in a language model.

torch saves float32 log-probabilities for backward, and has three such tensors at its peak. We save the logits, in 16
bits if that loses nothing, and work on a few rows at a time.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from precision_plugin._autocast.pieces import PIECE, are_ordinary, rows_in_a_piece, slices_of
from precision_plugin._shims.autograd import gradient_dtypes, outside_transforms
from precision_plugin._shims.tensors import version
from precision_plugin._trees import HALF, widened

_MANY_CLASSES = 256
_MEAN, _SUM = 1, 2  # torch's numbers for the reductions
# The autograd nodes of these operators stand for results whose values are all among those of their first input.
_KEEP_VALUES = tuple(
    f"{name}Backward"
    for name in """
        ToCopy Clone View UnsafeView ReshapeAlias Alias Slice Select Squeeze Unsqueeze Transpose Permute T Index
        IndexSelect Split SplitWithSizes Unbind
    """.split()
)


def in_pieces(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    """Compute `cross_entropy_loss`, or return NotImplemented if the logits are few or the call is unusual."""
    if not are_ordinary(logits, target) or logits.ndim < 2 or logits.numel() < 2 * PIECE:
        return NotImplemented
    has_labels = target.dtype is torch.int64 and target.shape == (logits.shape[0], *logits.shape[2:])
    has_float32_weight = weight is None or (weight.dtype in (torch.float32, *HALF) and not weight.requires_grad)
    is_usual = has_labels and has_float32_weight and logits.dtype in (torch.float32, *HALF)
    if not is_usual or logits.shape[1] < _MANY_CLASSES:
        return NotImplemented

    rows, labels, weight = logits.movedim(1, -1), target.flatten(), widened(weight)
    losses = _losses(rows.detach().flatten(0, -2), labels, weight, ignore_index, label_smoothing)
    if logits.requires_grad and torch.is_grad_enabled():
        # This is a copy in any dtype, since user code may write into its own logits before the backward.
        rows = rows.to(_narrowest_dtype(logits), copy=True, memory_format=torch.contiguous_format).flatten(0, -2)
        losses = CrossEntropyInPieces.apply(rows, losses, labels, weight, ignore_index, label_smoothing)
    if reduction == _MEAN:
        return losses.sum() / _weights_of(labels, weight, ignore_index).sum()
    # The losses are saved for backward, so user code gets a copy that it may write.
    return losses.sum() if reduction == _SUM else losses.view(target.shape).clone()


def _losses(rows: Tensor, labels: Tensor, weight: Tensor | None, ignored: int, smoothing: float) -> Tensor:
    options: Any = dict(weight=weight, ignore_index=ignored, label_smoothing=smoothing, reduction="none")
    pieces = zip(rows.split(size := rows_in_a_piece(rows)), labels.split(size), strict=True)
    return torch.cat([functional.cross_entropy(some.float(), own, **options) for some, own in pieces])


def _narrowest_dtype(logits: Tensor) -> torch.dtype:
    """Return the half dtype from which the logits were cast, by the account of autograd, or else their own dtype."""
    node: Any = None if version(logits) else logits.grad_fn
    while node is not None and node.name().startswith(_KEEP_VALUES):
        node, place = node.next_functions[0]
        if node is not None and (dtype := gradient_dtypes(node)[place]) in HALF:
            return logits.dtype if logits.dtype in HALF else dtype
    return logits.dtype


def _weights_of(labels: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """Return the weight of each row's label, which is 0 if the row is ignored."""
    counts = labels != ignore_index
    return counts.float() if weight is None else weight[labels * counts] * counts


class CrossEntropyInPieces(torch.autograd.Function):
    """Connects the loss of each row, which has been computed already, to the row's logits."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, losses: Tensor, labels: Tensor, weight: Tensor | None, *options: Any) -> Tensor:
        ctx.save_for_backward(rows, losses, labels, weight)
        ctx.ignored, ctx.smoothing = options
        return losses.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        """A row's loss is `-(wanted * log_softmax(row)).sum()`, so its gradient is `softmax * wanted.sum() - wanted`.

        `wanted` has a share for the row's label, and under label smoothing a share for every class.
        """
        rows, losses, labels, weight = ctx.saved_tensors
        classes, counts = rows.shape[1], labels != ctx.ignored
        grad, places = torch.where(counts, grad, 0)[:, None], (labels * counts)[:, None]
        weights = _weights_of(labels, weight, ctx.ignored)[:, None]
        if not (rows.is_cpu or rows.dtype is torch.float16 or ctx.smoothing) and _may_work_in_place(grad):
            return _in_own_dtype(rows, places, grad * weights, losses[:, None] / weights), None, None, None, None, None

        of_label = grad * (1 - ctx.smoothing) * weights
        of_each = (grad.new_ones(classes) if weight is None else weight) * (ctx.smoothing / classes)
        totals = of_label + grad * of_each.sum()
        result, size = grad.new_empty(rows.shape, dtype=rows.dtype), rows_in_a_piece(rows)
        for some in slices_of(len(rows), size):
            piece = rows[some].softmax(1, dtype=torch.float32) * totals[some]
            piece.scatter_add_(1, places[some], -of_label[some])
            result[some] = piece - grad[some] * of_each if ctx.smoothing else piece
        return result, None, None, None, None, None


def _may_work_in_place(grad: Tensor) -> bool:
    """A second derivative needs the softmax unchanged, and a batch of gradients does not fit into one softmax."""
    return not torch.is_grad_enabled() and outside_transforms(grad) is grad


def _in_own_dtype(rows: Tensor, places: Tensor, factors: Tensor, losses: Tensor) -> Tensor:
    """Return `factors * (softmax - one_hot)` in two passes, which a GPU computes in float32 and then rounds.

    A probability keeps its relative accuracy in bfloat16, though not in float16. Only the label's probability minus 1
    would cancel digits, so that difference is taken from the row's unweighted loss.
    """
    of_label = factors * losses.nan_to_num().neg().expm1()  # the loss of a row whose weight is zero is 0 / 0
    return rows.softmax(1).mul_(factors).scatter_(1, places, of_label.to(rows.dtype))
