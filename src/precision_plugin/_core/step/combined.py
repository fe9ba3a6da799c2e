"""The step of a `Combined`: the kernels stand in for each part that they know, and the others run their own code."""

import functools

from torch.optim import Optimizer

from precision_plugin import _torch_shim
from precision_plugin._core.grad_stats import Clip, GradStats
from precision_plugin._core.grads import Grads
from precision_plugin._core.policy import Policy
from precision_plugin._core.step import optimizers
from precision_plugin._core.step.foreign import ForeignStep, Habits
from precision_plugin._core.step.native import storage_of
from precision_plugin._core.step.undo import Undo
from precision_plugin._kernels.backend import Control
from precision_plugin._kernels.rules import Rule
from precision_plugin.optim import Combined
from precision_plugin.optim._base import native_rule
from precision_plugin.optim._update import Update


class CombinedStep:
    """It is called as a NativeStep is, but only if the step is not skipped."""

    def __init__(self, optimizer: Combined, policy: Policy, clip: Clip, direct: bool, undo: Undo) -> None:
        self.direct, self._optimizer, self._policy, self._clip, self._undo = direct, optimizer, policy, clip, undo

    def total(self) -> None:
        return None

    def accept(self, stats: GradStats, grads: Grads) -> None:
        grads.unscale_and_clip(optimizers.parameters(self._optimizer), stats, self._clip)

    def run(self) -> None:
        """Each part's `step` is called, so that its own hooks and schedulers see it."""
        for part in self._optimizer._ready_parts():
            if (rule := native_rule(part, self._policy.fuse_optimizers)) is not None:
                shown = Undo()
                self._undo.add(shown.run)
                first = _torch_shim.register_first_post_hook(part, lambda *_, shown=shown: shown.run())
                self._undo.add(first.remove)
                part.step(functools.partial(self._stand_in, part, rule, shown))  # type: ignore[arg-type]
            else:
                foreign = ForeignStep(part, Habits(), None, [], can_abort=True)
                self._undo.add(foreign.leave)
                foreign.enter()
                part.step()
                foreign.leave()

    def _stand_in(self, part: Optimizer, rule: Rule, shown: Undo) -> None:
        Update(part, rule, storage=storage_of(self._policy)).run(Control())
        optimizers.hide_groups(part, shown)
