"""Writes and reads the plugin's saved state, and reads the formats of GradScaler and apex too.

docs/checkpoints.md describes the formats.
"""

import math
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from precision_plugin._core.scales import LossId, Scales, ScaleState

PORTABLE, COMPACT = 1, 2  # the versions of the format
KEY = "AmpPrecision"
LIGHTNING_KEY = "MixedPrecision"
OLDER_KEYS = (
    LIGHTNING_KEY,
    "MixedPrecisionPlugin",
    "NativeMixedPrecisionPlugin",
    "ApexMixedPrecisionPlugin",
    "native_amp_scaling_state",
    "amp_scaling_state",
)
# A checkpoint omits each of these keys while the key has the default value that is given here.
OPTIONAL = {"log_norms": [], "rounded_steps": 0, "own_scales": [], "zeroed_grads": [], "float32_modules": []}
# Each key of a saved scale, with the attribute of `ScaleState` that it fills and its type. The keys are part of the
# saved format, so they must stay the same if an attribute is renamed.
_SCALE_KEYS = {
    "scale": ("scale", float),
    "growth_tracker": ("growth_tracker", int),
    "overflows": ("overflows", int),
    "found": ("has_held", bool),
    "recover_to": ("recover_to", float),
    "peak": ("peak", float),
}
_OPTIONAL_SCALE_KEYS = {  # a checkpoint omits each of these keys while its value is zero
    "faint": ("underflows", int),
    "risen_from": ("risen_from", float),
    "vain_rises": ("vain_rises", int),
}


class Saved(NamedTuple):
    """The plugin's state, as it is written to a checkpoint or parsed from one."""

    precision: str | None
    scales: dict[LossId, ScaleState]
    skipped_steps: int
    norms: Sequence[dict[str, Any]] = ()  # each optimizer's recent gradient norms, for `skip_spikes`
    rounded_steps: int = 0  # the number of steps taken with `stochastic_rounding`
    own_scales: Mapping[LossId, ScaleState] = {}  # the scales of the backwards that user code starts
    zeroed_grads: Sequence[int] = ()  # the indices of the parameters whose gradients `zero_grad` zeroes in place
    float32_modules: Sequence[str] = ()  # the modules that the run itself has put into float32
    version: int = PORTABLE


def _entry(loss_id: LossId, state: ScaleState) -> dict[str, Any]:
    optional = {key: value for key, (name, _) in _OPTIONAL_SCALE_KEYS.items() if (value := getattr(state, name))}
    return {"id": loss_id, **{key: getattr(state, name) for key, (name, _) in _SCALE_KEYS.items()}, **optional}


def dump(saved: Saved) -> dict[str, Any]:
    own_scales = [_entry(place, state) for place, state in saved.own_scales.items()]
    optional = {
        "log_norms": list(saved.norms),
        "rounded_steps": saved.rounded_steps,
        "own_scales": own_scales,
        "zeroed_grads": list(saved.zeroed_grads),
        "float32_modules": list(saved.float32_modules),
    }
    return {
        "version": saved.version,
        "precision": saved.precision,
        "skipped_steps": saved.skipped_steps,
        "scales": [_entry(loss_id, state) for loss_id, state in saved.scales.items()],
        **{key: value for key, value in optional.items() if value != OPTIONAL[key]},
    }


def as_grad_scaler(scales: Scales) -> dict[str, Any]:
    """Return the scale of loss id 0, or else the lowest scale, in the form of `torch.amp.GradScaler.state_dict()`."""
    if not scales.states and scales.policy.loss_scale is None:
        return {}
    lowest = min(scales.states.values(), key=lambda state: state.scale, default=ScaleState(scales.get(0)))
    state = scales.states.get(0, lowest)
    return {
        "scale": state.scale,
        "growth_factor": 2.0,
        "backoff_factor": 0.5,
        "growth_interval": scales.policy.growth_interval,
        "_growth_tracker": min(state.growth_tracker, scales.policy.growth_interval - 1),
    }


def as_apex(index: int, loss_id: LossId, state: ScaleState) -> dict[str, Any]:
    """Return one entry of apex's `amp.state_dict()`. Our keys are added if apex's two cannot express the state."""
    entry = {"loss_scale": state.scale, "unskipped": state.growth_tracker}
    plain = loss_id == index and state == ScaleState(state.scale, state.growth_tracker, has_held=True)
    return entry if plain else {**entry, **_entry(loss_id, state)}


def find(checkpoint: Mapping[str, Any]) -> str | None:
    """Return the key under which a Lightning checkpoint holds precision state, preferring the newest format."""
    return KEY if KEY in checkpoint else next((key for key in OLDER_KEYS if checkpoint.get(key)), None)


def _damaged(path: str, problem: str) -> ValueError:
    return ValueError(
        f"The saved precision state is damaged: {path} {problem}. Resume from another checkpoint, "
        "or delete the state from this one to start with a fresh loss scale."
    )


