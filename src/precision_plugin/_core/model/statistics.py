"""Keeps a bad batch out of the running statistics of normalisation layers."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from precision_plugin import _kernels
from precision_plugin._kernels.backend import LARGEST
from precision_plugin._torch_shim import foreach, is_sharded, own_buffers, versions_kept


class _Copies:
    """Room for buffers of one dtype in one tensor. It outlasts the batch, since making its views takes long."""

    @torch.inference_mode(False)
    def __init__(self, buffers: list[Tensor]) -> None:
        sizes = [buffer.numel() for buffer in buffers]
        self.whole = buffers[0].new_empty(sum(sizes))
        self.parts = [part.view(buffer.shape) for part, buffer in zip(self.whole.split(sizes), buffers, strict=True)]


class Statistics:
    def __init__(self) -> None:
        self._saved: list[tuple[list[Tensor], _Copies, _Copies]] = []  # the buffers, as they were, and as they are
        self._rooms: dict[object, tuple[_Copies, _Copies]] = {}

    def save(self, modules: list[nn.Module]) -> None:
        """Before a batch."""
        groups = defaultdict(list)
        for module in modules:
            if vars(module).get("track_running_stats") and module.training:
                for buffer in own_buffers(module):
                    if type(buffer) is Tensor or not (is_lazy(buffer) or is_sharded(buffer)):
                        groups[buffer.device, buffer.dtype].append(buffer)
        rooms: dict[object, tuple[_Copies, _Copies]] = {}
        self._saved = []
        for kind, buffers in groups.items():
            layout = kind, tuple([buffer.shape for buffer in buffers])
            before, now = rooms[layout] = self._rooms.get(layout) or (_Copies(buffers), _Copies(buffers))
            with torch.no_grad():
                foreach.copy_(before.parts, buffers)
            self._saved.append((buffers, before, now))
        self._rooms = rooms

    def __bool__(self) -> bool:
        return bool(self._saved)

    def discard(self) -> None:
        self._saved = []

    @torch.no_grad()
    def restore_if(self, bad: Tensor | bool) -> None:
        """Go back if `bad`, or if a statistic is no longer finite. On a GPU the choice is made there."""
        saved, self._saved = self._saved, []
        for buffers, _, _ in saved:
            if buffers[0].is_floating_point():
                spoilt = _kernels.measure(buffers)[0, LARGEST] == math.inf
                bad = spoilt | (bad.to(spoilt.device) if isinstance(bad, Tensor) else bad)
        if not isinstance(bad, Tensor) or bad.is_cpu:
            bad = bool(bad)
        for buffers, before, now in saved if bad is not False else ():
            if isinstance(bad, Tensor):
                foreach.copy_(now.parts, buffers)
                torch.where(bad.to(now.whole.device), before.whole, now.whole, out=now.whole)
            with versions_kept(buffers):  # a graph that is still to be run may have saved them
                foreach.copy_(buffers, before.parts if bad is True else now.parts)
