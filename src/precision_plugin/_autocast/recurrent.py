"""The operator rule for `LSTM`, `GRU` and `RNN`.

CUDA's autocast would run these layers in float16 even in a bfloat16 run, which has no loss scale.
"""

from typing import Any

import torch
from torch import Tensor

from precision_plugin._autocast import cpu_products
from precision_plugin._half_weights.sums import Alias
from precision_plugin._shims import autograd
from precision_plugin._shims.tensors import has_storage, is_view_of
from precision_plugin._trees import cast, widened


def in_half(operator: Any, args: Any, kwargs: Any) -> Any:
    """Give the layer's results in autocast's dtype. Compute in that dtype too, unless that is slow or loses digits."""
    named = dict(zip(autograd.argument_names(operator), args, strict=False))
    first, dtype = args[0], torch.get_autocast_dtype(args[0].device.type)
    if first.dtype is torch.float64 or (first.is_cuda and dtype is torch.float16):
        return NotImplemented
    if (first.is_cpu and dtype in cpu_products.DTYPES) or _would_lose_gradients(named, first, dtype):
        return cast(operator(*widened(args), **kwargs), dtype)
    weights = _in_one_block(named["params"], dtype)
    return operator(*[weights if name == "params" else cast(value, dtype) for name, value in named.items()], **kwargs)


def _would_lose_gradients(named: dict[str, Any], first: Tensor, dtype: torch.dtype) -> bool:
    """Return whether autograd would add up more terms of a weight's gradient in this dtype than it has digits for.

    A fused kernel sums over the time steps in float32. Without one, autograd adds a term for each step.
    """
    is_packed = "batch_sizes" in named
    steps = len(named["batch_sizes"]) if is_packed else first.shape[int(named["batch_first"])]
    if steps * torch.finfo(dtype).eps <= 1 or not (torch.is_grad_enabled() and named["params"][1].requires_grad):
        return False
    if not first.is_cpu:
        return not torch.cudnn_is_acceptable(first.new_empty(1, dtype=dtype))
    is_plain_lstm = isinstance(state := named["hx"], list) and state[0].shape == state[1].shape
    return is_packed or not is_plain_lstm


def _in_one_block(weights: list[Tensor], dtype: torch.dtype) -> Any:
    """Cast the weights. If they lie in one block of memory, as cuDNN wants them to, so do the results."""
    first = weights[0]
    is_block = first.is_cuda and all([has_storage(one) and is_view_of(one, first) for one in weights])
    if not is_block or first.dtype is dtype or autograd.is_traced(weights):
        return cast(weights, dtype)
    block = first.new_empty(0).set_(first.untyped_storage()).to(dtype)
    return [Alias.apply(one, block.as_strided(one.shape, one.stride(), one.storage_offset())) for one in weights]
