"""The table of handlers: what a half weight gives to each of torch's functions, in eager and in compiled code.

If autocast would round the weight for a function anyway, the function gets the stored 16-bit tensor, which is the point
of half weights. Any other function that needs values gets float32 ones. `call.weights` lists the half weights and their
views. If it is empty, the call has only weights that came in 16 bits (see `loaded_weights.py`), which have no master.

Dynamo traces these handlers, so they reach a weight's values through `access.py` alone.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.compiler import is_dynamo_compiling

from precision_plugin._half_weights import access, functions, loaded_weights, purposes, sums
from precision_plugin._half_weights.parameters import (
    ANY_OTHER,
    HANDLERS,
    Call,
    HalfView,
    HalfWeight,
    LoadedWeight,
    as_plain,
    give_back,
    root_of,
    with_float32_gradient,
)
from precision_plugin._kernels import layouts
from precision_plugin._shims import callers
from precision_plugin._shims.autograd import in_python_backward
from precision_plugin._shims.tensors import as_shown, unobserved
from precision_plugin._store import materialized_value
from precision_plugin._trees import HALF, cast, mapped, tensors_in, widened

Handler = Callable[[Call], Any]


def _handles(*groups: Iterable[str]) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update({name: handler for group in groups for name in group})
        return handler

    return register


# Functions that read or write values in float32.


@_handles([ANY_OTHER])
def _unrounded(call: Call) -> Any:
    if len(call.weights) < len(call.ours) and not is_dynamo_compiling():
        if isinstance(target := loaded_weights.written(call.name, call.args, call.kwargs), Tensor):
            return loaded_weights.write(target, call.again, call.args, call.kwargs)
        if target is not None and functions.is_in_place(call.name):
            return loaded_weights.write_each(call.function, call.args, call.kwargs)
    is_product = call.name in functions.PRODUCTS or call.name in functions.RECURRENT
    run = _in_float32 if is_product and _needs_float32_product(call) else _retried_in_one_dtype
    return access.with_unrounded(call, functools.partial(run, call))


def _needs_float32_product(call: Call) -> bool:
    """A view of a loaded weight is left alone, as it is mostly meant for a kernel that expects its dtype."""
    first = call.ours[0]
    return len(call.weights) > 0 or (
        isinstance(first, LoadedWeight) and not torch.is_autocast_enabled(first.device.type)
    )


def _in_float32(call: Call, arguments: Any) -> Any:
    """Run the call on float32 operands. If `out` is a 16-bit tensor, the result is rounded into it."""
    result, out = call.run(widened(arguments)), arguments[1].get("out")
    return out.resize_(result.shape).copy_(result) if isinstance(out, Tensor) and out.dtype in HALF else result


def _retried_in_one_dtype(call: Call, arguments: Any) -> Any:
    """Run the call, and if it fails, run it again in one dtype, since some functions refuse to mix dtypes.

    That dtype is float32, or for an in-place function the dtype of the tensor that it writes.
    """
    try:
        return call.run(arguments)
    except RuntimeError as error:
        dtypes = [tensor.dtype for tensor in tensors_in(arguments)]
        if isinstance(error, torch.OutOfMemoryError) or "out" in call.kwargs or not any([d in HALF for d in dtypes]):
            raise
    dtype = dtypes[0] if functions.is_in_place(call.name) else torch.float32
    return call.run(cast(arguments, dtype, (torch.float32, *HALF)))


@_handles(functions.ARITHMETIC, functions.COPIES)
def _arithmetic(call: Call) -> Any:
    """Keep the small terms of an average of loaded weights, by watching its first value and updating it in float32."""
    if call.weights or not loaded_weights.has_no_half_activation(call.args, call.kwargs):
        return _unrounded(call)
    if call.name in functions.COPIES and not is_dynamo_compiling():
        return access.watched(call, _unrounded(call), copies=True)
    return call.run(widened((call.args, call.kwargs)))


@_handles(functions.NUMPY)
def _numpy(call: Call) -> Any:
    """NumPy's writes cannot be seen, so a loaded weight is widened before NumPy gets its memory."""
    if is_dynamo_compiling():
        return _unrounded(call) if call.weights else access.outside_graph(call)
    if call.ours[0].is_cpu and (memory := loaded_weights.memory_of(call.ours[0])) is not None:
        memory.widen()
    return _unrounded(call)


@_handles(functions.MEMORY)
def _memory(call: Call) -> Any:
    return call.run(access.stored(call)) if call.weights and call.shows_half() else _unrounded(call)


