"""The two passes behind one interface: each tensor goes to a kernel if it fits, else to torch."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from precision_plugin._kernels import backends, torch_ops
from precision_plugin._kernels.interface import COLUMNS, Control, Group, Row, Rule, State, local
from precision_plugin._kernels.native import Native

Grads = Sequence[Tensor | None]


def _by_backend(tensors: Iterable[tuple[int, Tensor]]) -> list[tuple[Native | None, list[int]]]:
    indices = defaultdict(list)
    for index, tensor in tensors:
        indices[tensor.device].append(index)
    return [(backends.backend_for(device), own) for device, own in indices.items()]


def measure(grads: Grads, factor: float = 1.0, mended: Callable[[], Grads] | None = None) -> Tensor:
    """Pass one: multiply the gradients in place by `factor`, and sum them up as `interface` describes.

    None counts as empty. If one does not fit, `mended()` supplies them anew, with the values of
    sparse ones in their place.
    """
    for first in grads:
        if first is not None:
            break
    else:
        return torch.zeros(1 + len(grads), COLUMNS, dtype=torch.float64, device="cpu")
    backend = backends.backend_for(first.device)
    if backend and not (plan := backend.plan(Rule.MEASURE, grads)).rejected:
        if factor != 1.0:
            increment_version(plan.grads)
        return backend.measure(plan, factor)
    if factor != 1.0:
        increment_version([grad for grad in grads if grad is not None])
    return _measure_apart(grads if mended is None else mended(), factor, backend.device if backend else "cpu")


def _measure_apart(grads: Grads, factor: float, home: torch.device | str) -> Tensor:
    shards = {index: local(grad) for index, grad in enumerate(grads) if grad is not None}
    sums = torch.zeros(len(grads), COLUMNS, dtype=torch.float64, device=home)
    for backend, indices in _by_backend(shards.items()):
        if backend:
            plan = backend.plan(Rule.MEASURE, [shards[i] for i in indices])
            part = backend.measure(plan, factor)[1:].to(home)
            sums[slice(None) if len(indices) == len(grads) else indices] = part
            indices = [indices[i] for i in plan.rejected]
        if indices:
            sums[indices] = torch_ops.measure([shards[i] for i in indices], factor).to(home)
    return torch_ops.with_total(sums)


class Planned(NamedTuple):
    """Parameters, gradients and state that one kernel can take as they are. It holds their addresses."""

    backend: Native
    plan: Any

    def total(self) -> Tensor:
        return self.backend.total(self.plan)

    def update(self, control: Control) -> None:
        increment_version(self.plan.weights)
        self.backend.update(self.plan, control)


def plan_step(rule: Rule, groups: list[Group], state: State) -> Planned | None:
    first = next((p for group in groups for p in group.params if p.grad is not None), None)
    backend = None if first is None else backends.backend_for(first.device)
    if backend is None or (plan := backend.plan_groups(rule, groups, state)).rejected:
        return None
    return Planned(backend, plan)


def update(rule: Rule, rows: list[Row], control: Control) -> None:
    """Pass two, for any tensors."""
    if torch.is_grad_enabled():  # differentiable=True
        torch_ops.update(rule, rows, control)
        return
    shards = [cast(Row, (row[0], *(None if t is None else local(t) for t in row[1:]))) for row in rows]
    for backend, indices in _by_backend(enumerate(row[1] for row in shards)):
        if backend:
            plan = backend.plan(rule, [shards[i] for i in indices])
            backend.update(plan, control)
            indices = [indices[i] for i in plan.rejected]
        if indices:
            torch_ops.update(rule, [shards[i] for i in indices], control)
    increment_version([row[1] for row in rows])
