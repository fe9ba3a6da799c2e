"""Decides how each parameter is stored during a run, and turns it back into a plain parameter afterwards.

A weight that the user has loaded in 16 bits, or cast to them, is left in 16 bits only while that loses no digit. Once
it trains, or a value that 16 bits cannot hold is written or loaded into it, it is stored like a weight that came in
float32. `casts.py` applies the same principle to a cast of the model during a run.
"""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from precision_plugin import _store as store
from precision_plugin._half_weights import loaded_weights, parameters, shards
from precision_plugin._half_weights.accumulation import RandomSums, summed
from precision_plugin._half_weights.exemptions import Exemptions
from precision_plugin._half_weights.parameters import ApexWeight, HalfWeight, LoadedView, LoadedWeight
from precision_plugin._kernels import layouts
from precision_plugin._kernels.formats import master_of
from precision_plugin._policy import Policy
from precision_plugin._shims.modules import is_distributed, own_buffers, own_parameters
from precision_plugin._shims.tensors import as_stored, on_stored, unobserved
from precision_plugin._store import STORE, unrounded_copy
from precision_plugin._trees import HALF


class _Given(NamedTuple):
    """What a parameter was like when the user gave it to the run, so that it can be restored."""

    dtype: torch.dtype | None  # the original dtype, or None if only the parameter's class was changed
    follower: "weakref.ref[nn.Module] | None"  # the module whose running statistics follow the parameter's dtype

    @property
    def buffers(self) -> list[Tensor]:
        """The follower's floating-point buffers. They are looked up each time, since moving a module replaces them."""
        module = None if self.follower is None else self.follower()
        return [] if module is None else [buffer for buffer in own_buffers(module) if buffer.is_floating_point()]


_ONLY_CLASS = _Given(None, None)


def is_ordinary(p: Tensor) -> bool:
    """Return whether we may change how this parameter is stored.

    An unknown subclass may hold quantized bits or shards, and a user who chose float64 had a reason.
    """
    ordinary = type(p) in (nn.Parameter, LoadedWeight) and p.dtype in (torch.float32, *HALF)
    return ordinary and p.layout is torch.strided and not p.is_meta


def _is_borrowed(p: Tensor) -> bool:
    """Return whether the tensor's memory is not torch's own, as with a memory-mapped file of pretrained weights.

    One small tensor that is left in such a file would keep all of the file's pages resident.
    """
    return p.is_cpu and not (p.untyped_storage().resizable() or p.is_shared())


def _frozen_in_half(module: nn.Module) -> int:
    return sum(p.dtype in HALF and not p.requires_grad for p in own_parameters(module))


def _flatten(module: nn.Module) -> None:
    """Put a recurrent layer's weights back into the one block of memory that cuDNN wants, after a change of dtype."""
    if isinstance(module, nn.RNNBase):
        module.flatten_parameters()