def _field(owner: Any, path: str, name: str, *kinds: type) -> Any:
    """Return `owner[name]`, after checking its type and range. `path` names the owner in error messages."""
    if not isinstance(owner, Mapping):
        raise _damaged(path, f"should be a dict, not {type(owner).__name__}")
    if name not in owner:
        raise _damaged(f"{path}[{name!r}]", "is missing")
    value = owner[name]
    value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if type(value) is int and name != "id" and abs(value) > sys.float_info.max:
        raise _damaged(f"{path}[{name!r}]", "is too large a number")
    if type(value) not in kinds and not (float in kinds and type(value) is int):
        raise _damaged(f"{path}[{name!r}]", f"should be of type {kinds[0].__name__}, but is {value!r}")
    if type(value) in (int, float) and name not in ("id", "scale", "loss_scale") and not 0 <= value < math.inf:
        raise _damaged(f"{path}[{name!r}]", f"should be finite and not negative, but is {value!r}")
    return float(value) if float in kinds else value


def _foreign(state: Any, path: str, scale: str, tracker: str) -> ScaleState:
    """Read a scale that GradScaler or apex saved. `scale` and `tracker` are the names of that format's two keys."""
    return ScaleState(_field(state, path, scale, float), _field(state, path, tracker, int), has_held=True)


def _own(entry: Any, path: str) -> tuple[LossId, ScaleState]:
    """Read a scale that was saved in our format, and return it with its loss id."""
    fields = {name: _field(entry, path, key, kind) for key, (name, kind) in _SCALE_KEYS.items()}
    fields |= {
        name: _field(entry, path, key, kind) for key, (name, kind) in _OPTIONAL_SCALE_KEYS.items() if key in entry
    }
    return _field(entry, path, "id", str, int), ScaleState(**fields)


def _from_apex(index: int, entry: Any, path: str) -> tuple[LossId, ScaleState]:
    state = _foreign(entry, path, "loss_scale", "unskipped")
    if "id" not in entry:
        return index, state
    return _own({**entry, "scale": state.scale, "growth_tracker": state.growth_tracker}, path)


def _norms(entry: Any, path: str) -> dict[str, Any]:
    lists = {name: list(_field(entry, path, name, list)) for name in ("recent", "refused")}
    if not all(type(value) is float and math.isfinite(value) for own in lists.values() for value in own):
        raise _damaged(path, "should hold lists of finite numbers")
    return {**lists, "calm": _field({"calm": 0, **entry}, path, "calm", int)}


def _optional(state: Any, path: str) -> tuple[list[Any], int, dict[LossId, ScaleState], list[int], list[str]]:
    """Read the keys in OPTIONAL, and return their values in the order of the fields of `Saved`."""
    state = OPTIONAL | dict(state)
    lists = enumerate(_field(state, path, "log_norms", list))
    norms = [_norms(entry, f"{path}['log_norms'][{index}]") for index, entry in lists]
    entries = enumerate(_field(state, path, "own_scales", list))
    own_scales = dict(_own(entry, f"{path}['own_scales'][{index}]") for index, entry in entries)
    zeroed = _field(state, path, "zeroed_grads", list)
    if not all(type(place) is int for place in zeroed):
        raise _damaged(f"{path}['zeroed_grads']", "should hold integers")
    modules = _field(state, path, "float32_modules", list)
    if not all(type(name) is str for name in modules):
        raise _damaged(f"{path}['float32_modules']", "should hold strings")
    return norms, _field(state, path, "rounded_steps", int), own_scales, zeroed, modules


def parse(state: Any, path: str) -> Saved:
    """Read state in our format, GradScaler's or apex's. This changes nothing, so an error leaves the run as it was."""
    if isinstance(state, Mapping) and "version" not in state and "scales" not in state:
        if all(str(name).startswith("loss_scaler") for name in state):
            scales = dict(_from_apex(i, entry, f"{path}[{name!r}]") for i, (name, entry) in enumerate(state.items()))
            return Saved(None, scales, 0, *_optional(state.get("loss_scaler0", {}), f"{path}['loss_scaler0']"))
        return Saved(None, {0: _foreign(state, path, "scale", "_growth_tracker")}, 0)
    version = _field(state, path, "version", int)
    if version > COMPACT:
        raise ValueError(
            f"{path}['version'] is {version}, but this precision-plugin reads formats up to {COMPACT}. "
            "Upgrade precision-plugin to resume from this checkpoint."
        )
    if version < 1:
        raise _damaged(f"{path}['version']", f"is {version}, which was never written")
    entries = enumerate(_field(state, path, "scales", list))
    scales = dict(_own(entry, f"{path}['scales'][{index}]") for index, entry in entries)
    skipped = _field(state, path, "skipped_steps", int)
    return Saved(_field(state, path, "precision", str), scales, skipped, *_optional(state, path), version)


def is_broken(state: ScaleState) -> bool:
    return not 0 < state.scale < math.inf


def usable(scales: Mapping[LossId, ScaleState], init_scale: float) -> dict[LossId, ScaleState]:
    """Return the states, but replace each whose scale is not positive and finite by a new one, with a warning."""
    result = dict(scales)
    for loss_id, state in scales.items():
        if is_broken(state):
            warnings.warn(
                f"The saved loss scale of loss_id={loss_id!r} is {state.scale}, which cannot train. "
                f"It is reset to {init_scale:g}.",
                stacklevel=2,
            )
            result[loss_id] = ScaleState(init_scale)
    return result
