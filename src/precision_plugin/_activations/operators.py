"""Which operators are run again in the backward, and what any operator writes."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_plugin._activations.needs import is_smooth_power
from precision_plugin._shims.autograd import is_foreign_operator
from precision_plugin._shims.saved import makes_a_view, written_arguments

# Cheap operators take about one pass over their data, and draw no random numbers. Their in-place forms count too. The
# smooth ones may also run on rounded values. The others divide, cancel digits, or cut off values that may be huge.
_SMOOTH = """
    _to_copy clone cat constant_pad_nd add mul addcmul relu leaky_relu elu gelu silu mish hardswish tanh sigmoid
    native_layer_norm native_group_norm _fused_rms_norm native_batch_norm cudnn_batch_norm
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_bilinear2d avg_pool2d
""".split()
_CHEAP = _SMOOTH + "sub rsub neg div pow clamp clamp_min masked_fill where hardtanh hardsigmoid".split()
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm")
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_repeats: dict[Any, bool] = {}


class Kind(NamedTuple):
    is_view: bool
    is_cheap: bool
    is_opaque: bool  # it may write what it does not declare
    written: dict[int, str]  # the name of each argument that it writes, by its place


@functools.cache
def kind_of(operator: Any) -> Kind:
    if not hasattr(operator, "overloadpacket"):  # a higher-order operator, such as flex attention
        return Kind(False, False, True, {})
    written, is_foreign = written_arguments(operator), is_foreign_operator(operator)
    is_cheap = operator.overloadpacket.__name__.removesuffix("_") in _CHEAP and set(written) <= {0} and not is_foreign
    return Kind(makes_a_view(operator), is_cheap, is_foreign, written)


def is_smooth(operator: Any, args: Any, result: Tensor) -> bool:
    """Return whether a small error in the large operands of this cheap call makes a small error in its result."""
    name = operator.overloadpacket.__name__.removesuffix("_")
    if name == "pow":
        return is_smooth_power(args[1])
    return name in _SMOOTH and result.is_floating_point()


def without_effects(operator: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return arguments that give the same results. In training, a batch norm must not update its statistics again."""
    return (*args[:3], None, None, *args[5:]) if operator.overloadpacket.__name__ in _BATCH_NORMS and args[5] else args


def repeats_exactly(operator: Any, args: Any, kwargs: Any, result: Tensor) -> bool:
    """Return whether a second run gives the same bits. A norm might not, since its sums have no promised order.

    This is tried once for each kind of call, since it waits for the device.
    """
    if not operator.overloadpacket.__name__.endswith("_norm"):
        return True
    key = operator, result.device.type, result.dtype, result.ndim, result.is_contiguous()
    if key not in _repeats:
        again, bits = operator(*without_effects(operator, args), **kwargs)[0], _INTEGERS[result.itemsize]
        _repeats[key] = again.stride() == result.stride() and torch.equal(again.view(bits), result.view(bits))
    return _repeats[key]
