"""Parameters that are stored in half precision, but that user code sees as float32.

Each torch function that is given such a parameter comes to `__torch_function__` first. If autocast would round the
weight for that function anyway, the function gets the stored 16-bit tensor, which is the point of half weights. Any
other function that needs values gets the float32 memory of the materialized weight (see `_store.py`). The parameter
object is never replaced, so it keeps its identity, its attributes and DDP's hooks.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from precision_plugin._half_weights import loaded_weights, sums
from precision_plugin._half_weights.loaded_weights import Loaded
from precision_plugin._half_weights.roles import Role, name_of, role_of
from precision_plugin._kernels import layouts
from precision_plugin._kernels.formats import join, master_of
from precision_plugin._shims import callers
from precision_plugin._shims.autograd import in_python_backward, never_compile, never_compile_alone
from precision_plugin._shims.optimizers import allow_foreach
from precision_plugin._shims.tensors import (
    MakesPlainParameters,
    as_shown,
    as_stored,
    is_view_of,
    owns_its_memory,
    unobserved,
    with_version_of,
)
from precision_plugin._store import (
    STORE,
    VALUE,
    Store,
    StoredParameter,
    materialized_value,
    set_dtype,
    stored_dtype,
    stores_of,
    unrounded_copy,
    widen_grad,
)
from precision_plugin._trees import HALF, cast, mapped, tensors_in, widened

Function = Callable[..., Any]


@dataclass
class Saving:
    """What is collected during one call of `state_dict` for a checkpoint."""

    compact: bool
    copies: dict[int, Tensor] = field(default_factory=dict)  # float32 copies on the host, by the id of their weight
    # The `state_dict` entries of weights that came in 16 bits and are still in 16 bits.
    as_loaded: list[Tensor] = field(default_factory=list)


_saving: ContextVar[Saving | None] = ContextVar("saving", default=None)
_is_moving = ContextVar("is_moving", default=False)


class _Intercepted(MakesPlainParameters):
    @classmethod
    def __torch_function__(cls, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _traced(function, args, kwargs or {})
        if (role := role_of(function)) is Role.GRAD:
            _finish_pending_unscale(args[0])
        elif role is not Role.IDENTITY:
            return _uncompiled(role, function, types, args, kwargs or {})
        with as_stored():
            return function(*args, **(kwargs or {}))

    # torch does not send the next three methods to `__torch_function__`.

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        return _eager(Role.WRITE, Tensor.set_, (), (self, *args), kwargs)

    def new(self, *args: Any, **kwargs: Any) -> Any:
        return _eager(Role.TEMPLATE, Tensor.new, (), (self, *args), kwargs)

    def as_subclass(self, kind: type) -> Any:
        return _eager(Role.READ, Tensor.as_subclass, (), (self, kind), {})


def _finish_pending_unscale(tensor: Any) -> None:
    """Apply any pending unscale, because user code is about to access this tensor's `.grad`."""
    if isinstance(tensor, HalfWeight) and (finish := tensor._amp_store.before_grad_is_read) and not _is_moving.get():
        finish()


never_compile_alone(_Intercepted.__torch_function__)
never_compile(_finish_pending_unscale)


class _Weight(_Intercepted, StoredParameter):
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


class LoadedWeight(Loaded, _Weight):
    """A weight that came in 16 bits, or was cast to them.

    It shows user code its real dtype and memory. Unlike a plain parameter, it takes operands of any dtype.
    """


class LoadedView(Loaded, _Intercepted, Tensor):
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


class _View(_Intercepted, Tensor):
    """A view of a half weight's stored tensor. Products use it as it is, and other uses materialize the weight."""

    _amp_root: Tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()


_OURS = {HalfWeight, ApexWeight, LoadedWeight, _View, LoadedView}
allow_foreach(HalfWeight)


@contextmanager
def being_saved(compact: bool) -> Iterator[Saving]:
    """Within this context, `state_dict` makes its float32 copies of half weights on the host.

    With `compact`, a weight that has no digits beyond its 16 bits is saved as it is stored.
    """
    token = _saving.set(saving := Saving(compact))
    try:
        yield saving
    finally:
        _saving.reset(token)


@contextmanager
def being_moved() -> Iterator[None]:
    """Surround `Module.to` or a similar method, which then moves weights and gradients as they are stored.

    They remain the same objects. This does not apply if `torch.__future__` tells modules to replace their parameters.
    """
    flags = torch.__future__
    replaces = flags.get_overwrite_module_params_on_conversion() or flags.get_swap_module_params_on_conversion()
    token = _is_moving.set(not replaces)
    try:
        yield
    finally:
        _is_moving.reset(token)


