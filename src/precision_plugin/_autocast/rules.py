"""The operator rules: what each row of the table in `operators.py` does with a call.

An operator rule gets the operator and its arguments, with autocast off. It returns the result, or NotImplemented to
leave the call to torch, whose autocast may have a rule of its own.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin._autocast import cross_entropy, recurrent, saved_casts, scatters
from precision_plugin._autocast import operators as table
from precision_plugin._compat import scope
from precision_plugin._half_weights.exemptions import THIN_LAYERS
from precision_plugin._half_weights.sums import FEW, is_stand_in
from precision_plugin._shims import autograd
from precision_plugin._shims.tensors import base_of
from precision_plugin._trees import HALF, cast, leaves, tensors_in, widened

OperatorRule = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_RANGES = {dtype: (torch.finfo(dtype).tiny, torch.finfo(dtype).max) for dtype in HALF}
_EXTREMA = ("amax", "amin", "max", "min")


def _is_thin(*sizes: int) -> bool:
    return min(sizes) <= 8


def _is_beyond(value: object, dtype: Any) -> bool:
    """Return whether this is a constant that is too large or too small for the dtype, if that is a half one."""
    if not isinstance(value, int | float) or dtype not in _RANGES:
        return False
    smallest, largest = _RANGES[dtype]
    return 0 < abs(value) < smallest or largest < abs(value) < math.inf


def _would_fail(args: Any, kwargs: Any, also_in: torch.dtype | None = None) -> bool:
    """Return whether the call mixes a half dtype with another floating-point dtype, or has a constant out of range.

    The range is that of the half dtype of an operand, or that of the dtype `also_in`.
    """
    dtypes, extremes = set(), []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            dtypes.add(value.dtype)
        elif isinstance(value, list | tuple):
            dtypes.update([tensor.dtype for tensor in tensors_in(value)])
        elif _is_beyond(value, torch.float16):
            extremes.append(value)
    if len(dtypes) > 1 and sum([dtype.is_floating_point for dtype in dtypes]) > 1 and not dtypes.isdisjoint(HALF):
        return True
    return any([_is_beyond(value, dtype) for value in extremes for dtype in (*dtypes, also_in)])


def _argument(operator: Any, args: Any, kwargs: Any, name: str) -> Any:
    names = autograd.argument_names(operator)
    return args[names.index(name)] if name in names[: len(args)] else kwargs.get(name)


def _float32(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Tensor.to(value, torch.float32) if value.dtype in HALF else value  # a subclass may override `to`
    return widened(value) if isinstance(value, list | tuple) and tensors_in(*value) else value


def in_float32(operator: Any, args: Any, kwargs: Any, saves_half_on_cpu: bool = False) -> Any:
    """With `saves_half_on_cpu`, the first operand is saved for backward in 16 bits, as under the CPU's autocast."""
    is_half = saves_half_on_cpu and getattr(args[0], "dtype", None) in HALF
    if is_half and args[0].is_cpu and saved_casts.is_worth_it(args[0]):
        return saved_casts.call_on_copy(operator, args[0], *map(_float32, args[1:]), **kwargs)
    if kwargs.get("dtype") in HALF:
        return cast(in_float32(operator, args, {**kwargs, "dtype": torch.float32}), kwargs["dtype"])
    args, kwargs = [*map(_float32, args)], {name: _float32(value) for name, value in kwargs.items()}
    if not autograd.in_transform() or not (tensors := tensors_in(args, kwargs)):
        return operator(*args, **kwargs)
    # Each level of `torch.func` turns autocast on again, and must come to the same dtypes.
    dtype = torch.get_autocast_dtype(device := tensors[0].device.type)
    torch.set_autocast_dtype(device, torch.float32)
    try:
        return operator(*args, **kwargs)
    finally:
        torch.set_autocast_dtype(device, dtype)


def in_half_on_cpu(operator: Any, args: Any, kwargs: Any) -> Any:
    return (
        operator(args[0], *map(_float32, args[1:]), **kwargs) if args[0].is_cpu else in_float32(operator, args, kwargs)
    )


def power(operator: Any, args: Any, kwargs: Any) -> Any:
    base, exponent = args
    is_cube = isinstance(exponent, int | float) and exponent == 3
    if is_cube and isinstance(base, Tensor) and base.is_cpu and base.dtype is torch.bfloat16:
        return operator(base, exponent)
    return in_float32(operator, args, kwargs, saves_half_on_cpu=True)


