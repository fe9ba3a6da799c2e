"""Finds and changes the tensors in nested lists, tuples, mappings and dataclasses."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

HALF = (torch.float16, torch.bfloat16)
_FLOATS = (*HALF, torch.float32, torch.float64)
_PLAIN = (int, float, bool, type(None))


def _parts(data: Any) -> dict[Any, Any] | None:
    """Return a container's items by index, key or field name, or None if `data` is not a container."""
    if data is None or isinstance(data, (Tensor, int, float, type)):
        return None
    if isinstance(data, (list, tuple)):
        return dict(enumerate(data))
    if isinstance(data, Mapping):
        return dict(data.items())
    return {field.name: getattr(data, field.name) for field in fields(data)} if is_dataclass(data) else None


def leaves(*data: Any) -> list[Any]:
    found = []
    for value in data:
        found += [value] if (parts := _parts(value)) is None else leaves(*parts.values())
    return found


def tensors_in(*data: Any) -> list[Tensor]:
    """Return all tensors in the data. Many operations of a forward call this, so common types are tested first."""
    found = []
    for value in data:
        if isinstance(value, Tensor):
            found.append(value)
        elif (kind := type(value)) is tuple or kind is list:
            found += tensors_in(*value)
        elif kind not in _PLAIN and (parts := value if kind is dict else _parts(value)):
            found += tensors_in(*parts.values())
    return found


def mapped(data: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Return a copy of the data with `change` applied to each tensor. Containers that hold no tensor are not copied."""
    if (parts := _parts(data)) is None or not tensors_in(data):
        return change(data) if isinstance(data, Tensor) else data
    new = {key: mapped(part, change) for key, part in parts.items()}
    if isinstance(data, (list, tuple)):
        return type(data)(*new.values()) if hasattr(data, "_fields") else type(data)(list(new.values()))
    if type(data) is dict or (isinstance(data, Mapping) and not isinstance(data, MutableMapping)):
        return new
    data = copy.copy(data)
    for key, part in new.items():
        if isinstance(data, MutableMapping):
            data[key] = part
        else:
            object.__setattr__(data, key, part)  # the dataclass may be frozen
    return data


def cast(data: Any, dtype: torch.dtype, sources: tuple[torch.dtype, ...] = _FLOATS) -> Any:
    """Cast each tensor whose dtype is in `sources` to `dtype`. If no tensor needs a cast, return the same object."""
    if not any([tensor.dtype in sources and tensor.dtype != dtype for tensor in tensors_in(data)]):
        return data
    return mapped(data, lambda tensor: tensor.to(dtype) if tensor.dtype in sources else tensor)


def widened(data: Any) -> Any:
    """Return the data with each float16 or bfloat16 tensor cast to float32."""
    if isinstance(data, Tensor):
        return data.to(torch.float32) if data.dtype in HALF else data
    return cast(data, torch.float32, HALF)
