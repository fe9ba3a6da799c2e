"""Keeps transformers from rounding a fine-tune when it loads what `save_pretrained` has written.

`save_pretrained` records the dtype of a model's first parameter, and `from_pretrained` casts all weights to that. So if
any weight has float32's digits, the first one is saved in float32 too, even if it is a frozen 16-bit embedding.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin._half_weights.parameters import HalfWeight, LoadedWeight, shown_in_float32
from precision_plugin._shims import methods
from precision_plugin._shims.tensors import is_sharded
from precision_plugin._store import Store, unrounded_copy
from precision_plugin._trees import HALF

SAVE = "save_pretrained"


def _is_pretrained(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def models_in(root: nn.Module) -> list[nn.Module]:
    return list(filter(_is_pretrained, root.modules()))


def _has_more_digits(p: Tensor, dtype: torch.dtype) -> bool:
    if is_sharded(p) or not (isinstance(p, HalfWeight) or p.dtype is torch.float32):
        return False
    value = unrounded_copy(p)
    return not torch.equal(value.to(dtype), value)


def _misleading_weight(model: nn.Module) -> Tensor | None:
    """Return the model's first parameter if a cast to its dtype would round other parameters, and else None."""
    params = [p for p in model.parameters() if p.is_floating_point() and not p.is_meta]
    if not params or params[0].dtype not in HALF:
        return None
    first = params[0]
    is_plain = type(first) is nn.Parameter or isinstance(first, LoadedWeight | HalfWeight)
    return first if is_plain and any(_has_more_digits(p, first.dtype) for p in params) else None


def save_unrounded(model: nn.Module, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps `save_pretrained`, and shows it the first parameter as float32 if the others need that."""
    first = _misleading_weight(model)
    with shown_in_float32([] if first is None else [first], Store(stochastic=False)):
        return save(*args, **kwargs)


def keep_safe(model: nn.Module, twin: nn.Module | None = None) -> None:
    """Leave `save_unrounded` on a model that may have two dtypes and is about to lose our other wrappers.

    That happens when its run ends, and when it is copied. For a copy, the wrapper goes on the shallow copy `twin`.
    """
    if _is_pretrained(model) and _misleading_weight(model) is not None:
        vars(model if twin is None else twin).setdefault(SAVE, methods.KeptInCopies(model, SAVE, save_unrounded))
