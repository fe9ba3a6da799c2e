"""Decides once how each parameter is stored during a run, and gives it back afterwards."""

import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from precision_plugin._core.grads import widen
from precision_plugin._core.graph import is_distributed
from precision_plugin._core.model import shards, true_weights
from precision_plugin._core.model.exemptions import Exemptions
from precision_plugin._core.model.true_weights import ApexWeight, LoadedWeight, TrueWeight
from precision_plugin._core.policy import Policy
from precision_plugin._kernels import half_weight, layouts
from precision_plugin._kernels.formats import HALF, blank_master, fitted_master, master_of, set_master
from precision_plugin._torch_shim import as_stored, own_buffers, own_parameters, unobserved


@dataclass(frozen=True)
class _Given:
    dtype: torch.dtype
    policy: Policy
    follower: "weakref.ref[nn.Module] | None"  # whose running statistics took the parameter's dtype

    @property
    def buffers(self) -> list[Tensor]:
        """Looked up anew, since moving a module replaces them."""
        module = None if self.follower is None else self.follower()
        return [] if module is None else [buffer for buffer in own_buffers(module) if buffer.is_floating_point()]


_given = WeakIdKeyDictionary()  # for each parameter that was changed


def _is_ordinary(p: Tensor) -> bool:
    """A subclass may hold packed bits or shards, and float64 is there for a reason."""
    ordinary = type(p) in (nn.Parameter, LoadedWeight) and p.dtype in (torch.float32, *HALF)
    return ordinary and p.layout is torch.strided and not p.is_meta


def _make_half(p: Tensor, dtype: torch.dtype, policy: Policy, shares_storage: bool) -> None:
    master = policy.master_weights or policy.stochastic_rounding  # see `drop_masters`
    if p.dtype is not dtype:
        value = half_weight.true_copy(p) if p.dtype in HALF or shares_storage else p.data
        value = value if layouts.all_dense_alike([value]) else value.clone()
        true_weights.set_dtype(p, torch.empty_like(value, dtype=dtype))
        set_master(p, value.new_empty(0) if master else None)
        half_weight.hold(p, value)
        del value
    elif master and master_of(p) is None:
        set_master(p, blank_master(p))
    p.__class__ = ApexWeight if policy.shows_half else TrueWeight
    half_weight.close([p])


class Weights:
    """Those of one model."""

    def __init__(self, policy: Policy, training: bool) -> None:
        self._policy, self._training = policy, training
        self._decided: set[int] = set()
        self._frozen: list[weakref.ref[Tensor]] = []  # these are decided on anew when they thaw
        self._changed: list[weakref.ref[Tensor]] = []

    def has_thawed(self) -> bool:
        with as_stored():
            return self._training and any([(p := ref()) is not None and p.requires_grad for ref in self._frozen])

    def convert(self, root: nn.Module, exemptions: Exemptions) -> None:
        """DDP would not notice a new dtype, so where it may be at work, only the first call changes any."""
        may_change = not (self._decided and is_distributed())
        frozen, sharded = [], shards.owners(root)
        if may_change:
            shards.convert(root, self._policy, exemptions, self._training)
        with unobserved():
            storages = Counter(p.untyped_storage().data_ptr() for p in root.parameters() if _is_ordinary(p))
            for name, module in root.named_modules():
                own = [] if module in sharded else own_parameters(module)
                fresh = [p for p in own if _is_ordinary(p) and id(p) not in self._decided]
                dtypes = [p.dtype for p in fresh]
                for p in fresh:
                    rests = p.dtype in HALF and not (p.requires_grad and self._training)
                    if rests and not (may_change and id(p) in exemptions.needs_float32):
                        frozen.append((name, p))
                    else:
                        shares_storage = storages[p.untyped_storage().data_ptr()] > 1
                        self._convert(p, module, name, exemptions, may_change, shares_storage)
                if dtypes != [p.dtype for p in fresh]:
                    flatten(module)
            self._decided.add(id(root))
            self._frozen = [weakref.ref(p) for _, p in frozen]
            # Beside float32 weights, they must bear float32 inputs when the model is called outside a step.
            for name, p in frozen if self._policy.half_weights or self._changed else ():
                self._note(p, None)
                p.__class__, vars(p)[true_weights.NAME] = LoadedWeight, name

    def _convert(
        self, p: Tensor, module: nn.Module, name: str, exemptions: Exemptions, may_change: bool, shares_storage: bool
    ) -> None:
        policy = self._policy
        self._decided.add(id(p))
        rounded = policy.half_weights and id(p) not in exemptions.unrounded
        dtype = p.dtype if not may_change else policy.compute_dtype if rounded else torch.float32
        if id(p) in exemptions.shared or dtype is p.dtype is torch.float32:
            return
        follows = hasattr(module, "running_var") and (dtype is torch.float32 or not policy.float32_norms)
        self._note(p, module if follows else None)
        for buffer in _given[p].buffers:
            buffer.data = buffer.to(dtype)
        if dtype is torch.float32:
            true_weights.give_back(p, half_weight.true_copy(p))
        else:
            _make_half(p, dtype, policy, shares_storage)
            vars(p)[true_weights.NAME] = name

    def _note(self, p: Tensor, follower: nn.Module | None) -> None:
        if p not in _given:
            _given[p] = _Given(p.dtype, self._policy, None if follower is None else weakref.ref(follower))
            self._changed.append(weakref.ref(p))

    def settle(self) -> None:
        """Close them all, with the masters that no step needs on the host.

        Lightning builds DDP on a stream that waits for no other, and none waits for it. So the host waits for all.
        """
        with as_stored():
            weights = self.changed()
            devices = {p.device for p in weights if p.is_cuda}
            for device in devices:
                torch.accelerator.synchronize(device)
            half_weight.close(weights)
            for p in weights:
                if not (p.requires_grad and self._training) or self._policy.stochastic_rounding:
                    half_weight.park_master(p)
            for device in devices:
                torch.accelerator.synchronize(device)

    def changed(self) -> list[Tensor]:
        """Among them any that have left the model since."""
        return [p for ref in self._changed if (p := ref()) is not None]


