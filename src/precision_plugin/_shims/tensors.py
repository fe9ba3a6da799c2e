"""Private names of torch for tensor subclasses, version counters, shards, and operations on lists of tensors."""

import functools
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from precision_plugin._shims import private

_P = ParamSpec("_P")
_R = TypeVar("_R")

# Two contexts: `as_stored` disables the `__torch_function__` of tensor subclasses, and `as_shown` enables it again.
as_stored, as_shown = private("torch._C:DisableTorchFunctionSubclass"), private("torch._C:_EnableTorchFunction")
are_subclasses_heard = private("torch._C:_is_torch_function_enabled")  # this is false inside `as_stored`
without_torch_function = private("torch._C:DisableTorchFunction")  # disables it for both subclasses and modes
_active_mode, _PROXY_MODE = private("torch._C:_get_dispatch_mode"), private("torch._C:_TorchDispatchModeKey.PROXY")
_count_of_modes, _is_tracing = private("torch._C:_len_torch_dispatch_stack"), private("torch._C:_is_tracing")
_has_pre_dispatch_mode = functools.partial(
    private("torch._C:_dispatch_tls_is_dispatch_key_included"), private("torch._C:DispatchKey").PreDispatch
)
_no_transform, _inference_mode = private("torch._C:_DisableFuncTorch"), private("torch._C:_InferenceMode")
_set_grad_enabled = private("torch._C:_set_grad_enabled")
GRAD_ATTRIBUTES = (Tensor.grad, Tensor._grad)  # `__torch_function__` is given the accessors of these descriptors


