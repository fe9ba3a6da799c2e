"""The one record of overflows. The gradients alone cannot serve, because user code may clip infinities away."""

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
        in_batch: A backward of this batch has overflowed, so the model's buffers are restored.
        skips_batch: Every step of this batch is skipped. The overflow was in gradients that were left for the step to
            measure, and user code has seen them since.
        skipped_optimizers: Each of these optimizers skips its next step, because it steps together with an optimizer
            whose gradients have overflowed.
        spoils_backward: A gradient that user code asked for has overflowed, and may have gone into the loss. The next
            backward is multiplied by NaN, which is how the other ranks hear of it.
        flags: A flag for each suspect, which is a parameter whose gradient may have overflowed. The flag is set if the
            gradient has held an infinity or NaN since it was last zeroed. The flags stay on the device where pass one
            left its sums, so that the host need not wait. On a GPU every parameter that was measured is therefore a
            suspect. On the CPU only parameters whose flag is set are kept. None means that there is no suspect.
    """

    def __init__(self) -> None:
        self.in_batch: Flag = False
        self.skips_batch: Flag = False
        self.skipped_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.spoils_backward = False
        self.flags: Tensor | None = None
        self._suspects: list[weakref.ref[Tensor]] = []
        self._places: dict[int, int] = {}  # the index of each suspect in `flags`, by the suspect's id
        self._stepped_on: set[int] = set()

    def end_batch(self) -> None:
        self.in_batch = self.skips_batch = self.spoils_backward = False

    def has_suspects(self) -> bool:
        """Return whether there are flags to consult.

        There are none while a CUDA graph is captured, since every replay would use the flags of this one batch. A
        captured step goes by the gradients alone.
        """
        return self.flags is not None and not is_capturing()

    def is_certain(self) -> bool:
        """Whether the host knows that a gradient has overflowed."""
        return self.flags is not None and self.flags.is_cpu and not is_capturing()

    def note(self, params: list[Tensor], sums: Tensor) -> Flag:
        """Flag the parameters whose gradients pass one has found not finite. Return whether any flag is new."""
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
        """Return whether the gradient of one of these parameters is flagged. This does not wait for the device."""
        return self._flags_of(with_grads(params), device).any()

    def flagged(self, params: list[Tensor]) -> list[Tensor]:
        """Return the parameters whose gradients are flagged. This waits for the device."""
        held = with_grads(params) if self.has_suspects() else []
        return [p for p, flag in zip(held, self._flags_of(held, torch.device("cpu")).tolist(), strict=True) if flag]

    def forget(self, params: list[Tensor]) -> None:
        """Clear the flags of these parameters, because `zero_grad` has filled their gradients with zeros."""
        if self.flags is not None and not is_capturing():
            others = self._suspects_besides(params)
            self._set(others, self._flags_of(others, self.flags.device))

    def forget_zeros(self, params: list[Tensor], sums: Tensor) -> None:
        """Clear the flags of those gradients that pass one has found to be all zeros.

        This is for a run that is not told of `zero_grad`. It has no loss scale, so float32 would have had the same NaN,
        and would step on zeros that user code has put in its place.
        """
        others, device = self._suspects_besides(params), sums.device
        flags = torch.cat([self._flags_of(params, device) & (sums[1:, LARGEST] > 0), self._flags_of(others, device)])
        self._set(params + others, flags.cpu() if self.is_certain() else flags)

    def begin_backward(self, params: list[Tensor]) -> None:
        """Clear the flags that no longer apply, before a backward that may reach `params`.

        A flag is cleared if its gradient is gone or a step has used it. For `params` it is also cleared if the gradient
        is all zeros. Other zero gradients stay flagged, since user code may have replaced infinities with those zeros.
        """
        reached = set(map(id, params))
        held = [p for p in with_grads(self._suspects_besides([])) if id(p) not in self._stepped_on]
        sums = rescale(held, 1.0)
        sums = sums.cpu() if self.is_certain() else sums  # flags that are on the host stay there
        stays = on_device([id(p) not in reached for p in held], sums.device).bool() | (sums[1:, LARGEST] > 0)
        self._set(held, self._flags_of(held, sums.device) & stays)
        self._stepped_on.clear()

    def after_step(self, params: list[Tensor]) -> None:
        """Fill flagged gradients with NaN, so that an overflow ends when user code zeroes or replaces the gradient."""
        fill(self.flagged(params), math.nan)
        self._stepped_on.update(map(id, params))

    @contextmanager
    def kept_through_hooks(self) -> Iterator[None]:
        """Surround hooks between a backward and its step. This waits for the device.

        If a hook turns an overflowed gradient into zeros, it is filled with NaN again, so that the step is skipped.
        """
        overflowed = [p for p in self.flagged(self._suspects_besides([])) if values(p).any()]
        yield
        fill([p for p in with_grads(overflowed) if not values(p).any()], math.nan)

    def _flags_of(self, params: list[Tensor], device: torch.device) -> Tensor:
        """Return the flag of each parameter, which is not set for one that is no suspect. Do not write the result."""
        places = [self._place_of(p) for p in params]
        if self.flags is None or max(places, default=-1) < 0:
            return torch.zeros(len(params), dtype=torch.bool, device=device)
        # An optimizer's parameters mostly lie together, and a slice of their flags costs a GPU no launch.
        if (start := places[0]) >= 0 and places == list(range(start, start + len(places))):
            return self.flags[start : start + len(places)].to(device)
        return torch.cat([self.flags, self.flags.new_zeros(1)]).to(device)[on_device(places, device)]

    def _place_of(self, p: Tensor) -> int:
        place = self._places.get(id(p), -1)
        return place if place >= 0 and self._suspects[place]() is p else -1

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
