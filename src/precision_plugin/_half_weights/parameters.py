"""Parameters that are stored in half precision, but that user code sees as float32.

Each torch function that is given such a parameter comes to `__torch_function__` first, which looks it up in the table
of handlers (see `handlers.py`). The parameter object is never replaced, so it keeps its identity, its attributes and
DDP's hooks.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin._compat import compiled_calls
from precision_plugin._compat.patching import Patch
from precision_plugin._half_weights import functions, loaded_weights
from precision_plugin._half_weights.loaded_weights import Loaded
from precision_plugin._shims import callers
from precision_plugin._shims.autograd import is_exporting, never_compile
from precision_plugin._shims.optimizers import allow_foreach
from precision_plugin._shims.tensors import (
    MakesPlainParameters,
    NeverPartOfAGraph,
    as_shown,
    as_stored,
    is_recorded,
    owns_its_memory,
)
from precision_plugin._store import (
    STORE,
    Store,
    StoredParameter,
    set_dtype,
    stored_dtype,
    stores_of,
    unrounded_copy,
    widen_grad,
)
from precision_plugin._trees import HALF, mapped, tensors_in, widened

Function = Callable[..., Any]
# The table of handlers, by the name of a function. `handlers.py` fills it.
HANDLERS: dict[str, Callable[["Call"], Any]] = {}
ANY_OTHER = "*"  # the key of the handler for functions that have none of their own


class Intercepted(MakesPlainParameters):
    """The base class of all our tensors."""

    @classmethod
    def __torch_function__(cls, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name_unless_metadata(function)
        with as_stored():
            if name is None:
                return function(*args, **(kwargs or {}))
            return Call(name, function, types, args, kwargs or {}).handle()

    # torch does not send the next three methods to `__torch_function__`.

    @torch.compiler.disable
    def set_(self, *args: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(Tensor.set_, (), (self, *args), kwargs)

    @torch.compiler.disable
    def new(self, *args: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(Tensor.new, (), (self, *args), kwargs)

    @torch.compiler.disable
    def as_subclass(self, kind: type) -> Any:
        return self.__torch_function__(Tensor.as_subclass, (), (self, kind))


never_compile(Intercepted.__torch_function__)  # Dynamo still traces it as part of the code that calls it


@torch.compiler.assume_constant_result
def _name_unless_metadata(function: Function) -> str | None:
    return None if functions.is_metadata(name := functions.name_of(function)) else name


class _Weight(Intercepted, NeverPartOfAGraph, StoredParameter):
    """The base class of our parameters. Their deep copies and pickles are plain parameters."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_amp_")}

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        value = self.data.clone() if isinstance(self, LoadedWeight) else unrounded_copy(self)
        return memo.setdefault(id(self), nn.Parameter(value, self.requires_grad))  # type: ignore[no-any-return]

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.__deepcopy__({}))


class HalfWeight(_Weight):
    """A weight that is stored in 16 bits, and whose `dtype` reads as float32."""


class ApexWeight(HalfWeight):
    """A half weight whose `dtype` reads as the stored one, as programs written for apex expect."""


class HalfView(Intercepted, Tensor):
    """A view of a half weight's stored tensor. Products use it as it is, and other uses get the weight's float32."""

    _amp_root: Tensor
    _amp_offset: int  # where the view begins, counted from the beginning of the weight

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()


class LoadedWeight(Loaded, _Weight):
    """A weight that came in 16 bits, or was cast to them.

    It shows user code its real dtype and memory. Unlike a plain parameter, it takes operands of any dtype.
    """