def _retried_in_one_dtype(role: Role, call: Function, args: Any, kwargs: Any) -> Any:
    """Run the call, and if it fails, run it again in one dtype, since some functions refuse to mix dtypes.

    That dtype is float32, or for an in-place function the dtype of the tensor that it writes.
    """
    try:
        return call(args, kwargs)
    except RuntimeError as error:
        tensors = tensors_in(args, kwargs)
        if isinstance(error, torch.OutOfMemoryError) or "out" in kwargs or not any([t.dtype in HALF for t in tensors]):
            raise
    dtype = tensors[0].dtype if role is Role.WRITE else torch.float32
    return call(*cast((args, kwargs), dtype, (torch.float32, *HALF)))


def _in_float32(call: Function, args: Any, kwargs: Any) -> Any:
    """Run the call on float32 operands. If `out` is a 16-bit tensor, the result is rounded into it."""
    result, out = call(*widened((args, kwargs))), kwargs.get("out")
    return out.resize_(result.shape).copy_(result) if isinstance(out, Tensor) and out.dtype in HALF else result


def _pack(weights: list[Tensor]) -> None:
    for root in map(_root, weights):
        if VALUE in vars(root):
            root._amp_store.pack([root])


def _root(tensor: Tensor) -> Any:
    return tensor._amp_root if isinstance(tensor, _View) else tensor


def _under_autocast(weight: Tensor) -> bool:
    device = "cpu" if weight.is_cpu else "cuda" if weight.is_cuda else weight.device.type  # `device.type` is slow
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is weight.dtype


def _uncompiled(role: Role, function: Function, types: Any, args: Any, kwargs: Any) -> Any:
    others = not _OURS.issuperset(types)  # whether another subclass with a `__torch_function__` takes part

    def call(args: Any, kwargs: Any) -> Any:
        if others:
            with as_stored():
                args, kwargs = mapped((args, kwargs), _as_plain)
            with as_shown():
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    if role is Role.DIFFERENTIATE:
        return _differentiate(*args, **kwargs)
    with as_stored():
        if role is Role.WRITE or "out" in kwargs:
            if isinstance(target := loaded_weights.written(role, function, args, kwargs), Tensor):
                return loaded_weights.write(target, partial(_uncompiled, role, function, types), args, kwargs)
            if target is not None and role is Role.WRITE:
                return loaded_weights.write_each(function, args, kwargs)
        elif role is Role.SET_DATA and isinstance(args[0], LoadedWeight):
            return loaded_weights.set_data(args[0], _as_data(args[1]))
        weights: list[Tensor] = [t for t in tensors_in(*args, *kwargs.values()) if isinstance(t, HalfWeight | _View)]
        if not weights:
            return _with_loaded(role, call, args, kwargs)
        usable = all([isinstance(_root(weight), HalfWeight) for weight in weights])  # a view may outlast its run
        if usable and role in (Role.PRODUCT, Role.RECURRENT, Role.EMBEDDING) and _under_autocast(weights[0]):
            if kwargs.get("max_norm") is None:
                return _with_stored(role, call, weights, args, kwargs)
        elif callers.is_compiler():
            return call(args, kwargs)
        elif usable and (result := _without_materializing(role, call, weights, args, kwargs)) is not NotImplemented:
            return result
        return _with_unrounded(role, call, weights, args, kwargs)


never_compile(_uncompiled)
_eager = torch.compiler.disable(_uncompiled)  # the same function, for callers that Dynamo may be tracing


def _as_plain(tensor: Tensor) -> Tensor:
    return Tensor.as_subclass(tensor, Tensor) if type(tensor) in _OURS else tensor


def _with_stored(role: Role, call: Function, weights: list[Tensor], args: Any, kwargs: Any) -> Any:
    """Run the call on the stored 16-bit tensors of the weights."""
    _pack(weights)
    if instead := sums.stand_ins(weights):
        args, kwargs = mapped((args, kwargs), lambda t: instead.get(id(t), t))
    if role is Role.EMBEDDING:
        return sums.embedding(call, args, kwargs)
    # CUDA's autocast would run a recurrent layer in float16, even if autocast's dtype is bfloat16.
    if role is Role.RECURRENT:
        with torch.autocast(weights[0].device.type, enabled=False):
            return call(*cast((args, kwargs), weights[0].dtype))
    return call(args, kwargs)


