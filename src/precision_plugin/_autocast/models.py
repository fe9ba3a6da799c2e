"""Prepares models for a policy, prepares any layers that are added later, and restores the models afterwards."""

import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from precision_plugin._autocast import module_hooks, registration
from precision_plugin._autocast.dtype_errors import explain
from precision_plugin._autocast.edges import at_edge, may_be_a_model, method_to_wrap
from precision_plugin._autocast.regions import (
    Region,
    as_it_is,
    as_thin_layer,
    drop_stale_casts,
    in_float32,
    in_scope_of_run,
    in_weight_dtype,
    with_float32_output,
)
from precision_plugin._compat.scope import Settings
from precision_plugin._half_weights import pretrained
from precision_plugin._half_weights.casts import CastGuard
from precision_plugin._half_weights.exemptions import UNCAST, Exemptions, check_names, is_norm
from precision_plugin._half_weights.parameters import HalfWeight
from precision_plugin._half_weights.weights import Weights
from precision_plugin._policy import Policy
from precision_plugin._shims.modules import APPLY, contents, own_parameters, uncompiled
from precision_plugin._shims.tensors import as_stored
from precision_plugin._store import stores_of
from precision_plugin._trees import HALF


def _widen_statistics(module: nn.Module, saved: dict[str, Any], prefix: str, _: Any) -> None:
    for name, buffer in module.named_buffers(prefix[:-1], recurse=False):
        if buffer.dtype in HALF and name in saved:
            saved[name] = saved[name].float()


def _casts(module: nn.Module, policy: Policy, exemptions: Exemptions) -> list[RemovableHandle]:
    """Give the module the casts that it needs, and return the hooks that this has registered."""
    if module in exemptions.kept:
        return Region(torch.float32, widens=True).install(module)
    own = own_parameters(module)
    if module in exemptions.inside or (own and all(isinstance(p, HalfWeight) for p in own) and policy.float32_norms):
        return []
    added = []
    if isinstance(module, UNCAST) or (is_norm(module) and not policy.float32_norms):
        module_hooks.wrap_forward(module, in_weight_dtype)
    if hasattr(module, "running_var") and not policy.float32_norms:
        added.append(module.register_state_dict_post_hook(_widen_statistics))
    if own and policy.cache_casts and not policy.half_weights:
        added.append(module.register_forward_pre_hook(drop_stale_casts))
    return added


def _shape(modules: list[nn.Module], params: list[Tensor]) -> int:
    """Return a hash that changes when a module or a parameter is added, replaced or converted."""
    with as_stored():
        return hash((*map(id, modules), *map(id, params), *map(type, params), *[p.dtype for p in params]))


def add_hooks(root: nn.Module, handles: list[RemovableHandle]) -> None:
    """Register a front end's hooks with ours, so that they are hidden from copies and removed when ours are."""
    module_hooks.add(root, handles)
    module_hooks.guard(root)
    module_hooks.conceal(root)


class Models:
    """The models of one engine, held weakly."""

    def __init__(self, policy: Policy, weights: Weights) -> None:
        self._policy, self._weights, self._cast_guard = policy, weights, CastGuard(weights)
        # The `_shape` of each model when it was last prepared.
        self._shapes: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.device_types: set[str] = set()  # the device types on which the run's forwards have run
        self.settings = Settings(False, policy.is_scaled, registration.known_names(policy.half_operators))

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(list(self._shapes))

    def parameters(self) -> list[Tensor]:
        return [p for root in self._shapes for p in contents(root)[1]]

    def use_rules(self, device_type: str) -> None:
        if device_type not in self.device_types:
            registration.register(device_type, self._policy.compute_dtype)
            self.device_types.add(device_type)
            self.settings = self.settings._replace(has_rules=True)

    def explain(self, error: BaseException) -> None:
        if self._policy.compute_dtype is not torch.float32:
            explain(error, self)

    def add(self, root: nn.Module) -> None:
        check_names(root, self._policy)
        if root not in self._shapes:  # an earlier run may have left its hooks and half weights
            self._unhook(root.modules())
            for earlier in stores_of(list(root.parameters())):
                if earlier is not self._weights and isinstance(earlier, Weights):
                    earlier.give_back([root])
            self._shapes[root] = 0
            if self._policy.widens:
                self._weights.convert(root, Exemptions(root, self._policy))
        self.refresh()

    def refresh(self) -> tuple[list[nn.Module], list[Tensor]]:
        """Prepare whatever is new, and return all modules and their parameters."""
        all_modules, all_params = list[nn.Module](), list[Tensor]()
        has_thawed = self._weights.has_half and self._weights.has_thawed()
        for root, shape in list(self._shapes.items()):
            modules, params = contents(root)
            if (has_thawed or shape != _shape(modules, params)) and self._policy.compute_dtype is not torch.float32:
                self._prepare(root, modules)
                self._shapes[root] = _shape(modules, params)
            all_modules += modules
            all_params += params
        return all_modules, all_params

    def _prepare(self, root: nn.Module, modules: list[nn.Module]) -> None:
        exemptions = Exemptions(root, self._policy)
        self._weights.convert(root, exemptions)
        for module in modules:
            if module not in self._hooked and module not in exemptions.scripted:
                self._hook(module, exemptions)
        for layer in exemptions.thin | exemptions.image_heads:
            module_hooks.wrap_forward(layer, as_thin_layer if layer in exemptions.thin else with_float32_output)
            self._hooked.add(layer)
        for module in set(modules) - exemptions.scripted - exemptions.metrics:
            if may_be_a_model(uncompiled(module)):
                module_hooks.wrap_forward(module, at_edge, method_to_wrap(module, root))
                self._hooked.add(module)
        for metric in exemptions.metrics:
            module_hooks.wrap(metric, "update", in_float32)
            self._hooked.add(metric)
        for model in pretrained.models_in(root):
            module_hooks.wrap(model, pretrained.SAVE, pretrained.save_unrounded)
        for parallel in [module for module in modules if isinstance(module, nn.DataParallel)]:
            self.follow_into_threads(parallel.module)
        module_hooks.conceal(root)

    def follow_into_threads(self, module: nn.Module) -> None:
        """Make the run's autocast and operator rules hold for this module in the threads of its DataParallel."""
        if (dtype := self._policy.compute_dtype) in HALF and not isinstance(module, torch.jit.ScriptModule):
            settings = self.settings._replace(has_rules=True)
            module_hooks.wrap_forward(module, functools.partial(in_scope_of_run, dtype, settings))
            module_hooks.conceal(module)
            self._hooked.add(module)

    def _hook(self, module: nn.Module, exemptions: Exemptions) -> None:
        added, has_weights = _casts(module, self._policy, exemptions), bool(own_parameters(module))
        if has_weights:
            module_hooks.wrap(module, APPLY, self._cast_guard.cast_without_rounding)
        if added:
            module_hooks.wrap_forward(module, as_it_is)
        if added or has_weights:
            module_hooks.add(module, added)
            self._hooked.add(module)

    def _unhook(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            module_hooks.remove(module)
            self._hooked.discard(module)

    def release(self, some: list[nn.Module] | None = None) -> None:
        """Restore the models in `some`. By default, restore all models, and any parts that have left them."""
        roots = list(self) if some is None else some
        self._unhook([*(module for root in roots for module in root.modules()), *(() if some else self._hooked)])
        self._weights.give_back(roots, include_removed=some is None)
        for root in roots:
            self._shapes.pop(root, None)
            for model in pretrained.models_in(root) if self._weights.has_begun else ():
                pretrained.keep_safe(model)
