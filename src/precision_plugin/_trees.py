"""Finds and changes the tensors in nested lists, tuples, mappings and dataclasses."""

import copy
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin._shims.tensors import MakesPlainParameters, as_stored

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32, torch.float64)
_PLAIN = (int, float, bool, type(None))


def parts_of(data: Any) -> dict[Any, Any] | None:
    """Return a container's items by index, key or field name, or None if `data` is not a container."""
    if data is None or isinstance(data, (Tensor, int, float, type, torch.device)):
        return None
    if isinstance(data, (list, tuple, deque)):
        return dict(enumerate(data))
    if isinstance(data, Mapping):
        return dict(data.items())
    if isinstance(data, SimpleNamespace):
        return dict(vars(data))
    if is_dataclass(data) and not isinstance(data, nn.Module):
        return {field.name: getattr(data, field.name, None) for field in fields(data)}
    return None


def leaves(*data: Any) -> list[Any]:
    found = []
    for value in data:
        found += [value] if (parts := parts_of(value)) is None else leaves(*parts.values())
    return found


def tensors_in(*data: Any, within: tuple[Any, ...] = ()) -> list[Tensor]:
    """Return all tensors in the data. Many operations of a forward call this, so common types are tested first.

    `within` lists the objects that are being searched already, to which a node of a tree may point back.
    """
    found = []
    for value in data:
        if isinstance(value, Tensor):
            found.append(value)
        elif (kind := type(value)) is tuple or kind is list or kind is dict:
            found += tensors_in(*(value.values() if kind is dict else value), within=within)
        elif kind not in _PLAIN and (parts := parts_of(value)) and not is_among(value, within):
            found += tensors_in(*parts.values(), within=(*within, value))
    return found


def is_among(value: Any, others: tuple[Any, ...]) -> bool:
    """Dynamo cannot compare all containers by identity, so compiled code takes the data to be free of cycles."""
    return not torch.compiler.is_dynamo_compiling() and any([value is other for other in others])


def is_immutable(container: Any) -> bool:
    return isinstance(container, tuple) or (
        isinstance(container, Mapping) and not isinstance(container, MutableMapping)
    )


def rebuilt(container: Any, parts: dict[Any, Any]) -> Any:
    """Return an immutable container like this one, with other items."""
    if isinstance(container, Mapping):
        return parts
    kind, items = type(container), list(parts.values())
    if kind is tuple or hasattr(kind, "n_fields"):  # the latter are results of torch, such as that of `max`
        return kind(items)
    new = kind(*items) if hasattr(kind, "_fields") else tuple.__new__(kind, items)
    if hasattr(container, "__dict__"):
        vars(new).update(vars(container))
    return new


def set_part(container: Any, key: Any, value: Any) -> None:
    if isinstance(container, (MutableMapping, MutableSequence)):
        container[key] = value
    else:
        object.__setattr__(container, key, value)  # a dataclass may be frozen


def mapped(data: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Return a copy of the data with `change` applied to each tensor. Containers that hold no tensor are not copied.

    This is for the arguments of torch's functions. `_autocast/casts.py` serves the user's own, and copies nothing.
    """
    if isinstance(data, Tensor):
        return change(data)
    if (kind := type(data)) is tuple or kind is list:
        return kind([mapped(part, change) for part in data])
    if (parts := parts_of(data)) is None or not tensors_in(data):
        return data
    new = {key: mapped(part, change) for key, part in parts.items()}
    if kind is dict or is_immutable(data):
        return rebuilt(data, new)
    data = copy.copy(data)
    for key, part in new.items():
        set_part(data, key, part)
    return data


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast one tensor as autocast would, without calling any override of a subclass of the user's.

    The result has the class and the attributes of such a tensor, since user code may get it in the tensor's place.
    """
    if type(tensor) is Tensor or isinstance(tensor, MakesPlainParameters) or torch.compiler.is_dynamo_compiling():
        return Tensor.to(tensor, dtype)
    with as_stored():
        result = Tensor.to(tensor, dtype)
        if type(result) is Tensor and not isinstance(tensor, nn.Parameter):
            result = result.as_subclass(type(tensor))
            vars(result).update(vars(tensor))
    return result


def cast(data: Any, dtype: torch.dtype, sources: tuple[torch.dtype, ...] = FLOATS) -> Any:
    """Cast each tensor whose dtype is in `sources` to `dtype`. If no tensor needs a cast, return the same object."""
    if not any([tensor.dtype in sources and tensor.dtype != dtype for tensor in tensors_in(data)]):
        return data
    return mapped(data, lambda tensor: converted(tensor, dtype) if tensor.dtype in sources else tensor)


def widened(data: Any) -> Any:
    """Return the data with each float16 or bfloat16 tensor cast to float32."""
    if type(data) is Tensor:
        return data.float() if data.dtype in HALF else data
    return cast(data, torch.float32, HALF)


def identity(tensor: Tensor) -> Any:
    """Return a key for a dict of tensors. In a compiled graph, `id` would tie the graph to this one object."""
    return tensor if torch.compiler.is_dynamo_compiling() else id(tensor)
