"""Private names of torch's autograd engine, dispatcher and compiler."""

import functools
import importlib
import inspect
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from precision_plugin._shims import private

ACCUMULATOR = private("torch._C:_functions.AccumulateGrad")  # the autograd node of a leaf
in_transform = private("torch._C:_are_functorch_transforms_active")  # whether a transform of `torch.func` is running
TorchDispatchMode = private("torch.utils._python_dispatch:TorchDispatchMode")


def in_backward() -> bool:
    return bool(private("torch._C:_current_graph_task_id")() != -1)


def in_python_backward() -> bool:
    """Whether the backward of a custom autograd Function is running. A forward that it recomputes does not count."""
    node = private("torch._C:_current_autograd_node")()
    return isinstance(node, torch.autograd.function.BackwardCFunction) and not torch.is_grad_enabled()


def in_function() -> bool:
    """Whether the forward or the backward of a custom autograd Function is running."""
    return not (private("torch._C:_is_fwd_grad_enabled")() or torch.is_inference_mode_enabled()) or in_python_backward()


def is_selectively_checkpointed(node: Any) -> bool:
    """Whether a node's saved tensors are recomputed under a dispatch mode, which allows only one backward."""
    saved = [getattr(node, name) for name in saved_names(node.__class__)]
    for one in [one for some in saved for one in (some if isinstance(some, tuple) else (some,))]:
        frame = _closure(getattr(one, "unpack_hook", None)).get("frame")
        if isinstance(_closure(getattr(frame, "recompute_fn", None)).get("recompute_context"), TorchDispatchMode):
            return True
    return False


@functools.cache
def saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _closure(function: Any) -> dict[str, Any]:
    if getattr(function, "__module__", None) != "torch.utils.checkpoint":
        return {}
    function = inspect.unwrap(function)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if name in ("frame", "recompute_context")}


def gradient_dtypes(node: Any) -> list[torch.dtype]:
    return [metadata.dtype for metadata in node._input_metadata]


@contextmanager
def staying_writable(view: Tensor) -> Iterator[None]:
    """Let a view take writes as before, though a Function returns it. A write then gives it torch's own `grad_fn`."""
    origin = private("torch._C._autograd:_get_creation_meta")(view)
    yield
    private("torch._C._autograd:_set_creation_meta")(view, origin)


def outside_transforms(tensor: Tensor) -> Tensor:
    """Unwrap a tensor of `torch.func` or `is_grads_batched` into the plain tensor that holds all of its values."""
    functorch = private("torch._C:_functorch")
    while functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return private("torch:_remove_batch_dim")(tensor, 1, 1, 0) if functorch.is_legacy_batchedtensor(tensor) else tensor


def is_traced(outputs: Any) -> bool:
    """Whether a compiler is recording the backward of these outputs, which then have no values."""
    if not (private("torch._guards:TracingContext").try_get() or private("torch._C:_len_torch_dispatch_stack")()):
        return False
    tensors = [one for one in outputs if isinstance(one, Tensor)]
    if any([private("torch._subclasses.fake_tensor:is_fake")(one) or one.is_meta for one in tensors]):
        return True
    return private("torch.fx.experimental.proxy_tensor:get_proxy_mode")() is not None


def leave_graph_if_dynamo_asks(reason: str, hint: str) -> None:
    """Cause a graph break if Dynamo is running this call on fake tensors, as it does before it records a call."""
    if private("torch._dynamo.utils:get_current_node")() is not None:
        private("torch._dynamo.exc:unimplemented")(gb_type="Scale", context="", explanation=reason, hints=[hint])


def is_foreign_operator(function: Any) -> bool:
    """Whether `function` is an extension's operator or a Triton kernel, as opposed to one of torch's own operators."""
    namespace = getattr(function, "_qualified_op_name", "").partition("::")[0] or getattr(function, "namespace", "aten")
    if namespace == "higher_order":
        return "triton" in function.name()
    return namespace not in ("aten", "prims", "profiler", "precision_plugin") and "c10d" not in namespace


def writes_an_argument(operator: Any) -> bool:
    """Whether an operator, or any overload of it, writes into one of its arguments."""
    schemas = operator._schemas.values() if hasattr(operator, "_schemas") else [operator._schema]
    return any([schema.is_mutable for schema in schemas])


def _checkpoints_hook() -> Any:
    """Return the innermost pack hook for saved tensors if it belongs to a non-reentrant checkpoint, or else None."""
    packing = private("torch._C._autograd:_top_saved_tensors_default_hooks")(True)
    return packing[0] if packing and getattr(packing[0], "__module__", None) == "torch.utils.checkpoint" else None


def recording_checkpoint() -> Any:
    """The frame of the innermost activation checkpoint that is not reentrant, if its first forward is running."""
    return _closure(_checkpoints_hook()).get("frame")


def outside_checkpoint() -> AbstractContextManager[Any]:
    """Return a context in which autograd keeps saved tensors, even inside an activation checkpoint.

    Such tensors need not come out the same when the checkpoint recomputes its forward.
    """
    if _checkpoints_hook() is not None:
        return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    return nullcontext()