def in_float32_if_needed(operator: Any, args: Any, kwargs: Any) -> Any:
    """Run the call in float32 if it would otherwise fail, or if its input has another half dtype than autocast.

    torch's own rule may be about to cast float32 tensors to 16 bits, so a constant must fit autocast's dtype too.
    """
    first = args[0] if isinstance(args[0], Tensor) else tensors_in(args, kwargs)[0]
    dtype = torch.get_autocast_dtype("cpu" if first.is_cpu else first.device.type)
    is_other_half = first.dtype is not dtype and first.dtype in HALF
    return in_float32(operator, args, kwargs) if is_other_half or _would_fail(args, kwargs, dtype) else NotImplemented


def in_written_dtype(operator: Any, args: Any, kwargs: Any) -> Any:
    """If an in-place call would fail, cast its operands to the dtype of its target, and clamp its constants to fit."""
    if not (_would_fail(args, kwargs) and args[0].is_floating_point()):
        return NotImplemented
    dtype = args[0].dtype

    def fitted(value: Any) -> Any:
        if not _is_beyond(value, dtype):
            return cast(value, dtype)
        # A small factor is applied in float32. Only a small value that is written must not round to zero.
        limits, is_written = torch.finfo(dtype), operator.overloadpacket.__name__[:-1] in table.WRITE_A_CONSTANT
        return math.copysign(min(max(abs(value), limits.tiny * limits.eps if is_written else 0), limits.max), value)

    return operator(*map(fitted, args), **{name: fitted(value) for name, value in kwargs.items()})


def rounded_once(operator: Any, args: Any, kwargs: Any) -> Any:
    """Compute an in-place operator in float32, and round the result once into its 16-bit target."""
    if args[0].dtype in HALF:
        return args[0].copy_(in_float32(operator, args, kwargs))
    return in_written_dtype(operator, args, kwargs)


def _or_else(special: OperatorRule, general: OperatorRule) -> OperatorRule:
    """Return a rule that applies `general` to the calls that `special` declines."""

    def rule(operator: Any, args: Any, kwargs: Any) -> Any:
        result = special(operator, args, kwargs)
        return general(operator, args, kwargs) if result is NotImplemented else result

    return rule


def _if_it_sums(sums: OperatorRule, otherwise: OperatorRule, operator: Any, args: Any, kwargs: Any) -> Any:
    """Choose a rule by the call's arguments. A maximum or a minimum sums nothing, and so loses nothing in 16 bits."""
    how = _argument(operator, args, kwargs, "accumulate") or _argument(operator, args, kwargs, "reduce")
    return (sums if how and how not in _EXTREMA else otherwise)(operator, args, kwargs)


def _with_backward_in_float32(most_uses: Callable[..., float], operator: Any, args: Any, kwargs: Any) -> Any:
    """Run the operator on a float32 copy of its input, so that its backward sums in float32.

    This is not needed if `most_uses` finds that no value of the input can be used more than `FEW` times.
    """
    source = args[0]
    needs_grad = source.dtype in HALF and source.requires_grad and torch.is_grad_enabled()
    if not needs_grad or most_uses(operator, args, kwargs) <= FEW:
        return NotImplemented
    result = scatters.gathered(operator, args, kwargs)
    return operator(_float32(source), *args[1:], **kwargs).to(source.dtype) if result is NotImplemented else result


def _indices(operator: Any, args: Any, kwargs: Any) -> int:
    """Return the most times that an indexing operator can read one value of its input."""
    if operator.overloadpacket is torch.ops.aten.embedding and (_is_weight(args[0]) or True in args[4:]):
        # Half weights sum these gradients themselves (`sums.embedding`), without a float32 copy of the whole table. A
        # sparse gradient is not summed at all.
        return 0
    # `gather` would save the float32 copy for backward, of all logits for example, so its bound must be tight.
    if operator.overloadpacket is torch.ops.aten.gather:
        return int(args[2].size(args[1])) if args[2].ndim else 1
    return math.prod([index.numel() for index in tensors_in(args[1:]) if index.dtype is not torch.bool])


def _overlaps(size: str, step: str, operator: Any, args: Any, kwargs: Any) -> float:
    """Return half the number of windows that cover one value, so that the common 3x3 and 4x4 windows count as few."""
    sizes, steps = (leaves(_argument(operator, args, kwargs, name) or []) for name in (size, step))
    return float(math.prod(sizes) / math.prod(steps or sizes) / 2)


