"""Runs an optimizer's parameter groups and state, in torch's layout, through the kernels."""

import dataclasses
from collections.abc import Iterable
from itertools import repeat
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin import _kernels
from precision_plugin._kernels.interface import Control, Hyper, Row, Rule
from precision_plugin._kernels.masters import ATTRIBUTE, HALF, fitted_master

_TORCH_RULES = {torch.optim.Adam: Rule.ADAM, torch.optim.AdamW: Rule.ADAM, torch.optim.SGD: Rule.SGD}
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
Group = dict[str, Any]


def torch_rule(optimizer: Optimizer) -> Rule | None:
    """The rule of a plain torch optimizer. A subclass has none, since it may step in its own way."""
    return _TORCH_RULES.get(type(optimizer))


def gradients(optimizer: Optimizer) -> list[Tensor]:
    return [g for group in optimizer.param_groups for p in group["params"] if (g := p.grad) is not None]


def _hyper(rule: Rule, group: Group) -> Hyper:
    lr = group["lr"]
    # A rate on the GPU is read there, so that a captured graph can follow a schedule.
    lr = lr if isinstance(lr, Tensor) and (lr.is_cuda or lr.requires_grad) else float(lr)
    decay, maximize = float(group["weight_decay"]), bool(group.get("maximize"))
    if rule is Rule.SGD:
        return Hyper(
            lr, float(group["momentum"]), float(group["dampening"]), weight_decay=decay, maximize=maximize,
            decoupled=bool(group.get("wd_after_momentum")), nesterov=bool(group["nesterov"]),
        )  # fmt: skip
    return Hyper(
        lr, float(group["betas"][0]), float(group["betas"][1]), float(group["eps"]), decay,
        decoupled=bool(group["decoupled_weight_decay"]), maximize=maximize,
        bias_correction=bool(group.get("bias_correction", True)),
        grad_averaging=rule is Rule.ADAM or bool(group["grad_averaging"]),
        always_adapt=bool(group.get("use_nvlamb")),
    )  # fmt: skip


def _zeros(p: Tensor) -> Tensor:
    return torch.zeros_like(p, dtype=torch.float32 if p.dtype in HALF else p.dtype, requires_grad=False)


def _rows(optimizer: Optimizer, rule: Rule, fresh: set[int]) -> list[Row] | None:
    """None if some state is still missing.

    This is much of a step over small tensors, so it goes column by column, at the speed of
    `map`, and avoids hashing tensors, which runs Python code.
    """
    rows: list[Row] = []
    states = dict(zip(map(id, optimizer.state), optimizer.state.values(), strict=True))
    for group in optimizer.param_groups:
        hyper, params = _hyper(rule, group), group["params"]
        grads = list(map(attrgetter("grad"), params))
        if any(map(is_, grads, repeat(None))):
            params, grads = [p for p in params if p.grad is not None], [g for g in grads if g is not None]
        names: list[str | None] = ["step", *_MOMENTS[:2], _MOMENTS[2] if group.get("amsgrad") else None]
        if rule is Rule.SGD:
            names = [None, "momentum_buffer" if hyper.beta1 else None, None, None]
        own = list(map(states.get, map(id, params), repeat({})))
        columns = [list(map(dict.get, own, repeat(name))) if name else repeat(None) for name in names]
        if any(any(map(is_, column, repeat(None))) for name, column in zip(names, columns, strict=True) if name):
            return None
        hypers: Iterable[Hyper] = repeat(hyper)
        if fresh:  # torch starts SGD's momentum at the gradient: from zeros, that is one undamped step
            hypers = [hyper._replace(beta2=0.0) if id(p) in fresh else hyper for p in params]
        masters = map(getattr, params, repeat(ATTRIBUTE), repeat(None))
        rows += zip(hypers, params, grads, masters, *columns, strict=False)
    return rows


def _stepping(optimizer: Optimizer, rule: Rule) -> list[tuple[Group, Tensor]]:
    pairs = [(group, p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    for _, p in pairs:
        if p.grad.is_sparse and rule is not Rule.SGD:
            raise RuntimeError(
                f"{type(optimizer).__name__} does not support sparse gradients. "
                "Give those parameters to torch.optim.SparseAdam, or make the embedding dense."
            )
    return pairs


def _create_state(optimizer: Optimizer, rule: Rule) -> set[int]:
    fresh = set()
    for group, p in _stepping(optimizer, rule):
        if rule is not Rule.SGD:
            state = optimizer.state[p]
            if "step" not in state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=p.device if p.is_cuda else "cpu")
            state.update(
                {name: _zeros(p) for name in _MOMENTS[: 3 if group.get("amsgrad") else 2] if name not in state}
            )
        elif group["momentum"] and optimizer.state[p].get("momentum_buffer") is None:
            assert p.grad is not None
            sparse = p.grad.is_sparse and not group["weight_decay"]
            optimizer.state[p]["momentum_buffer"] = _zeros(p.grad if sparse else p)
            fresh.add(id(p))
    return fresh


def _mend_state(optimizer: Optimizer, rule: Rule) -> None:
    """Give state that was loaded, or whose parameter has moved, the form that the kernels take."""
    for _, p in _stepping(optimizer, rule):
        fitted_master(p)
        state = optimizer.state.get(p, {})
        for name in _MOMENTS:
            if (moment := state.get(name)) is None or moment.is_sparse:
                continue
            if moment.shape != p.shape:
                raise ValueError(
                    f"The optimizer's {name} has shape {tuple(moment.shape)}, but its parameter has "
                    f"{tuple(p.shape)}. Load the state of this model, or delete optimizer.state[parameter]."
                )
            like = torch.empty_like(p, device="meta") if type(moment) is Tensor else moment
            dtype = torch.float32 if p.dtype in HALF else p.dtype
            if (moment.dtype, moment.device, moment.stride()) != (dtype, p.device, like.stride()):
                state[name] = _zeros(p).copy_(moment)
        if "step" in state and (p.is_cuda or p.is_cpu):
            state["step"] = torch.as_tensor(state["step"], dtype=torch.float32, device=p.device)


def update(optimizer: Optimizer, rule: Rule, control: Control) -> None:
    """One step. The host waits for the device only if state must be created, which a skip must not do."""
    if rule is Rule.LAMB:
        control = _with_lamb_clipping(optimizer, control)
    fresh: set[int] = set()
    rows = _rows(optimizer, rule, fresh)
    if rows is None:
        if control.factors() is None:
            return
        fresh = _create_state(optimizer, rule)
        rows = _rows(optimizer, rule, fresh) or []

    def mended() -> list[Row]:
        _mend_state(optimizer, rule)
        return _rows(optimizer, rule, fresh) or []

    _kernels.update(rule, rows, control, mended)


def refuse_shards(optimizer: Optimizer, name: str) -> None:
    if any(hasattr(p, "to_local") for group in optimizer.param_groups for p in group["params"]):
        raise ValueError(
            f"{name} needs the norm of each whole tensor, but these parameters are sharded. "
            "Use DDP, or FusedAdamW or FusedSGD."
        )


def _with_lamb_clipping(optimizer: Optimizer, control: Control) -> Control:
    limit = optimizer.param_groups[0]["max_grad_norm"]
    if not limit:
        return control
    measured = control.measured
    if measured is None:
        measured = _kernels.measure([g for g in gradients(optimizer) if not g.is_sparse])[0]
    return dataclasses.replace(control, measured=measured, max_norm=min(control.max_norm or limit, limit))
