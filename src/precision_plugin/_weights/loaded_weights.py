"""Frozen weights that came in 16 bits. Such a weight stays half for as long as that loses no digit.

A write into one is carried out in float32. If 16 bits cannot hold the result, the weight becomes float32. Users write
through `.data`, `state_dict()` and other views, so each view knows its weight, and follows it into the new memory.

All functions here expect `as_stored`.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from precision_plugin._kernels import layouts
from precision_plugin._shims.tensors import as_shown, is_view_of, unobserved
from precision_plugin._trees import HALF, mapped, tensors_in, widened
from precision_plugin._weights.roles import Role, name_of
from precision_plugin._weights.store import STORE, set_dtype

ROOT, _VIEWS = "_amp_root", "_amp_views"  # the attribute of a view, and that of its weight
Call = Callable[[Any, Any], Any]  # a function of torch, which takes its arguments as a tuple and a dict
# These operations are in place, but compute no values.
_RESHAPING = set("as_strided_ detach_ resize_ resize_as_ set_ share_memory_ squeeze_ t_ transpose_ unsqueeze_".split())


class Loaded:
    """The base of such weights, and of their views."""


def _weight_of(tensor: Any) -> Any:
    return vars(tensor).get(ROOT, tensor)


def is_watched(tensor: object) -> bool:
    """Whether it shows a half weight of a run that is under way."""
    if not isinstance(tensor, Loaded):
        return False
    weight = _weight_of(tensor)
    return STORE in vars(weight) and weight.dtype in HALF and layouts.is_dense(weight)


def watch_views(result: Any, source: Tensor, kind: type[Tensor]) -> None:
    """Give this class to those results of a function that are new views of `source`."""
    weight = _weight_of(source)
    for view in tensors_in(result):
        if type(view) is Tensor and view.dtype is weight.dtype and is_view_of(view, weight):
            view.__class__, vars(view)[ROOT] = kind, weight
            vars(weight).setdefault(_VIEWS, weakref.WeakValueDictionary())[id(view)] = view


def has_views(weight: Tensor) -> bool:
    return bool(vars(weight).get(_VIEWS))


def _same_view(view: Tensor, weight: Tensor, value: Tensor) -> Tensor:
    """Of `value`, which has the weight's layout."""
    offset = view.storage_offset() - weight.storage_offset() + value.storage_offset()
    return value.as_strided(view.shape, view.stride(), offset)


def release_views(weight: Tensor, value: Tensor | None = None) -> None:
    """Make them plain tensors. With `value`, which is about to become the weight's memory, they move there."""
    for view in list(vars(weight).pop(_VIEWS, {}).values()):
        if vars(view).pop(ROOT, None) is not None:
            view.__class__ = Tensor
            if value is not None:
                with unobserved():
                    view.data = _same_view(view, weight, value)


def widen(weight: Tensor, value: Tensor) -> None:
    """Give it this float32 memory. The run's next batch decides anew how it is stored."""
    release_views(weight, value)
    with unobserved():
        set_dtype(weight, value)


def note_new_data(weight: Tensor, value: Tensor) -> None:
    """For `weight.data = value`, after which the earlier views keep the earlier memory."""
    if not (is_view_of(value, weight) and value.is_set_to(weight)):
        release_views(weight)


def written(role: Role, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The argument that this call computes values into, if it is watched. For a foreach operation, a list."""
    target = kwargs.get("out")
    if role is Role.WRITE and name_of(function) not in _RESHAPING:
        target = args[0] if args else kwargs.get("tensor")  # as torch.nn.init passes it
    if not any(map(is_watched, tensors_in(target))):
        return None
    if isinstance(target, list | tuple) and len(target) == 1:
        return target[0]
    is_exact = name_of(function) == "copy_" and {tensor.dtype for tensor in tensors_in(args, kwargs)} == {target.dtype}
    return None if is_exact else target


def write_each(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A foreach operation, one tensor at a time, since each weight is widened or not by itself."""
    for index in range(len(args[0])):
        with as_shown():
            function(*[[arg[index]] if isinstance(arg, list | tuple) else arg for arg in args], **kwargs)
    return args[0]


def write(target: Tensor, call: Call, args: Any, kwargs: Any) -> Any:
    """Run the call on a float32 copy of the target's weight, and then store the result without loss."""
    weight = _weight_of(target)
    with weight._amp_store.lock:
        with unobserved():
            value = weight.float()
        stand_in = _same_view(target, weight, value)

        def in_float32(tensor: Tensor) -> Tensor:
            is_plain = type(tensor) is Tensor or isinstance(tensor, Loaded)
            return stand_in if tensor is target else widened(tensor) if is_plain else tensor

        with torch.no_grad():
            result = call(*mapped((args, kwargs), in_float32))
        with unobserved():
            if torch.equal(rounded := value.to(weight.dtype), value):
                weight.data.copy_(rounded)
            else:
                widen(weight, value)
        increment_version(target)
    return target if result is stand_in else result


def has_no_half_activation(args: Any, kwargs: Any) -> bool:
    """Arithmetic among weights and numbers, as in `0.999 * weight`, then runs in float32 and keeps small terms."""
    return all([is_watched(tensor) or tensor.dtype not in HALF for tensor in tensors_in(args, kwargs)])
