"""The compiled back ends, for the CPU and for CUDA."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from precision_plugin._kernels.interface import COLUMNS, Control, Rule

_DLPACK_DEVICE = {"cpu": 1, "cuda": 2}


class Native:
    """One of the extension's drivers on one device. This class serves the CPU."""

    def __init__(self, extension: ModuleType, name: str, device: torch.device) -> None:
        self.name = name
        self.device = device
        self._extension = extension
        self._driver = extension.drivers()[name]
        self._viewer = extension.Viewer(Tensor, torch.nn.Parameter)

    def plan(self, rule: Rule, items: list[Any]) -> Any:
        """Check the tensors. Those listed in the plan's `rejected` will be left alone."""
        where = (_DLPACK_DEVICE[self.device.type], self.device.index or 0)
        return self._extension.Plan(self._viewer, int(rule), items, where)

    def measure(self, plan: Any, count: int, factor: float) -> Tensor:
        with self._launch(plan) as (arguments, workspace):
            self._driver.measure(*arguments, factor)
        return workspace[: 1 + count]

    def update(self, plan: Any, control: Control) -> None:
        inputs = [
            None if tensor is None else tensor.to(self.device, dtype)
            for tensor, dtype in (
                (control.measured, torch.float64),
                (control.grad_scale, torch.float32),
                (control.found_inf, torch.float32),
            )
        ]
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in inputs]
        with self._launch(plan) as (arguments, _):
            self._driver.update(
                *arguments,
                *pointers,
                control.unscale,
                control.max_norm,
                control.max_value,
                control.write_grads,
            )

    def _workspace(self, plan: Any) -> Tensor:
        return torch.empty(plan.workspace_rows, COLUMNS, dtype=torch.float64, device=self.device)

    @contextmanager
    def _launch(self, plan: Any) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
        workspace = self._workspace(plan)
        yield ((0, torch.get_num_threads(), 0), plan, 0, workspace.data_ptr()), workspace


class NativeCuda(Native):
    """Works on torch's current stream, in memory from torch's allocator, and never waits."""

    @contextmanager
    def _launch(self, plan: Any) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
        with torch.cuda.device(self.device):
            place = (self.device.index, 0, torch.cuda.current_stream().cuda_stream)
            entries = torch.frombuffer(plan.table(), dtype=torch.uint8)
            table = torch.empty_like(entries, device=self.device)
            if torch.cuda.is_current_stream_capturing():
                self._driver.upload(place, plan, table.data_ptr())
            else:
                table.copy_(entries.pin_memory(), non_blocking=True)
            workspace = self._workspace(plan)
            yield (place, plan, table.data_ptr(), workspace.data_ptr()), workspace
