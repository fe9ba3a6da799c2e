"""A step in which the kernels stand in for the optimizer."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._core.grad_stats import Clip, GradStats, unless
from precision_plugin._core.grads import Grads, rescale, with_grads
from precision_plugin._core.policy import Policy
from precision_plugin._core.step import optimizers
from precision_plugin._kernels.backend import Control
from precision_plugin._kernels.choice import backend_for
from precision_plugin._kernels.rules import Rule
from precision_plugin.optim._update import Storage, Update


def storage_of(policy: Policy) -> Storage:
    return Storage(policy.state_bits, policy.stochastic_rounding)


class NativeStep:
    """Call `total`, `accept` and `run`, in that order.

    With `keep_grads`, user code may read `.grad` afterwards. With `hooked`, it may do so first.
    With `direct`, no user code runs between the three calls, so one check of the tensors serves both passes.
    """

    def __init__(
        self, optimizer: Optimizer, rule: Rule, policy: Policy, clip: Clip, keep_grads: bool, hooked: bool, direct: bool
    ) -> None:
        self.direct, self._storage, float16 = direct, storage_of(policy), policy.precision == "16-true"
        self._optimizer, self._inner = optimizer, optimizers.local_optimizer(optimizer)
        self._rule, self._clip, self._keep_grads = rule, clip, keep_grads
        # Pass two cannot leave true gradients behind in float16, in ZeRO's other shares, or if the rule clips again.
        self._can_write = not (float16 or self._inner is not optimizer or rule.max_norm)
        self._unscales_first = bool(
            hooked or (keep_grads and not self._can_write) or (rule.max_norm and clip.max_value)
        )
        self._update = Update(self._inner, rule, storage=self._storage) if direct and not self._unscales_first else None

    def total(self) -> Tensor | None:
        """Pass one's total, if it can be had without checking the gradients again."""
        return None if self._update is None else self._update.total()

    def accept(self, stats: GradStats, grads: Grads) -> None:
        self._stats, device = stats, stats.measured.device
        if self._unscales_first:
            grads.unscale_and_clip(optimizers.parameters(self._optimizer), stats, self._clip)
            if self._rule.max_norm:  # it measures the gradients as they now are
                self._control = Control(found_inf=torch.as_tensor(stats.found_inf_flag, device=device))
            else:
                self._control = Control(stats.measured)
            return
        write = self._keep_grads or (self._can_write and backend_for(device, self._rule).unscales_in_place)
        self._control = Control(stats.measured, stats.unscale, *self._clip, write_grads=write)
        if write:
            grads.unscale_all_but(optimizers.parameters(self._optimizer))

    def run(self) -> None:
        control, stats = self._control, self._stats
        (self._update or Update(self._inner, self._rule, storage=self._storage)).run(control)
        if control.write_grads and control.unscale != 1.0 and (self._keep_grads or stats.on_host):
            factor = unless(stats.found_inf_flag, 1.0, control.unscale)  # a skipped pass two has written nothing
            if isinstance(factor, Tensor) or factor != 1.0:
                rescale(with_grads(optimizers.parameters(self._optimizer)), factor)
