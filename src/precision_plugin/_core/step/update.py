"""The work that every step does once it has its gradients: measure them, decide, and record the outcome."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin import _store as store
from precision_plugin._core.add_ons import Spikes, Weights
from precision_plugin._core.gradients import Gradients
from precision_plugin._core.grads import has_float16_grad
from precision_plugin._core.stats import Clip, GradStats
from precision_plugin._core.step.calls import StepCall
from precision_plugin._kernels.backend import Control
from precision_plugin._shims.autograd import in_backward
from precision_plugin.optim._stepping import Update, parameters


class Updates:
    def __init__(
        self, weights: Weights, gradients: Gradients, spikes: Spikes | None, on_step: Callable[[], object] | None
    ) -> None:
        self.weights, self.gradients, self.spikes, self._on_step = weights, gradients, spikes, on_step
        self.last: weakref.WeakKeyDictionary[Optimizer, GradStats] = weakref.WeakKeyDictionary()

    def decide(self, call: StepCall) -> Update | None:
        """Measure the gradients, and put into `call.control` what the optimizer's parts are to do.

        Return the kernels' plan for the update if pass one has already made it, so that pass two can reuse it. If only
        the kernels see the gradients, they clip and skip by themselves, and the host need not wait for the device.
        """
        gradients, own_rule = self.gradients, call.rules.get(call.optimizer)
        gradients.reclaim(call.params)
        to_round = self.weights.settle_masters(call.params)
        # An update rule that clips by itself can share the host's clip only if one norm serves both clips.
        can_clip = not call.has_rule_that_clips or (own_rule and not call.clip.max_value)
        fuses = call.only_kernels_see_grads and can_clip
        update = call.plan(call.optimizer, self.weights) if fuses and own_rule and not to_round else None
        # The kernels cannot write the clipped gradients back if they see only this rank's share of the parameters, or
        # if the update rule clips a second time.
        is_whole = sum([len(group["params"]) for part in call.rules for group in part.param_groups]) == len(call.params)
        can_write = bool(fuses) and is_whole and not call.has_rule_that_clips
        # Pass two writes the clipped gradients anyway, and can unscale them in the same write. But a skipped pass two
        # writes nothing, so the host must know of a skip, which it does without a wait only on the CPU.
        writes_anyway = can_write and gradients.carried != 1.0 and call.clip != Clip()
        stats = self.measure(call, update, keeps_scale=writes_anyway and _is_on_cpu(call, update))
        if to_round and not stats.found_inf_flag:
            store.drop_masters(to_round)
        if (stats.on_host or not call.only_kernels_see_grads) and stats.found_inf:
            call.control = None
        elif fuses:
            # Scaled float16 gradients are not written back either, since their unscaled values may not fit float16.
            writes = can_write and (stats.unscale == 1.0 or not _has_float16_grad(call, update))
            call.control = Control(stats.measured, stats.unscale, *call.clip, write_grads=writes)
            call.leaves_grads_unclipped = not writes and call.clip != Clip()
        else:
            gradients.unscale_and_clip(call.params, stats, call.clip)
            call.control = Control(found_inf=None if stats.on_host else torch.as_tensor(stats.found_inf_flag))
        return update

    def measure(self, call: StepCall, update: Update | None = None, keeps_scale: bool = False) -> GradStats:
        """Run pass one, which measures the gradients. It unscales them too, unless `keeps_scale` or any is float16."""
        gradients, is_unmanaged = self.gradients, call.record.is_unmanaged
        same, skip = call.options.same_grads or is_unmanaged, gradients.must_skip(call.optimizer)
        unscale = gradients.carried != 1.0 and not (keeps_scale or _has_float16_grad(call, update))
        stats = gradients.measure(call.params, skip, same, update.only_plan if update else None, unscale)
        if self.spikes is not None and not is_unmanaged and not stats.found_inf:
            checked = self.spikes.checked(call.optimizer, gradients.before_clip(call.params) or stats, same)
            stats = stats if checked.spike is None else GradStats(checked.measured, stats.unscale, checked.spike)
        call.stats = stats
        return stats

    def conclude(self, call: StepCall, stats: GradStats) -> None:
        """Record the outcome of a step that was taken or skipped, and hand the gradients back to user code."""
        # Loading a sharded checkpoint takes a step with no backward and a learning rate of zero. That step is not
        # counted.
        if self.weights.stochastic and (self.weights.backwards or _has_a_rate(call.optimizer)):
            self.weights.steps += 1
        self.last[call.optimizer] = stats
        self.gradients.after_step(call.optimizer, call.params, stats, call.record.is_unmanaged)
        if self.gradients.carried != 1.0 and call.control is not None and call.control.write_grads:
            self.gradients.unscale_all_but(call.params)
        elif call.leaves_grads_unclipped or self.gradients.carried != 1.0:
            self.gradients.leave_after_step(call.params, stats, call.clip)
        if self._on_step is not None and not (call.record.is_unmanaged or in_backward()):
            self._on_step()

    def skip_together(self, optimizers: Sequence[Optimizer]) -> None:
        """Make all of these optimizers skip their next step if any of them would skip it."""
        found = {one: self.gradients.measure(parameters(one), self.gradients.must_skip(one)) for one in optimizers}
        spiked = [one for one, stats in found.items() if self.spikes and self.spikes.would_skip(one, stats)]
        if spiked or any([stats.found_inf for stats in found.values()]):
            # An optimizer with a spike is left out, because its own step records the spike and skips.
            self.gradients.overflows.skipped_optimizers.update(one for one in found if one not in spiked)


def _is_on_cpu(call: StepCall, update: Update | None) -> bool:
    return update.only_plan.device.type == "cpu" if update and update.only_plan else all(p.is_cpu for p in call.params)


def _has_float16_grad(call: StepCall, update: Update | None) -> bool:
    return update.only_plan.has_float16_grad if update and update.only_plan else has_float16_grad(call.params)


def _has_a_rate(optimizer: Optimizer) -> bool:
    return any(isinstance(group["lr"], Tensor) or group["lr"] != 0 for group in optimizer.param_groups)
