"""Every use of torch's private names, so that a new torch release is checked in one place.

Nothing here changes torch. This file is apart from the Lightning shim because the core,
which must not import Lightning, needs it.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch._functorch import config as _functorch_config
from torch.optim import Optimizer
from torch.optim.optimizer import _foreach_supported_types, _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

_P = ParamSpec("_P")
_R = TypeVar("_R")
ACCUMULATOR = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]  # the autograd node of a leaf


# Within these, tensor subclasses do not, or do again, have their say through `__torch_function__`.
as_stored, as_shown = torch._C.DisableTorchFunctionSubclass, torch._C._EnableTorchFunction


def on_stored(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Run it `as_stored`. It must call no user code."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with as_stored():
            return function(*args, **kwargs)

    return wrapper


@contextmanager
def unobserved() -> Iterator[None]:
    """For our own bookkeeping, which no autograd, transform, mode or subclass is to take for part of a forward."""
    no_subclass, no_transform = torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch()
    with no_subclass, no_transform, _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def _storage_users(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


_ALONE = _storage_users(torch.empty(1, device="cpu"))


def is_aliased(tensor: Tensor) -> bool:
    """Whether another tensor has the same storage."""
    return _storage_users(tensor) > _ALONE


def is_view_of(tensor: Tensor, other: Tensor) -> bool:
    return torch._C._is_alias_of(tensor, other)  # type: ignore[attr-defined, no-any-return]


def with_version_of(tensor: Tensor, value: Tensor) -> Tensor:
    """A view of `value` whose writes autograd takes for writes to `tensor`."""
    with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch(), torch.inference_mode(False):
        view = tensor.detach()
        view.data = value
    return view


def in_python_backward() -> bool:
    """Whether the backward of a custom autograd Function is running, and not a forward that it repeats."""
    node = torch._C._current_autograd_node()
    return isinstance(node, torch.autograd.function.BackwardCFunction) and not torch.is_grad_enabled()


def is_selectively_checkpointed(node: Any) -> bool:
    """Whether an autograd node's tensors are recomputed under a dispatch mode, which serves one backward only."""
    saved = [getattr(node, name) for name in _saved_names(node.__class__)]
    for one in [one for some in saved for one in (some if isinstance(some, tuple) else (some,))]:
        frame = _closure(getattr(one, "unpack_hook", None)).get("frame")
        if isinstance(_closure(getattr(frame, "recompute_fn", None)).get("recompute_context"), TorchDispatchMode):
            return True
    return False


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _closure(function: Any) -> dict[str, Any]:
    if getattr(function, "__module__", None) != "torch.utils.checkpoint":
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if name in ("frame", "recompute_context")}


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def overloads(name: str) -> list[Any]:
    """Those of an ATen operator that the dispatcher knows, less the forms with `out`. None if this torch lacks it."""
    packet = getattr(torch.ops.aten, name, None)
    found = [] if packet is None else [getattr(packet, overload) for overload in packet.overloads()]
    known = [operator for operator in found if torch._C._dispatch_has_kernel(operator.name())]
    return [operator for operator in known if not any(argument.is_out for argument in operator._schema.arguments)]


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def has_kernel(operator: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def redispatch(operator: Any, keys: Any, without: str, args: Any, kwargs: Any) -> Any:
    """Go on as if there were no kernel for that key."""
    later = torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, without))
    return operator.redispatch(keys & later, *args, **kwargs)


@contextmanager
def backward_compiled_without_autocast() -> Iterator[None]:
    """Else torch.compile takes the backward to run under the autocast of its forward."""
    before = _functorch_config.backward_pass_autocast  # the config's own `patch` leaks a little at each use
    try:
        _functorch_config.backward_pass_autocast = "off"
        yield
    finally:
        _functorch_config.backward_pass_autocast = before


def tell_device_thread(grad: Tensor) -> None:
    """The same as a hook, for the thread that runs a GPU's backward, since each thread has its own config.

    It stays so. What that thread compiles is a checkpoint's forward, whose backward is never under autocast.
    """
    _functorch_config.backward_pass_autocast = "off"


REPLICATE = "_replicate_for_data_parallel"  # the method by which DataParallel makes a shallow copy of a module


def run_always_called_hooks(module: nn.Module, ids: set[int]) -> None:
    """Those with these ids, as torch runs them when a forward has raised an `Exception`."""
    for key, hook in list(module._forward_hooks.items()):
        if key in ids and key in module._forward_hooks_always_called:
            hook(module, (), None)


_COMPILER = ("torch._inductor", "torch._functorch._aot", "torch._subclasses", "torch._dynamo.variables")
_MODEL = ("torch.nn.modules", "torch.utils.checkpoint", "torch.optim", "torch.autograd.graph")


def _module_of(frame: Any) -> str:
    return "" if frame is None else str(frame.f_globals.get("__name__"))


def called_by_compiler() -> bool:
    """Whether torch.compile, or code that it has made, is asking. It leaves `__torch_function__` on in places."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_filename.startswith("<eval_with_key>"):  # a graph, which may also be the user's own
            frame = frame.f_back
            while _module_of(frame).startswith(("torch.nn.modules.module", "torch.fx.")):
                frame = frame.f_back
            return _module_of(frame).startswith(("torch._dynamo", "torch._functorch", "torch._inductor"))
        if (name := _module_of(frame)).startswith(_COMPILER + _MODEL):
            return name.startswith(_COMPILER)
        frame = frame.f_back
    return False


def called_by_module_to() -> bool:
    """Whether `Module.to`, `cuda` or the like is asking, which will make the result the parameter's data."""
    frame: Any = sys._getframe(1)
    while _module_of(frame).startswith(("precision_plugin.", "torch._dynamo.")):
        frame = frame.f_back
    return frame.f_back is not None and frame.f_back.f_code is nn.Module._apply.__code__


