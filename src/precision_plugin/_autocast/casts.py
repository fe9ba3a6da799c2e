"""Casts the arguments and the results of the user's code, so that its containers keep their identity.

A module may write into a dict that it is given, or return a list that it also keeps. So a tensor is replaced inside its
container, and only an immutable container is copied.
"""

from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin._shims.tensors import version
from precision_plugin._trees import (
    FLOATS,
    HALF,
    converted,
    identity,
    is_among,
    is_immutable,
    parts_of,
    rebuilt,
    set_part,
    widened,
)


class _Casts:
    """The casts of one call's arguments, or of its results. A tensor that appears twice is cast once."""

    def __init__(self, dtype: torch.dtype, sources: tuple[torch.dtype, ...] = FLOATS) -> None:
        self._dtype, self._sources = dtype, sources
        self._count = 0  # how often a tensor has been replaced
        self._copies: dict[Any, tuple[Tensor, Tensor]] = {}  # each tensor and its copy
        self._replaced: list[tuple[Any, Any, Any, Any]] = []  # a container, a key, and the old and the new item

    def apply(self, data: Any, within: tuple[Any, ...] = ()) -> Any:
        """Cast each tensor in the data whose dtype is one of the sources, and return the data."""
        if isinstance(data, Tensor):
            return self._copy_of(data) if data.dtype in self._sources and data.dtype != self._dtype else data
        old, changed = {} if is_among(data, within) else self._parts_of(data), {}
        for key, part in old.items():
            before = self._count  # Dynamo cannot compare containers by identity
            new = self.apply(part, (*within, data))
            if self._count != before and (isinstance(part, Tensor) or is_immutable(part)):
                changed[key] = new
        if changed and is_immutable(data):
            return rebuilt(data, {**old, **changed})
        for key, new in changed.items():
            set_part(data, key, new)
            self._replaced.append((data, key, old[key], new))
        return data

    def _parts_of(self, data: Any) -> dict[Any, Any]:
        return parts_of(data) or {}

    def _copy_of(self, tensor: Tensor) -> Tensor:
        self._count += 1
        if identity(tensor) not in self._copies:
            self._copies[identity(tensor)] = tensor, self._converted(tensor)
        return self._copies[identity(tensor)][1]

    def _converted(self, tensor: Tensor) -> Tensor:
        return converted(tensor, self._dtype)


class ArgumentCasts(_Casts):
    """Casts that last for one call. Afterwards the caller has its own tensors again, with whatever the call wrote."""

    def _parts_of(self, data: Any) -> dict[Any, Any]:
        """In eager code, any object counts as a container of the tensors among its attributes."""
        if (parts := parts_of(data)) is not None or torch.compiler.is_dynamo_compiling():
            return parts or {}
        attributes = {} if isinstance(data, type | nn.Module) else getattr(data, "__dict__", {})
        return {name: value for name, value in attributes.items() if isinstance(value, Tensor)}

    def _converted(self, tensor: Tensor) -> Tensor:
        is_opaque = type(tensor) is not Tensor and torch.compiler.is_dynamo_compiling()  # Dynamo must see a subclass
        return (converted if is_opaque else _copy_that_counts_writes)(tensor, self._dtype)

    def undo(self) -> None:
        for tensor, copy in self._copies.values():
            _write_back(tensor, copy)
        for container, key, old, new in self._replaced:
            is_comparable = isinstance(new, Tensor) or not torch.compiler.is_dynamo_compiling()
            if is_comparable and self._parts_of(container).get(key) is new:
                set_part(container, key, old)


@torch.compiler.allow_in_graph
def _copy_that_counts_writes(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not torch.is_inference_mode_enabled():
        return converted(tensor, dtype)
    with torch.inference_mode(False), torch.no_grad():  # an inference tensor has no count of its versions
        return converted(tensor, dtype)


@torch.compiler.allow_in_graph  # Dynamo cannot tell whether a tensor was written, but the compiler behind it can
def _write_back(tensor: Tensor, copy: Tensor) -> None:
    if version(copy):
        Tensor.copy_(tensor, copy)


def with_cast_arguments(
    function: Any, args: Any, kwargs: Any, dtype: torch.dtype, sources: tuple[torch.dtype, ...] = FLOATS
) -> Any:
    casts = ArgumentCasts(dtype, sources)
    try:
        return function(*casts.apply(args), **casts.apply(kwargs))
    finally:
        casts.undo()


def widened_results(data: Any) -> Any:
    return widened(data) if isinstance(data, Tensor) else _Casts(torch.float32, HALF).apply(data)
