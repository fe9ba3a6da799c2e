"""Keeps track of the loss scale that `.grad` carries.

All gradients carry one scale. Before a backward they are brought to that backward's scale, so that autograd and DDP add
values of the same scale. Before user code runs they are unscaled. Both are exact for powers of two, and shared
parameters and several losses need nothing more.

There is one exception, which saves memory. The float16 gradient of a half weight would have to become float32 to be
unscaled. So its unscale is left pending until user code asks the weight for its `.grad`, which most programs never do.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin import _kernels
from precision_plugin._compat import scope
from precision_plugin._core.add_ons import Weights
from precision_plugin._core.grads import fill, rescale, union, unscaled_afterwards, values, with_grads
from precision_plugin._core.history import History
from precision_plugin._core.overflows import Overflows
from precision_plugin._core.ranks import Ranks
from precision_plugin._core.scales import LossId
from precision_plugin._core.stats import Clip, Flag, GradStats, unless
from precision_plugin._core.zeroed import ZeroedGrads
from precision_plugin._kernels.backend import LARGEST, Control, Plan
from precision_plugin._policy import Policy
from precision_plugin._shims.tensors import on_stored, unobserved, version
from precision_plugin._store import widen_grad
from precision_plugin.optim._stepping import parameters

Finish = Callable[[list[Tensor]], object]  # unscales the gradients of these parameters, and after a step clips them
_SAFE_IN_FLOAT16 = 2.0**-8  # gradients of this typical size leave room below them before float16 underflows


class PendingUnscale(NamedTuple):
    params: list[Tensor]  # the parameters whose float16 gradients are still scaled
    finish: Finish
    # The gradients' scale, and all parameters that carried it. Those that have been unscaled can be brought back to
    # that scale for the next backward or step. This is None once a step has used the gradients.
    resumable: tuple[float, list[Tensor]] | None


def _stamps(params: list[Any]) -> dict[int, tuple[int, int]]:
    return {id(p): (id(p.grad), version(p.grad)) for p in params}


class Gradients:
    def __init__(self, policy: Policy, ranks: Ranks, weights: Weights, history: History) -> None:
        self.ranks, self.history, self.overflows = ranks, history, Overflows()
        self.zeroed = ZeroedGrads()
        self.carried = 1.0  # the scale that the gradients carry now
        self.stepped = False  # true if an optimizer has stepped since the last backward
        self._carriers: list[Tensor] = []  # the tensors whose gradients may carry that scale, while it is not 1
        self._policy, self._weights = policy, weights
        # The adaptive schedule needs the largest gradient of each single backward.
        self._peaks = policy.loss_scale == "adaptive"
        self._unsynced = False  # DDP has yet to average some of what has accumulated
        self._held_back_scale = 1.0  # the scale of the gradients that FSDP2 has yet to sum over the ranks
        self._pending: PendingUnscale | None = None
        self._before_clip: tuple[set[int], GradStats] | None = None
        self._lock = threading.RLock()  # any thread may read a gradient

    # A backward.

    @contextmanager
    def backward(
        self,
        params: list[Tensor],
        others: list[Tensor],
        held_back: Callable[[], list[Tensor]],
        loss_id: LossId,
        scale: float,
        unscale: bool,
        guarded: Sequence[Optimizer],
    ) -> Iterator[dict[int, Tensor]]:
        """Surround a backward that may reach `params`. Yield the earlier sums that are set aside while it runs.

        `CoreEngine.backward` describes `unscale` and `guarded`. The gradients of the `others` are unscaled before and
        after the backward. `held_back` returns the gradients that FSDP2 has yet to sum over the ranks.

        With `unscale` and a dynamic scale, the host reads whether this backward has overflowed. Earlier overflows must
        not count, so those gradients are zeroed during the backward and filled with NaN afterwards. With a fixed scale,
        the host waits for the device like this only if there has been an overflow.
        """
        batch, overflows = self.history.batch, self.overflows
        on_host = unscale and (self._policy.moving_scale or self.history.streak > 0 or overflows.is_certain())
        if overflows.flags is not None and overflows.has_suspects():
            overflows.begin_backward(params)
        hidden = self._bring_to(scale, params, held_back(), on_host) if on_host or self._policy.is_scaled else []
        self.zeroed.before_backward()
        may_sync, will_sync = self.ranks.syncs() if self.ranks.wrappers else (False, True)
        stamps, unreached, found_inf, steps_before = {}, list[Tensor](), False, len(batch.steps)
        try:
            summing = self._weights.summing(params, may_sync, self._unsynced, self.stepped)
            with summing as (set_aside, unreached), unscaled_afterwards(others, scale) if others else nullcontext():
                stamps = _stamps(with_grads(params)) if self._peaks else {}
                yield set_aside
        finally:
            self.carried, self._carriers = scale, params if scale != 1.0 else []
            self._unsynced, self.stepped, self._before_clip = not will_sync, False, None
            self._weights.backwards += 1
            if on_host:
                found_inf = self._judge(params, loss_id, stamps | _stamps(unreached))
                fill(hidden, math.nan)
                # Hooks have stepped optimizers during this backward, and may have freed the gradients since.
                for _, stats in batch.steps[steps_before:]:
                    self.note_largest(loss_id, math.inf if stats.found_inf and not stats.spike else stats.largest)
                if waiting := held_back():
                    self.note_largest(loss_id, _kernels.measure(waiting)[0, LARGEST].item() / scale)
            elif unscale:
                found_inf = overflows.note(held := with_grads(params), self._unscale(held))  # type: ignore[assignment]
                overflows.note_in_batch(found_inf)
            else:
                batch.left_scaled = loss_id
            # With several ranks this overflow cannot skip the batch, since the other ranks would not hear of it.
            if others and self.ranks.size == 1:
                overflows.note_skips_batch(rescale(others, 1.0)[0, LARGEST] == math.inf)
        if guarded and found_inf and any(map(self.found_inf, guarded)):
            overflows.skipped_optimizers.update(guarded)

    def _bring_to(self, scale: float, params: list[Tensor], held_back: list[Tensor], on_host: bool) -> list[Tensor]:
        """Bring the existing gradients to `scale`.

        With `on_host`, also zero the gradients that have overflowed, and return their parameters.
        """
        held, overflowed = with_grads(params) if on_host or scale != self.carried else [], []
        if held:
            sums = rescale(held, scale / self.carried)
        if held and on_host:
            self.overflows.note(held, sums := sums.cpu())
            overflowed = [p for p, row in zip(held, sums.tolist()[1:], strict=True) if row[LARGEST] == math.inf]
            fill(overflowed, 0.0)
        if held_back and scale != self._held_back_scale:
            _kernels.measure(held_back, scale / self._held_back_scale)
        self.carried, self._carriers, self._held_back_scale = 1.0, [], scale
        return overflowed

    def _judge(self, params: list[Tensor], loss_id: LossId, untouched: dict[int, tuple[int, int]]) -> bool:
        """Unscale the gradients, record the largest of this backward alone, and return whether it has overflowed."""
        held = with_grads(params)
        now = _stamps(held) if self._peaks else {}
        rows = [row for row, p in enumerate(held, 1) if untouched.get(id(p)) != now[id(p)]] if self._peaks else [0]
        self.overflows.note(held, sums := self._unscale(held).cpu())
        self.note_largest(loss_id, largest := max(sums[rows, LARGEST].tolist(), default=0.0))
        return bool(largest == math.inf)

    def note_largest(self, loss_id: LossId, largest: float) -> None:
        """Record the largest unscaled gradient of one backward, which the host has measured."""
        known = self.history.batch.largest
        known[loss_id] = max(largest, known.get(loss_id, 0.0))
        self.overflows.note_in_batch(largest == math.inf)

    # Handing the gradients to user code, and taking them back.

    def unscale(self, params: list[Tensor]) -> None:
        """Unscale all gradients, and record their overflows before user code can hide them.

        That covers the tensors which carry the scale, and also `params`, whose gradients user code may see too.
        """
        self.reclaim(params)
        held = with_grads(union(self._carriers, params))
        overflows = self.overflows
        is_new = overflows.note(held, sums := self._unscale(held))
        if self.history.batch.left_scaled is not None:
            overflows.note_skips_batch(overflows.any_among(held, sums.device) if overflows.has_suspects() else is_new)

    @on_stored
    def _unscale(self, held: list[Tensor], scale: float | None = None) -> Tensor:
        for p in held if self._policy.master_weights or self._policy.loss_scale is not None else ():
            if p.dtype is torch.float16:
                widen_grad(p)
        sums = rescale(held, 1.0 / (scale or self.carried), self._peaks)
        self.carried, self._carriers = 1.0, []
        return sums

    def unscale_all_but(self, params: list[Tensor]) -> None:
        """Unscale every gradient except those of `params`, which the caller unscales itself."""
        if self.carried != 1.0:
            known = set(map(id, params))
            rescale(with_grads([p for p in self._carriers if id(p) not in known]), 1.0 / self.carried)
            self.carried, self._carriers = 1.0, []

    def leave(self, params: list[Tensor]) -> None:
        """Hand the gradients to user code, by unscaling them or by leaving that pending.

        A step or another backward may follow, and can take up a pending unscale. An overflow is recorded for its
        parameters alone, so that user code can discard a bad batch with `zero_grad` and go on.
        """
        if (scale := self.carried) == 1.0:
            self.overflows.note(held := with_grads(params), rescale(held, 1.0))
            return

        def finish(some: list[Tensor]) -> None:
            self.overflows.note(some, self._unscale(some, scale))

        everyone = union(self._carriers, params)
        self._finish_or_put_off(everyone, finish, (scale, everyone))

    def leave_after_step(self, params: list[Tensor], stats: GradStats, clip: Clip) -> None:
        """Unscale and clip the gradients, or leave that pending, after a step that has not written them back."""
        self.unscale_all_but(params)
        self._finish_or_put_off(params, lambda some: self.unscale_and_clip(some, stats, clip), None)

    def _finish_or_put_off(self, params: list[Tensor], finish: Finish, resumable: Any) -> None:
        with self._lock:
            held, self.carried, self._carriers = with_grads(params), 1.0, []
            later = self._weights.with_float16_grads(held)
            put_off = set(map(id, later))
            if now := [p for p in held if id(p) not in put_off]:
                finish(now)
            if later:
                self._pending = PendingUnscale(later, finish, resumable)
                self._weights.before_grad_is_read = self.finish_pending

    def _take_pending(self) -> PendingUnscale | None:
        pending, self._pending, self._weights.before_grad_is_read = self._pending, None, None
        return pending

    def finish_pending(self) -> None:
        with self._lock, unobserved():
            if self._pending is not None:
                try:
                    self._pending.finish(with_grads(self._pending.params))
                finally:
                    self._take_pending()

    def reclaim(self, for_step: Sequence[Tensor] = ()) -> None:
        """Take the gradients back from user code, before a backward or a step.

        If an unscale is pending and no step has used the gradients, it is cancelled, and the few gradients that were
        unscaled get the scale again. Any other pending unscale is applied. Inside a hook, the gradients of `for_step`
        are unscaled for the step.
        """
        if for_step and hasattr(hook_scope := scope.carried(), "show_for_step"):
            hook_scope.show_for_step(for_step)
        if (pending := self._pending) is None:
            return
        with self._lock:
            if pending.resumable is None or not with_grads(pending.params):
                self.finish_pending()
            elif self._take_pending() is not None:
                self.carried, self._carriers = pending.resumable[0], union(pending.resumable[1], for_step)
                scaled = set(map(id, pending.params))
                rescale(with_grads([p for p in self._carriers if id(p) not in scaled]), self.carried)

    @contextmanager
    def unscaled_at_the_end(self) -> Iterator[None]:
        """Surround the end of a run, and unscale the gradients only after the weights have been given back.

        That way float32 gradients never take memory at the same time as the half weights.
        """
        pending = self._take_pending()
        yield
        with unobserved():
            if pending is not None:
                pending.finish(with_grads(pending.params))
            self.unscale_all_but([])

    # A step.

    def measure(
        self,
        params: list[Tensor],
        skip: Flag = False,
        same_on_all_ranks: bool = False,
        plan: Plan | None = None,
        unscale: bool = False,
    ) -> GradStats:
        """Run pass one, which measures the gradients, with the same result on every rank.

        With `unscale`, the pass also unscales them. If `skip` is set, the result reports an overflow. A `plan` that
        holds all of the gradients saves a visit to each.
        """
        self.reclaim(params)
        factor = 1.0 / self.carried if unscale else 1.0
        if factor != 1.0:
            self.unscale_all_but(params)
            params = with_grads(params)
        has_suspects = self.overflows.flags is not None and self.overflows.has_suspects()
        total = None if plan is None or has_suspects or self.ranks.sharded else plan.total(factor)
        if total is None:
            total = (sums := rescale(params, factor, self._peaks))[0]
        if has_suspects and not self._policy.wraps_zero_grad:
            self.overflows.forget_zeros(params, sums)
        for flag in (skip, has_suspects and self.overflows.any_among(params, total.device)):
            if flag is not False:
                total[LARGEST].masked_fill_(torch.as_tensor(flag, device=total.device), math.inf)
        if self.ranks.sharded:
            total = self.ranks.over_shards(params, sums)
        elif self.ranks.size > 1 and not same_on_all_ranks:
            total[LARGEST] = self.ranks.largest(total[LARGEST : LARGEST + 1])[0]
        return GradStats(total, 1.0 / self.carried)

    @on_stored
    def unscale_and_clip(self, params: list[Tensor], stats: GradStats, clip: Clip) -> None:
        """Unscale and clip the gradients in place. After an overflow they are not clipped, which could hide it."""
        held = with_grads(params)
        self.unscale_all_but(held)
        factor = stats.unscale * _clipping(stats, clip.max_norm)
        if isinstance(factor, Tensor) or factor != 1.0:
            rescale(held, factor)
        if clip.max_value:
            limit = unless(stats.found_inf_flag, clip.max_value, math.inf)
            for p in held:
                own: Any = limit.to(p.device) if isinstance(limit, Tensor) else limit
                values(p).detach().clamp_(-own, own)

    def clip_by_norm(self, params: list[Tensor], max_norm: float) -> GradStats:
        """Clip by norm for a host that does so before the step.

        Scaled float16 gradients stay scaled. They also stay float16, unless the clip could make them underflow.
        """
        stats = self.measure(params, same_on_all_ranks=True)
        factor = _clipping(stats, max_norm if max_norm < math.inf else 0.0)
        if isinstance(factor, Tensor) or factor != 1.0:
            held = with_grads(params)
            rescale(held, factor, keeps_float16=self.carried != 1.0 and _fits_float16(held, max_norm * self.carried))
        if self.carried != 1.0:
            self.leave(params)
        self._before_clip = set(map(id, with_grads(params))), stats
        return stats

    def before_clip(self, params: list[Tensor]) -> GradStats | None:
        """Return what `clip_by_norm` has measured since the last backward, if it clipped exactly these gradients."""
        ids, stats = self._before_clip or (None, None)
        return stats if ids == set(map(id, with_grads(params))) else None

    def must_skip(self, optimizer: Optimizer) -> Flag:
        """Return whether the optimizer's step must be skipped, whatever its gradients hold now."""
        together = self._policy.skip_together and self.history.batch.skips and with_grads(parameters(optimizer))
        return True if optimizer in self.overflows.skipped_optimizers or together else self.overflows.skips_batch

    def found_inf(self, optimizer: Optimizer) -> bool:
        """Return whether a backward has left the optimizer a gradient that is not finite. This waits for the device."""
        params = parameters(optimizer)
        return self.measure(params).found_inf if self.ranks.sharded else bool(self.overflows.flagged(params))

    def after_step(self, optimizer: Optimizer, params: list[Tensor], stats: GradStats, may_be_alone: bool) -> None:
        """Record a step, whether it was taken or skipped.

        `may_be_alone` says that other ranks may not take this step. Such a step stays out of the history, because all
        ranks decide from the history which collectives to run.
        """
        self.stepped, self._weights.backwards, overflows = True, 0, self.overflows
        overflows.skipped_optimizers.discard(optimizer)
        self.zeroed.after_step(optimizer, params)
        if overflows.flags is not None and (overflows.is_certain() or self.history.streak):
            overflows.after_step(params)
        if self.ranks.size == 1 or not may_be_alone:
            self.history.note_step(optimizer, stats)


def _fits_float16(params: list[Tensor], norm: float) -> bool:
    """Return whether the typical value of these parameters' gradients is safe in float16, if they have this norm."""
    return norm / math.sqrt(sum([p.numel() for p in params]) or 1) > _SAFE_IN_FLOAT16


def _clipping(stats: GradStats, max_norm: float) -> Tensor | float:
    """Return the factor that clips the gradients to `max_norm`. It is 1 if that is 0, or after an overflow."""
    if not max_norm:
        return 1.0
    return unless(stats.found_inf_flag, Control(stats.measured, stats.unscale, max_norm).clipping(), 1.0)
