"""Keeps a bad batch out of the running statistics of normalisation layers."""

import math
from collections.abc import Callable

from torch import Tensor, nn

from precision_plugin import _kernels
from precision_plugin._kernels.backend import LARGEST
from precision_plugin._shims.modules import own_buffers
from precision_plugin._undo import Undo, is_whole


def keep(undo: Undo, modules: list[nn.Module], found_inf: Callable[[], Tensor | bool]) -> None:
    """Before a batch. They go back if it has overflowed, or if one of them is no longer finite."""
    tracking = [module for module in modules if vars(module).get("track_running_stats") and module.training]
    buffers = [buffer for module in tracking for buffer in own_buffers(module) if is_whole(buffer)]

    def go_back() -> Tensor | bool:
        is_lost = _kernels.measure([buffer for buffer in buffers if buffer.is_floating_point()])[0, LARGEST] == math.inf
        return is_lost | (flag.to(is_lost.device) if isinstance(flag := found_inf(), Tensor) else flag)

    if buffers:
        undo.keep_buffers(buffers, go_back)
