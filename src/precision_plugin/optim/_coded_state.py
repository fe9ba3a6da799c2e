"""The optimizer state of a parameter whose moments are stored as 8-bit codes.

Code that asks for a moment gets a float32 tensor, and a copy of the state holds float32 moments too.
"""

import collections
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from precision_plugin._kernels import codes, layouts
from precision_plugin._kernels.rules import Group, Rule, State
from precision_plugin._kernels.torch_lists import bucket_size
from precision_plugin._shims import callers
from precision_plugin._shims.optimizers import has_state_dict_hook
from precision_plugin._shims.tensors import is_sharded, local, on_stored, sharded_like
from precision_plugin._trees import HALF

SMALLEST = 4096  # a tensor with fewer values keeps float32 moments
FORM = "moments_8bit_form"  # the key under which a compact checkpoint stores the `Form` of the codes
_as_codes = ContextVar("as_codes", default=False)


class Form(NamedTuple):
    """The information that is needed to decode a parameter's codes."""

    names: tuple[Any, ...]  # the keys of the moments in the parameter's state
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    logarithmic: bool

    @staticmethod
    def of(p: Tensor, group: Group) -> "Form":
        return Form(tuple(group.keys[1:]), tuple(local(p).shape), local(p).stride(), group.logarithmic)


@contextmanager
def saved_as_codes() -> Iterator[None]:
    token = _as_codes.set(True)
    try:
        yield
    finally:
        _as_codes.reset(token)


class CodedState(dict[str, Any]):
    """One parameter's state, with its moments in 8 bits.

    Any access that would expose a moment first decodes the codes into float32 moments. The next step encodes the
    moments again.
    """

    def __init__(self, entries: dict[str, Any], form: Form, as_sharded: Callable[..., Tensor] | None = None) -> None:
        super().__init__(entries)
        self.form, self.names, self._as_sharded = form, form.names, as_sharded

    def saved(self) -> dict[str, Any]:
        """Return the state as a plain dict for a checkpoint, with float32 moments on the CPU.

        Within `saved_as_codes`, the dict holds the codes instead. A shard is always decoded, because its codes could
        not be loaded with another number of ranks.
        """
        if _as_codes.get() and codes.KEY in self and self._as_sharded is None:
            return {**dict(super().items()), FORM: self.form._asdict()}
        return self.decoded(torch.device("cpu"))

    def decoded(self, device: torch.device | None = None) -> dict[str, Any]:
        """Return the state as a plain dict with float32 moments on `device`. A shard stays on its own device."""
        plain = dict(super().items())
        if (records := plain.pop(codes.KEY, None)) is None:
            return plain
        device = records.device if self._as_sharded or device is None else device
        moments = [
            torch.empty_strided(self.form.shape, self.form.stride, dtype=torch.float32, device=device)
            for _ in self.names
        ]
        for begin in range(0, moments[0].numel(), size := bucket_size(device)):
            parts = [layouts.flat(moment)[begin : begin + size] for moment in moments]
            values = codes.decode(
                codes.records_of(records, begin, size).to(device), len(parts[0]), self.form.logarithmic
            )
            for part, value in zip(parts, values, strict=True):
                part.copy_(value)
        shown = map(self._as_sharded, moments) if self._as_sharded else moments
        return plain | dict(zip(self.names, shown, strict=True))

    def decode_in_place(self) -> None:
        if codes.KEY in self:
            super().update(self.decoded())
            super().pop(codes.KEY)

    def items(self) -> Any:
        if not callers.is_moving_state():  # Lightning can move the codes to a device without decoding them
            self.decode_in_place()
        return super().items()

    def __len__(self) -> int:
        return super().__len__() + (len(self.names) - 1) * (codes.KEY in self)

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or (key in self.names and super().__contains__(codes.KEY))

    def copy(self) -> dict[str, Any]:
        return self.decoded()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # `torch.load(weights_only=True)` accepts an OrderedDict.
        return collections.OrderedDict, (), None, None, iter(self.decoded().items())


def _decode_before(name: str, by_key: bool) -> None:
    """Override the dict method `name` so that it decodes the moments first.

    With `by_key`, the method does so only if its first argument is the key of a moment.
    """

    def method(self: CodedState, *args: Any, **kwargs: Any) -> Any:
        if not by_key or args[0] in self.names:
            self.decode_in_place()
        return getattr(dict, name)(self, *args, **kwargs)

    setattr(CodedState, name, method)


for _name in "__getitem__ __setitem__ __delitem__ get pop setdefault".split():
    _decode_before(_name, by_key=True)
for _name in "__iter__ __reversed__ __eq__ __ne__ __repr__ __or__ __ror__ __ior__ keys values popitem update".split():
    _decode_before(_name, by_key=False)