def _without_materializing(role: Role, call: Function, weights: list[Tensor], args: Any, kwargs: Any) -> Any:
    """Answer the call without materializing a weight, or return NotImplemented if it needs the float32 values."""
    first = weights[0]
    is_subject = bool(args) and args[0] is first
    if role is Role.GRAD:
        _finish_pending_unscale(first)
        return call(args, kwargs)
    if role is Role.SET_GRAD:
        if args[1] is not None:
            _finish_pending_unscale(first)
        if args[1] is not None and args[1].dtype is not first.dtype and first.is_leaf:
            first.grad_dtype = None
        return call(args, kwargs)
    if role is Role.SET_DATA and is_subject and isinstance(first, HalfWeight):
        return None if args[1] is first else _set_data(first, args[1])
    if role is Role.DETACH and (saving := _saving.get()) and first is _root(first):
        return _for_saving(first, saving)
    if role is Role.REPLICATE:
        _root(first)._amp_store.pack()
        return call(args, kwargs)
    if role is Role.NORM and args and not is_subject and args[0].dtype is first.dtype:
        return _with_stored(role, call, weights, args, kwargs)
    is_apex = isinstance(_root(first), ApexWeight)
    if role is Role.DTYPE and callers.is_checkpoint():
        return call(args, kwargs)
    if role is Role.DTYPE or (role is Role.CAST and not is_subject) or (role is Role.MEMORY and is_apex):
        _pack(weights if role is Role.MEMORY else [])
        return call(*((args, kwargs) if is_apex else mapped((args, kwargs), _blank)))
    if role is Role.TEMPLATE:
        return call(*mapped((args, kwargs), _blank))
    if is_subject and role is Role.CAST and len(weights) == 1 and "memory_format" not in kwargs:
        blank = first.new_empty(0, dtype=torch.float32)
        if (wanted := call((blank, *args[1:]), kwargs)) is blank:
            return first
        dtype, device = getattr(wanted, "dtype", None), getattr(wanted, "device", None)
        if dtype is torch.float32 and not wanted.is_meta and isinstance(first, HalfWeight) and _is_moving.get():
            first._amp_store.move(first, wanted.device)
            return first
        # This is the cast that autocast would make, so a copy of the stored tensor is the answer.
        if (dtype, device) == (first.dtype, first.device) and not is_apex:
            return _with_stored(role, lambda args, _: args[0].clone(), weights, args, kwargs)
    # Code that looks for a weight's gradient accumulator does so through a differentiable view. Such a view is
    # therefore taken of the stored tensor, as are those of a forward or a backward.
    is_used = _under_autocast(first) or in_python_backward() or (first.requires_grad and torch.is_grad_enabled())
    if is_subject and ((role is Role.VIEW and (is_used or is_apex)) or (role is Role.CAST and is_apex)):
        return _viewed(call, first, args, kwargs)
    return NotImplemented


def _for_saving(weight: Tensor, saving: Saving) -> Any:
    if saving.compact and master_of(weight) is None and materialized_value(weight) is None:
        return weight.data
    if weight.is_cpu:  # On the host, materializing the weight takes less memory than a copy.
        return NotImplemented
    if id(weight) not in saving.copies:  # a tied weight appears under several names
        saving.copies[id(weight)] = unrounded_copy(weight, torch.device("cpu"))
    return saving.copies[id(weight)]


def _blank(tensor: Tensor) -> Tensor:
    """Replace a half weight by an uninitialized float32 tensor, for a function that reads only its metadata.

    The new tensor's memory is never touched.
    """
    return torch.empty_like(tensor, dtype=torch.float32) if isinstance(tensor, (HalfWeight, _View)) else tensor


def _viewed(call: Function, weight: Tensor, args: Any, kwargs: Any) -> Any:
    source = sums.stand_ins([weight]).get(id(weight), weight)
    result = call((source, *args[1:]), kwargs)
    if result is source:
        return weight
    views = result if isinstance(result, tuple) else (result,)
    if not all([isinstance(view, Tensor) and is_view_of(view, weight) for view in views]):
        return result if isinstance(result, str) else NotImplemented
    for view in views:
        if view.dtype is not weight.dtype:
            return NotImplemented
        view.__class__, view._amp_root = _View, _root(weight)
    return result


