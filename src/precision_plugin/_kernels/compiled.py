"""The code that the CPU and CUDA back ends share. The extension plans the kernel launches, and a subclass runs them."""

import functools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from precision_plugin._kernels import layouts
from precision_plugin._kernels.activations import BAND, Coded
from precision_plugin._kernels.backend import COLUMNS, AtRandom, Control, Grads
from precision_plugin._kernels.formats import ATTRIBUTE
from precision_plugin._kernels.rules import Group, Rule, State
from precision_plugin._shims.tensors import settled_shard

_DLPACK_DEVICE = {"cpu": 1, "cuda": 2}


class Compiled(ABC):
    name: str

    def __init__(self, extension: ModuleType, device: torch.device) -> None:
        self.device = device
        self.empty = functools.partial(torch.empty, device=device)
        where = _DLPACK_DEVICE[device.type], device.index or 0
        self._viewer = extension.Viewer(Tensor, layouts.PLAIN, where, settled_shard)

    @abstractmethod
    def upload(self, table: Any) -> Tensor:
        """Allocate the kernels' working memory on this device, and copy the table of tensors to its start."""

    @abstractmethod
    def run(self, launches: Any) -> None: ...

    def measure(self, grads: Grads, factor: Tensor | float, peaks: bool) -> tuple[Tensor, list[int]]:
        table = self._viewer.plan_grads(list(grads))
        block, sums = self.upload(table), self.empty((1 + len(table), COLUMNS), dtype=torch.float64)
        tensor = factor.to(self.device, torch.float32) if isinstance(factor, Tensor) else None
        number, address = (factor, 0) if tensor is None else (1.0, tensor.data_ptr())
        self.run(table.pass_one(block.data_ptr(), sums.data_ptr(), True, number, address))
        return sums, table.rejected

    def plan(self, rule: Rule, groups: list[Group], state: State) -> "CompiledPlan":
        return CompiledPlan(self, self._viewer.plan_step(rule.name, groups, state, ATTRIBUTE), groups)

    def join(self, value: Tensor, weight: Tensor, master: Tensor | None) -> bool:
        return self._convert(self._viewer.plan_conversion(value, weight, master, None), joins=True)

    def split(self, value: Tensor, weight: Tensor, master: Tensor | None, at_random: AtRandom | None) -> bool:
        return self._convert(self._viewer.plan_conversion(value, weight, master, at_random), joins=False)

    def _convert(self, table: Any, joins: bool) -> bool:
        if table.rejected:
            return False
        block = self.upload(table)
        self.run(table.conversion(block.data_ptr(), joins))
        return True

    def encode(self, values: Tensor) -> Coded:
        sums = values.new_zeros((math.ceil(len(values) / BAND), values.shape[1]), dtype=torch.float32)
        self.run(self._viewer.coding("survey", values, 0, 0, sums.data_ptr()))
        coded = Coded.blank(values, sums.sum(0).reciprocal_())
        self.run(self._viewer.coding("encode", values, *map(Tensor.data_ptr, coded)))
        return coded

    def decode(self, coded: Coded, values: Tensor) -> None:
        self.run(self._viewer.coding("decode", values, *map(Tensor.data_ptr, coded)))


class CompiledPlan:
    """The plan of one step. Its table of tensors is uploaded once, and serves both passes."""

    def __init__(self, backend: Compiled, table: Any, groups: list[Group]) -> None:
        self._backend, self._table, self._block = backend, table, backend.upload(table)
        self.device, self.has_float16_grad = backend.device, table.has_float16_grad
        rejected = defaultdict(list)
        for row in table.rejected:
            rejected[table.group_of(row)].append(table.weights[row])
        self.rest = [groups[index]._replace(params=params) for index, params in rejected.items()]

    def total(self, factor: float) -> Tensor:
        total = self._backend.empty((COLUMNS,), dtype=torch.float64)
        self._backend.run(self._table.pass_one(self._block.data_ptr(), total.data_ptr(), False, factor, 0))
        return total

    def update(self, control: Control) -> None:
        given = (
            (control.measured, torch.float64),
            (control.grad_scale, torch.float32),
            (control.found_inf, torch.float32),
        )
        tensors = [None if tensor is None else tensor.to(self._backend.device, dtype) for tensor, dtype in given]
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        numbers = control.unscale, control.max_norm, control.max_value, control.write_grads
        increment_version(self._table.weights)
        self._backend.run(self._table.pass_two(self._block.data_ptr(), *addresses, *numbers))
