"""Pass two in torch operations. A skip is a flag on the device, so no value is read to the host."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from precision_plugin._kernels import layouts, torch_rounding
from precision_plugin._kernels.backend import Control
from precision_plugin._kernels.formats import join, master_of, split
from precision_plugin._kernels.rules import SGD, Group, Operands, Rule, State
from precision_plugin._kernels.rules.sgd import ADDING
from precision_plugin._kernels.torch_lists import Lists, bucket_size
from precision_plugin._shims.tensors import foreach, local, settled_shard
from precision_plugin._trees import HALF


def _on_values(grad: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    if not grad.is_sparse:
        return change(grad)
    grad = grad.coalesce().clone()
    grad.values().copy_(change(grad.values()))
    return grad


class _Treatment:
    """The unscale, clip and skip of a `Control`, as tensors on one device. A skip leaves the gradients unchanged."""

    def __init__(self, control: Control, device: torch.device) -> None:
        self._device = device
        self.skip = None if (skip := control.skips()) is None else skip.to(device)
        factor = control.unscaling() * control.clipping()
        self.factor = self._unless_skipped(factor, 1.0) if isinstance(factor, Tensor) or factor != 1.0 else None
        self.divisor = None if self.factor is None else self.factor.reciprocal().float()  # for the fused optimizers
        self.limit = self._unless_skipped(control.max_value, math.inf) if control.max_value else None

    def _unless_skipped(self, value: Tensor | float, otherwise: float) -> Tensor:
        if not isinstance(value, Tensor):
            value = torch.full((), value, dtype=torch.float32, device=self._device)
        value = value.to(self._device)
        return value if self.skip is None else torch.where(self.skip, otherwise, value)

    def applied(self, grads: list[Tensor]) -> list[Tensor]:
        """Return unscaled and clipped copies of the gradients, or the same list if there is nothing to do."""
        if self.factor is not None:
            grads = list(foreach.mul(grads, self.factor.to(grads[0].dtype.to_real())))
        if (limit := self.limit) is None:
            return grads
        if grads[0].is_sparse:
            return [_on_values(grad, lambda values: values.clamp(-limit, limit)) for grad in grads]
        return list(foreach.clamp_min(foreach.clamp_max(grads, [limit] * len(grads)), [-limit] * len(grads)))

    def count(self, lists: Lists) -> None:
        if lists.steps:
            foreach.add_(lists.steps, self._unless_skipped(1.0, 0.0), alpha=1)

    def operands(self, group: Group, lists: Lists) -> Operands:
        lr = group.lr
        if isinstance(lr, Tensor):
            lr = lr.to(self._device, lists.weights[0].dtype).reshape(())
        return Operands(lists.weights, lists.grads, lists.steps, lists.moments, lr, self.skip, lists.scalars)


def _zeros_if_skipped(o: Operands, fused: bool) -> Operands:
    """Replace the gradients with zeros if the step is skipped.

    A formula skips by setting its coefficients to zero. That is not enough for a non-finite gradient, since such a
    value times zero is NaN.
    """
    if (skip := o.skip) is None:
        return o
    if not fused:
        return o._replace(grads=[_on_values(grad, lambda values: values.masked_fill(skip, 0.0)) for grad in o.grads])
    # No foreach operation takes a condition, but the fused optimizers do. So a fused SGD step adds the gradients to
    # zeros, unless the step is skipped.
    zeros = list(foreach.mul(o.weights, 0.0))
    assert SGD.fused is not None
    SGD.fused(ADDING, Operands(zeros, o.grads, [], [], 1.0, skip), None)
    return o._replace(grads=zeros)


def _by_dtypes(params: Sequence[Tensor]) -> list[list[Any]]:
    """Group the parameters that have a gradient by dtype, by gradient dtype, and by whether they have a master."""
    found = defaultdict(list)
    for p in params:
        if (grad := p.grad) is not None:
            found[dtype := p.dtype, grad.dtype, dtype in HALF and master_of(p) is not None].append(p)
    return list(found.values())


class TorchPlan:
    """The torch back end's plan, which accepts the dense float32 and half tensors of one device, in lists."""

    def __init__(self, device: torch.device, fused: bool, rule: Rule, groups: list[Group], state: State) -> None:
        self.device, self._fused, self._rule, self._state = device, fused, rule, state
        self._singly: list[Group] = []  # groups of one parameter each, whose update needs random bits
        self._lists: list[tuple[Group, Lists]] = []
        self._params: list[Tensor] = []
        self.rest: list[Group] = []
        alike = [(group, _by_dtypes(group.params)) for group in groups]
        # Gradients may be unscaled in place, and half weights are written back from copies. So a parameter is rejected
        # if one of these tensors shares memory with another.
        written: list[Any] = []
        owners: list[Tensor] = []
        for params in (params for _, lists in alike for params in lists):
            self._params += params
            written += [p.grad if type(p) in layouts.PLAIN else local(p.grad) for p in params]
            written += params if params[0].dtype in HALF else []
            owners += params * (2 if params[0].dtype in HALF else 1)
        self.has_float16_grad = any([own[0].grad.dtype is torch.float16 for _, lists in alike for own in lists])
        shared = {id(owners[index]) for index in layouts.overlapping(written)}
        for group, lists in alike:
            rest = [p for params in lists for p in params if id(p) in shared] if shared else []
            for params in lists:
                if apart := [p for p in params if id(p) not in shared] if shared else params:
                    rest += self._take(group, apart, state)
            if rest:
                self.rest.append(group._replace(params=rest))

    def _take(self, group: Group, params: list[Tensor], state: State) -> list[Tensor]:
        """Add the parameters to the plan, and return those that the plan cannot accept."""
        rest = []
        if group.seeds:
            drawing = {id(p): p for p in params if torch_rounding.draws_bits(group, p, state)}
            for p in drawing.values():
                if Lists.of([p], group, state, settled_shard).fit(self.device):
                    self._singly.append(group._replace(params=[p]))
                else:
                    rest.append(p)
            params = [p for p in params if id(p) not in drawing]
        return rest + (self._take_together(group, params, state) if params else [])

    def _take_together(self, group: Group, params: list[Tensor], state: State) -> list[Tensor]:
        lists = Lists.of(params, group, state, settled_shard)
        if lists.fit(self.device):
            self._lists.append((group, lists))
            return []
        fits = [lists.take([index]).fit(self.device) for index in range(len(params))]
        if any(fits):
            self._lists.append((group, lists.take([index for index, fit in enumerate(fits) if fit])))
        return [p for p, fit in zip(params, fits, strict=True) if not fit]

    def total(self, factor: float) -> None:
        return None

    @torch.no_grad()
    def update(self, control: Control) -> None:
        treatment, size = _Treatment(control, self.device), bucket_size(self.device)
        whole = self._rule.needs_whole_tensors
        increment_version(self._params)
        for group in self._singly:
            update_each(self._rule, [group], self._state, control)
        for group, lists in self._lists:
            treatment.count(lists)
            if lists.weights[0].dtype in HALF:
                for bucket in lists.pieces(None if whole else size).buckets(size):
                    self._update_halves(group, bucket, treatment, control.write_grads)
            else:
                needs_no_copy = self._in_place(group, treatment, control.write_grads) and not whole
                for bucket in [lists] if needs_no_copy else lists.buckets(size):
                    self._update(group, bucket, treatment, control.write_grads)

    def _fused_rule(self, group: Group) -> Callable[[Any, Operands, Tensor | None], None] | None:
        return self._rule.fused if self._fused and self._rule.can_fuse(group.settings) else None

    def _in_place(self, group: Group, treatment: _Treatment, write_grads: bool) -> bool:
        """Whether a single call of a fused optimizer can do the whole update, without copying any gradient."""
        fuses = self._fused_rule(group) is not None
        return fuses and treatment.limit is None and (write_grads or treatment.factor is None)

    def _update(self, group: Group, lists: Lists, treatment: _Treatment, write_grads: bool) -> None:
        fused, o = self._fused_rule(group), treatment.operands(group, lists)
        if fused is not None and self._in_place(group, treatment, write_grads):
            fused(group.settings, o, treatment.divisor)
            return
        grads = treatment.applied(o.grads)
        if write_grads and grads is not o.grads:
            foreach.copy_(o.grads, grads)
        if fused is not None:
            fused(group.settings, o._replace(grads=grads), None)
        else:
            self._rule.formula(group.settings, _zeros_if_skipped(o._replace(grads=grads), self._fused))

    def _update_halves(self, group: Group, lists: Lists, treatment: _Treatment, write_grads: bool) -> None:
        weights, grads = layouts.Concatenated(lists.weights), layouts.Concatenated(lists.grads)
        masters = layouts.Concatenated(lists.masters) if lists.masters else None
        master = None if masters is None else masters.whole
        values, wide = join(weights.whole, master), grads.whole.to(torch.float32, copy=True)
        self._update(group, lists._replace(weights=weights.cut(values), grads=grads.cut(wide)), treatment, True)
        split(values, weights.whole, master)
        if write_grads:
            grads.whole.copy_(wide)
        for concatenated in (weights, masters, grads if write_grads else None):
            if concatenated is not None:
                concatenated.write_back()


