"""Moves step counts to the CPU, where torch expects them. The back ends keep them on the parameter's device."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin.optim._coded_state import CodedState


def _to_host(states: list[Any]) -> None:
    """Move the step counts in these parameter states to the CPU, synchronizing only once with each device."""
    counted = [own for own in states if isinstance(own, dict) and isinstance(own.get("step"), Tensor)]
    for device in {own["step"].device for own in counted} - {torch.device("cpu"), torch.device("meta")}:
        here = [own for own in counted if own["step"].device == device]
        for own, count in zip(here, torch.stack([own["step"].reshape(()) for own in here]).cpu(), strict=True):
            own["step"] = count.clone()


def _copy(own: Any) -> Any:
    return own.saved() if isinstance(own, CodedState) else own.copy() if isinstance(own, dict) else own


def save_counts_on_host(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """A `state_dict` hook. It copies each parameter's state first, since torch returns the optimizer's own dicts."""
    saved["state"] = {key: _copy(own) for key, own in saved["state"].items()}
    _to_host(list(saved["state"].values()))


def give_counts_back(optimizer: Optimizer) -> None:
    """Move the step counts back to the CPU when a run ends. Lightning then moves all other state there."""
    groups = [group for group in optimizer.param_groups if not group.get("fused") and not group.get("capturable")]
    _to_host([optimizer.state.get(p) for group in groups for p in group["params"]])