class Weights(store.Store):
    def __init__(self, policy: Policy) -> None:
        super().__init__(policy.stochastic_rounding)
        self.training = True  # If the run does not train, weights that came in 16 bits need no more digits.
        self.has_begun = False  # whether training has begun
        # This can become true in a mixed precision too: where DDP forbids a new dtype, a 16-bit weight that trains gets
        # a master instead.
        self.may_be_packed = policy.half_weights
        self.has_half = False  # whether any parameter has come in 16 bits
        self._policy = policy
        self._given = WeakIdKeyDictionary()  # a `_Given` for each parameter that we have changed
        self._decided = WeakIdKeyDictionary()  # the models and parameters whose storage has been decided
        self._frozen = WeakIdKeyDictionary()  # the weights that are left in 16 bits until they are unfrozen or widened
        # For FSDP2, the number of frozen 16-bit shards in each module. The shards themselves cannot be keys, because
        # torch cannot move a shard that has a weak reference.
        self._frozen_shards: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._resumed = WeakIdKeyDictionary()  # see `resume`

    def resume(self, params: list[Tensor]) -> None:
        """Note that an earlier run has stepped these weights under stochastic rounding.

        They lose their masters at the next forward, which is when that run would have rounded what was last written.
        """
        self._resumed.update((p, True) for p in params if p.requires_grad and vars(p).get(STORE) is self)

    def pack(self, weights: Iterable[Tensor] | None = None) -> None:
        with self.lock:
            while weights is None and self._resumed:
                if isinstance(p := self._resumed.popitem()[0], HalfWeight):
                    self.materialize(p, [p])
                    store.drop_masters([p])
                    super().pack([p])
            super().pack(weights)

    @on_stored
    def has_thawed(self) -> bool:
        """Return whether a weight that was left in 16 bits now trains, so that its storage must be decided again."""
        of_shards = [count and _frozen_in_half(module) < count for module, count in self._frozen_shards.items()]
        return self.training and any([p.requires_grad for p in self._frozen] + of_shards)

    def convert(self, root: nn.Module, exemptions: Exemptions) -> None:
        """Decide how each new or changed parameter of the model is stored, and convert it.

        DDP would not notice a new dtype. So in a distributed run, only the first call for a model changes dtypes.
        """
        with as_stored():
            self.has_half = self.has_half or any([p.dtype in HALF for p in root.parameters()])
        may_change, sharded = not (root in self._decided and is_distributed()), shards.owners(root)
        if sharded and self.training:
            shards.widen_trained(root)
            self._frozen_shards.update({module: _frozen_in_half(module) for module in sharded})
        if may_change:
            shards.convert(root, self._policy, exemptions, self.training)
        self._decided[root] = True
        with self.lock, unobserved():
            ordinary = list(filter(is_ordinary, root.parameters()))
            gathered = {id(p) for module in sharded for p in own_parameters(module)}
            self.take_any_operands(half := [p for p in ordinary if p.dtype in HALF and id(p) not in gathered])
            for p in half if may_change else ():
                # Widen the views together with the weight, so that they go on sharing its memory.
                if self._needs_more_digits(p) and loaded_weights.has_views(p):
                    loaded_weights.memory_of(p).widen()  # type: ignore[union-attr]
            storages = Counter(p.untyped_storage().data_ptr() for p in ordinary)
            for module in root.modules():
                own = [] if module in sharded else own_parameters(module)
                # If a 16-bit parameter has been decided on and is still an ordinary one, it has been given new data
                # since.
                fresh = [p for p in own if is_ordinary(p) and (p not in self._decided or p.dtype in HALF)]
                dtypes = [p.dtype for p in fresh]
                for p in fresh:
                    stays = p.dtype in HALF and not self._needs_more_digits(p)
                    if stays and not (may_change and id(p) in exemptions.needs_float32):
                        self._decided.pop(p, None)
                        self._frozen[p] = True
                    elif id(p) not in exemptions.shared:
                        dtype = exemptions.dtype_of(p) if may_change else p.dtype
                        self._convert(p, module, dtype, storages[p.untyped_storage().data_ptr()] > 1)
                    else:
                        self._frozen.pop(p, None)
                if dtypes != [p.dtype for p in fresh]:
                    _flatten(module)

    def _needs_more_digits(self, p: Tensor) -> bool:
        return self._policy.widens or (p.requires_grad and self.training)

    def watch_writes(self, model: nn.Module) -> None:
        """Treat the model's 16-bit weights as frozen ones, which become float32 when a write needs more digits."""
        self.take_any_operands([p for p in model.parameters() if type(p) is nn.Parameter and p.dtype in HALF])

    @on_stored
    def take_any_operands(self, params: list[Any]) -> None:
        """Turn the parameters into LoadedWeights, which take operands of any dtype. Watch the half ones for writes."""
        if params:
            parameters.COMPILED_CALLS.hold(self, is_scaled=False)
        for p in params:
            self._given.setdefault(p, _ONLY_CLASS)
            p.__class__, vars(p)[STORE] = LoadedWeight, self
        loaded_weights.watch(params, self, LoadedView)

    def _convert(self, p: Tensor, module: nn.Module, dtype: torch.dtype, shares_storage: bool) -> None:
        self._decided[p], policy = self._frozen.pop(p, True), self._policy
        if dtype is p.dtype is torch.float32:
            if policy.half_weights and not shares_storage and _is_borrowed(p):
                p.data = p.data.clone()
            return
        follows = hasattr(module, "running_var") and (dtype is torch.float32 or not policy.float32_norms)
        if self._given.get(p, _ONLY_CLASS) is _ONLY_CLASS:
            self._given[p] = _Given(p.dtype, weakref.ref(module) if follows else None)
        for buffer in self._given[p].buffers:
            buffer.data = buffer.to(dtype)
        if dtype is torch.float32:
            parameters.give_back(p, unrounded_copy(p))
            return
        value = None if p.dtype is dtype else unrounded_copy(p) if p.dtype in HALF or shares_storage else p.data
        if loaded_weights.has_views(p):
            value = unrounded_copy(p) if value is None else value
        loaded_weights.release(p, value)
        self.may_be_packed = True
        vars(p)[STORE], p.__class__ = self, ApexWeight if policy.shows_half else HalfWeight
        if value is not None:
            value = value if layouts.is_dense(value) else value.clone()
        if value is not None and (p.dtype, p.stride()) != (dtype, value.stride()):
            store.set_dtype(p, torch.empty_like(value, dtype=dtype))
        # Even under stochastic rounding, a weight keeps all its digits until its first step.
        if policy.master_weights or self.stochastic:
            store.give_masters([p])
        if value is not None:
            self.hold(p, value)
            del value
            self.pack([p])

    @on_stored
    def settle(self) -> None:
        """Pack all weights, and move to the host the masters that no step needs.

        Lightning builds DDP on a CUDA stream that waits for no other stream, and for which no other stream waits. So
        the devices are synchronized before and after.
        """
        with self.lock:
            self._synchronize()
            self.pack()
            for p in self._given:
                if self.stochastic or not (p.requires_grad and self.training):
                    store.park_master(p)
            self._synchronize()

    def fetch_masters(self, like: Tensor) -> None:
        """Bring the masters of all packed weights of this shape to the devices of their weights."""
        with self.lock, unobserved():
            for p in self._given:
                if p.shape == like.shape and store.materialized_value(p) is None:
                    store.fitted_master(p)

    def _synchronize(self) -> None:
        for device in {p.device for p in self._given if p.is_cuda}:
            torch.accelerator.synchronize(device)

    def settle_masters(self, params: list[Tensor]) -> list[Tensor]:
        """Give packed weights the storage that a step needs, whichever model and optimizer they belong to.

        Return the weights that are to lose their masters if the step is taken.
        """
        with as_stored():
            half = [p for p in params if p.dtype in HALF and p.grad is not None]
            for p in half:
                # The weight has been unfrozen, or has been given 16-bit data, since the batch began.
                if is_ordinary(p) and (p in self._frozen or p in self._decided):
                    self._decided.pop(p, None)
                    with unobserved():
                        parameters.give_back(p, unrounded_copy(p))
            if self.stochastic:
                return [p for p in half if master_of(p) is not None]
            if half and self._policy.master_weights and self._policy.compute_dtype is not torch.float32:
                store.give_masters(half)
            return []

    def summing(
        self, params: list[Tensor], ddp_averages: bool, ddp_is_behind: bool, after_step: bool
    ) -> AbstractContextManager[tuple[dict[int, Tensor], list[Tensor]]]:
        with as_stored():
            half = [p for p in params if p.dtype in HALF]
        if not half:
            return nullcontext(({}, []))
        at_random = RandomSums(self.steps, self.backwards) if self.stochastic else None
        return summed(half, ddp_averages, ddp_is_behind, after_step, at_random)

    @on_stored
    def with_float16_grads(self, params: list[Any]) -> list[Tensor]:
        """Return this run's half weights whose gradients are float16 and do not require grad themselves.

        Autograd has just made these gradients, so user code can reach them only through their weights.
        """
        own = [p for p in params if isinstance(p, HalfWeight) and p._amp_store is self]
        return [p for p in own if p.grad.dtype is torch.float16 and not p.grad.requires_grad]  # type: ignore[union-attr]

    def shown_in_float32(self, params: list[Tensor]) -> AbstractContextManager[None]:
        return parameters.shown_in_float32(params, self)

    def reload(self, root: nn.Module, saved: dict[str, Any]) -> None:
        """Load `saved` again, into a model that rounded it by loading it while its weights were still in 16 bits."""
        widened = [p for p, given in self._given.items() if given.dtype in HALF]
        wanted = {id(tensor) for p in widened for tensor in (p, *self._given[p].buffers)}
        for name, tensor in (*root.named_parameters(), *root.named_buffers()):
            if name not in saved or saved[name].shape != tensor.shape:
                continue
            if id(tensor) in wanted:
                store.write(tensor, saved[name].float())
            elif self.training and type(tensor) is LoadedWeight and saved[name].dtype is not tensor.dtype:
                tensor.detach().copy_(saved[name])  # this copy widens the weight if 16 bits cannot hold the values

    def give_back(self, roots: list[nn.Module], include_removed: bool = False) -> None:
        """Turn the parameters of these models back into plain ones.

        With `include_removed`, do the same for parameters that have been removed from their model during the run.

        A weight that came in 16 bits returns to that dtype if this loses no digit. But if any such weight would lose
        digits, all of those that require grad stay float32.
        """
        given, own = self._given, {id(p): p for root in roots for p in root.parameters()}
        params = [p for p in list(given) if include_removed or id(p) in own]
        layers = {module for root in roots for module in root.modules() if isinstance(module, nn.RNNBase)}
        recurrent = [layer for layer in layers if isinstance(next(layer.parameters()), HalfWeight)]
        with self.lock, unobserved():
            for p in params:
                parameters.give_back(p, self.materialize(p, [p]) if isinstance(p, HalfWeight) else p.data)
            if include_removed:
                loaded_weights.release_all(self)
                parameters.COMPILED_CALLS.let_go(self)
            widened = [p for p in params if given[p].dtype in HALF and p.dtype is torch.float32]
            trained = any(not torch.equal(p, p.to(given[p].dtype).float()) for p in widened)
            for p in widened:
                if not (trained and p.requires_grad) and torch.equal(p, narrow := p.to(given[p].dtype)):
                    parameters.give_back(p, narrow)
            for p in params:
                for buffer in given.pop(p).buffers:
                    buffer.data = buffer.to(p.dtype)
        for one in (*roots, *own.values()):
            self._decided.pop(one, None)
            self._frozen.pop(one, None)
        for root in roots:
            shards.restore(root)
        for layer in recurrent:
            _flatten(layer)


@contextmanager
def left_runnable(model: nn.Module) -> Iterator[None]:
    """Surround a run, so that the model can still be called if the run leaves it with mixed dtypes.

    If some of its 16-bit weights end as float32, the others become LoadedWeights, which accept float32 inputs.
    """
    half = WeakIdKeyDictionary({p: type(p) is LoadedWeight for p in model.parameters() if p.dtype in HALF})
    del model  # this generator must not keep the model alive
    try:
        yield
    finally:
        is_mixed = any([was_loaded_weight or p.dtype not in HALF for p, was_loaded_weight in half.items()])
        for p in half if is_mixed else ():
            if p.dtype in HALF and type(p) is nn.Parameter:
                p.__class__ = LoadedWeight


@on_stored
def exposed_master(p: Tensor) -> Tensor:
    """Return the parameter's unrounded value, which shares its float32 gradient. The value is meant to be read only."""
    store.widen_grad(p)
    shares = p.dtype is torch.float16 and master_of(p) is not None
    value = store.fitted_master(p).detach() if shares else unrounded_copy(p)  # type: ignore[union-attr]
    value.requires_grad_(p.requires_grad).grad = p.grad
    return value
