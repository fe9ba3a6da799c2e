"""Settings for smaller storage, and looks at what is stored."""

import gc

import torch
from torch.nn import Parameter

from precision_plugin._kernels.formats import master_of, split
from precision_plugin._store import give_masters

CODED = dict(precision="bf16-true", state_bits=8)
BOTH = dict(CODED, stochastic_rounding=True)


def stored_bytes():
    """Of all tensors in this process, whoever holds them."""
    gc.collect()
    with torch._C.DisableTorchFunction():
        tensors = [one for one in gc.get_objects() if issubclass(type(one), torch.Tensor)]
        tensors = [one for one in tensors if type(one).__module__.startswith(("torch.nn", "precision_plugin"))
                   or type(one) is torch.Tensor]  # fmt: skip
        tensors += [one.grad for one in tensors if one.is_leaf and one.grad is not None]
        storages = [one.untyped_storage() for one in tensors if torch._C._has_storage(one) and not one.is_meta]
        return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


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
