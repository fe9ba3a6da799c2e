"""The two passes behind one interface: each tensor goes to a kernel if it fits, else to torch."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from precision_plugin._kernels import backends, torch_ops
from precision_plugin._kernels.interface import COLUMNS, Control, Row, Rule, local


def _by_device(tensors: Iterable[Tensor]) -> dict[torch.device, list[int]]:
    indices = defaultdict(list)
    for index, tensor in enumerate(tensors):
        indices[tensor.device].append(index)
    return indices


def _plan(rule: Rule, items: list[Any], device: torch.device) -> tuple[Any, Any, list[int]]:
    """The back end, its plan, and the indices of the items that are left for torch."""
    backend = backends.backend_for(device)
    if backend is None:
        return None, None, list(range(len(items)))
    plan = backend.plan(rule, items)
    return backend, plan, plan.rejected


def measure(grads: list[Tensor], factor: float = 1.0, mended: Callable[[], list[Tensor]] | None = None) -> Tensor:
    """Pass one: multiply the gradients in place by `factor`, and sum them up as `interface` describes.

    If one does not fit, `mended()` supplies them anew, with the values of sparse ones in their place.
    """
    if not grads:
        return torch.zeros(1, COLUMNS, dtype=torch.float64, device="cpu")
    backend, plan, rest = _plan(Rule.MEASURE, grads, grads[0].device)
    if factor != 1.0:
        increment_version(grads)
    if not rest:
        return cast(Tensor, backend.measure(plan, len(grads), factor))

    grads = [local(grad) for grad in (grads if mended is None else mended())]
    home = backend.device if backend else "cpu"
    sums = torch.zeros(len(grads), COLUMNS, dtype=torch.float64, device=home)
    for device, indices in _by_device(grads).items():
        backend, plan, rest = _plan(Rule.MEASURE, [grads[i] for i in indices], device)
        if backend:
            part = backend.measure(plan, len(indices), factor)[1:].to(home)
            sums[slice(None) if len(indices) == len(grads) else indices] = part
        if rest := [indices[i] for i in rest]:
            sums[rest] = torch_ops.measure([grads[i] for i in rest], factor).to(home)
    return torch_ops.with_total(sums)


def update(rule: Rule, rows: list[Row], control: Control, mended: Callable[[], list[Row]]) -> None:
    """Pass two. If a row does not fit, `mended()` supplies the rows anew, with their state put in order."""
    if not rows:
        return
    if torch.is_grad_enabled():  # differentiable=True
        torch_ops.update(rule, mended(), control)
        return
    backend, plan, rest = _plan(rule, rows, rows[0][1].device)
    if not rest:
        backend.update(plan, control)
    else:
        shards = [(row[0], *(None if t is None else local(t) for t in row[1:])) for row in mended()]
        shard_rows = cast(list[Row], shards)
        for device, indices in _by_device(row[1] for row in shard_rows).items():
            backend, plan, rest = _plan(rule, [shard_rows[i] for i in indices], device)
            if backend:
                backend.update(plan, control)
            if rest:
                torch_ops.update(rule, [shard_rows[indices[i]] for i in rest], control)
    increment_version([row[1] for row in rows])
