"""Keeps a bad batch out of the running statistics of normalisation layers."""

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

    def restore_if(self, bad: Tensor) -> None:
        """Go back if `bad`, or if a statistic is no longer finite. The choice is made on the device."""
        now = [_flat(buffers) for buffers, _ in self._saved]
        for flat in now:
            bad = bad.to(flat.device, non_blocking=flat.is_cuda) | ~flat.isfinite().all()
        if bad.is_cpu and not bad:
            return
        for (buffers, before), flat in zip(self._saved, now, strict=True):
            chosen = torch.where(bad.to(flat.device), before, flat).split([b.numel() for b in buffers])
            copy_all([buffer.view(-1) for buffer in buffers], chosen)