def _with_unrounded(role: Role, call: Function, weights: list[Tensor], args: Any, kwargs: Any) -> Any:
    roots = [_root(weight) for weight in weights]
    values = {id(weight): _unrounded(weight, root, roots) for weight, root in zip(weights, roots, strict=True)}
    args, kwargs = mapped((args, kwargs), lambda t: values.get(id(t), t))
    if role in (Role.PRODUCT, Role.RECURRENT):
        result = _in_float32(call, args, kwargs)
    else:
        result = _retried_in_one_dtype(role, call, args, kwargs)
    for weight in weights:
        value = values[id(weight)]
        is_written = role is Role.WRITE and isinstance(weight, HalfWeight) and args and value is args[0]
        if is_written and not value.is_set_to(vars(weight)[VALUE]):  # by `set_` or `t_`, say
            _set_data(weight, value)
        if result is value:
            return weight
    if role is Role.DETACH and callers.is_between_graphs() and (whole := materialized_value(roots[0])) is not None:
        # The next graph may write this and read the weight, which the compiler allows only for a real view.
        return whole.as_strided(result.shape, result.stride(), result.storage_offset())
    return result


def _unrounded(weight: Tensor, root: Any, roots: list[Tensor]) -> Tensor:
    """Materialize `root`, and return the view of its float32 memory that stands for `weight` in autograd."""
    with getattr(vars(root).get(STORE), "lock", nullcontext()):  # another thread may be ending the run
        value = root._amp_store.materialize(root, roots) if isinstance(root, HalfWeight) else root.data
    if weight is not root:
        value = loaded_weights.same_view(weight, root, value)
    return sums.in_place_of(weight, with_version_of(weight, value))


def _as_data(value: Tensor) -> Tensor:
    """Return the tensor that `weight.data = value` is to assign. If `value` is a half weight, it is materialized."""
    return _unrounded(value, _root(value), [_root(value)]) if isinstance(value, HalfWeight | _View) else value


def _set_data(weight: Any, value: Tensor) -> None:
    value = _as_data(value).data
    with weight._amp_store.lock, unobserved():
        if value.dtype not in (torch.float32, *HALF) or value.layout is not torch.strided:
            give_back(weight, value)
            return
        value = value.float()
        value = value if layouts.is_dense(value) else value.clone()
        if (value.shape, value.stride(), value.device) != (weight.shape, weight.stride(), weight.device):
            weight.data = torch.empty_like(value, dtype=weight.dtype).copy_(value)
        weight._amp_store.hold(weight, value)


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
        yield


def _show_as(p: Tensor, kind: type[Tensor], has_store: bool) -> None:
    if not issubclass(kind, HalfWeight):
        vars(p)[STORE].let_go(p)
    p.__class__ = kind
    if not has_store:
        del vars(p)[STORE]


def _with_loaded(role: Role, call: Function, args: Any, kwargs: Any) -> Any:
    first: Any = next((t for t in tensors_in(args, kwargs) if isinstance(t, Loaded)), None)
    if first is None:  # a write has widened the weight, or another thread has just ended the run
        return call(args, kwargs)
    autocast = torch.is_autocast_enabled(first.device.type)
    # Only the weight itself is widened below. A view is mostly meant for the user's own kernels, which expect its
    # dtype.
    is_weight = isinstance(first, LoadedWeight)
    if role is Role.PRODUCT and is_weight and not autocast and not callers.is_compiler():
        return _in_float32(call, args, kwargs)
    if role is Role.EMBEDDING and is_weight and not _under_autocast(first) and not callers.is_compiler():
        return call(args, kwargs).float()  # autocast cannot mix the two half dtypes
    if role is Role.ARITHMETIC and loaded_weights.has_no_half_activation(args, kwargs) and not callers.is_compiler():
        return call(*widened((args, kwargs)))
    if role is Role.NUMPY and first.is_cpu and (memory := loaded_weights.memory_of(first)) is not None:
        memory.widen()
    result = _retried_in_one_dtype(role, call, args, kwargs)
    if role is Role.DETACH and (saving := _saving.get()):
        saving.as_loaded += [result] if result.dtype in HALF else []
    elif role in (Role.DETACH, Role.VIEW, Role.COPY) and not callers.is_compiler():
        copies = role is Role.COPY and loaded_weights.has_no_half_activation(args, kwargs)
        if (memory := loaded_weights.memory_of(first)) is not None:
            loaded_weights.watch_results(result, first, memory, LoadedView, copies)
    return result


