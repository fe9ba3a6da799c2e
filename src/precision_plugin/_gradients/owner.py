"""Keeps track of what `.grad` holds.

All gradients carry one scale. Before a backward they are brought to its scale, so that autograd and DDP add like to
like; before user code looks, to 1. That is exact for powers of two, and it is all that shared parameters and mixed
losses need.

Where user code may or may not look, as between two batches, the gradients are marked instead, and made true when the
first of them is touched.
"""

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin import _kernels
from precision_plugin._gradients.accumulation import RandomSums, summed
from precision_plugin._gradients.history import History
from precision_plugin._gradients.marks import Marks, widened_later
from precision_plugin._gradients.overflows import Overflows
from precision_plugin._gradients.ranks import Ranks
from precision_plugin._gradients.running import Running, Visit
from precision_plugin._gradients.scales import LossId, Scales
from precision_plugin._gradients.stats import Clip, Flag, GradStats, unless
from precision_plugin._gradients.tensors import fill, rescale, true_afterwards, union, values, with_grads
from precision_plugin._kernels.backend import LARGEST, Control
from precision_plugin._policy import Policy
from precision_plugin._shims.backwards import carried
from precision_plugin._shims.tensors import on_stored, unobserved, version
from precision_plugin._weights.store import Store, widen_grad
from precision_plugin.optim._stepping import parameters


class Owed(NamedTuple):
    """What a step or a clip has yet to do to `.grad`, should anyone look."""

    params: list[Tensor]
    finish: Callable[[list[Tensor]], object]  # for those of them that still have their gradient
    for_step: tuple[Clip, GradStats] | None = None  # a clip that the next step may take over, and its pass one


def _stamps(params: list[Any]) -> dict[int, tuple[int, int]]:
    return {id(p): (id(p.grad), version(p.grad)) for p in params}


@on_stored
def _widened_in_place(found: list[tuple[Tensor, Any]]) -> list[tuple[Tensor, Tensor]]:
    for _, holder in found:
        if holder.grad.dtype is torch.float16:
            holder.grad_dtype, holder.grad.data = None, holder.grad.float()
    return found


