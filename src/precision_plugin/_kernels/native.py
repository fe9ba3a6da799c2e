"""The compiled back ends, for the CPU and for CUDA."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from precision_plugin._kernels.interface import COLUMNS, Control, Group, Rule, State
from precision_plugin._kernels.masters import ATTRIBUTE
from precision_plugin._torch_shim import addresses, current_stream

_DLPACK_DEVICE = {"cpu": 1, "cuda": 2}


class Native:
    """One of the extension's drivers on one device. This class serves the CPU."""

    def __init__(self, extension: ModuleType, name: str, device: torch.device) -> None:
        self.name = name
        self.device = device
        self._extension, self._driver = extension, extension.drivers()[name]
        where, sample = (_DLPACK_DEVICE[device.type], device.index or 0), torch.empty(1, device="cpu")
        self._viewer = extension.Viewer(Tensor, torch.nn.Parameter, where, sample, addresses(sample))

    def plan(self, rule: Rule, items: Sequence[Any]) -> Any:
        """Check the tensors. Those listed in the plan's `rejected` will be left alone."""
        return self._viewer.plan(int(rule), items)

    def plan_groups(self, rule: Rule, groups: list[Group], state: State) -> Any:
        """The plan of `rows_of(groups, state)`. It rejects a row whose state is missing."""
        return self._viewer.plan_groups(int(rule), groups, state, ATTRIBUTE)

    def measure(self, plan: Any, factor: float) -> Tensor:
        sums = self._empty(1 + len(plan), COLUMNS)
        self._launch(self._driver.measure, plan, sums.data_ptr(), True, factor)
        return sums

    def total(self, plan: Any) -> Tensor:
        """`measure(plan, 1.0)[0]`. Any rule's plan will do."""
        total = self._empty(COLUMNS)
        self._launch(self._driver.measure, plan, total.data_ptr(), False, 1.0)
        return total

    def update(self, plan: Any, control: Control) -> None:
        tensors = (
            self._here(control.measured, torch.float64),
            self._here(control.grad_scale, torch.float32),
            self._here(control.found_inf, torch.float32),
        )
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        settings = control.unscale, control.max_norm, control.max_value, control.write_grads
        self._launch(self._driver.update, plan, *pointers, *settings)

    def _here(self, tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        fits = tensor is None or (tensor.dtype is dtype and tensor.device == self.device)
        return tensor if tensor is None or fits else tensor.to(self.device, dtype)

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float64, device=self.device)

    def _launch(self, run: Callable[..., None], plan: Any, *arguments: Any) -> None:
        run((0, plan.threads(torch.get_num_threads()), 0), plan, 0, *arguments)


class NativeCuda(Native):
    """Works on torch's current stream, in memory from torch's allocator, and never waits."""

    def _launch(self, run: Callable[..., None], plan: Any, *arguments: Any) -> None:
        index = self.device.index
        with torch.cuda.device(index):
            place = (index, 0, current_stream(index))
            if plan.on_device is None:
                plan.on_device = self._upload(place, plan)
            run(place, plan, plan.on_device.data_ptr(), *arguments)

    def _upload(self, place: tuple[int, int, int], plan: Any) -> Tensor:
        memory = torch.empty(plan.device_bytes, dtype=torch.uint8, device=self.device)
        if plan.table_bytes <= self._extension.ARGUMENT_BYTES or torch.cuda.is_current_stream_capturing():
            self._driver.upload(place, plan, memory.data_ptr())
        else:
            pinned = torch.empty(plan.table_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
            plan.copy_table(pinned.data_ptr())
            memory[: plan.table_bytes].copy_(pinned, non_blocking=True)
        return memory
