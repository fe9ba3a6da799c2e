"""Runs the two passes of a step on any tensors, converts half weights to float32 and back, and codes activations.

Pass one measures the gradients, and pass two updates the weights. Each tensor goes to the back end of its device.
Tensors that the back end rejects are handled with plain torch operations.
"""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from precision_plugin._kernels.activations import Coded
from precision_plugin._kernels.backend import COLUMNS, AtRandom, Control, Grads, Plan, with_total
from precision_plugin._kernels.choice import backend_for, choice_for
from precision_plugin._kernels.rules import Group, Rule, State
from precision_plugin._kernels.selfcheck import CODING
from precision_plugin._kernels.torch_lists import in_pieces
from precision_plugin._kernels.torch_step import update_each
from precision_plugin._shims.tensors import local


def measure(
    grads: Grads, factor: Tensor | float = 1.0, values_of: Callable[[int], Tensor] | None = None, peaks: bool = False
) -> Tensor:
    """Run pass one, as `Backend.measure` describes it. The result is on the first gradient's device.

    If the back end rejects a gradient, `values_of(index)` supplies the dense tensor that holds that gradient's values.
    """
    first = next((grad for grad in grads if grad is not None), None)
    if first is None:
        return torch.zeros(1 + len(grads), COLUMNS, dtype=torch.float64, device="cpu")
    if isinstance(factor, Tensor) or factor != 1.0:
        increment_version([grad for grad in grads if grad is not None])
    sums, rejected = backend_for(first.device).measure(grads, factor, peaks)
    if not rejected:
        return sums
    by_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for index in rejected:
        values = local(grads[index]) if values_of is None else values_of(index)
        by_device[values.device][index] = values
    rows = sums[1:]
    for device, own in by_device.items():
        for backend in (backend_for(device), choice_for(device).reference):
            if own:
                part, left = backend.measure(list(own.values()), factor, peaks)
                indices = list(own)
                rows[on_device(indices, sums.device)] = part[1:].to(sums)
                own = {indices[i]: own[indices[i]] for i in left}
    return with_total(rows)


def join(value: Tensor, weight: Tensor, master: Tensor | None) -> None:
    """Write the unrounded value of a weight and its master into `value`.

    Autograd, modes and tracers do not see a kernel, so call this function and the next three inside `unobserved()`.
    """
    if not backend_for(weight.device).join(value, weight, master):
        choice_for(weight.device).reference.join(value, weight, master)


def split(value: Tensor, weight: Tensor, master: Tensor | None, at_random: AtRandom | None = None) -> None:
    """Write `value` into a weight and its master, as `Backend.split` describes it."""
    # The random bits start anew in each piece, and follow its indices and not its memory. Stored runs resume with them.
    for part, half, rest in [(value, weight, master)] if at_random is None else in_pieces(value, weight, master):
        if at_random is not None and not (part.is_contiguous() and half.dtype is torch.bfloat16):
            split(ordered := part.contiguous(), torch.empty_like(ordered, dtype=torch.bfloat16), None, at_random)
            half.copy_(part.copy_(ordered))
        elif not backend_for(half.device).split(part, half, rest, at_random):
            choice_for(half.device).reference.split(part, half, rest, at_random)


def encode(values: Tensor) -> Coded:
    """Code a contiguous matrix in 8 bits, as activations.py describes it."""
    return backend_for(values.device, CODING).encode(values)


def decode(coded: Coded, dtype: torch.dtype) -> Tensor:
    values = torch.empty_like(coded.codes, dtype=dtype)
    backend_for(values.device, CODING).decode(coded, values)
    return values


def on_device(indices: list[int], device: torch.device) -> Tensor:
    """Return the indices as a tensor on the device. Indexing with a list would make the host wait for the copy."""
    return torch.tensor(indices, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


class Step:
    """One optimizer's step. It records the tensors' addresses, so replace no tensor before `update`."""

    def __init__(self, rule: Rule, groups: list[Group], state: State, differentiable: bool = False) -> None:
        self._rule, self._state = rule, state
        self._plans: dict[torch.device, Plan] = {}
        self.rest = groups  # the parameters that no back end accepts
        while not differentiable:
            devices = (p.device for group in self.rest for p in group.params if p.grad is not None)
            if (device := next((one for one in devices if one not in self._plans), None)) is None:
                break
            self._plans[device] = plan = backend_for(device, rule).plan(rule, self.rest, state)
            self.rest = plan.rest
        # The plan that holds every gradient, if one does. Asking it saves a visit to each tensor.
        self.only_plan = next(iter(self._plans.values())) if len(self._plans) == 1 and not self.rest else None

    def update(self, control: Control) -> None:
        for plan in self._plans.values():
            plan.update(control)
        if self.rest:
            update_each(self._rule, self.rest, self._state, control)
