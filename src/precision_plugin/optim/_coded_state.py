"""A parameter's state while its moments are in 8 bits. Code that asks for a moment, and each copy, gets float32."""

import collections
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from precision_plugin._kernels import codes, layouts
from precision_plugin._kernels.backend import Group, State
from precision_plugin._kernels.formats import HALF
from precision_plugin._kernels.rules import Rule
from precision_plugin._kernels.torch_lists import bucket_size
from precision_plugin._torch_shim import has_state_dict_hook, local, on_stored, sharded_like

SMALLEST = 4096  # a tensor with fewer values keeps float32 moments


def parse_state_bits(value: object) -> int:
    if str(value).strip() not in ("8", "32", "8.0", "32.0"):
        raise ValueError(f"state_bits={value!r} is invalid. Pass 8 or 32.")
    return int(float(str(value)))


class CodedState(dict[str, Any]):
    """Using a moment's key turns the codes back into float32 moments. The next step encodes those again."""

    def __init__(self, others: dict[str, Any], p: Tensor, names: tuple[Any, ...], records: Tensor) -> None:
        super().__init__({**others, codes.KEY: records})
        self.names, self.layout, self._as_sharded = names, _layout(p), sharded_like(p)

    def decoded(self, device: torch.device | None = None) -> dict[str, Any]:
        """A plain dict. A shard stays on its device."""
        plain = dict(self.items())
        if (records := plain.pop(codes.KEY, None)) is None:
            return plain
        device = records.device if self._as_sharded or device is None else device
        moments = [torch.empty_strided(*self.layout, dtype=torch.float32, device=device) for _ in self.names]
        for begin in range(0, moments[0].numel(), size := bucket_size(device)):
            parts = [layouts.flat(moment)[begin : begin + size] for moment in moments]
            values = codes.decode(codes.records_of(records, begin, size).to(device), len(parts[0]))
            for part, value in zip(parts, values, strict=True):
                part.copy_(value)
        return plain | dict(
            zip(self.names, map(self._as_sharded, moments) if self._as_sharded else moments, strict=True)
        )

    def open(self) -> None:
        self.update(self.decoded())
        super().pop(codes.KEY, None)

    def _open_for(self, key: object) -> None:
        if key in self.names and codes.KEY in self:
            self.open()

    def __getitem__(self, key: str) -> Any:
        self._open_for(key)
        return super().__getitem__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        self._open_for(key)
        super().__setitem__(key, value)

    def __delitem__(self, key: str) -> None:
        self._open_for(key)
        super().__delitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._open_for(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self._open_for(key)
        return super().pop(key, *default)

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or (key in self.names and super().__contains__(codes.KEY))

    def copy(self) -> dict[str, Any]:
        return self.decoded()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return collections.OrderedDict, (), None, None, iter(self.decoded().items())  # which `weights_only` allows


def _layout(p: Tensor) -> tuple[Any, Any]:
    return local(p).shape, local(p).stride()


def _takes_codes(p: Tensor) -> bool:
    shard = local(p)
    is_plain = type(shard) in layouts.PLAIN and shard.dtype in (torch.float32, *HALF) and not shard.is_meta
    return is_plain and shard.numel() >= SMALLEST and layouts.all_dense_alike([shard])


@torch.no_grad()
def encoded(own: dict[str, Any], p: Tensor, names: tuple[Any, ...]) -> dict[str, Any]:
    """In 8 bits, where moments that are missing count as zero. State that cannot be so is returned as it is."""
    if not _takes_codes(p):
        return own
    shard, moments = local(p), [local(own.get(name)) for name in names]
    records = codes.blank(shard.numel(), len(names), shard.device)
    if any(moment is not None for moment in moments):
        if not all(isinstance(moment, Tensor) and moment.shape == shard.shape for moment in moments):
            return own
        flat = [layouts.flat(_laid_out_like(moment.to_dense(), shard)) for moment in moments]
        for begin in range(0, shard.numel(), size := bucket_size(flat[0].device)):  # on the host, if it is loading
            parts = [one[begin : begin + size].to(flat[0].device, torch.float32) for one in flat]
            codes.records_of(records, begin, size).copy_(codes.encode(parts))
    return CodedState({key: value for key, value in own.items() if key not in names}, p, names, records)


def _laid_out_like(moment: Tensor, shard: Tensor) -> Tensor:
    if moment.stride() == shard.stride():
        return moment
    return torch.empty_like(shard, dtype=moment.dtype, device=moment.device).copy_(moment)


def refit(group: Group, state: State) -> None:
    """Before a step: encode the moments that were asked for, and those whose parameter has moved."""
    for p in group.params:
        if not (own := state.get(p)) or p.grad is None:
            continue
        if isinstance(own, CodedState) and (records := own.get(codes.KEY)) is not None:
            if own.layout == _layout(p) and records.device == p.device and own.names == group.keys[1:]:
                continue
            own.open()
        if all(own.get(str(name)) is not None for name in group.keys[1:]):
            state[p] = encoded(own, p, group.keys[1:])


def _decode_for_saving(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Tensor by tensor, and onto the host."""
    host = torch.device("cpu")
    saved["state"] = {k: own.decoded(host) if isinstance(own, CodedState) else own for k, own in saved["state"].items()}


def save_as_float32(optimizer: Optimizer) -> None:
    """For good, since the codes stay after a run: decoding them all might not fit."""
    if not has_state_dict_hook(optimizer, _decode_for_saving):
        optimizer.register_state_dict_post_hook(_decode_for_saving, prepend=True)


def load_in_8_bits(optimizer: Optimizer, rule: Rule) -> list[RemovableHandle]:
    """Else torch would first put all float32 moments on the device."""
    loading: dict[Tensor, CodedState] = {}

    @on_stored
    def before(optimizer: Optimizer, saved: dict[str, Any]) -> None:
        loading.clear()
        saved["state"] = dict(saved["state"])  # `saved` is torch's shallow copy
        for options, other in zip(optimizer.param_groups, saved["param_groups"], strict=False):
            group = rule.in_8_bits.group({**options, **other})
            for p, key in zip(options["params"], other["params"], strict=False):
                own = saved["state"].get(key, {})
                is_whole = group.codes and all(own.get(name) is not None for name in group.keys[1:])
                if is_whole and isinstance(coded := encoded(own, p, group.keys[1:]), CodedState):
                    loading[p] = coded
                    saved["state"][key] = {name: value for name, value in coded.items() if name != codes.KEY}

    def after(optimizer: Optimizer) -> None:
        save_as_float32(optimizer)
        while loading:
            p, coded = loading.popitem()
            coded.update(optimizer.state[p])
            optimizer.state[p] = coded

    return [
        optimizer.register_load_state_dict_pre_hook(before, prepend=True),
        optimizer.register_load_state_dict_post_hook(after),
    ]