def _differentiate(outputs: Any, inputs: Any, materialize_grads: bool = False, **options: Any) -> Any:
    """Run `torch.autograd.grad` with gradient edges in the place of our tensors.

    Turning `__torch_function__` off instead would also affect the forwards that the backward recomputes.
    """
    with as_stored():
        outputs = [_as_plain(output) if isinstance(output, Tensor) else output for output in outputs]
        edges = [get_gradient_edge(one) if type(one) in _OURS else one for one in inputs]
    grads = torch.autograd.grad(outputs, edges, **options)
    return tuple(
        torch.zeros_like(one, requires_grad=options["create_graph"]) if grad is None and materialize_grads else grad
        for one, grad in zip(inputs, grads, strict=True)
    )


@torch.compiler.assume_constant_result
def _traced_role(function: Function) -> str:
    return role_of(function).name


@torch.compiler.assume_constant_result
def _is_transpose(function: Function) -> bool:
    return name_of(function) in ("t", "T", "mT", "transpose", "swapaxes", "permute", "contiguous")


def _traced(function: Function, args: Any, kwargs: Any) -> Any:
    """The version of `__torch_function__` that Dynamo traces.

    A compiled graph cannot materialize a weight. So it joins the stored parts into a float32 copy for reading, and
    leaves writes to `_eager`, outside the graph.
    """
    role = _traced_role(function)
    with as_stored():
        ours: list[Any] = [t for t in tensors_in(*args, *kwargs.values()) if isinstance(t, _Intercepted)]
        weights = [t for t in ours if isinstance(t, HalfWeight)]
        is_pending = role == "GRAD" and len(weights) > 0 and weights[0]._amp_store.before_grad_is_read is not None
        if role == "IDENTITY" or (role == "GRAD" and not is_pending):
            return function(*args, **kwargs)
        writes = role == "WRITE" and any([isinstance(t, _Intercepted) for t in tensors_in(args[:1])])
        # A write through a view would go into the graph's joined copy and be lost, so a view that may be written is
        # made outside the graph. A transpose is mostly meant for a product, and stays in the graph.
        is_fixed = torch.is_grad_enabled() and ours[0].requires_grad
        may_write = role == "DETACH" and (function is not Tensor.detach or not torch.is_grad_enabled())
        may_write = may_write or (role == "VIEW" and len(weights) > 0 and not is_fixed and not _is_transpose(function))
        is_view = any([isinstance(t, _View) for t in ours])
        if not (writes or may_write or is_view or role in ("SET_DATA", "GRAD", "SET_GRAD", "DIFFERENTIATE")):
            shows_half = not weights or isinstance(weights[0], ApexWeight)
            if role == "DTYPE":
                return function(*(args if shows_half else mapped(args, _blank)), **kwargs)
            stored = role in ("PRODUCT", "RECURRENT", "NORM", "EMBEDDING", "REPLICATE")
            stored = stored or (role == "VIEW" and not is_fixed) or (shows_half and role in ("VIEW", "CAST", "MEMORY"))
            if not (stored and _under_autocast(ours[0]) and all([weight._amp_value is None for weight in weights])):
                args, kwargs = mapped((args, kwargs), _joined)
            if role == "PRODUCT" and not torch.is_autocast_enabled(ours[0].device.type):
                args, kwargs = widened((args, kwargs))
            if role in ("ARITHMETIC", "COPY") and loaded_weights.has_no_half_activation(args, kwargs):
                args, kwargs = widened((args, kwargs))
            result = function(*args, **kwargs)  # Dynamo can change the class of a new view only
            # A write into a LoadedView runs outside the graph.
            if role in ("VIEW", "DETACH") and not weights and not is_fixed:
                return mapped(result, lambda view: view[...].as_subclass(LoadedView))
            return result[...].as_subclass(_ReadOnly) if role == "VIEW" and weights and not is_fixed else result
    return _eager(Role[role], function, (), args, kwargs)


class _ReadOnly(Tensor):
    """A weight that a compiled graph has transposed.

    It holds rounded values for a product. A write into it would be lost, and so raises an error.
    """

    @classmethod
    def __torch_function__(cls, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        role = _traced_role(function)
        if role == "WRITE" and isinstance(args[0], cls):
            raise RuntimeError("Compiled code cannot write a 16-bit weight's transpose. Write into the weight itself.")
        if len(types) > 1:
            return NotImplemented
        with as_stored():
            result = function(*args, **(kwargs or {}))
            return mapped(result, lambda t: t[...].as_subclass(cls)) if role in ("VIEW", "DETACH") else result


def _joined(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, HalfWeight):
        return tensor
    if (value := tensor._amp_value) is None:
        master = master_of(tensor)
        value = join(tensor, None if master is None else master.to(tensor.device))
    return sums.Alias.apply(tensor, value)  # type: ignore[no-any-return]