def on_stored(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Decorate a function so that it runs within `as_stored`. The function must call no user code."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with as_stored():
            return function(*args, **kwargs)

    return wrapper


class unobserved:
    """Hide our own bookkeeping from autograd, transforms, modes and subclasses, which would take it for a forward's.

    Each use of a half weight enters this several times, so it is no generator, and takes torch's guards from C++.
    """

    def __enter__(self) -> None:
        recorders = [_without_recorders()] if _count_of_modes() or _is_tracing() or _has_pre_dispatch_mode() else []
        self._guards = [without_torch_function(), _no_transform(), *recorders, _inference_mode(False)]
        for guard in self._guards:
            guard.__enter__()
        _set_grad_enabled(False)  # the last guard puts the grad mode back too

    def __exit__(self, *_: object) -> None:
        while self._guards:
            self._guards.pop().__exit__(None, None, None)


def is_recorded() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is recording this thread's operations on real tensors."""
    return bool(_is_tracing()) or _active_mode(_PROXY_MODE) is not None


def not_recorded() -> AbstractContextManager[None]:
    return _without_recorders() if is_recorded() else nullcontext()


@contextmanager
def _without_recorders() -> Iterator[None]:
    state = private("torch._C:_get_tracing_state")()
    private("torch._C:_set_tracing_state")(None)
    try:
        with private("torch.utils._python_dispatch:_disable_current_modes")():
            yield
    finally:
        private("torch._C:_set_tracing_state")(state)


def _storage_users(tensor: Tensor) -> int:
    return int(private("torch._C:_storage_Use_Count")(tensor.untyped_storage()._cdata))


_ALONE = _storage_users(torch.empty(1, device="cpu"))


def storage_users(tensor: Tensor) -> int:
    """Return how many tensors have this one's storage."""
    return _storage_users(tensor) - _ALONE + 1


def is_aliased(tensor: Tensor) -> bool:
    return _storage_users(tensor) > _ALONE


def has_storage(tensor: Tensor) -> bool:
    """Whether the tensor has a storage. Sparse tensors and the wrappers of `torch.func` have none."""
    return bool(private("torch._C:_has_storage")(tensor))


def notes_on(tensor: Tensor) -> dict[str, Any]:
    """Return a dict that the tensor shares with its views. It lives as long as they do, and is never saved."""
    with without_torch_function():
        return vars(tensor.untyped_storage()) if has_storage(tensor) else {}


def other_views(params: list[Tensor]) -> list[Tensor]:
    """Return the plain tensors that share a storage with these parameters.

    torch counts a storage's users but does not list them, so this searches the garbage collector's objects.
    """
    storages = {(p.untyped_storage().data_ptr(), p.dtype) for p in params if is_aliased(p)}
    plain = [one for one in gc.get_objects() if type(one) is Tensor] if storages else []
    stored = [one for one in plain if has_storage(one) and not one.requires_grad]
    return [one for one in stored if (one.untyped_storage().data_ptr(), one.dtype) in storages]


def is_view_of(tensor: Tensor, other: Tensor) -> bool:
    return bool(private("torch._C:_is_alias_of")(tensor, other))


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def owns_its_memory(value: Any) -> bool:
    """Whether `value` is a plain, dense tensor that is not a view and is not part of an autograd graph."""
    return type(value) is Tensor and not (value._is_view() or value.is_sparse or value.requires_grad)


def base_of(tensor: Tensor) -> Tensor:
    """Return the base of a view, or the tensor itself if it is not a view."""
    return tensor if (base := tensor._base) is None else base


def force_grad(tensor: Tensor, grad: Tensor | None) -> None:
    """Set `.grad` of a non-leaf tensor, even to another dtype. torch can allow another dtype only for a leaf."""
    if grad is None or grad.dtype is tensor.dtype:
        tensor.grad = grad
        return
    with unobserved():
        value, grad.data = grad.data, grad.new_zeros((), dtype=tensor.dtype).expand(grad.shape)
        tensor.grad, grad.data = grad, value


def with_version_of(tensor: Tensor, value: Tensor) -> Tensor:
    """Return an alias of `value` such that autograd takes writes to the alias for writes to `tensor`."""
    with without_torch_function(), _no_transform(), not_recorded(), _inference_mode(False):
        view = tensor.detach()
        view.data = value
    return view


def version(tensor: Tensor) -> int:
    """How often autograd has seen the tensor written in place."""
    return 0 if tensor.is_inference() else tensor._version


def versions_kept(tensors: Sequence[Tensor]) -> Any:
    """A context in which autograd does not notice that the tensors are written."""
    return private("torch.autograd:_unsafe_preserve_version_counter")(tuple(tensors))


class MakesPlainParameters:
    """A mixin that lets `nn.Parameter(tensor)` accept a tensor subclass whose `detach` returns a plain tensor.

    That constructor detaches the tensor, checks that the class has not changed, and then sets `_is_param`. So `detach`
    keeps the class for this one caller, and setting `_is_param` turns the result into a plain Parameter.
    """

    def detach(self) -> Tensor:
        detached = Tensor.detach(self)  # type: ignore[arg-type]
        if not torch.compiler.is_dynamo_compiling() and sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
            detached.__class__ = type(self)  # type: ignore[assignment]
        return detached

    @property
    def _is_param(self) -> bool:
        return False

    @_is_param.setter
    def _is_param(self, _: bool) -> None:
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        vars(self).clear()


class NeverPartOfAGraph:
    """A mixin that keeps Dynamo from making a parameter an attribute of its graph, where it would lose its class.

    Dynamo does that with a tensor whose address is marked as "guarded", as are the parameters of a compiled optimizer.
    """

    @property
    def _dynamo_static_input_type(self) -> str | None:
        return vars(self).get("_dynamo_static_input_type") and "unguarded"

    @_dynamo_static_input_type.setter
    def _dynamo_static_input_type(self, kind: str) -> None:
        vars(self)["_dynamo_static_input_type"] = kind


def is_sharded(tensor: object) -> bool:
    """Whether the tensor is a DTensor. This avoids `isinstance`, because DTensor's module is slow to import."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> Any:
    """Return this rank's shard of a DTensor. Anything else is returned unchanged."""
    return getattr(tensor, "_local_tensor", tensor)


def settled_shard(tensor: Any) -> Any:
    """Like `local`, but return a DTensor unchanged if it has yet to be summed over the ranks."""
    if not is_sharded(tensor) or any([placement.is_partial() for placement in tensor._spec.placements]):
        return tensor
    return tensor._local_tensor


def sharded_like(tensor: Any) -> Callable[[Tensor], Tensor] | None:
    """Return a function that wraps a shard into a DTensor laid out like this one, or None for any other tensor."""
    if not is_sharded(tensor):
        return None
    layout = dict(device_mesh=tensor.device_mesh, placements=tensor.placements, shape=tensor.shape)
    return functools.partial(type(tensor).from_local, **layout, stride=tensor.stride())


class _Foreach:
    """`foreach.mul_` is `torch._foreach_mul_`."""

    def __getattr__(self, name: str) -> Any:
        return private(f"torch:_foreach_{name}")


foreach = _Foreach()


def flattened(tensors: list[Tensor]) -> Tensor:
    """Return a copy of all the tensors, concatenated into one flat tensor."""
    whole: Tensor = private("torch._utils:_flatten_dense_tensors")(tensors)
    return whole.clone() if len(tensors) == 1 else whole


def unpack_into(tensors: list[Tensor], whole: Tensor) -> None:
    foreach.copy_(tensors, private("torch._utils:_unflatten_dense_tensors")(whole, tensors))


def current_stream(device: int) -> int:
    """Return `torch.cuda.current_stream(device).cuda_stream`, without the cost of creating a Stream object."""
    return torch._C._cuda_getCurrentRawStream(device)
