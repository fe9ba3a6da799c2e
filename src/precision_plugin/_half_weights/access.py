"""How a handler gets at a weight's values, in eager and in compiled code.

Eager code materializes a weight (see `_store.py`), and then reads and writes its float32 memory. A compiled graph
cannot do that. It joins the stored parts into a float32 copy, and splits that copy again if it has written into it.
The compiler removes whatever part of this work the graph does not need.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from precision_plugin._half_weights import functions, loaded_weights, sums
from precision_plugin._half_weights.loaded_weights import Loaded
from precision_plugin._half_weights.parameters import Call, HalfView, HalfWeight, LoadedView, root_of
from precision_plugin._kernels.formats import join, master_of, split
from precision_plugin._shims.autograd import writes_an_argument
from precision_plugin._shims.tensors import as_stored, base_of, is_recorded, is_view_of, not_recorded, with_version_of
from precision_plugin._store import STORE, VALUE
from precision_plugin._trees import identity, mapped, tensors_in

# A function that connects a float32 value to its weight in autograd, if its last argument asks for a gradient.
StandIn = Callable[[Tensor, Tensor, bool], Tensor]
_NOT_IN_A_GRAPH = (
    "precision-plugin must run this use of a 16-bit weight outside the graph. Move it out of the compiled code, or "
    "drop fullgraph=True. A graph can write values into a weight if that was loaded in float32, and "
    "stochastic_rounding is off."
)


@torch.compiler.disable(reason=_NOT_IN_A_GRAPH)
def outside_graph(call: Call) -> Any:
    """End the compiled graph here, and handle the call eagerly."""
    with as_stored():
        return call.handle()


def stored(call: Call) -> Any:
    """Return the call's arguments, ready for a function that is to get the 16-bit tensors of the weights."""
    arguments = call.args, call.kwargs
    if is_dynamo_compiling():
        return mapped(arguments, _rounded_in_graph)
    for root in map(root_of, call.weights):
        if VALUE in vars(root):
            root._amp_store.pack([root])
    instead = sums.stand_ins(call.weights)
    return mapped(arguments, lambda tensor: instead.get(id(tensor), tensor)) if instead else arguments


def _rounded_in_graph(tensor: Tensor) -> Any:
    """A graph cannot pack a weight. So it rounds the float32 memory of a weight that someone keeps materialized."""
    root = root_of(tensor)
    if isinstance(root, HalfWeight) and root._amp_value is not None:
        value = _viewed_as(tensor, root._amp_value)
        return _standing_for_in_graph(tensor, value, tensor.requires_grad).to(tensor.dtype)
    return tensor


def with_unrounded(call: Call, run: Callable[[Any], Any]) -> Any:
    """Call `run` on the call's arguments, with float32 values in the place of the weights. It may write into those."""
    if is_dynamo_compiling():
        return _with_unrounded_in_graph(call, run)
    if not is_recorded():
        return _run_on(call, run, _materialized(call), _standing_for)
    with not_recorded():
        wholes = _materialized(call, allows_copies=False)  # a trace keeps the memory that it saw
    return _run_on(call, run, wholes, _standing_for_in_trace if torch.jit.is_tracing() else _standing_for)


def _run_on(call: Call, run: Callable[[Any], Any], wholes: dict[Any, Tensor], stand_in: StandIn) -> Any:
    """`wholes` has the float32 memory of each root. A weight whose value is the call's result is returned itself."""
    values, is_detached = {}, call.name in functions.DETACHING
    for weight in call.weights:
        value = _viewed_as(weight, wholes[identity(root_of(weight))])
        values[identity(weight)] = stand_in(weight, value, weight.requires_grad and not is_detached)

    def replaced(tensor: Tensor) -> Tensor:
        return values.get(identity(tensor), tensor)

    result = run((mapped(call.args, replaced), mapped(call.kwargs, replaced) if call.kwargs else call.kwargs))
    for weight in call.weights:
        if result is values[identity(weight)]:
            return weight
    return result


def _viewed_as(weight: Any, whole: Tensor) -> Tensor:
    """Return the part of a root's float32 memory that `weight` views."""
    if isinstance(weight, HalfView):
        return whole.as_strided(weight.shape, weight.stride(), _offset(whole) + weight._amp_offset)
    return whole


def _materialized(call: Call, allows_copies: bool = True) -> dict[Any, Tensor]:
    """Return the float32 memory of each root. A root that the call is known only to read may give a copy."""
    roots = {id(root): root for root in map(root_of, call.weights)}
    # A function or subclass of the user's may do anything with its arguments.
    is_unknown = not allows_copies or call.others or not functions.is_torchs(call.function)
    at_risk = call.weights if is_unknown else tensors_in(*functions.may_be_written(call.name, call.args, call.kwargs))
    written, beside, found = set(map(id, map(root_of, at_risk))), list(roots.values()), {}
    for key, root in roots.items():
        store = vars(root).get(STORE)  # another thread may be ending the run
        with nullcontext() if store is None else store.lock:
            is_half = isinstance(root, HalfWeight)
            found[key] = root._amp_store.materialize(root, beside, key not in written) if is_half else root.data
    return found


