"""Remembers which gradients were not finite, since user code may clip the evidence away."""

import math
import weakref

import torch
from torch import Tensor

from precision_plugin._gradients.tensors import rescale, with_grads
from precision_plugin._hardware import is_capturing
from precision_plugin._kernels import on_device
from precision_plugin._kernels.backend import LARGEST


class Overflows:
    """A flag for each suspect parameter, kept where pass one left its sums, so that the host need not wait.

    On a GPU every parameter that was measured is a suspect. Flags on the CPU can be read for
    nothing, so there only the parameters whose flag is set are kept.
    """

    def __init__(self) -> None:
        self._suspects: list[weakref.ref[Tensor]] = []
        self._flags: Tensor | None = None
        self._stepped_on: set[int] = set()

    def __bool__(self) -> bool:
        """A step in a CUDA graph goes by the gradients alone, since the flags would be those of one batch for good."""
        return self._flags is not None and not is_capturing()

    @property
    def certain(self) -> bool:
        """Whether the host knows of an overflow."""
        return self._flags is not None and self._flags.is_cpu and not is_capturing()

    def suspects(self) -> list[Tensor]:
        return [p for ref in self._suspects if (p := ref()) is not None]

    def of(self, params: list[Tensor], device: torch.device) -> Tensor:
        """The flag of each."""
        if self._flags is None or not params:
            return torch.zeros(len(params), dtype=torch.bool, device=device)
        places = {id(ref()): place for place, ref in enumerate(self._suspects)}
        flags = torch.cat([self._flags, self._flags.new_zeros(1)]).to(device)
        return flags[on_device([places.get(id(p), len(self._suspects)) for p in params], device)]

    def note(self, params: list[Tensor], sums: Tensor) -> Tensor | bool:
        """Flag those that pass one found not finite, and say whether any of them is new."""
        if not params or (sums.is_cpu and not self and sums[0, LARGEST].item() < math.inf):
            return False
        if is_capturing():
            return sums[0, LARGEST] == math.inf
        before, now = self.of(params, sums.device), sums[1:, LARGEST] == math.inf
        others = self._without(params)
        self._set(params + others, torch.cat([before | now, self.of(others, sums.device)]))
        return (now & ~before).any()

    def begin_backward(self, params: list[Tensor]) -> None:
        """Forget the gradients that are gone or have been stepped on, and those of `params` that are zero.

        Until then, zeros may as well be infinities that user code has replaced.
        """
        if not self:
            self._stepped_on.clear()
            return
        reached = set(map(id, params))
        held = [p for p in with_grads(self.suspects()) if id(p) not in self._stepped_on]
        sums = (
            rescale(held, 1.0).cpu() if self.certain else rescale(held, 1.0)
        )  # what the host knows, it goes on knowing
        stays = on_device([id(p) not in reached for p in held], sums.device).bool() | (sums[1:, LARGEST] > 0)
        self._set(held, self.of(held, sums.device) & stays)
        self._stepped_on.clear()

    def any_left(self, params: list[Tensor], device: torch.device) -> Tensor:
        return self.of(with_grads(params), device).any()

    def flagged(self, params: list[Tensor]) -> list[Tensor]:
        """This waits for the device."""
        return [p for p, flag in zip(params, self.of(params, torch.device("cpu")).tolist(), strict=True) if flag]

    def forget(self, params: list[Tensor]) -> None:
        if self._flags is not None and not is_capturing():
            others = self._without(params)
            self._set(others, self.of(others, self._flags.device))

    def note_stepped(self, params: list[Tensor]) -> None:
        self._stepped_on.update(map(id, params))

    def _without(self, params: list[Tensor]) -> list[Tensor]:
        known = set(map(id, params))
        return [p for p in self.suspects() if id(p) not in known]

    def _set(self, params: list[Tensor], flags: Tensor) -> None:
        if flags.is_cpu:
            params, flags = [p for p, flag in zip(params, flags.tolist(), strict=True) if flag], flags[flags]
        self._suspects, self._flags = [weakref.ref(p) for p in params], flags if params else None
