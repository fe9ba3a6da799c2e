"""Keeps track of what `.grad` holds.

All gradients carry one scale, `Grads.scale`. Before a backward they are brought to its
scale, so that autograd and DDP add like to like; before user code looks, to 1. That is exact
for powers of two, and it is all that shared parameters and mixed losses need.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from precision_plugin import _kernels
from precision_plugin._core.distributed import Ranks
from precision_plugin._core.grad_stats import Clip, Flag, GradStats, unless
from precision_plugin._core.overflows import Overflows
from precision_plugin._core.policy import Policy
from precision_plugin._kernels.backend import LARGEST, Control
from precision_plugin._kernels.formats import HALF
from precision_plugin._torch_shim import as_stored, local, on_stored, version


@on_stored
def with_grads(params: list[Tensor]) -> list[Tensor]:
    return [p for p in params if p.grad is not None]


def values(p: Any) -> Tensor:
    """The dense tensor on this rank that holds the parameter's gradient."""
    grad: Tensor = p.grad
    if grad.is_sparse:
        p.grad = grad = grad.coalesce()
        return grad.values()
    if hasattr(grad, "placements") and p.grad.placements != p.placements:
        p.grad = grad = p.grad.redistribute(placements=p.placements)
    shard: Tensor = local(grad)
    return shard


def widen(p: Tensor) -> None:
    """Let a half parameter hold its gradient in float32."""
    if p.grad is not None and p.grad.dtype in HALF:
        p.grad_dtype = None
        p.grad = p.grad.float()


@on_stored
def rescale(params: list[Any], factor: Tensor | float, peaks: bool = False) -> Tensor:
    """Multiply the gradients by `factor`, never in float16, and return pass one's sums of the result.

    With a factor of 1, a parameter may lack a gradient; its row is then zero.
    """
    grads = [p.grad for p in params]
    changes = isinstance(factor, Tensor) or factor != 1.0
    if changes and any([grad.dtype is torch.float16 or grad.requires_grad for grad in grads]):
        del grads  # each half gradient is freed as it is widened
        for p in params:
            widen(p)
        if any(p.grad.requires_grad for p in params):
            for p in params:  # after backward(create_graph=True), the product must be part of the graph
                p.grad = p.grad * (factor.to(p.grad) if isinstance(factor, Tensor) else factor)
            factor = 1.0
        grads = [p.grad for p in params]
    return _kernels.measure(grads, factor, lambda index: values(params[index]), peaks)


def _fill(params: list[Tensor], value: float) -> None:
    for p in with_grads(params):
        values(p).detach().fill_(value)


def _stamp(p: Any) -> tuple[int, int]:
    return id(p.grad), version(p.grad)