class LoadedView(Loaded, Intercepted, Tensor):
    """A view or a clone of a LoadedWeight. Its deep copies and pickles are plain tensors."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with as_stored():
            return copy.deepcopy(self.data, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with as_stored():
            return self.data.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        with as_stored():
            return repr(self.data)


allow_foreach(HalfWeight)
COMPILED_CALLS = Patch(compiled_calls, Intercepted)


def root_of(tensor: Tensor) -> Any:
    """Return the weight that a HalfView views. Any other tensor is its own root."""
    return tensor._amp_root if isinstance(tensor, HalfView) else tensor


def as_plain(tensor: Tensor) -> Tensor:
    """Return a plain alias of the stored tensor if this is one of our tensors. Call this inside `as_stored()`."""
    return tensor[...] if isinstance(tensor, Intercepted) else tensor


class Call:
    """One call of a torch function that is given our tensors. It exists only inside `as_stored()`."""

    def __init__(self, name: str, function: Function, types: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Each product with a half weight runs this method and `handle`, so both make few calls of their own."""
        self.name, self.function, self.args, self.kwargs = name, function, args, kwargs
        self.others: list[Any] = []  # subclasses of the user's
        for kind in types:
            if not issubclass(kind, Intercepted):
                self.others.append(kind)
        # These lists are empty if a write has just widened a weight, or another thread has just ended the run.
        self.ours: list[Any] = []
        self.weights: list[Any] = []
        self._is_under_autocast: bool | None = None
        for one in tensors_in(*args, *kwargs.values()):
            if isinstance(one, Intercepted):
                self.ours.append(one)
                if not isinstance(one, Loaded):
                    self.weights.append(one)

    def handle(self) -> Any:
        is_traced = torch.compiler.is_dynamo_compiling()
        if not self.ours or self._is_the_compilers(is_traced):
            return self.run()
        for weight in self.weights:
            if not (isinstance(weight, HalfWeight) or isinstance(root_of(weight), HalfWeight)):
                return HANDLERS[ANY_OTHER](self)  # a view has outlasted its run
        if self.weights and not is_traced and is_recorded():
            return HANDLERS[ANY_OTHER](self)  # a trace outlasts the 16 bits that it would record
        is_special = self.name in HANDLERS and self.kwargs.get("out") is None
        return HANDLERS[self.name if is_special else ANY_OTHER](self)

    def again(self, args: Any, kwargs: Any) -> Any:
        """Handle the same function with other arguments."""
        return Call(self.name, self.function, self.others, args, kwargs).handle()

    def _is_the_compilers(self, is_traced: bool) -> bool:
        """Return whether this call is to get the tensors as the compiler knows them.

        torch.compile knows them as stored, and so do its calls on behalf of code that a handler has already rewritten.
        torch.export is shown float32, so that its program is an ordinary one, and it traces no handler.
        """
        if is_traced:
            return is_exporting() is True
        if self.name in functions.GRAD or (self.name in functions.PRODUCTS and self.is_under_autocast()):
            return False
        return callers.is_compiler() and not callers.is_export()

    def is_under_autocast(self) -> bool:
        """Return whether autocast is on, and casts to the dtype in which the first of our tensors is stored."""
        if (known := self._is_under_autocast) is None:
            first = (self.weights or self.ours)[0]
            device = "cpu" if first.is_cpu else "cuda" if first.is_cuda else first.device.type  # `device.type` is slow
            known = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is first.dtype
            self._is_under_autocast = known
        return known

    def shows_half(self) -> bool:
        """Return whether user code sees the dtype in which our tensors are stored."""
        return not self.weights or isinstance(root_of(self.weights[0]), ApexWeight)

    def run(self, arguments: Any = None) -> Any:
        """Run the function on the stored tensors, or on `arguments`, which is a pair of `args` and `kwargs`.

        A subclass of the user's that takes part gets its turn now, and sees only plain tensors of ours.
        """
        args, kwargs = (self.args, self.kwargs) if arguments is None else arguments
        if not self.others:
            return self.function(*args, **kwargs)
        args, kwargs = mapped((args, kwargs), as_plain)
        if torch.compiler.is_dynamo_compiling():  # Dynamo cannot turn `__torch_function__` on again
            return self.others[0].__torch_function__(self.function, tuple(self.others), args, kwargs)
        with as_shown():
            return self.function(*args, **kwargs)


def with_float32_gradient(hook: Function) -> Function:
    """Wrap a hook of a tensor that calls itself float32, so that the hook takes and returns float32."""

    @functools.wraps(hook)
    def wrapper(grad: Tensor | None) -> Any:
        result = hook(given := widened(grad))
        return result if grad is None or given is grad else (given if result is None else result).to(grad.dtype)

    return wrapper


def give_back(p: Tensor, value: Tensor) -> None:
    """Turn `p` into a plain parameter whose data is `value`."""
    if STORE in vars(p) and (finish_unscale := vars(p)[STORE].before_grad_is_read):
        finish_unscale()  # a plain parameter could not tell us when its gradient is read
    with as_stored():
        loaded_weights.release(p, None if value.dtype is p.dtype else value)
    set_dtype(p, value)
    p.__class__ = nn.Parameter if isinstance(p, _Weight) else type(p)
    if STORE in vars(p):
        vars(p)[STORE].let_go(p)
    for name in [name for name in vars(p) if name.startswith("_amp_")]:
        del vars(p)[name]
    if owns_its_memory(grad := p.grad):
        grad.data = grad.to(p.dtype)  # type: ignore[union-attr]  # user code may hold this gradient object
    elif grad is not None:
        p.grad = grad.to(p.dtype)


@contextmanager
def shown_in_float32(params: list[Tensor], own_store: Store) -> Iterator[None]:
    """Within this context, the 16-bit parameters among `params` and their gradients appear as float32.

    The parameters need not belong to a run. Those that have no store use `own_store` meanwhile.
    """
    with ExitStack() as stack:
        half = [p for p in params if stored_dtype(p) in HALF]
        for p in half:
            widen_grad(p)
            if type(p) in (Tensor, nn.Parameter, ApexWeight, LoadedWeight):
                stack.callback(_show_as, p, type(p), STORE in vars(p))
                vars(p).setdefault(STORE, own_store)
                p.__class__ = HalfWeight
        for one in stores_of(half):
            stack.callback(one.pack, half)
            stack.enter_context(one.one_at_a_time())
            stack.enter_context(one.refusing_unseen_writes(half))
        yield


def _show_as(p: Tensor, kind: type[Tensor], has_store: bool) -> None:
    if not issubclass(kind, HalfWeight):
        vars(p)[STORE].let_go(p)
    p.__class__ = kind
    if not has_store:
        del vars(p)[STORE]
