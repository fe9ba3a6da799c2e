"""Fits models to a policy, follows them as they grow, and gives them back as they were."""

import fnmatch
import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.swa_utils import AveragedModel
from torch.utils.hooks import RemovableHandle

from precision_plugin._core.model import autocast_rules, half_weights
from precision_plugin._core.model.averages import accept_half_weights
from precision_plugin._core.model.regions import Region, drop_stale_casts, follow_autocast, follow_weight
from precision_plugin._core.policy import Policy
from precision_plugin._kernels.formats import HALF
from precision_plugin._torch_shim import contents, own_parameters

# Autocast does not reconcile these layers' dtypes on every device, so they keep float32 and cast their inputs.
_UNCAST = (nn.Bilinear, nn.EmbeddingBag, nn.RMSNorm)
_FITTING = "_amp_fitting"


@dataclass
class _Fitting:
    """What was done to one module. It lives on the module, so a copy can be given back too."""

    hooks: list[RemovableHandle] = field(default_factory=list)
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    rounded: bool = False


def _is_norm(module: nn.Module) -> bool:
    return any("Norm" in kind.__name__ for kind in type(module).__mro__)


def _sensitive(module: nn.Module) -> bool:
    """Normalisation, weights that are reparametrised, and modules that own only gains and offsets."""
    return (
        isinstance(module, _UNCAST)
        or _is_norm(module)
        or isinstance(module, nn.utils.parametrize.ParametrizationList)
        or any(name.endswith(("_orig", "weight_g")) for name, _ in module.named_parameters(recurse=False))
        or all(is_lazy(p) or p.ndim < 2 for p in own_parameters(module))
    )


def _matches(pattern: str, name: str, module: nn.Module) -> bool:
    return fnmatch.fnmatchcase(name, pattern) or pattern == type(module).__name__


def check_names(root: nn.Module, policy: Policy) -> None:
    named = list(root.named_modules(remove_duplicate=False))
    for pattern in policy.keep_float32:
        if not any(c in pattern for c in "*?[") and not any(_matches(pattern, *pair) for pair in named):
            raise ValueError(
                f"keep_float32 names {pattern!r}, but the model has no module of that name or class. Its names "
                f"begin with {[name for name, _ in named[1:9]]}. For a module added later, use a pattern with *."
            )


def fit(root: nn.Module, policy: Policy) -> None:
    """Idempotent: only modules and parameters that are new are touched."""
    if policy.compute_dtype is torch.float32:
        return
    autocast_rules.hold(root)
    named = list(root.named_modules(remove_duplicate=False))
    kept = {module for name, module in named if any(_matches(pattern, name, module) for pattern in policy.keep_float32)}
    scripted = {module for _, module in named if isinstance(module, torch.jit.ScriptModule)}  # these take no hooks
    inside = {inner for module in kept | scripted for inner in module.modules()}
    modules = list(root.modules())
    exempt = inside | {module for module in modules if policy.float32_norms and _sensitive(module)}
    for average in (module for module in modules if isinstance(module, AveragedModel) and policy.half_weights):
        accept_half_weights(average)
        exempt |= set(average.modules())
    float32 = {id(p) for module in exempt for p in own_parameters(module)}  # a tied weight is kept for all
    for module in modules:
        if module in scripted:
            continue
        if _FITTING not in vars(module):
            _install_casts(module, policy, module in kept, module in inside)
        if policy.half_weights:
            _round(module, policy, float32)


def _install_casts(module: nn.Module, policy: Policy, kept: bool, inside: bool) -> None:
    hooks = []
    if kept:
        hooks += Region(torch.float32, inputs=torch.float32).install(module)
    elif (isinstance(module, _UNCAST) or (_is_norm(module) and not policy.float32_norms)) and not inside:
        hooks.append(module.register_forward_pre_hook(follow_weight, with_kwargs=True))
    elif isinstance(module, nn.RNNBase) and policy.compute_dtype is torch.bfloat16 and not inside:
        # CUDA's autocast would run it in float16, for which there is no loss scale.
        hooks += Region(torch.float32).install(module)
        hooks.append(module.register_forward_pre_hook(follow_weight, with_kwargs=True))
    elif isinstance(module, nn.LSTM) and not inside:
        hooks.append(module.register_forward_pre_hook(follow_autocast, with_kwargs=True))
    if own_parameters(module) and policy.cache_casts and not inside and not policy.half_weights:
        hooks.append(module.register_forward_pre_hook(drop_stale_casts))
    if hooks:
        vars(module)[_FITTING] = _Fitting(hooks)


