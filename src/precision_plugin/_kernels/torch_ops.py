"""The back end of plain torch operations: the reference, and the fallback for anything else."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from precision_plugin._kernels.interface import COLUMNS, LARGEST, SQUARES, Control, Hyper, Row, Rule
from precision_plugin._kernels.masters import HALF, join, split


def with_total(per_tensor: Tensor) -> Tensor:
    total = per_tensor.sum(0)
    total[LARGEST] = per_tensor[:, LARGEST].max()
    return torch.cat([total[None], per_tensor])


@torch.no_grad()
def measure(grads: Sequence[Tensor], factor: float) -> Tensor:
    """One row per gradient, on the CPU."""
    if factor != 1.0:
        # One tensor can be the gradient of two parameters.
        for grad in {(g.data_ptr() or id(g), g.shape, g.stride()): g for g in grads}.values():
            grad.mul_(factor)
    sums = torch.zeros(len(grads), COLUMNS, dtype=torch.float64)
    for row, grad in zip(sums, grads, strict=True):
        if grad.numel():
            values = torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad
            low, high = torch.stack(values.aminmax()).tolist()
            largest = max(-low, high) if math.isfinite(low) and math.isfinite(high) else math.inf
            row[SQUARES], row[LARGEST] = _squares(values, largest), largest
    return sums


def _squares(values: Tensor, largest: float) -> float:
    if largest in (0.0, math.inf):
        return largest
    values = values.float() if values.dtype in HALF else values
    shift = 2.0**-80 if largest > 2.0**40 else 2.0**90 if largest < 2.0**-40 else 1.0
    return float((values * shift).square_().sum()) / shift**2


def update(rule: Rule, rows: Sequence[Row], control: Control) -> None:
    factors = control.factors()
    if factors is None:
        return
    for hyper, weight, stored, master, step, *moments in rows:
        is_half = weight.dtype in HALF
        value = join(weight, master) if is_half else weight
        grad = stored.to(value.dtype)
        for factor in factors:
            grad = grad * factor if factor != 1.0 else grad
        if control.max_value:
            grad = grad.clamp(-control.max_value, control.max_value)
        if control.write_grads and grad is not stored:
            stored.copy_(grad)
        state = [moment for moment in moments if moment is not None]
        if rule is Rule.SGD:
            _sgd(hyper, value, grad, state)
        else:
            assert step is not None
            (_adam if rule is Rule.ADAM else _lamb)(hyper, value, grad, step, state)
        if is_half:
            split(value, weight, master)


def _fusable(value: Tensor, *others: Tensor) -> bool:
    return (
        not torch.is_grad_enabled()
        and value.device.type in ("cpu", "cuda")
        and all(
            type(t) in (Tensor, torch.nn.Parameter)
            and t.dtype is torch.float32
            and t.device == value.device
            and t.layout is torch.strided
            and t.is_contiguous()
            for t in (value, *others)
        )
    )


def _adam(hyper: Hyper, value: Tensor, grad: Tensor, step: Tensor, state: list[Tensor]) -> None:
    if not hyper.bias_correction:
        step += 1
        step = torch.full_like(step, 1e30)  # by then the corrections are 1
    fused = _fusable(value, grad, step, *state)
    adam(
        [value], [grad], state[:1], state[1:2], state[2:], [step],
        foreach=False, fused=fused, differentiable=torch.is_grad_enabled(), has_complex=value.is_complex(),
        amsgrad=len(state) == 3, beta1=hyper.beta1, beta2=hyper.beta2, lr=hyper.lr, eps=hyper.eps,
        weight_decay=hyper.weight_decay, decoupled_weight_decay=hyper.decoupled, maximize=hyper.maximize,
    )  # fmt: skip
    torch.autograd.graph.increment_version(value)


def _sgd(hyper: Hyper, value: Tensor, grad: Tensor, state: list[Tensor]) -> None:
    if hyper.decoupled and hyper.weight_decay:
        value.mul_(1 - hyper.lr * hyper.weight_decay)
    sgd(
        [value], [grad], [*state], foreach=False, fused=_fusable(value, grad, *state),
        weight_decay=0.0 if hyper.decoupled else hyper.weight_decay, momentum=hyper.beta1,
        lr=hyper.lr,  # type: ignore[arg-type]
        dampening=hyper.beta2, nesterov=hyper.nesterov, maximize=hyper.maximize,
    )  # fmt: skip
    torch.autograd.graph.increment_version(value)


def _lamb(hyper: Hyper, value: Tensor, grad: Tensor, step: Tensor, state: list[Tensor]) -> None:
    if value.is_complex():
        value, grad, *state = map(torch.view_as_real, (value, grad, *state))
    first, second = state
    step += 1
    count = step.item() if hyper.bias_correction else math.inf
    grad = -grad if hyper.maximize else grad
    if not hyper.decoupled:
        grad = grad.add(value, alpha=hyper.weight_decay)
    first.mul_(hyper.beta1).add_(grad, alpha=1 - hyper.beta1 if hyper.grad_averaging else 1.0)
    second.mul_(hyper.beta2).addcmul_(grad, grad, value=1 - hyper.beta2)
    move = first / (1 - hyper.beta1**count) / ((second / (1 - hyper.beta2**count)).sqrt_() + hyper.eps)
    if hyper.decoupled:
        move.add_(value, alpha=hyper.weight_decay)
    if hyper.weight_decay or hyper.always_adapt:
        weight_norm, move_norm = value.square().sum().sqrt(), move.square().sum().sqrt()
        move.mul_(torch.where((weight_norm > 0) & (move_norm > 0), weight_norm / move_norm, 1.0))
    value.sub_(move.mul_(hyper.lr))
