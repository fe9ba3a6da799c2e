"""Rounds a module's weights to half precision, and keeps its `state_dict` unrounded."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from precision_plugin._core.grads import widen
from precision_plugin._kernels.formats import (
    HALF,
    blank_master,
    fitted_master,
    master_of,
    set_master,
    split,
    unrounded,
)
from precision_plugin._torch_shim import own_parameters

_destination: ContextVar[torch.device | None] = ContextVar("destination", default=None)  # None: the weight's device


def _assign(p: Tensor, value: Tensor) -> None:
    """Give the parameter another dtype. DDP must be set up afterwards, as this replaces its accumulator."""
    grad, p.grad = p.grad, None
    p.data = value
    if p.grad_dtype is not p.dtype or grad is not None:
        p.grad_dtype = None  # once set, it no longer follows the dtype, and torch cannot unset it
    p.grad = grad


def round_weight(p: Tensor, dtype: torch.dtype, with_master: bool) -> None:
    value = p.detach()
    weight = value.to(dtype)
    if with_master and value.dtype is not dtype:
        master = blank_master(weight)
        split(value.float(), weight, master)
        set_master(p, master)
    _assign(p, weight)


def restore_weight(p: Tensor, dtype: torch.dtype) -> None:
    """Undo `round_weight`. A weight that has been trained with a master keeps all of its bits."""
    if p.dtype in HALF:
        _assign(p, unrounded(p).to(torch.float32 if dtype in HALF and master_of(p) is not None else dtype))
        p.grad = None if p.grad is None else p.grad.to(p.dtype)
    set_master(p, None)


def give_masters(params: list[Tensor]) -> None:
    """For weights that came in half precision, and so had nothing to keep until now."""
    for p in params:
        if p.dtype in HALF and master_of(p) is None:
            set_master(p, blank_master(p))


def exposed_master(p: Tensor) -> Tensor:
    """The parameter's unrounded value, sharing its float32 gradient. The value is for reading."""
    widen(p)
    master = fitted_master(p)
    value = master.detach() if master is not None and master.is_floating_point() else unrounded(p)
    value.requires_grad_(p.requires_grad).grad = p.grad
    return value


@contextmanager
def saved_to_host() -> Iterator[None]:
    """In here a `state_dict` makes its float32 copies on the CPU, one by one, and takes none of a GPU's memory."""
    token = _destination.set(torch.device("cpu"))
    try:
        yield
    finally:
        _destination.reset(token)


def _half_parameters(module: nn.Module) -> list[tuple[str, nn.Parameter]]:
    return [(n, p) for n, p in module.named_parameters(recurse=False, remove_duplicate=False) if p.dtype in HALF]


def _save(module: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    for name, p in _half_parameters(module):
        if state_dict.get(prefix + name, p) is not p:  # keep_vars=True asks for the parameter itself
            state_dict[prefix + name] = unrounded(p, _destination.get())


def _load(module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    """Fill the master, and let torch load the matching rounded weight. The caller's dict is a copy."""
    for name, p in _half_parameters(module):
        value = state_dict.get(prefix + name)
        if isinstance(value, Tensor) and value.shape == p.shape and not metadata.get("assign_to_params_buffers"):
            if master_of(p) is None and module.__dict__["_amp_masters"].wanted:
                set_master(p, blank_master(p))
            state_dict[prefix + name] = weight = torch.empty_like(p, requires_grad=False)
            split(value.detach().to(p.device, torch.float32), weight, fitted_master(p))


class _Masters:
    """Takes the masters along in a deep copy, which drops the attributes of parameters."""

    def __init__(self, params: list[nn.Parameter], wanted: bool) -> None:
        self.params, self.wanted = params, wanted

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Masters":
        copies = copy.deepcopy(self.params, memo)
        for p, twin in zip(self.params, copies, strict=True):
            set_master(twin, copy.deepcopy(master_of(p), memo))
        return _Masters(copies, self.wanted)


def install(module: nn.Module, with_masters: bool) -> list[RemovableHandle]:
    module.__dict__["_amp_masters"] = _Masters(own_parameters(module), with_masters)
    return [module.register_state_dict_post_hook(_save), module.register_load_state_dict_pre_hook(_load)]


def uninstall(module: nn.Module) -> None:
    module.__dict__.pop("_amp_masters", None)
