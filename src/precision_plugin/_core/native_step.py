"""A step in which the kernels stand in for the optimizer."""

from torch import Tensor
from torch.optim import Optimizer

from precision_plugin import _torch_shim
from precision_plugin._core import optimizers
from precision_plugin._core.judge import Clip, Judge, Verdict
from precision_plugin._kernels.interface import Control, Rule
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
        # Unfold where the kernel cannot leave true gradients behind (float16 ones, ZeRO's other
        # shares), where hooks may read them first, and where LAMB would clip a second time.
        self._unfolds = bool(
            hooked
            or (keep_grads and (float16 or self._host is not optimizer))
            or (rule is Rule.LAMB and (keep_grads or clip.max_value))
        )
        self._update = Update(self._host, rule) if direct and not self._unfolds else None

    def total(self) -> Tensor | None:
        """Pass one's total, if it can be had without checking the gradients again."""
        return None if self._update is None else self._update.total()

    def accept(self, verdict: Verdict, judge: Judge) -> None:
        if self._unfolds:
            judge.make_true(optimizers.parameters(self._optimizer), verdict, self._clip)
            self._control = Control(None if self._rule is Rule.LAMB and not verdict.skipped else verdict.measured)
            return
        self._control = Control(verdict.measured, verdict.unscale, *self._clip, write_grads=self._keep_grads)
        if self._keep_grads:
            judge.unscale_all_but(optimizers.parameters(self._optimizer))

    def run(self) -> None:
        (self._update or Update(self._host, self._rule)).run(self._control)
