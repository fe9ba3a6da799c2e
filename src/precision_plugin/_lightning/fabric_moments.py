"""Carries the float32 optimizer state of half weights through a Fabric checkpoint.

Fabric shows the plugin an optimizer only when it steps, and by then torch has rounded the loaded
state to the weights' dtype. So the plugin's own state names the moments too. They are the same
tensors as the optimizer's, so the file does not grow.
"""

import warnings
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin._core.step.optimizers import local_optimizer
from precision_plugin._kernels.formats import HALF
from precision_plugin._torch_shim import is_sharded

ByName = dict[str, dict[str, Tensor]]


def _named(roots: list[nn.Module]) -> dict[str, Tensor]:
    return {f"{index}.{name}": p for index, root in enumerate(roots) for name, p in root.named_parameters()}


class Moments:
    """Those that were loaded, until their optimizer turns up."""

    def __init__(self, saved: ByName, roots: list[nn.Module]) -> None:
        self._waiting = {name: saved[name] for name, p in _named(roots).items() if name in saved and p.dtype in HALF}

    def gather(self, optimizers: Iterable[Optimizer], roots: list[nn.Module]) -> ByName:
        moments = dict(self._waiting)
        for optimizer in optimizers:
            for name, p in _named(roots).items():
                state = local_optimizer(optimizer).state.get(p, {})
                if own := {key: value for key, value in state.items() if isinstance(value, Tensor) and key != "step"}:
                    moments[name] = {} if is_sharded(p) else own
        return moments

    def restore(self, optimizer: Optimizer, roots: list[nn.Module]) -> None:
        rounded = False
        for name, p in _named(roots).items():
            if p.dtype in HALF and (state := local_optimizer(optimizer).state.get(p)):
                exact = self._waiting.pop(name, {})
                state.update({key: value.to(p.device) for key, value in exact.items() if key in state})
                rounded |= any(isinstance(v, Tensor) and v.dtype in HALF and bool(v.any()) for v in state.values())
        if rounded:
            warnings.warn(
                "The optimizer's state was rounded to half precision when it was loaded. To resume exactly, put "
                'the plugin into the state, as in fabric.load(path, {"model": ..., "optimizer": ..., "amp": plugin}).',
                stacklevel=2,
            )