def reload(root: nn.Module, saved: dict[str, Any]) -> None:
    """For a model that loaded these weights while it still had the 16 bits that it came in."""
    widened = [p for p in root.parameters() if p in _given and _given[p].dtype in HALF and type(p) is not LoadedWeight]
    wanted = {id(tensor) for p in widened for tensor in (p, *_given[p].buffers)}
    for name, tensor in (*root.named_parameters(), *root.named_buffers()):
        if id(tensor) in wanted and name in saved and saved[name].shape == tensor.shape:
            half_weight.write(tensor, saved[name].float())


def restore(params: list[Tensor], unless: Policy | None = None) -> None:
    """Weights that came in 16 bits go back to that, unless they have been trained and would lose digits."""
    params = [p for p in {id(p): p for p in params}.values() if p in _given and _given[p].policy != unless]
    with unobserved():
        for p in params:
            true_weights.give_back(p, half_weight.opened([p])[0] if isinstance(p, TrueWeight) else p.data)
        widened = [p for p in params if _given[p].dtype in HALF and p.dtype is torch.float32]
        trained = any(not torch.equal(p, p.to(_given[p].dtype).float()) for p in widened)
        for p in widened:
            if not (trained and p.requires_grad) and torch.equal(p, narrow := p.to(_given[p].dtype)):
                true_weights.give_back(p, narrow)
        for p in params:
            for buffer in _given.pop(p).buffers:
                buffer.data = buffer.to(p.dtype)


def flatten(module: nn.Module) -> None:
    """cuDNN wants a recurrent layer's weights in one block of memory, which a new dtype takes them out of."""
    if isinstance(module, nn.RNNBase):
        module.flatten_parameters()


def give_masters(params: list[Tensor]) -> None:
    """For half weights of no model that we know, and for those that have only just thawed."""
    with as_stored():
        for p in params:
            if p.dtype in HALF and master_of(p) is None and not isinstance(p, TrueWeight):
                set_master(p, blank_master(p))


def drop_masters(params: list[Tensor]) -> None:
    """Under stochastic rounding a weight keeps its digits until it trains, which a frozen one never does."""
    with as_stored():
        for p in params:
            if master_of(p) is not None and p.requires_grad and isinstance(p, TrueWeight):
                set_master(p, None)


def exposed_master(p: Tensor) -> Tensor:
    """The parameter's unrounded value, sharing its float32 gradient. The value is for reading."""
    with as_stored():
        widen(p)
        master = fitted_master(p) if p.dtype is torch.float16 else None
        value = half_weight.true_copy(p) if master is None else master.detach()
        value.requires_grad_(p.requires_grad).grad = p.grad
    return value
