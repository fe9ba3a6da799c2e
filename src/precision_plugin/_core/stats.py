"""The statistics of one optimizer's gradients, and ways to use them without waiting for the device.

A step makes two passes over the tensors. Pass one measures the gradients, and pass two updates the weights.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_plugin._hardware import is_capturing
from precision_plugin._kernels.backend import FLOAT32_MAX, LARGEST, SQUARES

Flag = Tensor | bool  # a flag stays a tensor if reading its value would make the host wait for the device


def either(one: Flag, other: Flag) -> Flag:
    """Return the logical or of two flags, without waiting for the device."""
    if isinstance(one, Tensor) and isinstance(other, Tensor) and not other.is_cpu:
        one = one.to(other.device, non_blocking=True)
    return other if one is False else one | other


def unless(flag: Flag, value: Tensor | float, otherwise: float) -> Tensor | float:
    """Return `otherwise` if the flag is set, and else `value`.

    The result is a Python number if that needs no wait for the device, and else a tensor on the device.
    """
    if isinstance(flag, Tensor):
        return torch.where(flag, otherwise, value)
    return otherwise if flag else value.reshape(1).tolist()[0] if isinstance(value, Tensor) and value.is_cpu else value


class Clip(NamedTuple):
    max_norm: float = 0.0
    max_value: float = 0.0


class Spike(NamedTuple):
    norm: float
    usual: float  # the geometric mean of the recent norms
    module: str  # the module whose own parameters contributed the most to the norm

    def __str__(self) -> str:
        return f"a gradient norm of {self.norm:.3g}, where {self.usual:.3g} is usual, led by module {self.module!r}"


class HostCopy:
    """Starts to copy a few numbers from a GPU to the host, so that reading them later waits for no later work."""

    def __init__(self, values: Tensor) -> None:
        self._values, self._arrived = values, None
        self._read = values.tolist() if values.is_cpu else None
        if values.is_cuda and not is_capturing():  # captured work does not run, so no values would arrive
            self._values = values.to("cpu", non_blocking=True)
            self._arrived = torch.cuda.current_stream(values.device).record_event()

    def tolist(self) -> list[Any]:
        if self._read is None:
            if self._arrived is not None and not self._arrived.query():
                self._arrived.synchronize()
            self._read = self._values.tolist()
        return self._read


class GradStats:
    """The result of pass one: the sum of the squared gradients, and their largest magnitude.

    These sums stay on the device, where pass two reads them. `found_inf`, `largest` and `norm` wait for them to reach
    the host. That wait lasts only until pass one ends, when the device still has pass two or the next forward to work
    on.
    """

    def __init__(self, measured: Tensor, unscale: float, spike: Spike | None = None) -> None:
        self.spike = spike  # for a spike `found_inf` is true as well, since that is what skips a step
        self.measured, self.unscale = measured, unscale
        self.on_host = measured.is_cpu  # the sums can be read without a wait
        if self.on_host:
            self._sums = measured.tolist()
        else:
            self._copy = HostCopy(measured)

    @cached_property
    def _sums(self) -> list[float]:
        self.on_host = True
        return self._copy.tolist()

    @property
    def found_inf(self) -> bool:
        return not self._sums[LARGEST] * self.unscale <= FLOAT32_MAX

    @property
    def found_inf_flag(self) -> Flag:
        return self.found_inf if self.on_host else ~(self.measured[LARGEST] * self.unscale <= FLOAT32_MAX)

    @property
    def largest(self) -> float:
        return self._sums[LARGEST] * self.unscale

    @property
    def norm_on_device(self) -> Tensor:
        """`norm` as a float32 tensor, which is computed without waiting for the device."""
        norm = (self.measured[SQUARES].sqrt() * self.unscale).float()
        return norm.masked_fill(torch.as_tensor(self.found_inf_flag, device=norm.device), math.inf)

    @property
    def norm(self) -> float:
        return math.inf if self.found_inf else math.sqrt(self._sums[SQUARES]) * self.unscale
