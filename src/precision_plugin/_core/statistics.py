"""Keeps a bad batch out of the running statistics of normalisation layers."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from precision_plugin._torch_shim import copy_all


def _flat(buffers: list[Tensor]) -> Tensor:
    return torch.cat([buffer.view(-1) for buffer in buffers])


class Statistics:
    """The running statistics as they were before a batch."""

    def __init__(self, modules: list[nn.Module]) -> None:
        groups = defaultdict(list)
        for module in modules:
            if module.training and vars(module).get("track_running_stats"):
                for buffer in module.buffers(recurse=False):
                    if type(buffer) is Tensor:
                        groups[buffer.device, buffer.dtype].append(buffer.data)
        self._saved = [(buffers, _flat(buffers)) for buffers in groups.values()]

    def __bool__(self) -> bool:
        return bool(self._saved)

    def restore_if(self, bad: Tensor | bool) -> None:
        """Go back if `bad`, or if a statistic is no longer finite. On a GPU the choice is made there."""
        now = [_flat(buffers) for buffers, _ in self._saved]
        for flat in now:
            if flat.is_floating_point():
                spoilt = ~flat.isfinite().all() if flat.is_cuda else not math.isfinite(flat.abs().max())
                bad = spoilt | (bad.to(flat.device) if isinstance(bad, Tensor) else bad)
        if bad is False:
            return
        for (buffers, before), flat in zip(self._saved, now, strict=True):
            chosen = torch.where(bad.to(flat.device), before, flat) if isinstance(bad, Tensor) else before
            copy_all([buffer.view(-1) for buffer in buffers], chosen.split([b.numel() for b in buffers]))
