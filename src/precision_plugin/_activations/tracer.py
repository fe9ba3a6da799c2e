"""Watches a model's forward, to learn how its large tensors were made and which of them autograd has saved."""

import functools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin._activations import operators, packing, planning
from precision_plugin._activations.needs import Need, need_of
from precision_plugin._activations.values import Recipe, Use, Value
from precision_plugin._autocast import module_hooks
from precision_plugin._autocast.edges import may_be_a_model, method_to_wrap
from precision_plugin._hardware import is_capturing
from precision_plugin._kernels.layouts import span
from precision_plugin._shims import autograd, saved
from precision_plugin._shims.modules import is_compiled
from precision_plugin._shims.tensors import (
    as_stored,
    base_of,
    current_stream,
    has_storage,
    is_recorded,
    is_view,
    version,
)
from precision_plugin._trees import tensors_in

LARGE = 2**13  # a tensor with fewer values is not worth the host's time
_SMALL_SHARE = 16  # an operand that is this many times smaller than the result is copied, as a norm's weight is


class _Thread(threading.local):
    is_tracing = False


_thread = _Thread()


def prepare(root: nn.Module, rounds: bool) -> None:
    """Trace each call of the model, or of a part of it that the user's step calls. `rounds` allows 8 bits."""
    for module in root.modules():
        if may_be_a_model(module) and not (is_compiled(module) or isinstance(module, torch.jit.ScriptModule)):
            module_hooks.wrap_forward(module, _WRAPPERS[rounds], method_to_wrap(module, root))
    module_hooks.conceal(root)


