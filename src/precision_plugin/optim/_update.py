"""Runs an optimizer's parameter groups and state, in torch's layout, through the kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin import _kernels
from precision_plugin._kernels.interface import Control, Group, Hyper, Rule, is_sharded, rows_of
from precision_plugin._kernels.masters import HALF, fitted_master

_TORCH_RULES = {torch.optim.Adam: Rule.ADAM, torch.optim.AdamW: Rule.ADAM, torch.optim.SGD: Rule.SGD}
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
Settings = dict[str, Any]


def torch_rule(optimizer: Optimizer) -> Rule | None:
    """The rule of a plain torch optimizer. A subclass has none, since it may step in its own way."""
    return _TORCH_RULES.get(type(optimizer))


def _hyper(rule: Rule, group: Settings) -> Hyper:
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


def _state_keys(rule: Rule, group: Settings) -> tuple[str | None, ...]:
    if rule is Rule.SGD:
        return None, "momentum_buffer" if group["momentum"] else None, None, None
    return "step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq" if group.get("amsgrad") else None


def _stepping(optimizer: Optimizer, rule: Rule) -> list[tuple[Settings, Tensor]]:
    pairs = [(group, p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    for _, p in pairs:
        if p.grad.is_sparse and rule is not Rule.SGD:
            raise RuntimeError(
                f"{type(optimizer).__name__} does not support sparse gradients. "
                "Give those parameters to torch.optim.SparseAdam, or make the embedding dense."
            )
    return pairs


def _missing_state(optimizer: Optimizer, rule: Rule) -> list[tuple[Settings, Tensor, str]]:
    return [
        (group, p, name)
        for group, p in _stepping(optimizer, rule)
        for state in [optimizer.state.get(p, {})]
        for name in _state_keys(rule, group)
        if name and state.get(name) is None
    ]


def _new_state(group: Settings, p: Tensor, name: str) -> Tensor:
    if name == "step":
        return torch.zeros((), dtype=torch.float32, device=p.device if p.is_cuda else "cpu")
    return _zeros(p.grad if p.grad is not None and p.grad.is_sparse and not group["weight_decay"] else p)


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


class Update:
    """One step. It notes where the tensors are, so none may be replaced before `run`."""

    def __init__(self, optimizer: Optimizer, rule: Rule, differentiable: bool = False) -> None:
        self._optimizer, self._rule, self._differentiable = optimizer, rule, differentiable
        self._groups = [
            Group(_hyper(rule, group), group["params"], _state_keys(rule, group)) for group in optimizer.param_groups
        ]
        self._planned = None if differentiable else _kernels.plan_step(rule, self._groups, optimizer.state)

    def total(self) -> Tensor | None:
        """Pass one's total over the gradients that there are, if one kernel takes them all."""
        return None if self._planned is None else self._planned.total()

    def run(self, control: Control) -> None:
        """The host waits for the device only if state must be created, which a skip must not do."""
        if self._rule is Rule.LAMB:
            control = self._with_lamb_clipping(control)
        if self._planned is not None:
            self._planned.update(control)
            return
        with torch.set_grad_enabled(self._differentiable):
            _mend_and_update(self._optimizer, self._rule, self._groups, control)

    def _with_lamb_clipping(self, control: Control) -> Control:
        limit = self._optimizer.param_groups[0]["max_grad_norm"]
        if not limit:
            return control
        if control.measured is None:
            total = self.total()
            if total is None:
                total = _kernels.measure([p.grad for _, p in _stepping(self._optimizer, self._rule)])[0]
            control = control._replace(measured=total)
        return control._replace(max_norm=min(control.max_norm or limit, limit))


def _mend_and_update(optimizer: Optimizer, rule: Rule, groups: list[Group], control: Control) -> None:
    missing = _missing_state(optimizer, rule)
    if missing and control.factors() is None:
        return
    for group, p, key in missing:
        optimizer.state[p][key] = _new_state(group, p, key)
    _mend_state(optimizer, rule)
    # torch starts SGD's momentum at the gradient: from zeros, that is one undamped step.
    fresh = {id(p) for _, p, key in missing if key == "momentum_buffer"}
    rows = rows_of(groups, optimizer.state)
    rows = [(row[0]._replace(beta2=0.0), *row[1:]) if id(row[1]) in fresh else row for row in rows]
    _kernels.update(rule, rows, control)


def refuse_shards(optimizer: Optimizer, name: str) -> None:
    if any(is_sharded(p) for group in optimizer.param_groups for p in group["params"]):
        raise ValueError(
            f"{name} needs the norm of each whole tensor, but these parameters are sharded. "
            "Use DDP, or FusedAdamW or FusedSGD."
        )
