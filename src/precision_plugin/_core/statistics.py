"""Keeps a bad batch out of the running statistics of normalisation layers."""

import math
from collections import defaultdict
from itertools import compress, repeat

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from precision_plugin import _kernels
from precision_plugin._kernels.interface import LARGEST, is_sharded
from precision_plugin._torch_shim import copy_all, own_buffers


class Statistics:
    """The running statistics as they were before a batch."""

    def __init__(self, modules: list[nn.Module]) -> None:
        groups = defaultdict(list)
        for module in compress(modules, map(dict.get, map(vars, modules), repeat("track_running_stats"))):
            if module.training:
                for buffer in own_buffers(module):
                    if not is_lazy(buffer) and not is_sharded(buffer):
                        groups[buffer.device, buffer.dtype].append(buffer if buffer.ndim == 1 else buffer.view(-1))
        self._saved = [(buffers, torch.cat(buffers)) for buffers in groups.values()]

    def __bool__(self) -> bool:
        return bool(self._saved)

    def restore_if(self, bad: Tensor | bool) -> None:
        """Go back if `bad`, or if a statistic is no longer finite. On a GPU the choice is made there."""
        for buffers, before in self._saved:
            if before.is_floating_point():
                sums = _kernels.measure(buffers)
                spoilt = (sums.tolist()[0] if sums.is_cpu else sums[0])[LARGEST] == math.inf
                bad = spoilt | (bad.to(before.device) if isinstance(bad, Tensor) else bad)
        if bad is False:
            return
        for buffers, before in self._saved:
            if isinstance(bad, Tensor):
                before = torch.where(bad.to(before.device), before, torch.cat(buffers))
            # Through `.data`, since a graph that is still to be run may have saved them.
            copy_all([buffer.data for buffer in buffers], before.split([len(buffer) for buffer in buffers]))
