"""FSDP2's shards of frozen weights that came in 16 bits. They are watched for writes, as in `loaded_weights.py`.

All ranks must agree on a shard's dtype, so the written values cannot decide whether it is widened. Any write other than
a copy of 16-bit values widens the shard, and all 16-bit shards that FSDP2 gathers together with it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from precision_plugin._half_weights import functions
from precision_plugin._half_weights.loaded_weights import rounded_into
from precision_plugin._shims.autograd import never_compile
from precision_plugin._shims.fsdp import Unit, set_shard
from precision_plugin._shims.tensors import as_stored, is_view_of, local, unobserved
from precision_plugin._trees import HALF, tensors_in, widened

_ORIGIN = "_amp_origin"  # the attribute that holds the `_Origin` of a shard, and of its views


class _Origin(NamedTuple):
    watch: "_Watch"
    shard: Tensor
    offset: int  # where the shard's values begin in their 16-bit storage


class _Watch:
    """Watches the frozen 16-bit shards of one FSDP2 unit.

    torch cannot move a DTensor that has a weak reference, so the watch keeps no list of the shards' views. Each view
    finds out at its next use that the watch has ended.
    """

    def __init__(self, unit: Unit) -> None:
        self._unit, self.has_ended = unit, False
        self._places = [place for place, p in enumerate(unit.params) if p.dtype in HALF and not p.requires_grad]
        for p in [unit.params[place] for place in self._places]:
            _begin(p, _Origin(self, p, local(p).storage_offset()))

    def end(self) -> None:
        self.has_ended = True
        for p in self._unit.params:
            _follow(p)

    def widen(self) -> None:
        self.end()
        self._unit.change(self._unit.dtypes, dict.fromkeys(self._places, torch.float32))


def _begin(tensor: Tensor, origin: _Origin) -> None:
    tensor.__class__, vars(tensor)[_ORIGIN] = _watched_class(type(tensor)), origin


def _follow(tensor: Tensor) -> None:
    """If the tensor's watch has ended, restore its class. If its shard was widened, point it at the float32 memory."""
    if not isinstance(tensor, _Watched) or not vars(tensor)[_ORIGIN].watch.has_ended:
        return
    origin, tensor.__class__ = vars(tensor).pop(_ORIGIN), type(tensor).__bases__[-1]
    if (wide := local(origin.shard)).dtype is not (half := local(tensor)).dtype:
        offset = half.storage_offset() - origin.offset + wide.storage_offset()
        with unobserved():
            set_shard(tensor, wide.as_strided(half.shape, half.stride(), offset))


def _watch_views(result: Any, source: Tensor) -> None:
    for view in tensors_in(result) if isinstance(source, _Watched) else ():
        if not isinstance(view, _Watched) and view.dtype is source.dtype and is_view_of(local(view), local(source)):
            _begin(view, vars(source)[_ORIGIN])


class _Watched:
    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = functions.name_of(function), kwargs or {}
        with as_stored():
            if functions.is_metadata(name) or name in functions.GRAD:
                return function(*args, **kwargs)
            for target in tensors_in(rounded_into(name, args, kwargs)):
                if isinstance(target, _Watched) and not (watch := vars(target)[_ORIGIN].watch).has_ended:
                    watch.widen()
            for tensor in (tensors := tensors_in(args, kwargs)):
                _follow(tensor)
            is_among_weights = all([isinstance(one, _Watched) or one.dtype not in HALF for one in tensors])
            if functions.is_in_place(name) or (name in functions.ARITHMETIC and is_among_weights):
                args, kwargs = _in_float32(name, args, kwargs)
            result = function(*args, **kwargs)
            if name in functions.DETACHING or name in functions.VIEWS:
                _watch_views(result, tensors[0])
            return result

    def to_local(self: Any, **kwargs: Any) -> Tensor:
        """Return a new view of the local shard. torch's own method would return a tensor that FSDP2 itself uses."""
        with as_stored():
            _follow(self)
            _watch_views(view := local(self).detach(), self)
        return view  # type: ignore[no-any-return]


never_compile(_Watched.__torch_function__)


def _in_float32(name: str, args: Any, kwargs: Any) -> Any:
    """Widen a call's operands. A write keeps its target, and its other operands are widened only if that is float32."""
    if name in functions.ARITHMETIC:
        return widened((args, kwargs))
    is_float32 = bool(args) and all([target.dtype is torch.float32 for target in tensors_in(args[0])])
    return ((args[0], *widened(args[1:])), widened(kwargs)) if is_float32 else (args, kwargs)


@functools.cache
def _watched_class(kind: type[Tensor]) -> type[Tensor]:
    """Return the watched subclass of `kind`, whose deep copies and pickles have the plain class.

    The subclass is made on demand, since DTensor is slow to import.
    """

    def plain(tensor: Tensor) -> Tensor:
        with as_stored():
            _follow(tensor)
            return tensor.detach()

    def deep_copy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
        return nn.Parameter(plain(tensor).clone(), False) if isinstance(tensor, nn.Parameter) else plain(tensor).clone()

    methods = dict(__deepcopy__=deep_copy, __reduce_ex__=lambda tensor, number: plain(tensor).__reduce_ex__(number))
    return type(kind)(kind.__name__, (_Watched, kind), methods)  # type: ignore[no-any-return, misc]


def watch(unit: Unit) -> None:
    if not any([isinstance(p, _Watched) for p in unit.params]):
        _Watch(unit)


def stop_watching(unit: Unit) -> None:
    for p in unit.params:
        if isinstance(p, _Watched):
            vars(p)[_ORIGIN].watch.end()