def update_each(rule: Rule, groups: list[Group], state: State, control: Control) -> None:
    """Update the parameters one at a time, with the update rule's formula.

    This serves the parameters that no back end accepts, and differentiable steps, which autograd records.
    """
    params = [(group, p) for group in groups for p in group.params if p.grad is not None]
    treatments = {device: _Treatment(control, device) for device in {p.device for _, p in params}}
    # All gradients are read before any is written, since they may share memory.
    grads = [
        treatments[p.device].applied([local(p.grad).to(torch.promote_types(p.dtype, torch.float32))])[0]
        for _, p in params
    ]
    for (group, p), grad in zip(params, grads, strict=True):
        lists, treatment = Lists.of([p], group, state, local), treatments[p.device]
        (weight,), (stored,), master = lists.weights, lists.grads, next(iter(lists.masters), None)
        if control.write_grads and grad is not stored:
            stored.copy_(grad)
        treatment.count(lists)
        increment_version(p)
        if torch_rounding.draws_bits(group, p, state):
            # The float32 gradient stands in for the weight here, so that the learning rate is cast to float32.
            o = treatment.operands(group, lists._replace(weights=[grad], grads=[grad]))
            torch_rounding.update(rule, group, p, state, _zeros_if_skipped(o, fused=False)._replace(weights=[weight]))
            continue
        value = join(weight, master) if p.dtype in HALF else weight
        moments = [[_as_real(moment)] for (moment,) in lists.moments]
        lists = lists._replace(weights=[_as_real(value)], grads=[_as_real(grad)], moments=moments)
        rule.formula(group.settings, _zeros_if_skipped(treatment.operands(group, lists), fused=False))
        if value is not weight:
            split(value, weight, master)


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
