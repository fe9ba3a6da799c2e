"""The one record of what has overflowed. User code may clip the evidence away, so the gradients alone cannot tell."""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._core.grads import fill, rescale, values, with_grads
from precision_plugin._core.stats import Flag, either
from precision_plugin._hardware import is_capturing
from precision_plugin._kernels import on_device
from precision_plugin._kernels.backend import LARGEST


class Overflows:
    """A step is skipped if pass one finds a value that is not finite, or if this record says so.

    Attributes:
        in_batch: A backward of this batch has overflowed, so its buffers go back.
        skips_batch: Every step of this batch is skipped. The overflow was in gradients that were left for the step to
            measure, and user code has seen them since.
        skipped_optimizers: The next step of each is skipped, because it steps together with one that has overflowed.
        spoils_backward: A gradient that user code asked for has overflowed, and may have gone into the loss. The next
            backward is multiplied by NaN, which is how the other ranks hear of it.
        flags: One for each suspect parameter: its gradient has not been finite since it was last zeroed. They stay
            where pass one left its sums, so that the host need not wait. On a GPU every parameter that was measured is
            therefore a suspect. On the CPU only those whose flag is set are kept, and None stands for no suspect.
    """

    def __init__(self) -> None:
        self.in_batch: Flag = False
        self.skips_batch: Flag = False
        self.skipped_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.spoils_backward = False
        self.flags: Tensor | None = None
        self._suspects: list[weakref.ref[Tensor]] = []
        self._places: dict[int, int] = {}  # of each suspect among the flags, by its id
        self._stepped_on: set[int] = set()

    def end_batch(self) -> None:
        self.in_batch = self.skips_batch = self.spoils_backward = False

    def has_suspects(self) -> bool:
        """A step in a CUDA graph goes by the gradients alone, since the flags would be those of one batch for good."""
        return self.flags is not None and not is_capturing()

    def is_certain(self) -> bool:
        """Whether the host knows that a gradient has overflowed."""
        return self.flags is not None and self.flags.is_cpu and not is_capturing()

    def note(self, params: list[Tensor], sums: Tensor) -> Flag:
        """Flag those that pass one has found not finite, and say whether any of them was not flagged before."""
        if not params or (sums.is_cpu and not self.has_suspects() and sums[0, LARGEST].item() < math.inf):
            return False
        if is_capturing():
            is_new = sums[0, LARGEST] == math.inf
        else:
            before, now = self._flags_of(params, sums.device), sums[1:, LARGEST] == math.inf
            others, is_new = self._suspects_besides(params), (now & ~before).any()
            self._set(params + others, torch.cat([before | now, self._flags_of(others, sums.device)]))
        return is_new

    def note_in_batch(self, flag: Flag) -> None:
        self.in_batch = either(self.in_batch, flag)

    def note_skips_batch(self, flag: Flag) -> None:
        self.skips_batch = either(self.skips_batch, flag)

    def any_among(self, params: list[Tensor], device: torch.device) -> Tensor:
        """Whether one of their gradients is flagged. This does not wait for the device."""
        return self._flags_of(with_grads(params), device).any()

    def flagged(self, params: list[Tensor]) -> list[Tensor]:
        """Those whose gradient is flagged. This waits for the device."""
        held = with_grads(params) if self.has_suspects() else []
        return [p for p, flag in zip(held, self._flags_of(held, torch.device("cpu")).tolist(), strict=True) if flag]

    def forget(self, params: list[Tensor]) -> None:
        """`zero_grad` has filled their gradients with zeros."""
        if self.flags is not None and not is_capturing():
            others = self._suspects_besides(params)
            self._set(others, self._flags_of(others, self.flags.device))

    def begin_backward(self, params: list[Tensor]) -> None:
        """Forget the gradients that are gone or have been stepped on, and those of `params` that are zero.

        Until a backward reaches a gradient, its zeros may as well be infinities that user code has replaced.
        """
        reached = set(map(id, params))
        held = [p for p in with_grads(self._suspects_besides([])) if id(p) not in self._stepped_on]
        sums = rescale(held, 1.0)
        sums = sums.cpu() if self.is_certain() else sums  # what the host knows, it goes on knowing
        stays = on_device([id(p) not in reached for p in held], sums.device).bool() | (sums[1:, LARGEST] > 0)
        self._set(held, self._flags_of(held, sums.device) & stays)
        self._stepped_on.clear()

    def after_step(self, params: list[Tensor]) -> None:
        """Hand the flags back to the gradients, as NaN. If user code zeroes or replaces one, its overflow is over."""
        fill(self.flagged(params), math.nan)
        self._stepped_on.update(map(id, params))

    @contextmanager
    def kept_through_hooks(self) -> Iterator[None]:
        """Surround hooks between a backward and its step: turning NaN into zero does not mend it. This waits."""
        overflowed = self.flagged(self._suspects_besides([]))
        yield
        fill([p for p in with_grads(overflowed) if not values(p).any()], math.nan)

    def _flags_of(self, params: list[Tensor], device: torch.device) -> Tensor:
        if self.flags is None or not params:
            return torch.zeros(len(params), dtype=torch.bool, device=device)
        places = [self._places.get(id(p), -1) for p in params]
        places = [place if self._suspects[place]() is p else -1 for place, p in zip(places, params, strict=True)]
        return torch.cat([self.flags, self.flags.new_zeros(1)]).to(device)[on_device(places, device)]

    def _suspects_besides(self, params: list[Tensor]) -> list[Tensor]:
        known = set(map(id, params))
        return [p for ref in self._suspects if (p := ref()) is not None and id(p) not in known]

    def _set(self, params: list[Tensor], flags: Tensor) -> None:
        if flags.is_cpu:
            params, flags = [p for p, flag in zip(params, flags.tolist(), strict=True) if flag], flags[flags]
        self._suspects, self.flags = [weakref.ref(p) for p in params], flags if params else None
        self._places = {id(p): place for place, p in enumerate(params)}
        if not params:
            self._stepped_on.clear()
