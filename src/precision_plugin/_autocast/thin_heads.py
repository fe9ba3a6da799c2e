"""Runs a thin linear layer in float32 on many half rows, a few at a time, so that it needs no copy of them all.

Such a layer ends a model that predicts for each point, ray or token. Its input is among the model's largest tensors.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from precision_plugin._autocast import split_products
from precision_plugin._autocast.pieces import PIECE, are_ordinary, rows_in_a_piece, slices_of
from precision_plugin._core.autocast_state import autocast_disabled
from precision_plugin._half_weights.parameters import ApexWeight
from precision_plugin._trees import HALF


def suits(forward: Any, layer: nn.Module, inputs: Any) -> bool:
    """Return whether `forward` is that of a plain linear layer, and gets many half values from eager code."""
    if torch.compiler.is_compiling() or getattr(forward, "func", None) is not nn.Linear.forward:
        return False
    if not (are_ordinary(inputs) and inputs.dtype in HALF and inputs.numel() >= 2 * PIECE and inputs.is_contiguous()):
        return False
    if type(layer) is not nn.Linear or inputs.shape[-1] != layer.in_features:
        return False
    return all([one is None or type(one) in (nn.Parameter, ApexWeight) for one in (layer.weight, layer.bias)])


def _prefers_split_product(rows: Tensor) -> bool:
    """A single piece takes fewer launches than splitting does."""
    return len(rows) > rows_in_a_piece(rows) and split_products.are_possible(rows)


def in_pieces(layer: Any, inputs: Tensor) -> Tensor:
    rows, weight = inputs.view(-1, inputs.shape[-1]), layer.weight.float()
    bias = None if layer.bias is None else layer.bias.float()
    with torch.no_grad(), autocast_disabled():
        if _prefers_split_product(rows):
            outputs = split_products.product(rows, weight.T)
            outputs = outputs if bias is None else outputs + bias
        else:
            pieces = rows.split(rows_in_a_piece(rows))
            outputs = torch.cat([functional.linear(some.float(), weight, bias) for some in pieces])
        outputs = outputs.view(*inputs.shape[:-1], -1)
    return LinearInPieces.apply(rows, weight, bias, outputs)  # type: ignore[no-any-return]


class LinearInPieces(torch.autograd.Function):
    """Connects the outputs, which have been computed already, to the rows and to the layer's parameters."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, outputs: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        ctx.dtype, ctx.size = rows.dtype, rows_in_a_piece(rows)
        return outputs.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (rows, weight), grad = ctx.saved_tensors, grad.reshape(-1, grad.shape[-1])
        pieces = slices_of(len(grad), ctx.size)
        of_rows: Any = None
        of_weight: Any = None
        with autocast_disabled():
            if ctx.needs_input_grad[0]:
                of_rows = grad.new_empty((len(grad), weight.shape[1]), dtype=ctx.dtype)
                for some in pieces:
                    of_rows[some] = grad[some] @ weight
            if ctx.needs_input_grad[1] and _prefers_split_product(rows):
                of_weight = split_products.product(rows.T, grad).T
            elif ctx.needs_input_grad[1]:
                of_weight = sum([grad[some].T @ rows[some].float() for some in pieces])
        return of_rows, of_weight, grad.sum(0) if ctx.needs_input_grad[2] else None, None
