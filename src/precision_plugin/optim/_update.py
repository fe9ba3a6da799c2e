"""Runs an optimizer's parameter groups and state, in torch's layout, through the kernels."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin import _kernels
from precision_plugin._kernels import half_weight
from precision_plugin._kernels.backend import Control, Group
from precision_plugin._kernels.formats import HALF, fitted_master, master_of
from precision_plugin._kernels.rules import ADAGRAD, ADAM, SGD, Rule, with_random_bits
from precision_plugin._torch_shim import is_sharded, on_stored
from precision_plugin.optim import _coded_state
from precision_plugin.optim._masters import give_masters

_TORCH_RULES = {torch.optim.Adam: ADAM, torch.optim.AdamW: ADAM, torch.optim.SGD: SGD, torch.optim.Adagrad: ADAGRAD}


class Storage(NamedTuple):
    """How a step stores what it works out."""

    state_bits: int = 32
    stochastic: bool = False  # bfloat16 weights that have no master are rounded at random
    masters: bool = False  # half weights that have none get one

    def with_that_of(self, optimizer: Optimizer) -> "Storage":
        own: Storage = getattr(optimizer, "_storage", self)
        return Storage(min(self.state_bits, own.state_bits), self.stochastic, own.masters)


PLAIN_STORAGE = Storage()


def torch_rule(optimizer: Optimizer) -> Rule | None:
    """The rule of a plain torch optimizer. A subclass has none, since it may step in its own way."""
    return _TORCH_RULES.get(type(optimizer))


def _state_dtype(p: Tensor) -> torch.dtype:
    return torch.float32 if p.dtype in HALF else p.dtype


def _zeros(like: Tensor) -> Tensor:
    return torch.zeros_like(like, dtype=_state_dtype(like), requires_grad=False)


def _scalar_on(device: torch.device, value: Tensor | float | None) -> Tensor:
    """Without a wait for the device."""
    if isinstance(value, Tensor):
        return value.to(device, torch.float32, non_blocking=value.is_cpu)
    return torch.full((), value or 0.0, dtype=torch.float32, device=device)


class Update:
    """One step. It notes where the tensors are, so none may be replaced before `run`."""

    @on_stored
    def __init__(
        self, optimizer: Optimizer, rule: Rule, differentiable: bool = False, storage: Storage = PLAIN_STORAGE
    ) -> None:
        storage = storage.with_that_of(optimizer)
        rule = rule.in_8_bits if storage.state_bits == 8 and rule.coded_moments else rule
        self._optimizer, self._rule, self._differentiable = optimizer, rule, differentiable
        self._groups = [rule.group(options) for options in optimizer.param_groups]
        if rule.coded or storage.stochastic:
            self._groups = with_random_bits(self._groups, storage.stochastic)
        for group in self._groups:
            half_weight.close(group.params)
            if storage.masters:
                give_masters(list(group.params))
            if group.codes:
                _coded_state.save_as_float32(optimizer)
                _coded_state.refit(group, optimizer.state)
        self._step = _kernels.Step(rule, self._groups, optimizer.state, differentiable)

    def total(self) -> Tensor | None:
        """Pass one's total over the gradients that there are, if one plan holds them all."""
        return self._step.total()

    @on_stored
    def run(self, control: Control) -> None:
        self._run(control)
        for group in self._groups:
            half_weight.refresh(group.params)

    def _run(self, control: Control) -> None:
        """The host waits for the device only if state must be created, which a skip must not do."""
        if not self._step.rest:
            self._step.update(self._with_own_clipping(control))
            return
        misfits = [(group, p) for group in self._step.rest for p in group.params if p.grad is not None]
        self._refuse_sparse([p for _, p in misfits])
        control = self._with_own_clipping(control)
        new = {id(p) for group, p in misfits if self._lacks(group, p, group.keys[1:])}
        creates = new or any(self._lacks(group, p, group.keys[:1]) for group, p in misfits)
        if creates and (skips := control.skips()) is not None and skips:
            return
        with torch.set_grad_enabled(self._differentiable):
            mended = [self._mend(group, p) for group, p in misfits]
            if any(mended):
                groups = self._with_first_steps(new)
                self._step = _kernels.Step(self._rule, groups, self._optimizer.state, self._differentiable)
            self._step.update(control)

    def _refuse_sparse(self, params: list[Tensor]) -> None:
        if not self._rule.takes_sparse and any(p.grad is not None and p.grad.is_sparse for p in params):
            raise RuntimeError(
                f"{type(self._optimizer).__name__} does not support sparse gradients. "
                "Give those parameters to torch.optim.SparseAdam, or make the embedding dense."
            )

    def _with_own_clipping(self, control: Control) -> Control:
        limit = self._rule.max_norm and self._rule.max_norm(self._optimizer.param_groups[0])
        if not limit:
            return control
        total = self.total() if control.measured is None else control.measured
        if total is None:
            total = _kernels.measure([p.grad for group in self._groups for p in group.params])[0]
        return control._replace(measured=total, max_norm=min(control.max_norm or limit, limit))

    def _lacks(self, group: Group, p: Tensor, keys: tuple[str | None, ...]) -> bool:
        state = self._optimizer.state.get(p, {})
        coded = () if group.codes_of(p, self._optimizer.state) is None else group.keys[1:]
        return any(key and key not in coded and state.get(key) is None for key in keys)

    def _mend(self, group: Group, p: Tensor) -> bool:
        """Create missing state, give the rest the form that the back ends take, and say whether that changed any."""
        master, grad = master_of(p), p.grad
        assert grad is not None
        if is_sharded(grad) and grad.placements != p.placements:  # type: ignore[attr-defined]
            p.grad = grad.redistribute(placements=p.placements)  # type: ignore[attr-defined]
        changed = fitted_master(p) is not master or p.grad is not grad
        if not group.keys:
            return changed
        (step, *moments), all_state = group.keys, self._optimizer.state
        if group.codes and group.codes_of(p, all_state) is None:
            all_state[p] = _coded_state.encoded(all_state[p], p, group.keys[1:])
            changed = changed or group.codes in all_state[p]
        state = all_state[p]
        fitted = {key: _scalar_on(p.device, state.get(key)) for key in (step, group.scalar) if key}
        if group.codes_of(p, all_state) is None:
            fitted |= {key: self._fitted_moment(group, p, key, state.get(key)) for key in moments if key}
        changed = changed or any(state.get(key) is not value for key, value in fitted.items())
        state.update(fitted)
        return changed

    def _fitted_moment(self, group: Group, p: Tensor, key: str, moment: Tensor | None) -> Tensor:
        if moment is None and (initial := self._rule.initial) is not None:
            return _zeros(p).add_(initial(self._optimizer.defaults) * (1 + 1j if p.is_complex() else 1))
        if moment is None:
            is_sparse = p.grad is not None and p.grad.is_sparse and not (group.settings.weight_decay or group.seeds)
            return _zeros(p.grad if p.grad is not None and is_sparse else p)
        if moment.is_sparse and not group.seeds:
            return moment
        moment = moment.to_dense() if moment.is_sparse else moment
        if moment.shape != p.shape:
            raise ValueError(
                f"The optimizer's {key} has shape {tuple(moment.shape)}, but its parameter has "
                f"{tuple(p.shape)}. Load the state of this model, or delete optimizer.state[parameter]."
            )
        like = torch.empty_like(p, device="meta") if type(moment) is Tensor else moment
        fits = (moment.dtype, moment.device, moment.stride()) == (_state_dtype(p), p.device, like.stride())
        return moment if fits else _zeros(p).copy_(moment)

    def _with_first_steps(self, new: set[int]) -> list[Group]:
        """The groups, with the parameters whose state is new set apart if the rule treats them otherwise."""
        first_step = self._rule.first_step
        if first_step is None or not new:
            return self._groups
        return [
            group._replace(settings=settings, params=[p for p in group.params if (id(p) in new) == is_new])
            for group in self._groups
            for is_new, settings in ((False, group.settings), (True, first_step(group.settings)))
        ]


def refuse_shards(optimizer: Optimizer, name: str) -> None:
    if any(is_sharded(p) for group in optimizer.param_groups for p in group["params"]):
        raise ValueError(
            f"{name} needs the norm of each whole tensor, but these parameters are sharded. "
            "Use DDP, or FusedAdamW or FusedSGD."
        )