class Gradients:
    def __init__(self, policy: Policy, ranks: Ranks, weights: Store) -> None:
        self.history = History(Scales(policy), ranks)
        self.carried = 1.0  # the scale
        self._carriers: list[Tensor] = []  # all that may have a gradient under it, while that is not 1
        self._policy, self._ranks, self._weights = policy, ranks, weights
        self._peaks = policy.loss_scale == "adaptive"  # that rule needs each backward's own largest value
        self._overflows = Overflows()
        self._condemned: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # their next step is skipped
        self._unsynced = False  # DDP has yet to average some of what has accumulated
        self.stepped = False  # since the last backward
        self._held_back_scale = 1.0  # of what FSDP2 has yet to sum over the ranks
        self._marks, self._lock = Marks(self.reveal), threading.RLock()
        self._owed: Owed | None = None

    @contextmanager
    def backward(
        self,
        params: list[Tensor],
        others: list[Tensor],
        held_back: Callable[[], list[Tensor]],
        loss_id: LossId,
        unscale: bool,
        guarded: Sequence[Optimizer],
    ) -> Iterator[None]:
        """Surround a backward under this loss's scale, which may reach these parameters. `Engine.backward` says more.

        The gradients of the `others` are true before and after. A backward that moves its scale is judged on the host,
        and by itself: earlier overflows are hidden meanwhile. Without a scale to move, that wait pays only where there
        has been an overflow.
        """
        batch, scale = self.history.batch, self.history.scales.get(loss_id)
        on_host = unscale and (self._policy.moving_scale or self.history.streak > 0 or self._overflows.certain)
        hidden = self._bring_to(scale, params, held_back(), on_host)
        may_sync, will_sync = self._ranks.syncs()
        stamps, unreached, found_inf, steps_before = {}, list[Tensor](), False, len(batch.steps)
        try:
            fill(hidden, 0.0)
            at_random = RandomSums(self._weights.steps, self._weights.backwards) if self._weights.stochastic else None
            sums = summed(params, may_sync, self._unsynced, self.stepped, at_random)
            with sums as (earlier, unreached), true_afterwards(others, scale):
                stamps = _stamps(with_grads(params)) if self._peaks else {}
                used = scale if self._policy.is_scaled else None
                with Running(used, self._policy.compute_dtype, params + others, earlier).entered():
                    yield
        finally:
            self.carried, self._carriers = scale, params if scale != 1.0 else []
            self._unsynced, self.stepped = not will_sync, False
            self._weights.backwards += 1
            if on_host:
                found_inf = self._judge(params, loss_id, stamps | _stamps(unreached))
                fill(hidden, math.nan)
                for _, stats in batch.steps[steps_before:]:  # hooks have stepped, and may have freed those gradients
                    batch.note_largest(loss_id, math.inf if stats.found_inf and not stats.spike else stats.largest)
                if waiting := held_back():
                    batch.note_largest(loss_id, _kernels.measure(waiting)[0, LARGEST].item() / scale)
            elif unscale:
                batch.note_found_inf(found_inf := self._unscale_and_note(params))  # type: ignore[assignment]
            else:
                batch.left_scaled = loss_id
            if others and self._ranks.size == 1:  # other ranks would not hear of it
                batch.note_unscaled(rescale(others, 1.0)[0, LARGEST] == math.inf)
        if guarded and found_inf and any(map(self.found_inf, guarded)):
            self.condemn(guarded)

    def _bring_to(self, scale: float, params: list[Tensor], held_back: list[Tensor], on_host: bool) -> list[Tensor]:
        """Return those that have overflowed, if the host is to know. The backward then holds the gradients."""
        self._overflows.begin_backward(params)
        held, overflowed = with_grads(params) if on_host or scale != self.carried else [], []
        if held:
            sums = rescale(held, scale / self.carried)
        if held and on_host:
            self._overflows.note(held, sums := sums.cpu())
            overflowed = [p for p, row in zip(held, sums.tolist()[1:], strict=True) if row[LARGEST] == math.inf]
        if held_back and scale != self._held_back_scale:
            _kernels.measure(held_back, scale / self._held_back_scale)
        self.carried, self._carriers, self._held_back_scale = 1.0, [], scale
        return overflowed

    def leave(self, params: list[Tensor], owed: Owed | None = None) -> None:
        """User code may run from here on. It may see these parameters, and all that carry a scale."""
        with self._lock:
            held, self._owed = with_grads(union(self._carriers, params)), owed
            if not self._marks.put(held):
                self._finish([(p, p) for p in held])

    def clip_later(self, params: list[Tensor], max_norm: float) -> GradStats:
        """Measure now. The next step clips, unless user code touches a gradient first."""
        stats = self.measure(params, same_on_all_ranks=True)
        clip = Clip(max_norm) if max_norm < math.inf else Clip()

        def finish(some: list[Tensor]) -> None:
            self.unscale(some)
            if clip.max_norm:
                clipping = Control(stats.measured, stats.unscale, max_norm).clipping()
                rescale(some, unless(stats.found_inf_flag, clipping, 1.0))

        self.leave(params, Owed(with_grads(params), finish, (clip, stats)))
        return stats

    def take_clip(self, params: list[Tensor]) -> tuple[Clip, Tensor | None] | None:
        """For a step over just the gradients of `clip_later`: that clip, and pass one's total if it still holds."""
        with self._lock:
            if (owed := self._owed) is None or owed.for_step is None or not self._marks.are_in_place():
                return None
            if set(map(id, owed.params)) != set(map(id, with_grads(params))):
                return None
            self._owed, (clip, stats) = None, owed.for_step
            self.reclaim(params)
            return clip, stats.measured if stats.unscale == 1.0 / self.carried else None

    def reveal(self) -> None:
        """Make the marked gradients true. Each stays the same object, since user code has it in hand."""
        with self._lock, unobserved():
            if self._marks:
                self._finish(_widened_in_place(self._marks.take_off()))

    def reclaim(self, for_step: list[Tensor] | None = None) -> None:
        """Before our own code goes on. The gradients may stay scaled, unless true ones stand among them."""
        if for_step is not None and isinstance(visit := carried(), Visit):
            visit.show_for_step(for_step)
        with self._lock:
            if self._marks:
                found = self._marks.take_off()
                count = len(with_grads(union(self._carriers, for_step or []))) if found else 0
                if self._owed or not found or count > len(found) or any([p is not holder for p, holder in found]):
                    self._finish(_widened_in_place(found))

    @contextmanager
    def true_at_the_end(self, params: list[Tensor]) -> Iterator[None]:
        """Surround the end of a run, so that float32 gradients never stand beside half weights.

        Under stochastic rounding they would still set the run's peak, so there they are widened only when touched.
        """
        found = self._marks.take_off() if self._marks else [(p, p) for p in with_grads(self._carriers)]
        _widened_in_place([(p, holder) for p, holder in found if holder is not p])
        with widened_later(params if self._weights.stochastic else []) as put_back:
            yield
            put_back()
            self._finish(found)

    def _finish(self, found: list[tuple[Tensor, Tensor]]) -> None:
        """Make true the gradients that were left with these parameters, and that their partners now hold."""
        owed, self._owed, self._carriers = self._owed, None, [holder for _, holder in found]
        if found:
            with unobserved():
                if owed is not None:
                    own = set(map(id, owed.params))
                    owed.finish([holder for p, holder in found if id(p) in own])
                elif not self.stepped:
                    self.unscale(self._carriers)
                self.unscale_all_but([])
        self.carried, self._carriers = 1.0, []

    def _judge(self, params: list[Tensor], loss_id: LossId, untouched: dict[int, tuple[int, int]]) -> bool:
        """Unscale, note the largest gradient of this backward alone, and say whether it overflowed."""
        held = with_grads(params)
        now = _stamps(held) if self._peaks else {}
        rows = [row for row, p in enumerate(held, 1) if untouched.get(id(p)) != now[id(p)]] if self._peaks else [0]
        self._overflows.note(held, sums := self._unscale(held).cpu())
        largest = max(sums[rows, LARGEST].tolist(), default=0.0)
        self.history.batch.note_largest(loss_id, largest)
        return bool(largest == math.inf)

    @on_stored
    def _unscale(self, held: list[Tensor]) -> Tensor:
        for p in held if self._policy.master_weights or self._policy.loss_scale is not None else ():
            if p.dtype is torch.float16:
                widen_grad(p)
        sums = rescale(held, 1.0 / self.carried, self._peaks)
        self.carried, self._carriers = 1.0, []
        return sums

    def _unscale_and_note(self, params: list[Tensor]) -> Flag:
        return self._overflows.note(held := with_grads(params), self._unscale(held))

    def unscale(self, params: list[Tensor]) -> None:
        """Make all gradients true, for user code to see, and note their overflows first. It may also see `params`."""
        self.reclaim(params)
        self.history.batch.note_unscaled(self._unscale_and_note(union(self._carriers, params)))

    def unscale_all_but(self, params: list[Tensor]) -> None:
        """For a caller that unscales `params` itself."""
        if self.carried != 1.0:
            known = set(map(id, params))
            rescale(with_grads([p for p in self._carriers if id(p) not in known]), 1.0 / self.carried)
            self.carried, self._carriers = 1.0, []

    @on_stored
    def unscale_and_clip(self, params: list[Tensor], stats: GradStats, clip: Clip) -> None:
        """In place. Gradients that are not finite stay unclipped, so that they stay so."""
        held, found_inf = with_grads(params), stats.found_inf_flag
        self.unscale_all_but(held)
        clipping = Control(stats.measured, stats.unscale, clip.max_norm).clipping()
        factor = stats.unscale * (unless(found_inf, clipping, 1.0) if clip.max_norm else 1.0)
        if isinstance(factor, Tensor) or factor != 1.0:
            rescale(held, factor)
        if clip.max_value:
            limit = unless(found_inf, clip.max_value, math.inf)
            for p in held:
                own: Any = limit.to(p.device) if isinstance(limit, Tensor) else limit
                values(p).detach().clamp_(-own, own)

    def measure(
        self,
        params: list[Tensor],
        skip: Flag = False,
        same_on_all_ranks: bool = False,
        planned: Callable[[], Tensor | None] | None = None,
    ) -> GradStats:
        """Pass one, with the same result on every rank. `planned` may have its total more cheaply."""
        self.reclaim(params)
        total = None if planned is None or self._overflows or self._ranks.sharded else planned()
        if total is None:
            total = (sums := rescale(params, 1.0, self._peaks))[0]
        for flag in (skip, bool(self._overflows) and self._overflows.any_left(params, sums.device)):
            if flag is not False:
                total[LARGEST].masked_fill_(torch.as_tensor(flag, device=total.device), math.inf)
        if self._ranks.sharded:
            total = self._ranks.over_shards(params, sums)
        elif self._ranks.size > 1 and not same_on_all_ranks:
            total[LARGEST] = self._ranks.largest(total[LARGEST : LARGEST + 1])[0]
        return GradStats(total, 1.0 / self.carried)

    def note_zeroed(self, params: Iterable[Tensor]) -> None:
        if self._overflows:
            self._overflows.forget(list(params))

    def condemn(self, optimizers: Iterable[Optimizer]) -> None:
        self._condemned.update(optimizers)

    def must_skip(self, optimizer: Optimizer) -> Flag:
        """Whether its step is to be skipped, whatever its gradients now are."""
        batch = self.history.batch
        together = self._policy.skip_together and batch.skips and with_grads(parameters(optimizer))
        return True if optimizer in self._condemned or together else batch.hooks_found_inf

    def found_inf(self, optimizer: Optimizer) -> bool:
        """Whether a backward has left it a gradient that is not finite. This waits for the device."""
        params = parameters(optimizer)
        return self.measure(params).found_inf if self._ranks.sharded else bool(self._overflowed(params))

    @contextmanager
    def overflows_kept(self) -> Iterator[None]:
        """For hooks between a backward and its step: turning an infinity into zero does not mend it. This waits."""
        overflowed = self._overflowed(self._overflows.suspects())
        yield
        fill([p for p in with_grads(overflowed) if not values(p).any()], math.nan)

    def after_step(self, optimizer: Optimizer, stats: GradStats, may_be_alone: bool) -> None:
        """NaN goes back into a gradient that has overflowed, for the next backward to find.

        A step that other ranks may not take stays out of the history, from which they decide on their collectives.
        """
        self.stepped, self._weights.backwards = True, 0
        self._condemned.discard(optimizer)
        if self._overflows.certain or (self._overflows and self.history.streak):
            fill(self._overflowed(parameters(optimizer)), math.nan)
            self._overflows.note_stepped(parameters(optimizer))
        if self._ranks.size == 1 or not may_be_alone:
            self.history.note_step(optimizer, stats)

    def _overflowed(self, params: list[Tensor]) -> list[Tensor]:
        """Those whose gradient has been non-finite since it was last zeroed."""
        return self._overflows.flagged(with_grads(params)) if self._overflows else []
