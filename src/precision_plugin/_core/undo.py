"""Restores state that was changed for a while: after a step, a trial, a skipped batch or a failed set-up."""

import random
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from precision_plugin._kernels import layouts
from precision_plugin._shims.tensors import flattened, is_sharded, local, unpack_into, versions_kept
from precision_plugin._store import unrounded_copy, write


def is_whole(tensor: Tensor) -> bool:
    """Return whether this rank has all of the tensor's values, which is not so for a lazy or a sharded tensor."""
    return type(tensor) is Tensor or not (torch.nn.parameter.is_lazy(tensor) or is_sharded(tensor))


class Undo(ExitStack):
    """A stack of changes to undo. `close` undoes them all, the latest first, and `pop_all` lets them stand."""

    def set(self, owner: object, name: str, value: object) -> None:
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def keep_contents(self, container: dict[Any, Any] | list[Any]) -> None:
        """Save a container's contents. They are restored into the same object, since other code may share it."""
        if isinstance(container, list):
            self.callback(container.extend, list(container))
        else:
            self.callback(container.update, dict(dict.items(container)))
        self.callback(container.clear)

    def keep_value(self, tensor: Tensor, device: torch.device | None) -> Tensor:
        """Save the values of a weight or of an optimizer's state tensor. If it is sharded, save this rank's shard.

        Return the copy, which is on `device`, or on the tensor's own device if `device` is None.
        """
        copy = unrounded_copy(local(tensor), device)
        self.callback(lambda: write(local(tensor), copy) if local(tensor).shape == copy.shape else None)
        return copy

    def keep_buffers(self, buffers: list[Tensor], go_back: Callable[[], Tensor | bool] = lambda: True) -> None:
        """Save many small tensors at once, in one flat copy for each device and dtype.

        `close` restores the tensors only if `go_back` then returns true. If `go_back` returns a flag on a device, the
        choice is made on that device, and the host does not wait.
        """
        groups = defaultdict(list)
        for buffer in filter(is_whole, buffers):
            if not buffer.is_inference() and layouts.is_dense(buffer):
                groups[buffer.device, buffer.dtype].append(buffer)
        with torch.no_grad():
            saved = [(group, flattened(group)) for group in groups.values()]
        self.callback(lambda: put_back(saved, bool(saved) and go_back()))

    def keep_random_state(self, device: torch.device) -> None:
        self.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            self.callback(numpy.random.set_state, numpy.random.get_state())
        self.callback(torch.set_rng_state, torch.get_rng_state())
        if hasattr(module := torch.get_device_module(device), "get_rng_state"):
            self.callback(module.set_rng_state, module.get_rng_state(device), device)


@torch.no_grad()
def put_back(saved: list[tuple[list[Tensor], Tensor]], flag: Tensor | bool) -> None:
    """Restore each list of tensors from its flat copy, if the flag is set."""
    for buffers, before in saved:
        if isinstance(flag, Tensor) and not flag.is_cpu:
            before = torch.where(flag.to(before.device), before, flattened(buffers))
        elif not flag:
            return
        with versions_kept(buffers):  # a graph whose backward has yet to run may have saved these tensors
            unpack_into(buffers, before)
