"""Where the value of a half weight is: split into its two stored parts, or joined in one float32 tensor.

A weight is *closed* while its half tensor and its master hold the value. Passes and kernels need it so.
User code needs real float32 memory, so a weight that it touches is *opened*: the parts are joined, and that tensor
is the truth until the weight is closed again. If someone still holds a view of that tensor by then, the weight
stays open, and each closing brings the parts up to date.
"""

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from precision_plugin._kernels import layouts
from precision_plugin._kernels.formats import HALF, fitted_master, join, master_of, set_master, split, unrounded
from precision_plugin._kernels.torch_lists import bucket_size
from precision_plugin._torch_shim import as_stored, is_aliased, unobserved

_VALUE = "_amp_value"
_open: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


class StoredParameter(nn.Parameter):
    """A parameter that may show user code something else, but whose own memory is what the back ends expect."""

    _amp_value: Tensor | None = None  # while it is open

    def __init_subclass__(cls) -> None:
        layouts.PLAIN.add(cls)


class _Thread(threading.local):
    latest: list[Tensor] | None = None  # a list within `sparingly`


_thread = _Thread()


def stored_dtype(p: Tensor) -> torch.dtype:
    with as_stored():
        return p.dtype


def open_value(p: Tensor) -> Tensor | None:
    return p.__dict__.get(_VALUE)


def _pieces(value: Tensor, weight: Tensor, master: Tensor | None) -> Iterable[tuple[Any, Any, Any]]:
    """Small enough that the temporaries of joining and splitting do not count."""
    size, tensors = bucket_size(weight.device), [value, weight, *([] if master is None else [master])]
    if weight.numel() <= size or not layouts.all_dense_alike(*([tensor] for tensor in tensors)):
        return [(value, weight, master)]
    values, weights, *masters = (layouts.flat(tensor).split(size) for tensor in tensors)
    return zip(values, weights, masters[0] if masters else [None] * len(values), strict=True)


def _join_into(value: Tensor, p: Tensor) -> None:
    for part, weight, master in _pieces(value, p.data, fitted_master(p)):
        part.copy_(join(weight, master))


@unobserved()
def _split_from(value: Tensor, p: Tensor) -> None:
    for parts in _pieces(value, p.data, fitted_master(p)):
        split(*parts)


def hold(p: Tensor, value: Tensor) -> None:
    """Open the weight with this float32 tensor, which has its layout."""
    _open[id(p)] = p
    p.__dict__[_VALUE] = value
    if master_of(p) is not None:  # a float16 weight's master is the value itself; a remainder would be in the way
        set_master(p, value if stored_dtype(p) is torch.float16 else value.new_empty(0))


def opened(weights: list[Tensor]) -> list[Tensor]:
    """The float32 memory of each. Hand out views of it only: they are what keeps a weight open."""
    if _thread.latest is not None:
        close([p for p in _thread.latest if not any(p is other for other in weights) and not _is_held(p)])
        _thread.latest = weights
    for p in weights:
        if open_value(p) is None:
            with unobserved():
                value = fitted_master(p)
                if value is None or not value.is_floating_point():
                    value = torch.empty_like(p, dtype=torch.float32)
                _join_into(value, p)
                hold(p, value)
    return [p.__dict__[_VALUE] for p in weights]


def _is_held(p: Tensor) -> bool:
    return (value := open_value(p)) is not None and is_aliased(value)


def close(weights: Iterable[Tensor]) -> None:
    for p in weights if _open else ():
        if (value := open_value(p)) is not None:
            _split_from(value, p)
            if not _is_held(p):
                let_go(p)


def close_all() -> None:
    close(list(_open.values()) if _open else ())


def let_go(p: Tensor) -> None:
    """Count the weight as closed, whoever holds its float32 memory."""
    p.__dict__.pop(_VALUE, None)
    _open.pop(id(p), None)


def refresh(weights: Iterable[Tensor]) -> None:
    """After the stored parts were written, bring the float32 memory of those that stayed open up to date."""
    for p in weights if _open else ():
        if (value := open_value(p)) is not None:
            with unobserved():
                _join_into(value, p)


def park_master(p: Tensor) -> None:
    """On the host, until a step or user code needs it."""
    if (master := master_of(p)) is not None and open_value(p) is None:
        with unobserved():
            set_master(p, master.cpu())


@unobserved()
def move(p: Tensor, device: torch.device) -> None:
    """As it is stored. Its master follows only when it is needed, which it is not for evaluation."""
    close([p])
    let_go(p)
    park_master(p)
    p.data = p.data.to(device)


@contextmanager
def sparingly() -> Iterator[None]:
    """For code that goes through all weights once: opening one closes the one before."""
    before = _thread.latest
    try:
        _thread.latest = []
        yield
    finally:
        _thread.latest = before


def true_copy(p: Tensor, device: torch.device | None = None) -> Tensor:
    """A new tensor with any parameter's whole value. This opens nothing."""
    with as_stored():
        if (value := open_value(p)) is None and p.dtype in HALF:
            return unrounded(p, device)
        return (p if value is None else value).detach().to(device or p.device, copy=True)


def write(p: Tensor, value: Tensor) -> None:
    """The reverse of `true_copy`."""
    with as_stored(), torch.no_grad():
        if (held := open_value(p)) is None:
            split(value.to(p.device), p, fitted_master(p))
        else:
            held.copy_(value)
            increment_version(p)
