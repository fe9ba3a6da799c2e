"""Frozen weights that came in 16 bits. Such a weight stays in 16 bits for as long as that loses no digit.

A write into such a weight is carried out in float32. If 16 bits cannot hold the result, the weight becomes float32.
Users also write through `.data`, `state_dict()` and other views, and weights may share memory. So the memory as a whole
is widened, and every tensor that views it moves along. A clone of a weight is treated in the same way, since weight
averages begin as clones.

All functions here must be called inside `as_stored()`.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from precision_plugin._half_weights import functions
from precision_plugin._kernels import layouts
from precision_plugin._shims.tensors import as_shown, has_storage, is_view_of, other_views, unobserved
from precision_plugin._store import STORE, Store, set_dtype
from precision_plugin._trees import HALF, mapped, tensors_in, widened

_MEMORY = "_amp_memory"  # the attribute that holds the `Memory` of a watched tensor
Call = Callable[[Any, Any], Any]  # a function of torch, which takes its arguments as a tuple and a dict


class Loaded:
    """The base class of weights that came in 16 bits, and of their views."""


def _extent(tensor: Tensor) -> range:
    """Return the range of storage offsets from the tensor's first element to its last."""
    begin = int(tensor.storage_offset())
    return range(begin, begin + (layouts.span(tensor) if tensor.numel() else 0))


class Memory:
    """A stretch of 16-bit memory that is watched for writes. It holds weak references to the tensors that view it."""

    def __init__(self, store: Store, tensors: Iterable[Tensor]) -> None:
        self.store = store
        self._tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        for tensor in tensors:
            self.add(tensor)
        _memories.add(self)

    @property
    def tensors(self) -> list[Tensor]:
        return list(self._tensors.values())

    def add(self, tensor: Tensor) -> None:
        vars(tensor)[_MEMORY], self._tensors[id(tensor)] = self, tensor

    def remove(self, tensor: Tensor) -> None:
        """Stop watching the tensor.

        A view becomes a plain tensor. A weight keeps its class, so that it still takes operands of any dtype.
        """
        del vars(tensor)[_MEMORY], self._tensors[id(tensor)]
        if not isinstance(tensor, nn.Parameter):
            tensor.__class__ = Tensor

    def whole(self) -> Tensor:
        """Return a flat view of the whole stretch of memory."""
        tensors = self.tensors
        begin, end = min(_extent(one).start for one in tensors), max(_extent(one).stop for one in tensors)
        return tensors[0].data.as_strided((end - begin,), (1,), begin)

    def widen(self, value: Tensor | None = None) -> None:
        """Move all tensors into `value`, a float32 version of `whole()` that is by default a plain copy.

        The next batch notices the new dtype, and decides again how the weights are stored.
        """
        with self.store.lock, unobserved():
            whole = self.whole()
            value = whole.float() if value is None else value
            for tensor in self.tensors:
                self.remove(tensor)
                set_dtype(tensor, same_view(tensor, whole, value))


_memories: weakref.WeakSet[Memory] = weakref.WeakSet()


def same_view(view: Tensor, source: Tensor, copy: Tensor) -> Tensor:
    """Return the view that is to `copy` what `view` is to `source`. `copy` and `source` must have the same layout."""
    offset = view.storage_offset() - source.storage_offset() + copy.storage_offset()
    return copy.as_strided(view.shape, view.stride(), offset)


def _lies_within(view: Tensor, other: Tensor) -> bool:
    inner, outer = _extent(view), _extent(other)
    is_alias = view.dtype is other.dtype and is_view_of(view, other)
    return is_alias and outer.start <= inner.start and inner.stop <= outer.stop


def memory_of(tensor: object) -> Memory | None:
    """Return the tensor's `Memory`, or None if the tensor is not watched.

    A view that a compiled graph has made is not yet known to its `Memory`, and is added to it here.
    """
    if not isinstance(tensor, Loaded) or not isinstance(tensor, Tensor):
        return None
    if _MEMORY not in vars(tensor) and not isinstance(tensor, nn.Parameter):
        for memory in _memories:
            if (shown := memory.tensors) and is_view_of(tensor, shown[0]) and _lies_within(tensor, memory.whole()):
                memory.add(tensor)
    return vars(tensor).get(_MEMORY)


def _overlapping_groups(tensors: list[Tensor]) -> list[list[Tensor]]:
    by_storage, groups = defaultdict(list), list[list[Tensor]]()
    for tensor in tensors:
        by_storage[tensor.untyped_storage().data_ptr(), tensor.dtype].append(tensor)
    for some in by_storage.values():
        reach = 0
        for tensor in sorted(some, key=lambda one: _extent(one).start):
            if _extent(tensor).start >= reach:
                groups.append([])
            groups[-1].append(tensor)
            reach = max(reach, _extent(tensor).stop)
    return groups


def watch(weights: list[Tensor], store: Store, view_class: type[Tensor]) -> None:
    """Begin to watch the 16-bit tensors among `weights`, together with their existing views."""
    new = [p for p in weights if p.dtype in HALF and _MEMORY not in vars(p)]
    for group in _overlapping_groups(new + other_views(new)):
        if any([isinstance(one, nn.Parameter) for one in group]):
            Memory(store, group)
            for view in [one for one in group if type(one) is Tensor]:
                view.__class__ = view_class


