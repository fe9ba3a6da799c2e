"""A step in which the kernels stand in for the optimizer."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin import _torch_shim
from precision_plugin._core.judge import Clip, Judge, Verdict
from precision_plugin._core.step import optimizers
from precision_plugin._kernels.backend import Control
from precision_plugin._kernels.choice import backend_for
from precision_plugin._kernels.rules import Rule
from precision_plugin.optim._update import Update


def unwatched(optimizer: Optimizer) -> bool:
    """Whether no profiler or wrapper would miss the call of `step`, which costs more than a small update."""
    link: object = optimizer.step
    while link is not None:
        if not getattr(link, "__globals__", {}).get("__name__", "").startswith(optimizers.KNOWN_MODULES):
            return False
        link = getattr(link, "__wrapped__", None)
    return not _torch_shim.profiling()


class NativeStep:
    """Call `total`, `accept` and `run`, in that order.

    With `keep_grads`, user code may read `.grad` afterwards. With `hooked`, it may do so first.
    With `direct`, no user code runs between the three calls, so one check of the tensors serves both passes.
    """

    def __init__(
        self, optimizer: Optimizer, rule: Rule, clip: Clip, keep_grads: bool, float16: bool, hooked: bool, direct: bool
    ) -> None:
        self.direct = direct
        self._optimizer, self._host = optimizer, optimizers.local_optimizer(optimizer)
        self._rule, self._clip, self._keep_grads = rule, clip, keep_grads
        # Pass two cannot leave true gradients behind in float16, in ZeRO's other shares, or if the rule clips again.
        self._can_write = not (float16 or self._host is not optimizer or rule.max_norm)
        self._unfolds = bool(hooked or (keep_grads and not self._can_write) or (rule.max_norm and clip.max_value))
        self._update = Update(self._host, rule) if direct and not self._unfolds else None

    def total(self) -> Tensor | None:
        """Pass one's total, if it can be had without checking the gradients again."""
        return None if self._update is None else self._update.total()

    def accept(self, verdict: Verdict, judge: Judge) -> None:
        device = verdict.measured.device
        if self._unfolds:
            judge.make_true(optimizers.parameters(self._optimizer), verdict, self._clip)
            if self._rule.max_norm:  # it measures the gradients as they now are
                self._control = Control(found_inf=torch.as_tensor(verdict.skipped_without_waiting(), device=device))
            else:
                self._control = Control(verdict.measured)
            return
        write = self._keep_grads or (self._can_write and backend_for(device, self._rule).unscales_in_place)
        self._control = Control(verdict.measured, verdict.unscale, *self._clip, write_grads=write)
        if write:
            judge.unscale_all_but(optimizers.parameters(self._optimizer))

    def run(self) -> None:
        (self._update or Update(self._host, self._rule)).run(self._control)
