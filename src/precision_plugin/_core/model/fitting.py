"""Fits models to a policy, follows them as they grow, and gives them back as they were."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from precision_plugin._core.model import autocast_rules, half_weights, hooks, shards
from precision_plugin._core.model.exemptions import UNCAST, Exemptions, check_names, is_norm
from precision_plugin._core.model.regions import Region, drop_stale_casts, follow_autocast, follow_weight, in_float32
from precision_plugin._core.model.true_weights import TrueWeight
from precision_plugin._core.policy import Policy
from precision_plugin._kernels.formats import HALF
from precision_plugin._torch_shim import contents, own_parameters


def _widen_statistics(module: nn.Module, saved: dict[str, Any], prefix: str, _: Any) -> None:
    for name, buffer in module.named_buffers(prefix[:-1], recurse=False):
        if buffer.dtype in HALF and name in saved:
            saved[name] = saved[name].float()


def _casts(module: nn.Module, policy: Policy, exemptions: Exemptions) -> list[RemovableHandle]:
    if module in exemptions.kept:
        return Region(torch.float32, widens=True).install(module)
    own = own_parameters(module)
    if module in exemptions.inside or (own and all(isinstance(p, TrueWeight) for p in own) and policy.float32_norms):
        return []
    added = []
    if isinstance(module, UNCAST) or (is_norm(module) and not policy.float32_norms):
        added.append(module.register_forward_pre_hook(follow_weight, with_kwargs=True))
    elif isinstance(module, nn.RNNBase) and policy.compute_dtype is torch.bfloat16:
        # CUDA's autocast would run it in float16, for which there is no loss scale.
        added += Region(torch.float32).install(module)
        added.append(module.register_forward_pre_hook(follow_weight, with_kwargs=True))
    elif isinstance(module, nn.LSTM):
        added.append(module.register_forward_pre_hook(follow_autocast, with_kwargs=True))
    if hasattr(module, "running_var") and not policy.float32_norms:
        added.append(module.register_state_dict_post_hook(_widen_statistics))
    if own and policy.cache_casts and not policy.half_weights:
        added.append(module.register_forward_pre_hook(drop_stale_casts))
    return added


class Fitting:
    """Of one model. It does not keep the model alive."""

    def __init__(self, root: nn.Module, policy: Policy, training: bool = True) -> None:
        self._policy, self._shape = policy, 0
        self._weights = half_weights.Weights(policy, training)
        self._hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        _undo(root, [], list(root.parameters()), unless=policy)  # what an earlier run may have left

    def refresh(self, root: nn.Module) -> tuple[list[nn.Module], list[Tensor]]:
        """Fit whatever is new, and return all modules and their parameters."""
        modules, params = contents(root)
        if self._shape != _shape(modules, params) or self._weights.has_thawed():
            if self._policy.compute_dtype is not torch.float32:
                self._fit(root, modules)
            self._shape = _shape(modules, params)
        return modules, params

    def _fit(self, root: nn.Module, modules: list[nn.Module]) -> None:
        autocast_rules.hold(self)
        exemptions = Exemptions(root, self._policy)
        self._weights.convert(root, exemptions)
        for module in modules:
            is_new = module not in self._hooked and module not in exemptions.scripted
            if is_new and (added := _casts(module, self._policy, exemptions)):
                hooks.add(module, added)
                self._hooked.add(module)
        for metric in exemptions.metrics:
            hooks.wrap(metric, "update", in_float32)
            self._hooked.add(metric)
        hooks.conceal(root)

    def settle(self) -> None:
        self._weights.settle()

    def undo(self, root: nn.Module) -> None:
        autocast_rules.let_go(self)
        _undo(root, list(self._hooked), [*root.parameters(), *self._weights.changed()])


def _shape(modules: list[nn.Module], params: list[Tensor]) -> int:
    return hash((*map(id, modules), *map(id, params), *map(type, params)))


def _undo(root: nn.Module, more: list[nn.Module], params: list[Tensor], unless: Policy | None = None) -> None:
    recurrent = [
        m for m in root.modules() if isinstance(m, nn.RNNBase) and isinstance(next(m.parameters()), TrueWeight)
    ]
    for module in (*root.modules(), *more):
        hooks.remove(module)
    half_weights.restore(params, unless)
    shards.restore(root)
    for module in recurrent:
        half_weights.flatten(module)


def add_hooks(root: nn.Module, handles: list[RemovableHandle]) -> None:
    """A front end's, which go when the others do."""
    hooks.add(root, handles)
    hooks.guard(root)
    hooks.conceal(root)


class Models:
    """The models of one engine, held weakly."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._fittings: weakref.WeakKeyDictionary[nn.Module, Fitting] = weakref.WeakKeyDictionary()

    @property
    def roots(self) -> list[nn.Module]:
        return list(self._fittings)

    def add(self, root: nn.Module, training: bool) -> None:
        check_names(root, self._policy)
        if root not in self._fittings:
            self._fittings[root] = Fitting(root, self._policy, training)
        self.refresh()
        self.settle()

    def settle(self) -> None:
        for fitting in self._fittings.values():
            fitting.settle()

    def refresh(self) -> tuple[list[nn.Module], list[Tensor]]:
        """Fit whatever has been added, and return all modules and their parameters."""
        all_modules: list[nn.Module] = []
        all_params: list[Tensor] = []
        for root, fitting in list(self._fittings.items()):
            modules, params = fitting.refresh(root)
            all_modules += modules
            all_params += params
        return all_modules, all_params

    def parameters(self) -> list[Tensor]:
        return [p for root in self._fittings for p in contents(root)[1]]

    def release(self) -> None:
        for root, fitting in list(self._fittings.items()):
            fitting.undo(root)
        self._fittings.clear()
