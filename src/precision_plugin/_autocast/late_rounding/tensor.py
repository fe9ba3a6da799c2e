"""A half tensor that stands for the float32 one from which it was rounded, which is called its source."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from precision_plugin._autocast import operators as table
from precision_plugin._autocast.late_rounding import graphs
from precision_plugin._autocast.pieces import are_ordinary
from precision_plugin._half_weights import functions
from precision_plugin._half_weights.sums import Alias
from precision_plugin._shims import autograd
from precision_plugin._shims.tensors import MakesPlainParameters, as_stored, is_view_of, version
from precision_plugin._trees import HALF, mapped, tensors_in

_PASS_IT_ON = {*table.ROUNDED_LATE, *table.STILL_ROUNDED_LATE, "radd", "rmul", "truediv", "getitem", "pad"}
_VIEWS = functions.VIEWS | functions.DETACHING
_OF_AUTOGRAD = {*"register_hook retain_grad grad backward .grad_fn .is_leaf .retains_grad .output_nr".split()}
_OF_AUTOGRAD |= functions.GRAD | functions.SET_GRAD


@dataclass(slots=True)
class _Memory:
    """What a `Rounded` shares with its views."""

    version: int | None  # the version at which it agrees with the source, or None if a kernel may write it unseen
    checkpoint: int  # the id of the activation checkpoint in which it was made


class _GraphInput:
    """An attribute that a compiled graph takes as an input. Dynamo would trace a property, but it calls this."""

    def __init__(self, compute: Callable[["Rounded"], Tensor]) -> None:
        self._compute = compute

    def __get__(self, tensor: "Rounded | None", kind: type) -> Any:
        with as_stored():
            return self if tensor is None else self._compute(tensor)


class Rounded(MakesPlainParameters, Tensor):
    """A half tensor with a source. Its own methods must be called inside `as_stored()`."""

    _amp_source: Tensor
    _amp_memory: _Memory
    _amp_history: tuple[Any, bool]  # the `grad_fn` and `requires_grad` that the tensor had when it was made
    _amp_plain = _GraphInput(lambda self: self[...])
    _amp_in_float32 = _GraphInput(lambda self: self._in_float32())

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _in_graph(function, args, kwargs or {}) if len(types) == 1 else NotImplemented
        return _Call(function, args, kwargs or {}).handle()

    def _has_own_history(self) -> bool:
        """Return whether gradients must pass through the 16 bits, as when an autograd Function has returned them."""
        return self.grad_fn is not self._amp_history[0] or self.requires_grad != self._amp_history[1]

    def _in_float32(self) -> Tensor:
        """Return the source, or a checked copy of it if a kernel may have written the 16 bits."""
        is_unwritten = self._amp_memory.version == version(self) and not autograd.in_function()
        return self._amp_source if is_unwritten and not self._has_own_history() else _checked(self, self._amp_source)


autograd.never_compile(Rounded.__torch_function__)
autograd.never_compile(_GraphInput.__get__)


class _ThroughSource(torch.autograd.Function):
    """Sends the gradient of a view of the 16 bits through the same view of the source, where the user's hooks are.

    The view comes in a list, so that autograd takes it for a new result and replaces its `grad_fn`.
    """

    @staticmethod
    def forward(ctx: Any, source: Tensor, view: list[Tensor]) -> Tensor:
        return view[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _checked(half: Tensor, source: Tensor) -> Any:
    """Return the source wherever it still rounds to the 16 bits, and those elsewhere."""
    if half.shape != source.shape:
        return half.float()
    value, exact = half.detach(), source.detach()
    return Alias.apply(half, torch.where(exact.to(half.dtype) == value, exact, value))


def _paired(half: Tensor, source: Tensor, memory: _Memory) -> Tensor:
    vars(half).update(_amp_source=source, _amp_memory=memory, _amp_history=(half.grad_fn, half.requires_grad))
    half.__class__ = Rounded
    return half


def rounded(source: Tensor, dtype: torch.dtype, is_buffer: bool = False) -> Tensor:
    memory = _Memory(None if is_buffer else 0, id(autograd.recording_checkpoint()))
    if not torch.is_inference_mode_enabled():
        return _paired(source.to(dtype), source, memory)
    with torch.inference_mode(False), torch.no_grad():  # an inference tensor has no count of its versions
        return _paired(source.to(dtype), source, memory)


def _may_write_unseen(function: Any, name: str) -> bool:
    if autograd.is_foreign_operator(function):
        return autograd.writes_an_argument(function)
    return name in functions.MEMORY or name in functions.RESHAPING or name == ".data="


@functools.lru_cache(maxsize=4096)
def _takes_16_bits(function: Any) -> bool:
    name = functions.name_of(function)
    needs_no_values = functions.is_metadata(name) or name in functions.DTYPE
    return needs_no_values or autograd.is_foreign_operator(function) or _may_write_unseen(function, name)


@torch.compiler.assume_constant_result
def _takes_16_bits_in_graph(function: Any) -> bool:
    name = functions.name_of(function)
    return _takes_16_bits(function) or name in _OF_AUTOGRAD or functions.is_in_place(name)


def _in_graph(function: Any, args: Any, kwargs: Any) -> Any:
    """Serve a `Rounded` that eager code has passed to a compiled function."""

    takes_16_bits = _takes_16_bits_in_graph(function) or "out" in kwargs or kwargs.get("inplace")

    def plain(one: Tensor) -> Any:
        if not isinstance(one, Rounded):
            return one
        return one._amp_plain if takes_16_bits else graphs.noted(one._amp_in_float32, graphs.LATE)

    with as_stored():
        args, kwargs = mapped((args, kwargs), plain)
        return function(*args, **kwargs)


class _Call:
    """One eager call of a torch function that is given a `Rounded`."""

    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.function, self.name, self.args, self.kwargs = function, functions.name_of(function), args, kwargs
        tensors = tensors_in(*args, *kwargs.values())
        self.ours = [one for one in tensors if isinstance(one, Rounded)]
        self.others = [one for one in tensors if not isinstance(one, Rounded)]
        self.first = args[0] if args and isinstance(args[0], Rounded) else None

    def handle(self) -> Any:
        if self.name in _OF_AUTOGRAD:
            return self._for_autograd()
        if _takes_16_bits(self.function):
            for one in self.ours if _may_write_unseen(self.function, self.name) else ():
                one._amp_memory.version = None
            return self._on_16_bits()
        if self.name in functions.CASTS and self._casts_to_16_bits():
            return self._on_16_bits()
        return self._on_sources()

    def _on_16_bits(self) -> Any:
        if all([type(one) is Tensor for one in self.others]):
            with as_stored():
                return self.function(*self.args, **self.kwargs)
        return self._run(lambda one: one[...])  # the other subclasses get their turn

    def _run(self, change: Callable[[Rounded], Tensor]) -> Any:
        with as_stored():
            args, kwargs = mapped((self.args, self.kwargs), lambda one: change(one) if type(one) is Rounded else one)
        return self.function(*args, **kwargs)

    def _for_autograd(self) -> Any:
        """Hooks and `autograd.grad` need the tensor that all of the gradient passes through."""
        with as_stored():
            has_own_history = any([one._has_own_history() for one in self.ours])
        if self.name == "retain_grad" and not has_own_history:
            return self.ours[0]._amp_source.retain_grad()  # a loss scale must hear of this call
        return self._on_16_bits() if has_own_history else self._run(lambda one: one._amp_source)

    def _casts_to_16_bits(self) -> bool:
        """Return whether this cast leaves a `Rounded` as it is, or asks for its dtype."""
        if self.first is None:
            return True
        with as_stored():
            blank = self.first.new_empty(0)
        wanted = self.function(blank, *self.args[1:], **self.kwargs)
        return wanted is blank or isinstance(wanted, str)

    def _on_sources(self) -> Any:
        with as_stored():
            sources, dtype = {id(one): one._in_float32() for one in self.ours}, self.ours[0].dtype
        if (checkpoint := autograd.recording_checkpoint()) is not None:
            for one in [one for one in self.ours if one._amp_memory.checkpoint != id(checkpoint)]:
                checkpoint.recompute_fn = _given_again(one, checkpoint.recompute_fn)
        try:
            result = self._run(lambda one: sources[id(one)])
        except RuntimeError as error:  # some functions refuse to mix dtypes
            if isinstance(error, torch.OutOfMemoryError) or not any([one.dtype in HALF for one in self.others]):
                raise
            return self._on_16_bits()
        if targets := tensors_in(functions.target_of(self.name, self.args, self.kwargs)):
            for target in [one for one in targets if isinstance(one, Rounded)]:
                _write(target, sources[id(target)])
                result = target if result is sources[id(target)] else result
            return result
        if "dtype" in self.kwargs or not all([type(one) is Tensor for one in tensors_in(result)]):
            return result
        if self.name in functions.TEMPLATES:  # such a tensor is often meant for a kernel to fill
            return graphs.settled(result, [], dtype, functools.partial(rounded, is_buffer=True))
        if self.name in _VIEWS and self.first is not None and self._is_view(result, sources[id(self.first)]):
            return self.first if result is sources[id(self.first)] else self._as_views(result)
        passes_on = self.name.strip("_") in _PASS_IT_ON or self.name in _VIEWS
        return graphs.settled(result, self.others, dtype, rounded) if passes_on else result

    @staticmethod
    def _is_view(result: Any, source: Tensor) -> bool:
        return all([is_view_of(part, source) and part.dtype is source.dtype for part in tensors_in(result)])

    def _as_views(self, sources: Any) -> Any:
        """Return views of the 16 bits, each paired with the same view of the source."""
        views = self._on_16_bits()
        for view, source in zip(tensors_in(views), tensors_in(sources), strict=True):
            if source.requires_grad and torch.is_grad_enabled() and are_ordinary(source):
                with autograd.staying_writable(view):
                    _ThroughSource.apply(source, [view])
            _paired(view, source, self.ours[0]._amp_memory)
        return views


def _write(target: Rounded, value: Tensor) -> None:
    """Bring the 16 bits up to date after a write into `value`, which is their source or a checked copy of it."""
    with as_stored():
        target.copy_(value)
        if value is target._amp_source:
            target._amp_memory.version = version(target)
            target._amp_history = target.grad_fn, target.requires_grad
        else:
            target._amp_source = value.detach()


def _given_again(argument: Rounded, recompute: Callable[..., Any]) -> Callable[..., Any]:
    """Make an activation checkpoint recompute from this tensor.

    If the checkpoint's inputs are offloaded, or it is nested in another, it gets back only their 16 bits.
    """

    def is_its_copy(one: Any) -> bool:
        is_alike = type(one) is Tensor and (one.shape, one.dtype) == (argument.shape, argument.dtype)
        return is_alike and torch.equal(one, argument)

    @functools.wraps(recompute)
    def wrapper(*args: Any) -> Any:
        with as_stored():
            if not any([one is argument for one in args]):
                args = tuple([argument if is_its_copy(one) else one for one in args])
        return recompute(*args)

    return wrapper