@_handles(functions.RESHAPING - {"detach_"})
def _reshaping(call: Call) -> Any:
    def run(arguments: Any) -> Any:
        result, weight, value = _retried_in_one_dtype(call, arguments), call.args[0], arguments[0][0]
        if isinstance(weight, HalfWeight) and not value.is_set_to(materialized_value(weight)):
            _assign(weight, value)
        return result

    return access.outside_graph(call) if is_dynamo_compiling() else access.with_unrounded(call, run)


@_handles([".data="])
def _set_data(call: Call) -> None:
    def run(arguments: Any) -> None:
        if isinstance(weight, HalfWeight):
            _assign(weight, arguments[0][1].data)
        elif isinstance(weight, LoadedWeight):
            loaded_weights.set_data(weight, arguments[0][1])
        else:
            call.run(arguments)

    weight, value = call.args
    if value is not weight:
        call.weights = [one for one in call.weights if one is not weight]  # its old values are not needed
        access.with_unrounded(call, run)


def _assign(weight: Any, value: Tensor) -> None:
    with weight._amp_store.lock, unobserved():
        if value.dtype not in (torch.float32, *HALF) or value.layout is not torch.strided:
            give_back(weight, value)
            return
        value = value.data.float()
        value = value if layouts.is_dense(value) else value.clone()
        if (value.shape, value.stride(), value.device) != (weight.shape, weight.stride(), weight.device):
            weight.data = torch.empty_like(value, dtype=weight.dtype).copy_(value)
        weight._amp_store.hold(weight, value)


# Functions that get the 16 bits.


@_handles(functions.PRODUCTS, functions.RECURRENT)
def _product(call: Call) -> Any:
    return call.run(access.stored(call)) if call.weights and call.is_under_autocast() else _unrounded(call)


@_handles(functions.NORMS)
def _norm(call: Call) -> Any:
    first = call.args[0] if call.args else None
    takes_half = call.weights and type(first) is Tensor and first.dtype is call.weights[0].dtype
    return call.run(access.stored(call)) if takes_half else _unrounded(call)


@_handles(["embedding"])
def _embedding(call: Call) -> Any:
    if call.is_under_autocast() and call.weights and call.kwargs.get("max_norm") is None:
        arguments = access.stored(call)
        return call.run(arguments) if is_dynamo_compiling() else sums.embedding(call.run, *arguments)
    result = _unrounded(call)
    # Autocast cannot mix the two half dtypes.
    return widened(result) if isinstance(call.ours[0], LoadedWeight) and not call.is_under_autocast() else result


@_handles(["transformers::grouped_mm_fallback"])
def _experts(call: Call) -> Any:
    """Undo the choice of a compiled mixture of experts, which runs this slow loop unless it hears of bfloat16."""
    if not call.is_under_autocast():
        return _unrounded(call)
    args, kwargs = cast(access.stored(call), dtype := call.ours[0].dtype, (torch.float32, *HALF))
    if dtype is torch.bfloat16 and all([size % 8 == 0 for size in args[1].shape[1:]]):
        return torch.nn.functional.grouped_mm(*args, **kwargs)
    return call.run((args, kwargs))


@_handles(["get_device"])
def _before_replicas(call: Call) -> Any:
    """DataParallel calls this last, before it copies the stored tensors in C++."""
    if call.weights and not is_dynamo_compiling():
        root_of(call.weights[0])._amp_store.pack()
    return call.run()


# Functions that need no values, or not yet.


@_handles(functions.DTYPE)
def _dtype(call: Call) -> Any:
    is_checkpoint = not is_dynamo_compiling() and callers.is_checkpoint()
    return call.run() if call.shows_half() or is_checkpoint else _template(call)


@_handles(functions.TEMPLATES)
def _template(call: Call) -> Any:
    """Give the function uninitialized float32 tensors, whose memory it never touches."""
    return call.run(mapped((call.args, call.kwargs), _blank))


def _blank(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, dtype=torch.float32) if isinstance(tensor, (HalfWeight, HalfView)) else tensor


@_handles(["is_shared"])
def _is_shared(call: Call) -> Any:
    value = materialized_value(root_of(call.args[0]))
    return call.run() if value is None else value.is_shared()


@_handles(functions.VIEWS)
def _view(call: Call) -> Any:
    """Take the view of the stored tensor if a product may follow, since that product then needs no float32 copy.

    Code that looks for a weight's gradient accumulator does so through such a view too.
    """
    if not call.weights:
        return access.watched(call, _unrounded(call))
    first = call.weights[0]
    is_used = is_dynamo_compiling() or call.shows_half() or call.is_under_autocast() or in_python_backward()
    is_used = is_used or (first.requires_grad and torch.is_grad_enabled())
    gathers = call.name == "__getitem__" and len(tensors_in(call.args[1:])) > 0
    views = access.views(call) if is_used and call.args and call.args[0] is first and not gathers else None
    return _unrounded(call) if views is None else views