def _round(module: nn.Module, policy: Policy, float32: set[int]) -> None:
    dtype = policy.compute_dtype
    own = [(name, p) for name, p in module.named_parameters(recurse=False) if p.is_floating_point() and not is_lazy(p)]
    halved = [(name, p) for name, p in own if id(p) not in float32 and (p.ndim or not policy.float32_norms)]
    for _, p in own:
        if id(p) in float32 and p.dtype in HALF:
            half_weights.restore_weight(p, torch.float32)
            _cast_buffers(module, torch.float32)
            _flatten(module)
    if not halved:
        return
    fitting = vars(module).setdefault(_FITTING, _Fitting())
    for name, p in halved:
        fitting.dtypes.setdefault(name, p.dtype)
    if unrounded := [p for _, p in halved if p.dtype is not dtype]:
        for p in unrounded:
            half_weights.round_weight(p, dtype, policy.master_weights)
        _flatten(module)
    if not policy.float32_norms and hasattr(module, "running_var"):
        _cast_buffers(module, dtype)
    if not fitting.rounded:
        fitting.rounded = True
        fitting.hooks += half_weights.install(module, policy.master_weights)
        # A call from outside any step, such as drawing samples at an epoch's end, must work too.
        fitting.hooks += Region(dtype, outputs=torch.float32, fallback=True).install(module)


def _flatten(module: nn.Module) -> None:
    """cuDNN wants a recurrent layer's weights in one block of memory, which a new dtype takes them out of."""
    if isinstance(module, nn.RNNBase):
        module.flatten_parameters()


def _cast_buffers(module: nn.Module, dtype: torch.dtype) -> None:
    for buffer in module.buffers(recurse=False):
        if buffer.is_floating_point():
            buffer.data = buffer.to(dtype)


@torch.inference_mode(False)
def unfit(root: nn.Module) -> None:
    """Remove every hook, and put the unrounded weights back."""
    autocast_rules.let_go(root)
    for module in root.modules():
        fitting = vars(module).pop(_FITTING, None)
        if fitting is None:
            continue
        for hook in fitting.hooks:
            hook.remove()
        half_weights.uninstall(module)
        for name, p in module.named_parameters(recurse=False):
            if name in fitting.dtypes:
                half_weights.restore_weight(p, fitting.dtypes[name])
                if hasattr(module, "running_var"):
                    _cast_buffers(module, p.dtype)
        if fitting.dtypes:
            _flatten(module)


def add_hooks(module: nn.Module, hooks: list[RemovableHandle]) -> None:
    """Have `unfit` remove a front end's hooks as well."""
    vars(module).setdefault(_FITTING, _Fitting()).hooks += hooks


class Models:
    """The models of one engine, held weakly."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._shapes: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()

    @property
    def roots(self) -> list[nn.Module]:
        return list(self._shapes)

    def add(self, root: nn.Module) -> None:
        check_names(root, self._policy)
        if root not in self._shapes:
            unfit(root)  # it may be the copy of a model that was fitted to another policy
            self._shapes[root] = 0
        self.refresh()

    def refresh(self) -> tuple[list[nn.Module], list[Tensor]]:
        """Fit whatever has been added, and return all modules and their parameters."""
        all_found: list[nn.Module] = []
        all_params: list[Tensor] = []
        for root, before in list(self._shapes.items()):
            modules, params = contents(root)
            shape = hash((*map(id, modules), *map(id, params), *map(type, params)))
            if shape != before:
                fit(root, self._policy)
                self._shapes[root] = shape
            all_found += modules
            all_params += params
        return all_found, all_params

    def parameters(self) -> list[Tensor]:
        return [p for root in self._shapes for p in contents(root)[1]]

    def release(self) -> None:
        for root in self.roots:
            unfit(root)
        self._shapes.clear()
