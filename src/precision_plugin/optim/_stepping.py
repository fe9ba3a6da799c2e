"""Runs an optimizer's parameter groups and state, in torch's layout, through the kernels."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin import _kernels
from precision_plugin._kernels.backend import Control
from precision_plugin._kernels.formats import master_of
from precision_plugin._kernels.rules import ADAGRAD, ADAM, SEED, SGD, Group, Rule, with_random_bits
from precision_plugin._shims.tensors import is_sharded, local, on_stored
from precision_plugin._store import fitted_master, give_masters
from precision_plugin._trees import HALF
from precision_plugin.optim import _coded_state

_TORCH_RULES = {torch.optim.Adam: ADAM, torch.optim.AdamW: ADAM, torch.optim.SGD: SGD, torch.optim.Adagrad: ADAGRAD}


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def torch_rule(optimizer: Optimizer) -> Rule | None:
    """Return the update rule of a plain torch optimizer. A subclass has none, since it may step in its own way."""
    return _TORCH_RULES.get(type(optimizer))


def _state_dtype(p: Tensor) -> torch.dtype:
    return torch.float32 if p.dtype in HALF else p.dtype


def _zeros(like: Tensor) -> Tensor:
    return torch.zeros_like(like, dtype=_state_dtype(like), requires_grad=False)


def _scalar_on(device: torch.device, value: Tensor | float | None) -> Tensor:
    """Return `value` as a float32 scalar on the device, without synchronizing with the device."""
    if isinstance(value, Tensor):
        return value.to(device, torch.float32, non_blocking=value.is_cpu)
    return torch.full((), value or 0.0, dtype=torch.float32, device=device)


def _stays_sparse(group: Group, p: Tensor) -> bool:
    """Whether the parameter's moments stay sparse. As in torch, that needs a sparse gradient and no weight decay."""
    return p.grad is not None and p.grad.is_sparse and not group.settings.weight_decay