def _is_weight(tensor: Tensor) -> bool:
    """Return whether the tensor is a parameter, the stand-in of a half weight that is used often, or a view of either.

    Under the compiler, a parameter's stand-in can be recognised only as a leaf that requires grad.
    """
    base = base_of(tensor)
    if isinstance(base, nn.Parameter) or is_stand_in(base):
        return True
    return type(base) is not Tensor and base.is_leaf and base.requires_grad


def _is_one_matrix(tensor: Tensor) -> bool:
    batch = zip(tensor.shape[:-2], tensor.stride()[:-2], strict=True)
    return all([size == 1 or stride == 0 for size, stride in batch])


def _has_vector(operator: Any, args: Any, operands: list[Tensor]) -> bool:
    """Return whether one of two operands is a vector, or a batch of vectors, that the product sums over."""
    if len(operands) != 2:
        return False
    first, second = operands
    if operator.overloadpacket is torch.ops.aten.tensordot:
        return 0 < len(args[2]) == min(first.ndim, second.ndim)
    if operator.overloadpacket is torch.ops.aten.einsum:
        inputs, arrow, output = args[0].replace(" ", "").partition("->")
        left, right = map(set, inputs.split(","))
        kept = set(output) if arrow else (left ^ right) | {"."}
        return bool((left & right) - kept) and not ((left - right) & kept and (right - left) & kept)
    if first.ndim < 2 or second.ndim < 2:
        return True
    # One row before a weight is a batch of one sample. An outer product sums nothing.
    return first.shape[-1] != 1 and (second.shape[-1] == 1 or (first.shape[-2] == 1 and not _is_weight(second)))


def product(operator: Any, args: Any, kwargs: Any) -> Any:
    """Run a matrix product in 16 bits, unless it is sparse or has a vector.

    A product of float32 tensors also stays float32 if one of them is thin or a constant. A constant, such as a filter
    bank, is recognised as a single matrix that is no weight and needs no gradient. Activations come in batches.
    """
    operands = tensors_in(*args[:2])
    if any([operand.is_nested for operand in operands]):
        return NotImplemented
    if any([operand.layout is not torch.strided for operand in operands]) or _has_vector(operator, args, operands):
        return in_float32(operator, args, kwargs)
    if any([operand.dtype is not torch.float32 or _is_weight(operand) for operand in operands]):
        return _in_half(operator, operands, args, kwargs)
    has_constant = any([not operand.requires_grad and _is_one_matrix(operand) for operand in operands])
    is_cheap = any([operand.ndim < 2 or _is_thin(*operand.shape[-2:]) for operand in operands])
    if has_constant or is_cheap:
        return in_float32(operator, args, kwargs)
    return _in_half(operator, operands, args, kwargs)


def _in_half(operator: Any, operands: list[Tensor], args: Any, kwargs: Any) -> Any:
    """Leave the product to torch's autocast, except for `tensordot`, which torch does not cast to 16 bits."""
    if operator.overloadpacket is not torch.ops.aten.tensordot or torch.float64 in [one.dtype for one in operands]:
        return NotImplemented
    return operator(*cast(args, torch.get_autocast_dtype(operands[0].device.type)), **kwargs)


def affine(operator: Any, args: Any, kwargs: Any) -> Any:
    """Run `linear` or `addmm` in float32 if the weight is a vector. With one output, the call is a thin layer."""
    is_linear = operator is torch.ops.aten.linear.default
    weight = args[1 if is_linear else 2]
    has_one_output = weight.ndim == 2 and not weight.is_nested and weight.size(0 if is_linear else 1) == 1
    is_vector = weight.ndim == 1 or (has_one_output and scope.has_rule(THIN_LAYERS))
    return in_float32(operator, args, kwargs) if is_vector else NotImplemented


def convolution(operator: Any, args: Any, kwargs: Any) -> Any:
    """Run a convolution in float32 if its signal is float32 and its kernel is a constant window or filter bank.

    Such a kernel has few channels on one side, which tells it from a weight that was computed.
    """
    signal, kernel = args[:2]
    is_constant = kernel.dtype is torch.float32 and not (kernel.requires_grad or _is_weight(kernel))
    if is_constant and signal.dtype is torch.float32 and _is_thin(*kernel.shape[:2]):
        return in_float32(operator, args, kwargs)
    return NotImplemented