class Grads:
    def __init__(self, policy: Policy, ranks: Ranks, all_parameters: Callable[[], list[Tensor]]) -> None:
        self.scale = 1.0
        self._ranks, self._all_parameters = ranks, all_parameters
        self._peaks = policy.loss_scale == "adaptive"  # that rule needs each backward's own largest value
        self._widens = policy.master_weights or policy.loss_scale is not None
        self._overflows = Overflows()
        self._unsynced = False  # DDP has yet to average some of what has accumulated
        self._stepped = False  # since the last backward

    @property
    def has_overflowed(self) -> bool:
        """As far as the host knows without waiting."""
        return self._overflows.certain

    @contextmanager
    def backward(self, params: list[Tensor], scale: float) -> Iterator[None]:
        """Surround a backward at `scale` that may reach these parameters."""
        self._forget_zeroed()
        if scale != self.scale:
            rescale(with_grads(params), scale / self.scale)
        self.scale = scale
        with self._summed_in_float32(params):
            yield

    @contextmanager
    def _summed_in_float32(self, params: list[Tensor]) -> Iterator[list[Tensor]]:
        """Afterwards the list holds the half parameters that the backward did not reach."""
        may_sync, will_sync = self._ranks.syncs()
        aside = self._set_aside(params, self._unsynced and may_sync)
        unreached: list[Tensor] = []
        try:
            yield unreached
        finally:
            self._unsynced, self._stepped = not will_sync, False
            with as_stored():
                for p, earlier, zeroed in aside:
                    new, p.grad_dtype = p.grad, None
                    if new is None:
                        p.grad = earlier
                        unreached.append(p)
                    elif not zeroed:
                        p.grad = earlier + new if earlier.requires_grad or new.requires_grad else earlier.add_(new)

    @on_stored
    def _set_aside(self, params: list[Tensor], through_ddp: bool) -> list[tuple[Tensor, Tensor, bool]]:
        """Take half parameters' gradients out of autograd's way, to be summed in float32.

        What DDP has not yet averaged must go through its half buckets instead, rounded once. A gradient
        that was zeroed after a step is not summed, so that the run goes on as it would after a resume.
        """
        params = [p for p in params if p.dtype in HALF]
        held = with_grads(params) if self._stepped else []
        sizes = rescale(held, 1.0)[1:, LARGEST].tolist() if held else []
        zeroed = {id(p) for p, size in zip(held, sizes, strict=True) if size == 0}
        aside = []
        for p in params:
            earlier = p.grad
            if earlier is not None or p.grad_dtype is not p.dtype:
                p.grad = None
                p.grad_dtype = p.dtype
            if earlier is not None and through_ddp:
                p.grad = earlier.to(p.dtype)
            elif earlier is not None:
                aside.append((p, earlier if id(p) in zeroed else earlier.float(), id(p) in zeroed))
        return aside

    @contextmanager
    def lone_backward(self, params: list[Tensor], scale: float, note: Callable[[float], None]) -> Iterator[None]:
        """`backward` and then `unscale`, with earlier overflows hidden. The host waits for the device.

        `note` is told the largest true gradient of this backward alone, or infinity.
        """
        self._forget_zeroed()
        held = with_grads(params)
        self._overflows.note(held, sums := rescale(held, scale / self.scale).cpu())
        self.scale = scale
        hidden = [p for p, row in zip(held, sums.tolist()[1:], strict=True) if row[LARGEST] == math.inf]
        stamps: dict[int, tuple[int, int]] = {}
        unreached: list[Tensor] = []
        try:
            _fill(hidden, 0.0)
            with self._summed_in_float32(params) as unreached:
                stamps = {id(p): _stamp(p) for p in with_grads(held)} if self._peaks else {}
                yield
        finally:
            held = with_grads(params)
            stamps.update({id(p): _stamp(p) for p in unreached})
            touched = [row for row, p in enumerate(held, 1) if stamps.get(id(p)) != _stamp(p)] if self._peaks else [0]
            self._overflows.note(held, sums := self._unscale(held).cpu())
            _fill(hidden, math.nan)
            rows = sums.tolist()
            note(max([rows[row][LARGEST] for row in touched], default=0.0))

    @on_stored
    def _unscale(self, held: list[Tensor]) -> Tensor:
        for p in held if self._widens else ():
            if p.dtype is torch.float16:
                widen(p)
        sums = rescale(held, 1.0 / self.scale, self._peaks)
        self.scale = 1.0
        return sums

    def unscale(self, params: list[Tensor]) -> Flag:
        """Make the gradients true, for user code to see. Note their overflows first, and say whether one is new."""
        held = with_grads(params)
        return self._overflows.note(held, self._unscale(held))

    def unscale_all_but(self, params: list[Tensor]) -> None:
        """For a caller that unscales `params` itself."""
        if self.scale != 1.0:
            known = set(map(id, params))
            rescale(with_grads([p for p in self._all_parameters() if id(p) not in known]), 1.0 / self.scale)
            self.scale = 1.0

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

    def stats(
        self,
        params: list[Tensor],
        force_skip: Flag = False,
        same_on_all_ranks: bool = False,
        planned: Callable[[], Tensor | None] | None = None,
    ) -> GradStats:
        """Pass one, with the same result on every rank. `planned` may have its total more cheaply."""
        total = None if planned is None or self._overflows or self._ranks.sharded else planned()
        if total is None:
            total = (sums := rescale(params, 1.0, self._peaks))[0]
        for flag in (force_skip, bool(self._overflows) and self._overflows.any_left(params, sums)):
            if flag is not False:
                total[LARGEST].masked_fill_(torch.as_tensor(flag, device=total.device), math.inf)
        if self._ranks.sharded:
            total = self._ranks.over_shards(params, sums)
        elif self._ranks.size > 1 and not same_on_all_ranks:
            total[LARGEST] = self._ranks.largest(total[LARGEST : LARGEST + 1])[0]
        return GradStats(total, 1.0 / self.scale)

    def overflowed(self, params: list[Tensor]) -> list[Tensor]:
        """Those whose gradient has been non-finite since it was last zeroed. This waits for the device."""
        self._forget_zeroed()
        return self._overflows.flagged(params) if self._overflows else []

    @contextmanager
    def overflows_kept(self) -> Iterator[None]:
        """For hooks that run between a backward and its step: turning an infinity into zero does not mend it.

        This waits for the device.
        """
        spoilt = self.overflowed(self._overflows.suspects())
        yield
        _fill([p for p in with_grads(spoilt) if not values(p).any()], math.nan)

    def after_step(self, params: Callable[[], list[Tensor]], may_wait: bool) -> None:
        """An overflow's mark goes back into the gradient, for another optimizer that shares it."""
        self._stepped = True
        if self._overflows.certain or (self._overflows and may_wait):
            _fill(self.overflowed(params()), math.nan)
            self._overflows.forget(params())

    def _forget_zeroed(self) -> None:
        if self._overflows:
            held = with_grads(self._overflows.suspects())
            self._overflows.keep_only(held, rescale(held, 1.0))