@_handles(functions.DETACHING)
def _detach(call: Call) -> Any:
    if is_dynamo_compiling():
        return _view(call)
    if (saving := purposes.saving.get()) is None:
        return _unrounded(call) if call.weights else access.watched(call, _unrounded(call))
    if not call.weights:
        return saving.note_loaded(call.run())
    entry = saving.entry_for(call.args[0]) if isinstance(call.args[0], HalfWeight) else None
    return _unrounded(call) if entry is None else entry


@_handles(functions.CASTS)
def _cast(call: Call) -> Any:
    if not call.weights:
        return _unrounded(call)
    first = call.weights[0]
    if not (call.args and call.args[0] is first):  # the weight only says which dtype and device are wanted
        return _dtype(call)
    if len(call.weights) == 1 and "memory_format" not in call.kwargs:
        blank = first.new_empty(0, dtype=torch.float32)
        wanted = call.function(blank, *call.args[1:], **call.kwargs)
        if isinstance(wanted, Tensor) and wanted is blank and (call.name != "float" or not call.shows_half()):
            return first
        if isinstance(wanted, Tensor) and _is_a_move(first, wanted):
            first._amp_store.move(first, wanted.device)
            return first
        # This is the cast that autocast would make, so a copy of the stored tensor is the answer.
        if isinstance(wanted, Tensor) and (wanted.dtype, wanted.device) == (first.dtype, first.device):
            return first if call.shows_half() and not call.kwargs.get("copy") else access.stored(call)[0][0].clone()
        if isinstance(wanted, str):  # `weight.type()` asks for the name of the type
            return _dtype(call)
    return _unrounded(call)


def _is_a_move(weight: Tensor, wanted: Tensor) -> bool:
    keeps_dtype = wanted.dtype is torch.float32 and not wanted.is_meta
    return not is_dynamo_compiling() and keeps_dtype and isinstance(weight, HalfWeight) and purposes.is_moving.get()


# Gradients.


@_handles(functions.GRAD, functions.SET_GRAD)
def _grad(call: Call) -> Any:
    """Apply any pending unscale first, because user code is about to access this `.grad`."""
    weight, *new = call.args
    finish = weight._amp_store.before_grad_is_read if isinstance(weight, HalfWeight) else None
    if finish is not None and is_dynamo_compiling():
        return access.outside_graph(call)
    if finish is not None and (not new or new[0] is not None) and not purposes.is_moving.get():
        finish()
    if new and new[0] is not None and call.weights and weight.is_leaf and new[0].dtype is not weight.dtype:
        weight.grad_dtype = None
    grad = call.function(*call.args)
    if is_dynamo_compiling() or grad is None or not call.weights:
        return grad
    # A compiler's fake twin of the weight would refuse a gradient of another dtype than its own.
    is_hidden = callers.makes_fake_tensor() and (grad.dtype is not weight.dtype or callers.is_export())
    return None if is_hidden else grad


@_handles(["register_hook"])
def _register_hook(call: Call) -> Any:
    """Give a view's hook float32. A weight's own hooks may be older than the run, so each backward wraps those."""
    if call.args[1:] and isinstance(call.args[0], HalfView) and not call.shows_half():
        return call.function(call.args[0], with_float32_gradient(call.args[1]))
    return call.run()


@_handles(["grad"])
def _differentiate(call: Call) -> Any:
    """Run `torch.autograd.grad` with gradient edges in the place of our tensors, which would bring it back here."""
    if is_dynamo_compiling():
        return access.outside_graph(call)
    (outputs, inputs), options = call.args, {**call.kwargs, "materialize_grads": False}
    ours = set(map(id, call.ours))
    edges = [get_gradient_edge(one) if id(one) in ours else one for one in inputs]
    outputs = mapped(outputs, as_plain)
    with as_shown():
        grads = list(torch.autograd.grad(outputs, edges, **options))
        for place, one in enumerate(inputs):
            if grads[place] is None and call.kwargs.get("materialize_grads"):
                grads[place] = torch.zeros_like(one, requires_grad=options["create_graph"])
            elif id(one) in ours and one.dtype is torch.float32:
                grads[place] = widened(grads[place])
    return tuple(grads)