def _traced(rounds: bool, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() or _thread.is_tracing or not _can_trace():
        return forward(*args, **kwargs)
    tracer, _thread.is_tracing = Tracer(rounds), True
    try:
        with tracer:
            return forward(*args, **kwargs)
    finally:
        _thread.is_tracing = False
        tracer.finish()


_WRAPPERS = {rounds: functools.partial(_traced, rounds) for rounds in (False, True)}


def _can_trace() -> bool:
    is_special = saved.has_hooks() or is_recorded() or is_capturing() or autograd.in_transform()
    return torch.is_grad_enabled() and not (is_special or torch.compiler.is_compiling())


def _is_large(tensor: Any) -> bool:
    return type(tensor) is Tensor and not tensor.is_nested and tensor.numel() >= LARGE and has_storage(tensor)


class Tracer(saved.LightDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, rounds: bool) -> None:
        super().__init__()
        self._rounds = rounds
        self._streams: set[tuple[int, int]] = set()  # each GPU that an operator has run on, with its stream
        self._values: weakref.WeakKeyDictionary[Any, Value] = weakref.WeakKeyDictionary()  # by storage
        # The saved values that may yet be dropped or packed, each with the value that must become private first.
        self._undecided: dict[Value, Value] = {}
        self._latest: Tensor | None = None  # the last operator's result, whose node autograd has yet to complete
        self._time = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = operators.kind_of(operator), kwargs or {}
        with as_stored():
            # A Function may hand its tensors to a kernel that writes them unseen. Our own Functions only detach.
            if kind.is_opaque or (autograd.in_function() and operator is not torch.ops.aten.detach.default):
                self.finish()
                return operator(*args, **kwargs)
            if kind.is_view:
                return operator(*args, **kwargs)
            self._take_over_saved_tensors()
            self._time += 1
            result = operator(*args, **kwargs)
            results, is_saved = tensors_in(result), torch.is_grad_enabled() and not saved.has_hooks()
            if results and results[0].is_cuda:
                self._streams.add(_stream_of(results[0]))
            recipe = None
            if kind.is_cheap and is_saved and not types and _is_large(results[0]):
                recipe = self._recipe(operator, args, kwargs, results[0], bool(kind.written))
            for place, name in kind.written.items():
                for tensor in tensors_in(args[place] if place < len(args) else kwargs.get(name)):
                    self._note_write(tensor)
            if recipe is not None:
                self._give(recipe, args, results[0])
            self._latest = results[0] if is_saved and results else None
            return result

    def _value_of(self, tensor: Tensor) -> Value | None:
        """Return the value that the tensor shows, or None if it is not one that the tracer can vouch for."""
        storage = tensor.untyped_storage()
        if (value := self._values.get(storage)) is None:
            original = weakref.ref(base_of(tensor))
            value = self._values[storage] = Value(tensor.dtype, storage.nbytes(), version(tensor), original)
        return value if value.is_shown_by(tensor) else None

    def _note_write(self, tensor: Tensor) -> None:
        if has_storage(tensor) and (old := self._values.pop(storage := tensor.untyped_storage(), None)) is not None:
            old.is_overwritten = True
            for use in old.uses:
                use.tensor = use.tensor if use.need is not None else None
            self._values[storage] = Value(old.dtype, storage.nbytes(), old.version + 1, old.original)

    def _recipe(self, operator: Any, args: Any, kwargs: Any, result: Tensor, is_in_place: bool) -> Recipe | None:
        operands = tensors_in(*args)
        if not any([one.requires_grad for one in operands]) or tensors_in(*kwargs.values()):
            return None
        stand_ins: dict[int, Any] = {}
        for one in operands:
            if one.layout is not torch.strided or one.is_nested or (one.device != result.device and one.ndim):
                return None
            if not one.numel() or span(one) * _SMALL_SHARE <= result.numel():
                continue
            # A weight or a batch stays in the user's hands, who may write it before the backward.
            if type(one) is not Tensor or base_of(one).is_leaf or (value := self._value_of(one)) is None:
                return None
            is_worth_holding = value.nbytes < result.nbytes and not value.is_dropped
            stand_ins[id(one)] = Use(value, one, saved.alias_of(one) if is_worth_holding else None, self._time, None)
        sources = list(stand_ins.values())
        if is_in_place and (id(result) not in stand_ins or sum([use.value is sources[0].value for use in sources]) > 1):
            return None

        def stand_in(arg: Any) -> Any:
            return stand_ins.get(id(arg)) or _copy_of(arg) if isinstance(arg, Tensor) else arg

        args = operators.without_effects(operator, args)
        args = tuple([[*map(stand_in, arg)] if type(arg) is list else stand_in(arg) for arg in args])
        return Recipe(operator, args, kwargs, sources, is_in_place, operators.is_smooth(operator, args, result))

    def _give(self, recipe: Recipe, args: Any, result: Tensor) -> None:
        """Give the recipe to its result. A long chain is cut, since it keeps its sources alive."""
        age = 1 + max([use.value.age for use in recipe.sources], default=0)
        if age > 2 * planning.LONGEST_CHAIN or (value := self._value_of(result)) is None:
            return
        if operators.repeats_exactly(recipe.operator, args, recipe.kwargs, result):
            value.recipe, value.age = recipe, age

    def _take_over_saved_tensors(self) -> None:
        """Take over what autograd has saved for the last operator, and decide on what has been saved so far."""
        latest, self._latest = self._latest, None
        if latest is None or is_view(latest) or (node := latest.grad_fn) is None:
            return
        del latest
        # One slot's need may depend on another's tensor, so all are asked before any is replaced.
        needs = [
            (slot, need_of(node, name, slot.data, self._rounds))
            for name, slot in saved.unhooked_slots(node).items()
            if _is_large(slot.data)
        ]
        for slot, need in needs:
            self._take_over(slot, need)
        if needs:
            self._decide()

    def _take_over(self, slot: Any, need: Need) -> None:
        if not isinstance(base_of(tensor := slot.data), nn.Parameter) and (value := self._value_of(tensor)):
            use = Use(value, tensor, saved.alias_of(tensor), self._time, need)
            saved.replace(slot, use, Use.unpack)
            if value.recipe is not None or need is not Need.EXACT or value.dtype is torch.bool:
                self._undecided[value] = value

    def _decide(self, is_last: bool = False) -> None:
        """Settle each value that is ready, oldest first. At the end, or once it is overwritten, none can wait."""
        for value, awaited in list(self._undecided.items()):
            if is_last or value.is_overwritten:
                self._settle(value, can_wait=False)
            elif awaited.original() is None or awaited.is_overwritten:
                self._settle(value, can_wait=True)

    def _settle(self, value: Value, can_wait: bool) -> None:
        """Drop or pack the value, unless it has to wait until it, or one that it is made from, is private."""
        is_private = value.is_private()
        if is_private and self._may_pack(value):
            packing.split_off(value)
        if not (value.is_needed() and value.held()):
            del self._undecided[value]  # it keeps its recipe, through which other values may be made
            return
        outcome = planning.decide(value) if is_private else value
        if isinstance(outcome, Value) and can_wait:
            self._undecided[value] = outcome
            return
        del self._undecided[value]
        planning.keep(value)
        for kept in {value} if isinstance(outcome, Value) else outcome:
            if kept not in self._undecided and kept.is_private() and self._may_pack(kept):
                packing.pack(kept)

    def _may_pack(self, value: Value) -> bool:
        """Packing reads the value and frees it, which is safe only on the stream that all its other users are on."""
        if not (tensor := value.held()[0]).is_cuda:
            return tensor.is_cpu
        return {one for one in self._streams if one[0] == tensor.get_device()} == {_stream_of(tensor)}

    def finish(self) -> None:
        """Decide what can be decided now, keep the rest, and forget all values."""
        with as_stored():
            self._take_over_saved_tensors()
            self._decide(is_last=True)
        self._values.clear()


def _stream_of(tensor: Tensor) -> tuple[int, int]:
    return (index := tensor.get_device()), current_stream(index)


def _copy_of(tensor: Tensor) -> Tensor:
    """Copy a small tensor with its strides, since they may choose the kernel."""
    if tensor.ndim < 2 and tensor.stride() in ((), (1,)):
        return tensor.clone()
    whole = tensor.as_strided((span(tensor),), (1,))
    return whole.clone().as_strided(tensor.shape, tensor.stride())


autograd.never_compile_alone(_traced)
for function in (_can_trace, Tracer.__init__, Tracer.__torch_dispatch__, Tracer.finish):
    autograd.never_compile(function)
