"""Keeps track of what `.grad` holds.

All gradients carry one scale. Before a backward they are brought to its scale, so that autograd and DDP add like to
like; before user code looks, to 1. That is exact for powers of two, and it is all that shared parameters and mixed
losses need.
"""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._gradients.history import History
from precision_plugin._gradients.overflows import Overflows
from precision_plugin._gradients.ranks import Ranks
from precision_plugin._gradients.scales import LossId, Scales
from precision_plugin._gradients.stats import Clip, Flag, GradStats, unless
from precision_plugin._gradients.tensors import fill, rescale, summed_in_float32, values, with_grads
from precision_plugin._kernels.backend import LARGEST, Control
from precision_plugin._policy import Policy
from precision_plugin._shims.tensors import on_stored, version
from precision_plugin._weights.store import widen_grad
from precision_plugin.optim._stepping import parameters


def _stamps(params: list[Any]) -> dict[int, tuple[int, int]]:
    return {id(p): (id(p.grad), version(p.grad)) for p in params}


class Gradients:
    def __init__(self, policy: Policy, ranks: Ranks) -> None:
        self.history = History(Scales(policy), ranks)
        self.carried = 1.0  # the scale
        self._carriers: list[Tensor] = []  # all that may have a gradient under it, while that is not 1
        self._policy, self._ranks = policy, ranks
        self._peaks = policy.loss_scale == "adaptive"  # that rule needs each backward's own largest value
        self._overflows = Overflows()
        self._condemned: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # their next step is skipped
        self._unsynced = False  # DDP has yet to average some of what has accumulated
        self.stepped = False  # since the last backward

    @contextmanager
    def backward(
        self, params: list[Tensor], loss_id: LossId, unscale: bool, guarded: Sequence[Optimizer]
    ) -> Iterator[None]:
        """Surround a backward under this loss's scale, which may reach these parameters. `Engine.backward` says more.

        A backward that moves its scale is judged on the host, and by itself: earlier overflows are hidden meanwhile.
        Without a scale to move, that wait pays only where there has been an overflow.
        """
        batch, scale = self.history.batch, self.history.scales.get(loss_id)
        on_host = unscale and (self._policy.moving_scale or self.history.streak > 0 or self._overflows.certain)
        self._forget_zeroed()
        held, hidden = with_grads(params) if on_host or scale != self.carried else [], []
        if held:
            sums = rescale(held, scale / self.carried)
        if held and on_host:
            self._overflows.note(held, sums := sums.cpu())
            hidden = [p for p, row in zip(held, sums.tolist()[1:], strict=True) if row[LARGEST] == math.inf]
        self.carried, self._carriers = scale, params if scale != 1.0 else []
        may_sync, will_sync = self._ranks.syncs()
        stamps, unreached, found_inf = {}, list[Tensor](), False
        try:
            fill(hidden, 0.0)
            with summed_in_float32(params, self._unsynced and may_sync, self.stepped) as unreached:
                stamps = _stamps(with_grads(held)) if self._peaks else {}
                yield
        finally:
            self._unsynced, self.stepped = not will_sync, False
            if on_host:
                found_inf = self._judge(params, loss_id, stamps | _stamps(unreached))
                fill(hidden, math.nan)
            elif unscale:
                batch.note_found_inf(found_inf := self._unscale_and_note(params))  # type: ignore[assignment]
            else:
                batch.left_scaled = loss_id
        if guarded and found_inf and any(map(self.found_inf, guarded)):
            self.condemn(guarded)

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
        unique = {id(p): p for p in (*self._carriers, *params)}
        self.history.batch.note_unscaled(self._unscale_and_note(list(unique.values())))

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
        total = None if planned is None or self._overflows or self._ranks.sharded else planned()
        if total is None:
            total = (sums := rescale(params, 1.0, self._peaks))[0]
        for flag in (skip, bool(self._overflows) and self._overflows.any_left(params, sums)):
            if flag is not False:
                total[LARGEST].masked_fill_(torch.as_tensor(flag, device=total.device), math.inf)
        if self._ranks.sharded:
            total = self._ranks.over_shards(params, sums)
        elif self._ranks.size > 1 and not same_on_all_ranks:
            total[LARGEST] = self._ranks.largest(total[LARGEST : LARGEST + 1])[0]
        return GradStats(total, 1.0 / self.carried)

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

    def after_step(self, optimizer: Optimizer, stats: GradStats) -> None:
        """An overflow's mark goes back into the gradient, for another optimizer that shares it."""
        self.stepped = True
        self._condemned.discard(optimizer)
        if self._overflows.certain or (self._overflows and self.history.streak):
            fill(self._overflowed(parameters(optimizer)), math.nan)
            self._overflows.forget(parameters(optimizer))
        self.history.note_step(optimizer, stats)

    def _overflowed(self, params: list[Tensor]) -> list[Tensor]:
        """Those whose gradient has been non-finite since it was last zeroed."""
        self._forget_zeroed()
        return self._overflows.flagged(params) if self._overflows else []

    def _forget_zeroed(self) -> None:
        if self._overflows:
            held = with_grads(self._overflows.suspects())
            self._overflows.keep_only(held, rescale(held, 1.0))
