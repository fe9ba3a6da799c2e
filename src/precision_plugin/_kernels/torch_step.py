"""Pass two in torch operations. A skip is a flag on the device, so no value is read to the host."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from precision_plugin._kernels import layouts
from precision_plugin._kernels.backend import Control, Group, State
from precision_plugin._kernels.formats import HALF, MASTER_DTYPES, join, master_of, split
from precision_plugin._kernels.rules import SGD, Operands, Rule
from precision_plugin._torch_shim import foreach, local, settled_shard

_PLAIN = (Tensor, torch.nn.Parameter)
# With these settings, SGD adds the gradients to the weights.
_ADDING = SGD.settings(dict(momentum=0, dampening=0, weight_decay=0, nesterov=False, maximize=True))


def bucket_size(device: torch.device) -> int:
    """How many values are copied at a time: what a CPU's cache holds, or what keeps a GPU busy."""
    return 2**19 if device.type == "cpu" else 2**25


class _Row(NamedTuple):
    weight: Tensor
    grad: Tensor
    master: Any  # these two are tensors, or None where there is none
    step: Any
    moments: list[Tensor]  # None where one is missing


def _row(p: Tensor, group: Group, state: State, unwrap: Callable[[Any], Any]) -> _Row:
    own: dict[Any, Any] = state.get(p, {}) if group.keys else {}
    tensors: list[Any] = [p, p.grad, *([own.get(key) for key in group.keys] or [None])]
    weight, grad, step, *moments = tensors if type(p) in _PLAIN else map(unwrap, tensors)
    return _Row(weight, grad, master_of(p) if p.dtype in HALF else None, step, moments)