def _takes_codes(p: Tensor) -> bool:
    shard = local(p)
    is_plain = type(shard) in layouts.PLAIN and shard.dtype in (torch.float32, *HALF) and not shard.is_meta
    return is_plain and shard.numel() >= SMALLEST and layouts.is_dense(shard)


@torch.no_grad()
def encoded(own: dict[str, Any], p: Tensor, group: Group) -> dict[str, Any]:
    """Return the state `own` with its moments encoded in 8 bits. If it has no moments yet, they start at zero.

    State that cannot be encoded, such as that of a small tensor or with sparse moments, is returned unchanged.
    """
    names = [str(name) for name in group.keys[1:]]
    shard, moments = local(p), [local(own.get(name)) for name in names]
    if not _takes_codes(p) or any(getattr(moment, "is_sparse", False) for moment in moments):
        return own
    records = codes.blank(shard.numel(), len(names), shard.device)
    if any(moment is not None for moment in moments):
        if not all(isinstance(moment, Tensor) and moment.shape == shard.shape for moment in moments):
            return own
        flat = [layouts.flat(_laid_out_like(moment, shard)) for moment in moments]
        # While a checkpoint is being loaded, the moments may be on the CPU, and are then encoded there.
        for begin in range(0, shard.numel(), size := bucket_size(flat[0].device)):
            parts = [one[begin : begin + size].to(flat[0].device, torch.float32) for one in flat]
            codes.records_of(records, begin, size).copy_(codes.encode(parts, group.logarithmic))
    others = {key: value for key, value in own.items() if key not in names}
    return CodedState({**others, codes.KEY: records}, Form.of(p, group), sharded_like(p))


def _laid_out_like(moment: Tensor, shard: Tensor) -> Tensor:
    if moment.stride() == shard.stride():
        return moment
    return torch.empty_like(shard, dtype=moment.dtype, device=moment.device).copy_(moment)


def encode_again(group: Group, state: State) -> None:
    """Before a step, encode the moments that were decoded, or whose parameter has changed its device or layout."""
    for p in group.params:
        if not (own := state.get(p)) or p.grad is None:
            continue
        if isinstance(own, CodedState) and (records := own.get(codes.KEY)) is not None:
            if own.form == Form.of(p, group) and records.device == p.device:
                continue
            own.decode_in_place()
        if all(own.get(str(name)) is not None for name in group.keys[1:]):
            state[p] = encoded(own, p, group)


def _decode_for_saving(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """A `state_dict` hook that decodes the moments onto the CPU, one parameter at a time."""
    saved["state"] = {k: own.saved() if isinstance(own, CodedState) else own for k, own in saved["state"].items()}


def save_as_float32(optimizer: Optimizer) -> None:
    """Make the optimizer's `state_dict` return float32 moments.

    The hook is never removed. The moments stay encoded after a run, because they might not all fit in memory as
    float32.
    """
    if not has_state_dict_hook(optimizer, _decode_for_saving):
        optimizer.register_state_dict_post_hook(_decode_for_saving, prepend=True)


def _for_loading(own: dict[str, Any], p: Tensor, group: Group) -> dict[str, Any]:
    if isinstance(own, CodedState) and codes.KEY in own and own.form == Form.of(p, group) and not is_sharded(p):
        return CodedState({**dict(dict.items(own)), codes.KEY: own[codes.KEY].to(p.device)}, own.form)
    return encoded(own, p, group) if all(own.get(str(name)) is not None for name in group.keys[1:]) else own


def load_in_8_bits(optimizer: Optimizer, rule: Rule) -> list[RemovableHandle]:
    """Register hooks that encode the moments while a state dict is loaded.

    Without these hooks, torch would first put all the float32 moments on the device.
    """
    loading: dict[Tensor, CodedState] = {}

    @on_stored
    def before(optimizer: Optimizer, saved: dict[str, Any]) -> None:
        loading.clear()
        saved["state"] = dict(saved["state"])  # `saved` is only a shallow copy of the caller's dict
        for options, other in zip(optimizer.param_groups, saved["param_groups"], strict=False):
            group = rule.in_8_bits.group({**options, **other})
            for p, key in zip(options["params"], other["params"], strict=False):
                if group.codes and isinstance(coded := _for_loading(saved["state"].get(key, {}), p, group), CodedState):
                    loading[p] = coded
                    saved["state"][key] = {name: value for name, value in dict.items(coded) if name != codes.KEY}

    def after(optimizer: Optimizer) -> None:
        save_as_float32(optimizer)
        while loading:
            p, coded = loading.popitem()
            dict.update(coded, optimizer.state[p])
            optimizer.state[p] = coded

    return [
        optimizer.register_load_state_dict_pre_hook(before, prepend=True),
        optimizer.register_load_state_dict_post_hook(after),
    ]