class Update:
    """One optimizer step on packed weights. It records the tensors' addresses, so replace no tensor before `run`."""

    @on_stored
    def __init__(
        self,
        optimizer: Optimizer,
        rule: Rule,
        state_bits: int = 32,
        rounded_steps: int | None = None,
        only: list[Tensor] | None = None,
    ) -> None:
        """Plan the step, for all parameters or for those in `only`.

        `rounded_steps` is the run's step count under stochastic rounding. If it is given, bfloat16 weights that have no
        master are rounded at random.
        """
        in_8_bits = 8 in (state_bits, getattr(optimizer, "state_bits", 32)) and rule.coded_moments
        self._optimizer, self._rule = optimizer, rule.in_8_bits if in_8_bits else rule
        self._differentiable, self._seed = bool(optimizer.defaults.get("differentiable")), rounded_steps
        self._stochastic = rounded_steps is not None or getattr(optimizer, "stochastic_rounding", False)
        self._only = None if only is None else set(map(id, only))
        if getattr(optimizer, "master_weights", False) and rounded_steps is None:
            give_masters([p for p in parameters(optimizer) if p.grad is not None])
        self._groups = self._read_groups()
        for group in self._groups:
            if group.codes:
                _coded_state.save_as_float32(optimizer)
                _coded_state.encode_again(group, optimizer.state)
        self._step = _kernels.Step(self._rule, self._groups, optimizer.state, self._differentiable)
        self.only_plan = self._step.only_plan

    def _read_groups(self) -> list[Group]:
        groups = [self._rule.group(options) for options in self._optimizer.param_groups]
        if self._rule.coded or self._stochastic:
            groups = with_random_bits(groups, self._optimizer.state, self._stochastic)
        if self._only is None:
            return groups
        return [group._replace(params=[p for p in group.params if id(p) in self._only]) for group in groups]

    @on_stored
    def run(self, control: Control) -> None:
        """Run pass two.

        This synchronizes with the device only if state is missing. The host must then know whether the step is skipped,
        because a skipped step must not create state.
        """
        if not self._step.rest:
            self._step.update(self._with_own_clipping(control) if self._rule.max_norm else control)
            return
        rejected = [(group, p) for group in self._step.rest for p in group.params if p.grad is not None]
        self._refuse_sparse([p for _, p in rejected])
        for group, p in rejected:
            self._refuse_incomplete(group, p)
        control = self._with_own_clipping(control)
        new = {id(p) for group, p in rejected if self._lacks(group, p, group.keys[1:])}
        creates = new or any(self._lacks(group, p, group.keys[:1]) for group, p in rejected)
        if creates and (skips := control.skips()) is not None and skips:
            return
        with torch.set_grad_enabled(self._differentiable):
            changed = [self._prepare_state(group, p) for group, p in rejected]
            if any(changed):
                groups = self._with_first_steps(new)
                self._step = _kernels.Step(self._rule, groups, self._optimizer.state, self._differentiable)
            self._step.update(control)

    def _refuse_sparse(self, params: list[Tensor]) -> None:
        if not self._rule.takes_sparse and any(p.grad is not None and p.grad.is_sparse for p in params):
            raise RuntimeError(
                f"{type(self._optimizer).__name__} does not support sparse gradients. "
                "Give those parameters to torch.optim.SparseAdam, or make the embedding dense."
            )

    def _refuse_incomplete(self, group: Group, p: Tensor) -> None:
        """Raise if only some moments are missing. Restarting one while another continues gives updates of any size."""
        missing = [key for key in (*group.keys[1:], group.scalar) if self._lacks(group, p, (key,))]
        if missing and len(missing) < len(group.keys[1:]) + bool(group.scalar):
            raise ValueError(
                f"The optimizer's state for a parameter of shape {tuple(p.shape)} lacks {missing[0]!r}. Resume from a "
                "whole checkpoint of this optimizer, or delete optimizer.state[parameter] to start that state afresh."
            )

    def _with_own_clipping(self, control: Control) -> Control:
        limit = self._rule.max_norm and self._rule.max_norm(self._optimizer.param_groups[0])
        if not limit:
            return control
        total = self.only_plan.total(1.0) if control.measured is None and self.only_plan else control.measured
        if total is None:
            total = _kernels.measure([p.grad for group in self._groups for p in group.params])[0]
        return control._replace(measured=total, max_norm=min(control.max_norm or limit, limit))

    def _lacks(self, group: Group, p: Tensor, keys: tuple[str | None, ...]) -> bool:
        state = self._optimizer.state.get(p, {})
        coded = () if group.codes_of(p, self._optimizer.state) is None else group.keys[1:]
        return any(key and key not in coded and state.get(key) is None for key in keys)

    def _prepare_state(self, group: Group, p: Tensor) -> bool:
        """Create missing state, and convert existing state to the form that the back ends take.

        Return whether anything changed, in which case the step must be planned again.
        """
        master, grad = master_of(p), p.grad
        assert grad is not None
        if is_sharded(grad) and grad.placements != p.placements:  # type: ignore[attr-defined]
            p.grad = grad.redistribute(placements=p.placements)  # type: ignore[attr-defined]
        changed = fitted_master(p) is not master or p.grad is not grad
        if not group.keys:
            return changed
        (step, *moments), all_state = group.keys, self._optimizer.state
        if self._stochastic and step not in all_state[p] and (seed := self._new_seed(p)):
            all_state[p][SEED] = seed
        if group.codes and group.codes_of(p, all_state) is None and not _stays_sparse(group, p):
            all_state[p] = _coded_state.encoded(all_state[p], p, group)
            changed = changed or group.codes in all_state[p]
        state = all_state[p]
        prepared = {key: _scalar_on(p.device, state.get(key)) for key in (step, group.scalar) if key}
        if group.codes_of(p, all_state) is None:
            prepared |= {key: self._prepared_moment(group, p, key, state.get(key)) for key in moments if key}
        changed = changed or any(state.get(key) is not value for key, value in prepared.items())
        for key, value in prepared.items():
            state[key] = value
        return changed

    def _new_seed(self, p: Tensor) -> int:
        """Return the seed for the stochastic rounding of a parameter whose state is new.

        The parameter's step count starts from 0 again, but its random bits must not repeat. The seed is the run's step
        count or, outside a run, a checksum of the parameter's bits.
        """
        if self._seed is not None or p.dtype is not torch.bfloat16:
            return self._seed or 0
        return int(local(p).detach().view(torch.int16).sum(dtype=torch.int16)) % 2**16

    def _prepared_moment(self, group: Group, p: Tensor, key: str, moment: Tensor | None) -> Tensor:
        if moment is None and (initial := self._rule.initial) is not None:
            return _zeros(p).add_(initial(self._optimizer.defaults) * (1 + 1j if p.is_complex() else 1))
        if moment is None:
            return _zeros(p.grad if p.grad is not None and _stays_sparse(group, p) else p)
        if moment.is_sparse and _stays_sparse(group, p):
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
        """Return the groups. If the update rule has a special first step, parameters with new state are split off."""
        first_step, self._groups = self._rule.first_step, self._read_groups()
        if first_step is None or not new:
            return self._groups
        return [
            group._replace(settings=settings, params=[p for p in group.params if (id(p) in new) == is_new])
            for group in self._groups
            for is_new, settings in ((False, group.settings), (True, first_step(group.settings)))
        ]


def refuse_shards(optimizer: Optimizer, name: str) -> None:
    if any(map(is_sharded, parameters(optimizer))):
        raise ValueError(
            f"{name} needs the norm of each whole tensor, but these parameters are sharded. "
            "Use DDP, or FusedAdamW or FusedSGD."
        )
