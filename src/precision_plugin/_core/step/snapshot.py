"""A copy of an optimizer's condition, to go back to if its step meets an overflow half way."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._core.step import optimizers
from precision_plugin._kernels.half_weight import true_copy, write
from precision_plugin._torch_shim import local


def _copy(tensor: Tensor, device: torch.device | None) -> Tensor:
    """Of this rank's share, on `device` or else on its own."""
    shard: Tensor = local(tensor)
    return shard.detach().to(device or shard.device, copy=True)


def _value(p: Tensor, device: torch.device | None) -> Tensor:
    return true_copy(local(p), device)


class Snapshot:
    """Always of its attributes, such as counters, and with `tensors` also of its weights and state."""

    def __init__(self, optimizer: Optimizer, tensors: bool, device: torch.device | None) -> None:
        self._device = device
        self._weights = [(p, _value(p, device)) for p in optimizers.parameters(optimizer) if tensors]
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []
        seen = {id(p) for p, _ in self._weights}
        pending: list[Any] = [vars(member) for member in optimizers.family(optimizer)]
        for item in pending:
            if id(item) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, dict):
                self._containers.append((item, dict(item)))
                # torch's tables of hooks are no part of it.
                pending += [value for key, value in item.items() if not _is_hook_table(key)]
            elif isinstance(item, list):  # its tensors are not copied: LBFGS only appends to its large history
                self._containers.append((item, list(item)))
                pending += [value for value in item if not isinstance(value, Tensor)]
            elif isinstance(item, Tensor) and tensors and not item.requires_grad:
                self._tensors.append((item, _copy(item, device)))

    def tensors_changed(self) -> bool:
        weights = (torch.equal(_value(p, self._device), then) for p, then in self._weights)
        state = (now.is_sparse or torch.equal(local(now).to(then.device), then) for now, then in self._tensors)
        return not (all(weights) and all(state))

    @torch.no_grad()
    def restore(self) -> None:
        """In place, since wrappers share their inner optimizer's containers."""
        for p, value in self._weights:
            write(local(p), value)
        for tensor, value in self._tensors:
            if local(tensor).shape == value.shape:
                local(tensor).copy_(value)
        for container, content in self._containers:
            if isinstance(container, list):
                container[:] = content
                continue
            container.update(content)
            for key in [key for key in container if key not in content]:
                del container[key]


def _is_hook_table(key: object) -> bool:
    return isinstance(key, str) and key.startswith("_optimizer_")