def _on_values(grad: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    if not grad.is_sparse:
        return change(grad)
    grad = grad.coalesce().clone()
    grad.values().copy_(change(grad.values()))
    return grad


class _Treatment:
    """What a Control asks for, as tensors on one device. A skipped step leaves the gradients as they are."""

    def __init__(self, control: Control, device: torch.device) -> None:
        self._device = device
        self.skip = None if (skip := control.skips()) is None else skip.to(device)
        factor = control.unscaling() * control.clipping()
        self.factor = self._unless_skipped(factor, 1.0) if isinstance(factor, Tensor) or factor != 1.0 else None
        self.limit = self._unless_skipped(control.max_value, math.inf) if control.max_value else None

    def _unless_skipped(self, value: Tensor | float, otherwise: float) -> Tensor:
        if not isinstance(value, Tensor):
            value = torch.full((), value, dtype=torch.float32, device=self._device)
        value = value.to(self._device)
        return value if self.skip is None else torch.where(self.skip, otherwise, value)

    def applied(self, grads: list[Tensor]) -> list[Tensor]:
        """Unscaled and clipped copies, or the same list if there is nothing to do."""
        if self.factor is not None:
            grads = list(foreach.mul(grads, self.factor.to(grads[0].dtype.to_real())))
        if (limit := self.limit) is None:
            return grads
        if grads[0].is_sparse:
            return [_on_values(grad, lambda values: values.clamp(-limit, limit)) for grad in grads]
        return list(foreach.clamp_min(foreach.clamp_max(grads, [limit] * len(grads)), [-limit] * len(grads)))

    def count(self, rows: list[_Row]) -> None:
        if rows[0].step is None:
            return
        taken = self._unless_skipped(1.0, 0.0)
        foreach.add_([row.step for row in rows], taken, alpha=1)

    def operands(self, group: Group, rows: list[_Row], weights: list[Tensor], grads: list[Tensor]) -> Operands:
        lr = group.lr.to(self._device).reshape(()) if isinstance(group.lr, Tensor) else group.lr
        moments = [list(column) for column in zip(*(row.moments for row in rows), strict=True)]
        return Operands(weights, grads, [row.step for row in rows], moments, lr, self.skip)


def _zeros_if_skipped(o: Operands, fused: bool) -> Operands:
    """What a formula needs, since a non-finite gradient times zero is not zero."""
    if (skip := o.skip) is None:
        return o
    if not fused:
        return o._replace(grads=[_on_values(grad, lambda values: values.masked_fill(skip, 0.0)) for grad in o.grads])
    # No foreach operation takes a condition, but the fused optimizers do.
    zeros = list(foreach.mul(o.weights, 0.0))
    assert SGD.fused is not None
    SGD.fused(_ADDING, Operands(zeros, o.grads, [], [], 1.0, skip), None)
    return o._replace(grads=zeros)


class TorchPlan:
    """Takes the dense float32 and half tensors of one device, in lists."""

    def __init__(self, device: torch.device, fused: bool, rule: Rule, groups: list[Group], state: State) -> None:
        self._device, self._fused, self._rule = device, fused, rule
        found = [
            (index, p, _row(p, group, state, settled_shard))
            for index, group in enumerate(groups)
            for p in group.params
            if p.grad is not None
        ]
        visible = [place for place, (_, _, row) in enumerate(found) if self._sees(row.weight) and self._sees(row.grad)]
        written = [tensor for place in visible for tensor in found[place][2][:2]]
        usable = set(visible) - {visible[index // 2] for index in layouts.overlapping(written)}
        lists: dict[tuple[Any, ...], list[_Row]] = defaultdict(list)
        rest = defaultdict(list)
        for place, (index, p, row) in enumerate(found):
            if place in usable and self._fits(row, groups[index]):
                lists[index, row.weight.dtype, row.grad.dtype, row.master is None].append(row)
            else:
                rest[index].append(p)
        self._params = [p for _, p, _ in found]
        self._lists = [(groups[key[0]], rows) for key, rows in lists.items()]
        self.rest = [groups[index]._replace(params=params) for index, params in rest.items()]

    def _sees(self, tensor: Any) -> bool:
        return type(tensor) in _PLAIN and tensor.layout is torch.strided and tensor.device == self._device

    def _fits(self, row: _Row, group: Group) -> bool:
        weight, float32 = row.weight, torch.float32
        if not (weight.dtype is float32 or weight.dtype in HALF) or row.grad.dtype not in (weight.dtype, float32):
            return False
        beside = [(moment, float32) for moment in row.moments]
        if row.master is not None:
            beside.append((row.master, MASTER_DTYPES[weight.dtype]))
        counts = bool(group.keys and group.keys[0])
        return (
            layouts.is_dense(weight)
            and layouts.laid_out_like(row.grad, weight)
            and all(self._sees(t) and t.dtype is dtype and layouts.laid_out_like(t, weight) for t, dtype in beside)
            and (not counts or (self._sees(row.step) and row.step.dtype is float32 and row.step.ndim == 0))
        )

    def total(self) -> None:
        return None

    @torch.no_grad()
    def update(self, control: Control) -> None:
        treatment = _Treatment(control, self._device)
        increment_version(self._params)
        for group, rows in self._lists:
            treatment.count(rows)
            if rows[0].weight.dtype in HALF:
                for bucket in self._buckets([piece for row in rows for piece in self._pieces(row)]):
                    self._update_halves(group, bucket, treatment, control.write_grads)
                continue
            for bucket in [rows] if self._in_place(treatment, control.write_grads) else self._buckets(rows):
                weights, grads = [row.weight for row in bucket], [row.grad for row in bucket]
                self._update(group, treatment.operands(group, bucket, weights, grads), treatment, control.write_grads)

    def _in_place(self, treatment: _Treatment, write_grads: bool) -> bool:
        """Whether one fused call does all, with no copy of a gradient."""
        fuses = self._fused and self._rule.fused is not None
        return fuses and treatment.limit is None and (write_grads or treatment.factor is None)

    def _update(self, group: Group, o: Operands, treatment: _Treatment, write_grads: bool) -> None:
        fused = self._rule.fused if self._fused else None
        if isinstance(o.lr, Tensor):
            o = o._replace(lr=o.lr.float())
        if fused is not None and self._in_place(treatment, write_grads):
            fused(group.settings, o, None if treatment.factor is None else treatment.factor.reciprocal().float())
            return
        grads = treatment.applied(o.grads)
        if write_grads and grads is not o.grads:
            foreach.copy_(o.grads, grads)
        if fused is not None:
            fused(group.settings, o._replace(grads=grads), None)
        else:
            self._rule.formula(group.settings, _zeros_if_skipped(o._replace(grads=grads), self._fused))

    def _update_halves(self, group: Group, rows: list[_Row], treatment: _Treatment, write_grads: bool) -> None:
        weights, grads = layouts.Packed([row.weight for row in rows]), layouts.Packed([row.grad for row in rows])
        masters = None if rows[0].master is None else layouts.Packed([row.master for row in rows])
        master = None if masters is None else masters.whole
        values, wide = join(weights.whole, master), grads.whole.to(torch.float32, copy=True)
        self._update(group, treatment.operands(group, rows, weights.cut(values), grads.cut(wide)), treatment, True)
        split(values, weights.whole, master)
        if write_grads:
            grads.whole.copy_(wide)
        for packed in (weights, masters, grads if write_grads else None):
            if packed is not None:
                packed.write_back()

    def _pieces(self, row: _Row) -> list[_Row]:
        """The row's tensors flat, and cut to the size of a bucket if the rule allows it."""
        size = max(1, row.weight.numel()) if self._rule.needs_whole_tensors else bucket_size(self._device)
        weights, grads, *moments = (layouts.flat(t).split(size) for t in (row.weight, row.grad, *row.moments))
        masters = [None] * len(weights) if row.master is None else layouts.flat(row.master).split(size)
        return [
            _Row(weight, grad, master, row.step, own)
            for weight, grad, master, *own in zip(weights, grads, masters, *moments, strict=True)
        ]

    def _buckets(self, rows: list[_Row]) -> Iterator[list[_Row]]:
        begin, size = 0, 0
        for index, row in enumerate(rows):
            if size and size + row.weight.numel() > bucket_size(self._device):
                yield rows[begin:index]
                begin, size = index, 0
            size += row.weight.numel()
        yield rows[begin:]


def update_each(rule: Rule, groups: list[Group], state: State, control: Control) -> None:
    """Tensor by tensor, by the rule's formula: for what no back end takes, and where autograd records the step."""
    found = [(group, p, _row(p, group, state, local)) for group in groups for p in group.params if p.grad is not None]
    treatments = {device: _Treatment(control, device) for device in {row.weight.device for _, _, row in found}}
    # All gradients are read before any is written, since they may share memory.
    grads = [
        treatments[row.weight.device].applied([row.grad.to(torch.promote_types(row.weight.dtype, torch.float32))])[0]
        for _, _, row in found
    ]
    for (group, p, row), grad in zip(found, grads, strict=True):
        if control.write_grads and grad is not row.grad:
            row.grad.copy_(grad)
        treatment, is_half = treatments[row.weight.device], row.weight.dtype in HALF
        value = join(row.weight, row.master) if is_half else row.weight
        weight, grad, *moments = (_as_real(tensor) for tensor in (value, grad, *row.moments))
        treatment.count([row])
        operands = treatment.operands(group, [row._replace(moments=moments)], [weight], [grad])
        rule.formula(group.settings, _zeros_if_skipped(operands, fused=False))
        if is_half:
            split(value, row.weight, row.master)
        increment_version(p)


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
