"""Compact checkpoints, which hold weights and moments as they are stored. docs/checkpoints.md has the format."""

import copy
import math
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from precision_plugin._core import checkpoint
from precision_plugin._kernels import codes, layouts
from precision_plugin._shims.modules import own_metadata
from precision_plugin._trees import widened
from precision_plugin.optim._coded_state import FORM, SMALLEST, CodedState, Form, saved_as_codes

# This key replaces "state" in an optimizer's `state_dict`. An optimizer that cannot read 8-bit moments then fails on
# the missing key, and does not load codes as if they were moments.
STATE = "compact_state"
_AS_LOADED = "loaded_in_16_bits"  # a key in the metadata of a `state_dict`


def _changed_once(weights: Any, change: Callable[[Tensor], Tensor], except_for: Collection[str] = ()) -> Any:
    """Return a copy of a `state_dict` with `change` applied once to each distinct tensor, so tied weights stay tied."""
    weights, done = copy.copy(weights), dict[Any, tuple[Tensor, Tensor]]()
    for name, value in weights.items():
        if type(value) is Tensor and value.layout is torch.strided and not value.is_meta and name not in except_for:
            key = value.data_ptr(), value.dtype, value.shape, value.stride()
            done[key] = done.get(key) or (value, change(value))
            weights[name] = done[key][1]
    return weights


def narrowed(weights: Any, dtype: torch.dtype) -> Any:
    """Return a copy of a `state_dict` in which each large float32 tensor is cast to `dtype`, if that cast is exact."""

    def narrow(value: Tensor) -> Tensor:
        is_large = value.dtype is torch.float32 and value.numel() >= SMALLEST
        return half if is_large and torch.equal(half := value.to(dtype), value) else value

    return _changed_once(weights, narrow)


def note_loaded_in_16_bits(weights: Any, entries: list[Tensor]) -> None:
    """Record in the metadata of a `state_dict` which entries are weights that were loaded in 16 bits.

    A portable checkpoint would hold these entries in 16 bits too, so `portable` must not widen them.
    """
    known = set(map(id, entries))
    if names := [name for name, value in weights.items() if id(value) in known]:
        own_metadata(weights)[_AS_LOADED] = names


def optimizer_state(collect: Callable[[], Any]) -> Any:
    """Call `collect` for an optimizer's `state_dict`, and return that with any 8-bit moments left encoded."""
    with saved_as_codes():
        saved = collect()
    if not any(isinstance(own, dict) and FORM in own for own in saved.get("state", {}).values()):
        return saved
    return {STATE if key == "state" else key: value for key, value in saved.items()}


def is_compact(saved: Any) -> bool:
    """Return whether `saved` is an optimizer's `state_dict` in the compact format."""
    return isinstance(saved, Mapping) and STATE in saved


def _restored(own: Any, path: str) -> Any:
    """Return one parameter's saved state as a `CodedState` if it holds 8-bit moments, and otherwise unchanged."""
    if not (isinstance(own, Mapping) and (FORM in own or codes.KEY in own)):
        return own
    try:
        form, records = Form(**own[FORM]), own[codes.KEY]
        form = Form(tuple(form.names), tuple(form.shape), tuple(form.stride), form.logarithmic)
        expected = codes.blank(math.prod(form.shape), len(form.names), torch.device("meta"))
        is_dense = layouts.is_dense(torch.empty_strided(form.shape, form.stride, device="meta"))
        if is_dense and (records.shape, records.dtype) == (expected.shape, expected.dtype):
            return CodedState({key: value for key, value in own.items() if key != FORM}, form)
    except (KeyError, TypeError, AttributeError, RuntimeError):
        pass
    raise ValueError(f"The compact checkpoint is damaged: {path} has no codes that fit. Resume from another one.")


def readable(saved: Any) -> Any:
    """Return an optimizer's saved state in torch's layout. 8-bit moments are decoded only when they are read."""
    if not is_compact(saved):
        return saved
    state = {key: _restored(own, f"{STATE}[{key!r}]") for key, own in saved[STATE].items()}
    return {"state": state, **{key: value for key, value in saved.items() if key != STATE}}


def load_any(optimizer: Any, load: Callable[..., Any], state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap an optimizer's `load_state_dict`, which is given as `load`, so that it accepts compact state too."""
    return load(readable(state_dict), *args, **kwargs)


def _is_plugin_state(saved: Any) -> bool:
    return isinstance(saved, Mapping) and saved.keys() >= {"version", "scales", "skipped_steps"}


def _has_compact_part(saved: Any) -> bool:
    if _is_plugin_state(saved):
        return checkpoint.parse(saved, checkpoint.KEY).version == checkpoint.COMPACT
    parts = saved.values() if isinstance(saved, Mapping) else saved if type(saved) is list else ()
    return is_compact(saved) or any([_has_compact_part(part) for part in parts])


def _expanded(saved: Any) -> Any:
    if is_compact(saved):
        saved = readable(saved)
        state = {key: own.decoded() if isinstance(own, CodedState) else own for key, own in saved["state"].items()}
        others = {key: _expanded(part) if _is_plugin_state(part) else part for key, part in saved.items()}
        return {**others, "state": state}
    if type(saved) is list:
        return [_expanded(part) for part in saved]
    if not isinstance(saved, MutableMapping):
        return saved
    if _is_plugin_state(saved):
        return {**saved, "version": checkpoint.PORTABLE}
    saved = _changed_once(saved, widened, except_for=set(own_metadata(saved).pop(_AS_LOADED, ())))
    saved.update({key: _expanded(part) for key, part in saved.items()})
    return saved


def portable(saved: Any) -> Any:
    """Convert a whole checkpoint, the Trainer's or Fabric's, to the form that it has without `compact_checkpoints`."""
    return _expanded(saved) if _has_compact_part(saved) else saved