def never_compile_alone(function: Any) -> None:
    """Dynamo still follows it as part of its caller."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


class MakesPlainParameters:
    """For tensor subclasses whose `detach` gives a plain tensor, which `nn.Parameter(tensor)` would refuse.

    That constructor detaches, checks that the class has stayed, and then sets `_is_param`.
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


def allow_foreach(kind: type[Tensor]) -> None:
    """torch's optimizers choose their foreach code for the parameter types in this list, as DTensor's is."""
    _foreach_supported_types.append(kind)


def copy_tables(module: nn.Module, without: set[int]) -> None:
    """Give a shallow copy its own tables of children and of hooks, less the hooks with these ids."""
    for name, table in list(vars(module).items()):
        if name == "_modules" or (name.startswith(("_forward_", "_state_dict_")) and "hooks" in name):
            vars(module)[name] = type(table)({key: value for key, value in table.items() if key not in without})


def version(tensor: Tensor) -> int:
    """How often autograd has seen the tensor written in place."""
    return 0 if tensor.is_inference() else tensor._version


def weights_version(module: nn.Module) -> int:
    """A number that grows whenever one of the module's own parameters is written in place."""
    return sum([version(p) for p in own_parameters(module)])


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor, whose module is slow to import."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> Any:
    """This rank's shard of a DTensor; anything else as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def settled_shard(tensor: Any) -> Any:
    """`local`, except for a DTensor that has yet to be summed over the ranks."""
    if not is_sharded(tensor) or any([placement.is_partial() for placement in tensor._spec.placements]):
        return tensor
    return tensor._local_tensor


def sharded_like(tensor: Any) -> Callable[[Tensor], Tensor] | None:
    """For a DTensor, what makes another of its kind from a shard."""
    if not is_sharded(tensor):
        return None
    layout = dict(device_mesh=tensor.device_mesh, placements=tensor.placements, shape=tensor.shape)
    return functools.partial(type(tensor).from_local, **layout, stride=tensor.stride())


class _Foreach:
    """`foreach.mul_` is `torch._foreach_mul_`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, f"_foreach_{name}")


foreach = _Foreach()
fused_sgd: Callable[..., None] = torch._fused_sgd_


def fused_adam(decoupled: bool) -> Callable[..., None]:
    return torch._fused_adamw_ if decoupled else torch._fused_adam_


def current_stream(device: int) -> int:
    """`torch.cuda.current_stream(device).cuda_stream`, without the objects on the way."""
    return torch._C._cuda_getCurrentRawStream(device)


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    """`module.parameters(recurse=False)`, ten times as fast."""
    return [p for p in module._parameters.values() if p is not None]


def own_buffers(module: nn.Module) -> list[Tensor]:
    return [buffer for buffer in module._buffers.values() if buffer is not None]


def contents(root: nn.Module) -> tuple[list[nn.Module], list[Tensor]]:
    """All modules and parameters, without the cost of naming them. Tied parameters come more than once."""
    modules, seen = [root], {root, None}
    for module in modules:
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                modules.append(child)  # type: ignore[arg-type]
    return modules, [p for module in modules for p in module._parameters.values() if p is not None]


def versions_kept(tensors: Sequence[Tensor]) -> Any:
    """A context in which autograd does not notice that the tensors are written."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))


def running_ddp() -> Any:
    """The DistributedDataParallel whose forward is running, if any."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def takes_hooks(optimizer: object) -> bool:
    """False for wrappers that never ran `Optimizer.__init__`."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def run_state_dict_hooks(optimizer: Optimizer, kind: str, *saved: Any) -> Any:
    """For an optimizer with a `state_dict` of its own. Hooks that get the saved state may replace it."""
    for hook in getattr(optimizer, f"_optimizer_{kind}_hooks").values():
        if (changed := hook(optimizer, *saved)) is not None and saved:
            saved = (changed,)
    return next(iter(saved), None)


def has_state_dict_hook(optimizer: Optimizer, hook: object) -> bool:
    return hook in optimizer._optimizer_state_dict_post_hooks.values()


def step_hook_count(optimizer: Optimizer) -> int:
    shared = len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks)
    if not takes_hooks(optimizer):
        return shared
    return shared + len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)


def step_pre_hooks(optimizer: Optimizer) -> Any:
    """The optimizer's own ordered table of them."""
    return vars(optimizer).get("_optimizer_step_pre_hooks", {})


@contextmanager
def tensor_hooks_hidden(leaves: list[Tensor]) -> Iterator[None]:
    tables: list[Any] = [leaf._backward_hooks for leaf in leaves if leaf._backward_hooks]
    before = [dict(table) for table in tables]
    try:
        for table in tables:
            table.update(dict.fromkeys(table, lambda grad: None))
        yield
    finally:
        for table, hooks in zip(tables, before, strict=True):
            table.update(hooks)


def is_fully_sharded(module: nn.Module) -> bool:
    """Whether FSDP2 manages it."""
    return hasattr(type(module), "_get_fsdp_state")


def profiling() -> bool:
    return torch.autograd._profiler_enabled()


def register_first_post_hook(optimizer: Optimizer, hook: Callable[..., None]) -> Any:
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
    return handle


def mark_stepped(optimizer: Optimizer) -> None:
    """Keep schedulers from taking a skipped step for a step that the user forgot."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
