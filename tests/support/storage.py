"""Settings for smaller storage, and looks at what is stored."""

import torch
from torch.nn import Parameter

from precision_plugin._kernels.formats import master_of, split
from precision_plugin._weights.store import give_masters

CODED = dict(precision="bf16-true", state_bits=8)
BOTH = dict(CODED, stochastic_rounding=True)


def is_coded(optimizer):
    return any(
        getattr(value, "dtype", None) is torch.uint8 for own in optimizer.state.values() for value in dict.values(own)
    )


DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def laid_out(values, layout):
    if layout == "unaligned":
        return values.new_empty(values.numel() + 1)[1:].view(values.shape).copy_(values)
    if layout == "permuted" and values.ndim > 1:
        return values.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "strided":
        return values.new_empty(*values.shape, 2)[..., 0].copy_(values)
    return values.clone()


def with_master(values, dtype, layout="plain"):
    p = Parameter(laid_out(values.to(dtype), layout))
    p.grad_dtype = None
    if dtype in DTYPES[1:]:
        give_masters([p])
        split(values, p, master_of(p))
    return p