def _standing_for(weight: Tensor, value: Tensor, needs_grad: bool) -> Tensor:
    value = with_version_of(weight, value)
    return sums.in_place_of(weight, value) if needs_grad else value


def _standing_for_in_trace(weight: Tensor, value: Tensor, needs_grad: bool) -> Tensor:
    """A trace takes the value as a constant. It cannot hold a Function, so a zero term carries the gradient."""
    is_trained = needs_grad and not torch.onnx.is_in_onnx_export()
    return value + (weight.float() - weight.float().detach()).nan_to_num() if is_trained else value


def _standing_for_in_graph(weight: Tensor, value: Tensor, needs_grad: bool) -> Any:
    return _alias(weight, value) if needs_grad and torch.is_grad_enabled() else value


def _with_unrounded_in_graph(call: Call, run: Callable[[Any], Any]) -> Any:
    if (written := _written_in_graph(call)) is None:
        return outside_graph(call)
    roots = {identity(root): root for root in map(root_of, call.weights)}
    wholes = {key: _joined_in_graph(root) for key, root in roots.items()}
    result = _run_on(call, run, wholes, _standing_for_in_graph)
    for root in written:
        split(wholes[identity(root)], half := torch.empty_like(root), master_of(root))
        root.data.copy_(half)
    return result


def _written_in_graph(call: Call) -> list[Any] | None:
    """Return the packed weights into which the call writes, or None if a graph cannot do the call's writes.

    The values that are written decide whether a loaded weight is widened, and random rounding needs counts that change
    at each step.
    """
    targets = [root_of(one) for one in tensors_in(functions.target_of(call.name, call.args, call.kwargs))]
    weights = [one for one in targets if isinstance(one, HalfWeight)]
    if any([isinstance(one, Loaded) for one in targets] + [one._amp_store.stochastic for one in weights]):
        return None
    if "::" in call.name and call.weights and _may_write(call.function):
        return None
    return [one for one in weights if one._amp_value is None]


@torch.compiler.assume_constant_result
def _may_write(operator: Any) -> bool:
    return writes_an_argument(operator)


def _joined_in_graph(root: Any) -> Any:
    if not isinstance(root, HalfWeight):
        return root.detach()
    if root._amp_value is not None:
        return root._amp_value
    _fetch_masters(root)
    return join(root, master_of(root))


@torch.compiler.assume_constant_result
def _fetch_masters(weight: Any) -> None:
    """Bring the master to its weight's device while the graph is traced, so that the graph need not copy it each time.

    Weights of the same shape get theirs too, since the blocks of a model may share one graph.
    """
    weight._amp_store.fetch_masters(weight)


@torch.compiler.allow_in_graph  # if Dynamo traced the Function itself, `vmap` would refuse it
def _alias(weight: Tensor, value: Tensor) -> Any:
    return sums.Alias.apply(weight, value)


def views(call: Call) -> Any:
    """Run the call on its first argument as it is stored. Return the results as HalfViews, or None for copies."""
    weight = call.args[0]
    source = weight if is_dynamo_compiling() else sums.stand_ins([weight]).get(id(weight), weight)
    result = call.function(source, *call.args[1:], **call.kwargs)
    parts = list(result) if isinstance(result, (tuple, list)) else [result]
    if not all([_is_alias(call, part) and part.dtype is weight.dtype for part in parts]):
        return None
    found = [weight if part is source else _half_view(part, weight) for part in parts]
    return tuple(found) if isinstance(result, (tuple, list)) else found[0]


def _is_alias(call: Call, result: Tensor) -> bool:
    if is_dynamo_compiling():
        return call.name in functions.DETACHING or result is call.args[0] or base_of(result) is not result
    return is_view_of(result, call.args[0])


def _half_view(view: Any, source: Any) -> Any:
    offset = _offset(view) - _offset(source) + (source._amp_offset if isinstance(source, HalfView) else 0)
    view = _with_class(view, HalfView)
    view._amp_root, view._amp_offset = root_of(source), offset
    return view


def _offset(tensor: Tensor) -> int:
    return _with_offset_as_length(tensor).shape[0] if is_dynamo_compiling() else int(tensor.storage_offset())


@torch.compiler.allow_in_graph
def _with_offset_as_length(tensor: Tensor) -> Tensor:
    """Dynamo cannot ask a tensor for its offset, but it can ask for a shape."""
    return torch.empty(tensor.storage_offset(), 0)


def _with_class(view: Tensor, kind: type[Tensor]) -> Any:
    if is_dynamo_compiling():  # Dynamo can change the class of a new view only
        return view[...].as_subclass(kind)
    view.__class__ = kind
    return view


def watched(call: Call, result: Any, copies: bool = False) -> Any:
    """Watch the new views of a loaded weight for writes, and with `copies` its copies too."""
    source = call.ours[0]
    if is_dynamo_compiling():
        is_fixed = call.name in functions.VIEWS and torch.is_grad_enabled() and source.requires_grad
        return result if is_fixed else mapped(result, lambda view: _with_class(view, LoadedView))
    if (memory := loaded_weights.memory_of(source)) is not None:
        loaded_weights.watch_results(result, source, memory, LoadedView, copies)
    return result
