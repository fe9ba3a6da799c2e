"""Half products for a CPU that has no instructions for them: widen, multiply in float32, and round the result.

A GPU's tensor cores compute in the same way. On such a CPU, torch's own half kernels are over ten times slower.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from precision_plugin._compat import scope
from precision_plugin._shims.autograd import excluding, never_compile
from precision_plugin._shims.tensors import as_stored

_OPERANDS = {  # for each operator, how many of its leading arguments must have the same dtype
    "mm.default": 2, "mm.out": 2, "bmm.default": 2, "bmm.out": 2, "addmm.default": 3, "addmm.out": 3,
    "baddbmm.default": 3, "baddbmm.out": 3, "addbmm.default": 3,
    "convolution.default": 2, "convolution_backward.default": 3,
    "_scaled_dot_product_flash_attention_for_cpu.default": 3,
    "_scaled_dot_product_flash_attention_for_cpu_backward.default": 5,
}  # fmt: skip
DTYPES: set[torch.dtype] = set()  # the dtypes that runs have used, and that this CPU has no instructions for
_LEAST = 2**15  # With fewer multiplications than this, the float32 copies cost more than they gain.
# A large matrix is widened in pieces of about this many values, so that its copy adds little to the peak memory.
_PIECE = 2**21


def _in_pieces(a: Tensor, b: Tensor, bias: Tensor | None, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """Compute `addmm` in float32, in pieces that are cut along the longest of its three dimensions."""
    (rows, inner), columns = a.shape, b.shape[1]
    *_, middle, longest = sorted((rows, inner, columns))
    size, result = max(_PIECE // middle, 256), a.new_empty(rows, columns)
    bias = (a.new_zeros(()) if bias is None else bias).expand(rows, columns)
    if longest == inner:
        total = bias.to(torch.float32, memory_format=torch.contiguous_format)
        for place, (left, right) in enumerate(zip(a.split(size, 1), b.split(size), strict=True)):
            total.addmm_(left.float(), right.float(), beta=1 if place else beta, alpha=alpha)
        return result.copy_(total)
    side = int(longest == columns)
    whole = (a if side else b).float()
    for part, own, out in zip(*(one.split(size, side) for one in (b if side else a, bias, result)), strict=True):
        factors = (whole, part.float()) if side else (part.float(), whole)
        out.copy_(own.float().addmm_(*factors, beta=beta, alpha=alpha))
    return result


def _is_large(a: Tensor, b: Tensor) -> bool:
    fits = a.dim() == b.dim() == 2 and a.shape[1] == b.shape[0] > 0
    return fits and max(a.numel(), b.numel(), a.shape[0] * b.shape[1]) > 2 * _PIECE


def _kernel(operator: Any, key: str, operands: int) -> Callable[..., Any]:
    torch_kernel, without_autocast = torch.library.get_kernel(operator, key).call_boxed, excluding("AutocastCPU")
    is_plain_product = operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
    # The number of results to round, or None for all. Attention's second result, the log-sum-exp, stays float32.
    rounded = 1 if operands == 3 and "attention" in operator.name() else None

    def widened(keys: Any, dtype: torch.dtype, args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
        if is_plain_product and _is_large(*args[-2:]):
            return _in_pieces(args[-2], args[-1], args[0] if operands == 3 else None, **kwargs)
        wide = [Tensor.float(one) if isinstance(one, Tensor) and one.dtype is dtype else one for one in args]
        kwargs = {name: Tensor.float(one) if isinstance(one, Tensor) else one for name, one in kwargs.items()}
        if out is not None:
            result = operator.overloadpacket.default(*wide, **kwargs)
            return out.resize_(result.shape).copy_(result)
        if isinstance(result := torch_kernel(keys, *wide, **kwargs), Tensor):
            return result.to(dtype)
        narrow = [one if one is None else one.to(dtype) for one in result[:rounded]]
        return (*narrow, *result[len(narrow) :])

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with as_stored():
            is_ours = args[0].dtype in DTYPES and pays(args) and scope.is_inside()
            if is_ours and len({one.dtype for one in args[:operands]}) == 1:
                with without_autocast():
                    return widened(keys, args[0].dtype, args, **kwargs)
            return torch_kernel(keys, *args, **kwargs)

    def pays(args: Any) -> bool:
        if is_plain_product:
            return bool(args[-2].numel() * args[-1].numel() > _LEAST * math.prod(args[-1].shape[:1]))
        # In these operators each value takes part in many multiplications, so fewer values are enough.
        return bool(max([one.numel() for one in args[:operands]]) > _LEAST // 32)

    never_compile(kernel)
    return kernel


def kernels(key: str) -> Iterator[tuple[Any, Callable[..., Any]]]:
    """Yield each operator together with our kernel for it."""
    for name, operands in _OPERANDS.items():
        packet, overload = name.split(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload)
        yield operator, _kernel(operator, key, operands)