def watch_results(result: Any, source: Tensor, memory: Memory, view_class: type[Tensor], copies: bool) -> None:
    """Watch the results of a function that are new views of `source`.

    With `copies`, also watch its other results in that dtype, each as a `Memory` of its own.
    """
    for tensor in tensors_in(result):
        if type(tensor) is not Tensor or tensor.dtype is not source.dtype:
            continue
        if is_view_of(tensor, source):
            tensor.__class__ = view_class
            memory.add(tensor)
        elif copies and not tensor.requires_grad:
            tensor.__class__ = view_class
            Memory(memory.store, [tensor])


def has_views(weight: Tensor) -> bool:
    return (memory := memory_of(weight)) is not None and len(memory.tensors) > 1


def release(weight: Tensor, value: Tensor | None = None) -> None:
    """Stop watching a weight and its views. If `value` is about to become its memory, the views move there."""
    if (memory := memory_of(weight)) is None:
        return
    memory.remove(weight)
    for view in [one for one in memory.tensors if not isinstance(one, nn.Parameter) and _lies_within(one, weight)]:
        memory.remove(view)
        if value is not None and value.stride() == weight.stride():
            with unobserved():
                view.data = same_view(view, weight, value)


def release_all(store: Store) -> None:
    for memory in [one for one in _memories if one.store is store]:
        for tensor in memory.tensors:
            memory.remove(tensor)


def set_data(weight: Tensor, value: Tensor) -> None:
    """Carry out `weight.data = value`. Existing views of the weight keep the old memory."""
    earlier, later = memory_of(weight), memory_of(value)
    is_same = value.dtype is weight.dtype and is_view_of(value, weight) and value.is_set_to(weight)
    weight.data = value
    if is_same:
        return
    if earlier is not None:
        earlier.remove(weight)
    if later is not None:
        later.add(weight)
    elif value.dtype in HALF and STORE in vars(weight) and has_storage(value):
        Memory(vars(weight)[STORE], [weight])


def rounded_into(name: str, args: Any, kwargs: Any) -> Any:
    """Return the call's target, as `functions.target_of` does, but None for a copy within one dtype, which is exact."""
    is_exact = name in ("copy_", "_foreach_copy_") and len({one.dtype for one in tensors_in(args, kwargs)}) == 1
    return None if is_exact else functions.target_of(name, args, kwargs)


def written(name: str, args: Any, kwargs: Any) -> Any:
    """Return the call's target, as `rounded_into` does, but only if the target is watched.

    If autograd records the write, a watched clone counts as an activation, and is not returned.
    """
    target = rounded_into(name, args, kwargs)
    memories = [memory for memory in map(memory_of, tensors_in(target)) if memory is not None]
    is_recorded = torch.is_grad_enabled() and any([one.requires_grad for one in tensors_in(args, kwargs)])
    if is_recorded:
        memories = [one for one in memories if any([isinstance(tensor, nn.Parameter) for tensor in one.tensors])]
    if not memories:
        return None
    return target[0] if isinstance(target, list | tuple) and len(target) == 1 else target


def write_each(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run a foreach operation one tensor at a time, since each weight is widened independently of the others."""
    for index in range(len(args[0])):
        with as_shown():
            function(*[[arg[index]] if isinstance(arg, list | tuple) else arg for arg in args], **kwargs)
    return args[0]


def write(target: Tensor, call: Call, args: Any, kwargs: Any) -> Any:
    """Run the call on a float32 copy of the target's memory, and then store the result without loss."""
    memory: Memory = vars(target)[_MEMORY]
    with memory.store.lock:
        with unobserved():
            value = (whole := memory.whole()).float()
        stand_in = same_view(target, whole, value)

        def in_float32(tensor: Tensor) -> Tensor:
            is_plain = type(tensor) is Tensor or isinstance(tensor, Loaded)
            return stand_in if tensor is target else widened(tensor) if is_plain else tensor

        with torch.no_grad():
            result = call(*mapped((args, kwargs), in_float32))
        with unobserved():
            if torch.equal(rounded := value.to(whole.dtype), value):
                whole.copy_(rounded)
            else:
                memory.widen(value)
        increment_version(target)
    return target if result is stand_in else result


def has_no_half_activation(args: Any, kwargs: Any) -> bool:
    """Return whether each 16-bit operand is a loaded weight of a run, or a view or a clone of one.

    Arithmetic among weights and numbers, as in `0.999 * weight`, then runs in float32 and keeps small terms.
    """
    return all([tensor.dtype not in HALF or _is_of_a_run(tensor) for tensor in tensors_in(args, kwargs)])


def _is_of_a_run(tensor: Tensor) -> bool:
    """Return whether this is a `LoadedView`, or a `LoadedWeight` of a run. Unlike `memory_of`, Dynamo can trace it."""
    return isinstance(tensor, Loaded) and (not isinstance(tensor, nn.Parameter) or hasattr(tensor, STORE))