def _with_finite_mask(name: str, operator: Any, args: Any, kwargs: Any) -> Any:
    """Clamp the finite values of a float32 mask before it is cast to 16 bits.

    Rounding would turn the lowest float32 into -inf, and a fully masked row into NaN. The limit is half of the lowest
    16-bit value, since a score may yet be added to the mask.
    """
    mask = _argument(operator, args, kwargs, name)
    if mask is None or mask.dtype is not torch.float32 or mask.is_nested:
        return NotImplemented
    dtype = torch.get_autocast_dtype(mask.device.type)
    finite = torch.where(mask.isinf(), mask, mask.clamp(min=torch.finfo(dtype).min / 2))
    place = autograd.argument_names(operator).index(name)
    args = (*args[:place], finite, *args[place + 1 :]) if place < len(args) else args
    args, kwargs = cast((args, kwargs | {name: finite} if name in kwargs else kwargs), dtype, (torch.float32, *HALF))
    return operator(*args, **kwargs)


def with_float32_weights(operator: Any, args: Any, kwargs: Any) -> Any:
    """Widen a norm's 16-bit weights and statistics if the call mixes dtypes. Updated statistics are copied back."""
    if not (any([tensor.dtype in HALF for tensor in tensors_in(args[1:])]) and _would_fail(args, kwargs)):
        return NotImplemented
    wide = widened(args[1:])
    result = operator(args[0], *wide, **kwargs)
    for statistic, updated in zip(args[3:5], wide[2:4], strict=True):
        if statistic is not updated:
            statistic.data.copy_(updated)
    return result


def in_half_if_aligned(operator: Any, args: Any, kwargs: Any) -> Any:
    """Run a grouped product in 16 bits if its rows are then aligned to 16 bytes, and otherwise in float32."""
    first, second = args[:2]
    dtype = torch.get_autocast_dtype(first.device.type)
    strides = [stride for operand in (first, second) for stride in operand.stride() if stride != 1]
    dtype = dtype if all([stride % 8 == 0 for stride in strides]) else torch.float32
    return operator(Tensor.to(first, dtype), Tensor.to(second, dtype), *args[2:], **kwargs)


def by_name() -> Iterable[tuple[str, OperatorRule]]:
    def in_place(names: list[str]) -> list[str]:
        return [f"{name}_" for name in names]

    families = autograd.operators_matching("|".join(table.FLOAT32_FAMILIES.values()))
    rows: list[tuple[list[str], OperatorRule]] = [
        (" ".join(table.FLOAT32.values()).split() + families, in_float32),
        (table.SAVED_IN_HALF_ON_CPU, functools.partial(in_float32, saves_half_on_cpu=True)),
        (table.POWER, power),
        (table.HALF_ON_CPU, in_half_on_cpu),
        (table.CROSS_ENTROPY, _or_else(lambda _, args, kwargs: cross_entropy.in_pieces(*args, **kwargs), in_float32)),
        (table.SCATTER_SUMS, _or_else(scatters.summed, in_float32)),
        (in_place(table.SCATTER_SUMS), _or_else(scatters.summed, rounded_once)),
        (table.ROUNDED_ONCE, rounded_once),
        (table.SCATTER_SUMS_IF_ASKED, functools.partial(_if_it_sums, in_float32, in_float32_if_needed)),
        (in_place(table.SCATTER_SUMS_IF_ASKED), functools.partial(_if_it_sums, rounded_once, in_written_dtype)),
        (table.INDEXING, functools.partial(_with_backward_in_float32, _indices)),
        *(
            ([name], functools.partial(_with_backward_in_float32, functools.partial(_overlaps, *sizes)))
            for name, sizes in table.WINDOWS.items()
        ),
        (table.PADDING, functools.partial(_with_backward_in_float32, lambda _, args, __: max(args[1]))),
        (table.PRODUCTS, product),
        (table.AFFINE, affine),
        (table.CONVOLUTIONS, convolution),
        *(([name], functools.partial(_with_finite_mask, mask)) for name, mask in table.MASKED_PRODUCTS.items()),
        (table.RECURRENT, recurrent.in_half),
        (table.GROUPED, in_half_if_aligned),
        (table.PARTICULAR, in_float32_if_needed),
        (in_place(table.PARTICULAR + table.IN_PLACE), in_written_dtype),
        (table.LEFT_ALONE, lambda operator, args, kwargs: operator(*args, **kwargs)),
        (table.BATCH_NORMS, with_float32_weights),
    ]
    return {name: rule for names, rule in rows for name in names}.items()  # a later row takes precedence