def repeatable_region() -> Hashable:
    """Return a key that identifies the activation checkpoint or custom Function whose forward is running, or else None.

    Unlike `no_grad`, a Function's forward also turns off forward-mode gradients, which is how it is detected.
    Autograd's sequence number then identifies the Function, since no other node gets a number during its forward.
    """
    hook = private("torch._C._autograd:_top_saved_tensors_default_hooks")(True) and _checkpoints_hook()
    if not (private("torch._C:_is_fwd_grad_enabled")() or torch.is_inference_mode_enabled()):
        return hook, private("torch._C._autograd:_get_sequence_nr")()
    return hook  # type: ignore[no-any-return]


@functools.cache
def operators_matching(pattern: str) -> list[str]:
    """Return the names of the `aten` operators that match the pattern, without namespace and overload."""
    names = private("torch._C:_dispatch_get_all_op_names")()
    own = {name.removeprefix("aten::").partition(".")[0] for name in names if name.startswith("aten::")}
    return sorted(filter(re.compile(pattern).fullmatch, own))


@functools.cache
def overloads(name: str) -> list[Any]:
    """Return the operator's overloads that the dispatcher knows, except for the `out=` variants.

    The list is empty if this version of torch lacks the operator.
    """
    namespace, _, name = name.rpartition("::")
    if namespace == "torch_nn":
        with suppress(ImportError):
            importlib.import_module("torch.nn.modules.linear_cross_entropy")  # torch imports this module lazily
    packet = getattr(getattr(torch.ops, namespace or "aten"), name, None)
    found = [] if packet is None else [getattr(packet, overload) for overload in packet.overloads()]
    known = [operator for operator in found if private("torch._C:_dispatch_has_kernel")(operator.name())]
    return [operator for operator in known if not any(argument.is_out for argument in operator._schema.arguments)]


@functools.cache
def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def autocast_key(device_type: str) -> str | None:
    """Return the name of the dispatch key under which this type of device has its autocast rules, if it has any."""
    key = "Autocast" + private("torch._C:_dispatch_key_for_device")(device_type)
    return key if hasattr(private("torch._C:DispatchKey"), key) else None


def has_kernel(operator: Any, key: str) -> bool:
    return bool(private("torch._C:_dispatch_has_kernel_for_dispatch_key")(operator.name(), key))


def has_python_kernel(operator: Any, key: str) -> bool:
    """Whether `torch.library` has registered a Python function for this operator and dispatch key."""
    return f"{operator.name().replace('::', '/')}/{key}" in private("torch.library:_impls")


def redispatching(operator: Any, without: str) -> Callable[[Any, Any, Any], Any]:
    """Return a function that continues a call of the operator as if it had no kernel for the dispatch key `without`."""
    later = private("torch._C:_dispatch_keyset_full_after")(getattr(private("torch._C:DispatchKey"), without))
    return lambda keys, args, kwargs: operator.redispatch(keys & later, *args, **kwargs)


def excluding(key: str) -> Callable[[], AbstractContextManager[Any]]:
    """Return a factory of contexts that turn off this dispatch key.

    For autocast, such a context is many times as fast as `torch.autocast(enabled=False)`.
    """
    keys = private("torch._C:DispatchKeySet")(getattr(private("torch._C:DispatchKey"), key))
    return functools.partial(private("torch._C:_ExcludeDispatchKeyGuard"), keys)


def follow_while_tracing(operator: Any, after: Callable[[Any, Any, Any], Any]) -> None:
    """While a compiler traces, replace each result of the operator with `after(result, args, kwargs)`.

    The kernel belongs to the dispatcher that is written in Python, which only compilers turn on.
    """
    key = private("torch._C:DispatchKey").PythonTLSSnapshot
    operator.py_impl(key)(lambda *args, **kwargs: after(operator._op_dk(key, *args, **kwargs), args, kwargs))


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """If Dynamo traced this question, torch 2.11 would answer yes under torch.compile too."""
    return torch.compiler.is_exporting()


def graph_break() -> None:
    torch._dynamo.graph_break()


@torch.compiler.assume_constant_result
def traces_whole_graph() -> bool:
    """Whether a graph break would be an error in the code that Dynamo is tracing."""
    translator = private("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")()
    return bool(translator.one_graph or translator.output.current_tx.error_on_graph_break)


def traced_calls_of(function: Any) -> int:
    """Return how many calls of the function Dynamo is in the middle of tracing."""
    frame = private("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")().output.current_tx
    count = 0
    while frame is not None:
        count, frame = count + (frame.f_code is function.__code__), getattr(frame, "parent", None)
    return count


def never_compile(function: Any) -> None:
    """Keep Dynamo from compiling this function, and any function that it calls.

    Unlike `torch.compiler.disable`, this adds no overhead to a call.
    """
    skip = private("torch._dynamo.types:FrameAction").SKIP
    strategy = private("torch._dynamo.types:FrameExecStrategy")(skip, skip)
    private("torch._C._dynamo.eval_frame:set_code_exec_strategy")(function.__code__, strategy)


def never_compile_alone(function: Any) -> None:
    """Keep Dynamo from compiling this function as a frame of its own. Dynamo still inlines it into a caller."""
    private("torch._dynamo.eval_frame:skip_code")(function.__code__)
