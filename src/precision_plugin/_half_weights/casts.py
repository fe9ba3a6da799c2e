"""Keeps `model.half()` and its like from rounding away what a run has learnt."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin._half_weights.parameters import HalfWeight
from precision_plugin._half_weights.purposes import being_moved
from precision_plugin._half_weights.weights import Weights, is_ordinary
from precision_plugin._shims.modules import own_buffers, own_parameters
from precision_plugin._shims.tensors import as_stored
from precision_plugin._trees import HALF

_CAST_REFUSED = (
    "precision-plugin has not rounded the weights that were cast to %s during the run, so that no training is "
    "lost. They now take half inputs too. For weights in 16 bits, cast a copy.deepcopy of the model."
)


class CastGuard:
    def __init__(self, weights: Weights) -> None:
        self._weights, self._has_warned = weights, False

    def cast_without_rounding(
        self,
        module: nn.Module,
        apply: Callable[..., Any],
        convert: Callable[[Tensor], Tensor],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Wraps the method by which `to`, `half` and similar methods convert a module's tensors.

        A module whose weights may have learnt something is only moved, not rounded, and from then on takes 16-bit
        inputs too. A frozen module that is cast before training begins is rounded, and counts as loaded in 16 bits.
        """
        params, run = own_parameters(module), self._weights
        with as_stored():
            weights = [p for p in params if isinstance(p, HalfWeight) or is_ordinary(p)]
            may_have_learnt = run.training and any([p.requires_grad or run.has_begun for p in weights])
            wanted = convert(weights[0].new_empty(0, dtype=torch.float32)) if may_have_learnt else None
        if wanted is not None and wanted.dtype not in (torch.float32, *HALF) and run.before_grad_is_read:
            run.before_grad_is_read()  # the weights become plain parameters, whose gradients must be unscaled
        if wanted is None or wanted.dtype not in HALF or all([p.dtype is wanted.dtype for p in weights]):
            with being_moved():
                return apply(convert, *args, **kwargs)
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("precision_plugin").warning(_CAST_REFUSED, wanted.dtype)
        run.take_any_operands([p for p in weights if type(p) is nn.Parameter])
        own = {id(tensor): tensor for tensor in (*params, *(p.grad for p in params), *own_buffers(module))}
        with being_moved():
            return apply(
                lambda tensor: tensor.to(wanted.device) if id(tensor) in own else convert(tensor), *args, **kwargs
            )
