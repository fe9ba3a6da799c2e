"""Scatter-sums of half tensors, as in message passing, without a float32 copy that has a row for each edge.

If the device's kernel sums in float32 and rounds once, it is left to do so. Otherwise a large tensor is added into a
float32 total piece by piece. The same goes for the backward of indexing, which is a scatter-sum too.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from precision_plugin._autocast.pieces import PIECE, are_ordinary, rows_in_a_piece
from precision_plugin._shims.tensors import unobserved
from precision_plugin._trees import HALF

aten = torch.ops.aten
# Each operator that reads by index, with the in-place operator that is its backward.
_ADDS = {aten.index_select.default: aten.index_add_.default, aten.gather.default: aten.scatter_add_.default}
_READS = {add: read for read, add in _ADDS.items()}
_IN_PLACE = {aten.index_add.default: aten.index_add_.default, aten.scatter_add.default: aten.scatter_add_.default}


@functools.cache
def _cpu_rounds_once(add: Any, dtype: torch.dtype, ndim: int, dim: int, index_dtype: torch.dtype) -> bool:
    """Try the CPU's kernel on terms that would each be rounded away. It picks its loop by the layout of the call."""
    large, found = 2 / torch.finfo(dtype).eps, []
    with unobserved():
        for width in (2, 32):
            shape = [4 if place == dim else width if place == ndim - 1 else 2 for place in range(ndim)]
            terms, index = torch.ones(shape, dtype=dtype, device="cpu"), torch.zeros(4, dtype=index_dtype, device="cpu")
            for one in (
                [index] if add is aten.index_add_.default else [index[0].expand(shape), terms.to(index_dtype) * 0]
            ):
                found.append(add(terms * large, dim, one, terms).max().item() == large + 4)
    return all(found)


def _rounds_once(add: Any, total: Tensor, dim: int, index: Tensor) -> bool:
    """A GPU's kernels are not tried, since they add each term into the 16 bits atomically."""
    return (
        total.is_cpu
        and total.ndim > 0
        and _cpu_rounds_once(add, total.dtype, total.ndim, dim % total.ndim, index.dtype)
    )


def _added(add: Any, total: Tensor, dim: int, index: Tensor, terms: Tensor) -> Tensor:
    """Add half terms into a float32 total."""
    size = rows_in_a_piece(terms, dim)
    for own, some in zip(index.split(size, dim if index.ndim > 1 else 0), terms.split(size, dim), strict=True):
        add(total, dim, own, some.float())
    return total


class ScatterInPieces(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, add: Any, start: Tensor, dim: int, index: Tensor, terms: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.read, ctx.dim, ctx.dtype = _READS[add], dim, terms.dtype
        return _added(add, start.to(torch.float32, copy=True), dim, index, terms)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # A second derivative scatters again, and that sum needs float32 too.
        return None, grad, None, None, GatherInPieces.apply(ctx.read, grad.to(ctx.dtype), ctx.dim, *ctx.saved_tensors)


class GatherInPieces(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, read: Any, source: Tensor, dim: int, index: Tensor) -> Any:
        ctx.save_for_backward(index)
        ctx.add, ctx.dim, ctx.shape = _ADDS[read], dim, source.shape
        return read(source, dim, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (index,) = ctx.saved_tensors
        if ctx.add is aten.index_add_.default and _has_many_wide_rows_on_a_gpu(grad, ctx.dim):
            # This kernel sorts the index, sums the terms of each row in float32, and rounds once.
            total = aten.embedding_dense_backward(grad.reshape(len(grad), -1), index, ctx.shape[0], -1, False)
            return None, total.view(ctx.shape), None, None
        total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        return None, _added(ctx.add, total, ctx.dim, index, grad), None, None


def _has_many_wide_rows_on_a_gpu(terms: Tensor, dim: int) -> bool:
    """Sorting costs too much beside narrow rows. For up to 3,072 rows, torch has a kernel that rounds many times."""
    is_wide = dim % terms.ndim == 0 and terms.shape[1:].numel() >= 64
    return terms.is_cuda and is_wide and len(terms) > max(4096, rows_in_a_piece(terms))


def summed(operator: Any, args: Any, kwargs: Any) -> Any:
    """Run `index_add` or `scatter_add`, in place or not. Return NotImplemented if whole float32 copies will do."""
    add = _IN_PLACE.get(operator, operator)
    if add not in _READS or kwargs or args[3].dtype not in HALF or not are_ordinary(args[0], args[2], args[3]):
        return NotImplemented
    start, dim, index, terms = args
    if operator is add and start.dtype is terms.dtype and _rounds_once(add, start, dim, index):
        return add(*args)
    uses_all_terms = index.shape == (terms.shape if add is aten.scatter_add_.default else terms.shape[dim:][:1])
    if terms.numel() <= PIECE or not uses_all_terms or start.dtype not in (torch.float32, *HALF):
        return NotImplemented
    total = ScatterInPieces.apply(add, *args)
    return start.copy_(total) if operator is add else total


def gathered(operator: Any, args: Any, kwargs: Any) -> Any:
    """Index a half tensor so that the backward sums in float32. Return NotImplemented if a float32 copy will do."""
    source = args[0]
    if operator is aten.index.Tensor and len(args[1]) == 1 and _holds_rows(rows := args[1][0], source):
        rows = torch.where(rows < 0, rows + len(source), rows).to(source.device)
        found = gathered(aten.index_select.default, (source, 0, rows.flatten()), {})
        return found if found is NotImplemented else found.unflatten(0, rows.shape)
    if operator not in _ADDS or kwargs or not are_ordinary(source, args[2]):
        return NotImplemented
    _, dim, index = args
    if _rounds_once(_ADDS[operator], source, dim, index):
        return operator(*args)
    copies = 1 if operator is aten.gather.default else source.numel() // max(source.shape[dim:][:1].numel(), 1)
    return GatherInPieces.apply(operator, *args) if index.ndim and index.numel() * copies > PIECE else NotImplemented


def _holds_rows(index: Tensor | None, source: Tensor) -> bool:
    return index is not None and index.dtype is torch.int64 and index.ndim > 0 and are_ordinary(source, index)
