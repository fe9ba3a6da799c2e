"""Distinguishes code that is part of a run from code that is not. This module replaces nothing in torch.

A forward or a backward of a run sets a flag, which is called the sign. The sign must be local to a thread, follow a
backward into a GPU's own thread, and make torch.compile keep separate graphs. Autocast's state has all three
properties. So the sign is stored as autocast's dtype for a device type that is not in use.
"""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.compiler.config

from precision_plugin._compat.patching import one_number
from precision_plugin._shims import private
from precision_plugin._shims.autograd import never_compile, recording_checkpoint
from precision_plugin._version import __version__

GUARANTEE = "its casts and its loss scale apply to the run's own code alone, compiled or not"

_DEVICE = "ipu"
_OUTSIDE = False, torch.get_autocast_dtype(_DEVICE)


class Settings(NamedTuple):
    """What a sign stands for. Runs with equal settings share their compiled graphs."""

    has_rules: bool  # our operator rules apply
    is_scaled: bool  # there is a loss scale
    half_operators: tuple[str, ...] = ()  # the operators whose rules are turned off


# Each of the settings that a run has used has a dtype as its sign, which is a mere label.
_LABELS = sorted({one for one in vars(torch).values() if isinstance(one, torch.dtype)} - {_OUTSIDE[1]}, key=str)
_signs: dict[Settings, torch.dtype] = {}
_settings: dict[torch.dtype, Settings] = {}
_tags: dict[torch.dtype, str] = {}  # for each sign, what is added to the compiler's cache tag
_lock = threading.Lock()
_KEY = "precision_plugin"
_torchs_stash, _is_stashed = private("torch._C:_stash_obj_in_tls"), private("torch._C:_is_key_in_tls")
_stashed = private("torch._C:_get_obj_in_tls")


# The kinds of code that a thread may be running. A module's forward and a backward are both INNER.
OUTSIDE, STEP, INNER = "outside", "step", "inner"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.place = OUTSIDE
        # If this is set, the step's calls of a module go through it. It gets the module, `forward`, and the arguments.
        self.call_model: Callable[[Any, Callable[..., Any], Any, Any], Any] | None = None
        self.in_training_step = False


thread = _Thread()


def is_inside() -> bool:
    """Whether this thread is in a forward or a backward of a run."""
    return torch.get_autocast_dtype(_DEVICE) in _settings


def has_rule(name: str) -> bool:
    """Whether our rule for the operator of this name applies in this thread."""
    settings = _settings.get(torch.get_autocast_dtype(_DEVICE))
    return settings is not None and settings.has_rules and name not in settings.half_operators


def is_scaled() -> bool:
    """Whether what this thread computes will be differentiated under a loss scale."""
    return (settings := _settings.get(torch.get_autocast_dtype(_DEVICE))) is not None and settings.is_scaled


@torch.compiler.disable
def _new_sign(settings: Settings) -> torch.dtype:
    with _lock:
        if len(_signs) == len(_LABELS):
            raise RuntimeError("This process has used too many different lists of half_operators. Start a new one.")
        sign = _signs.setdefault(settings, _LABELS[len(_signs)])
        _settings[sign], _tags[sign] = settings, f"{_KEY} {__version__} {settings}"
    return sign


def _swap(is_enabled: bool, sign: torch.dtype, tag: str | None = None) -> tuple[bool, torch.dtype, str]:
    """Set the sign and the compiler's cache tag, and return their previous values.

    The tag keeps our graphs apart from other graphs in the compiler's caches on disk.
    """
    if torch.compiler.is_dynamo_compiling():
        return _swap_outside_graph(is_enabled, sign, tag)  # type: ignore[no-any-return]
    config = torch.compiler.config
    before = torch.is_autocast_enabled(_DEVICE), torch.get_autocast_dtype(_DEVICE), config.cache_key_tag
    torch.set_autocast_enabled(_DEVICE, is_enabled)
    torch.set_autocast_dtype(_DEVICE, sign)
    tag = before[2].partition(_KEY)[0] + _tags.get(sign, "") if tag is None else tag
    if tag != before[2]:
        config.cache_key_tag = tag
    return before


never_compile(_swap)
_swap_outside_graph = torch.compiler.disable(_swap)  # this wrapper costs more than the function


@contextmanager
def entered(settings: Settings, place: str = INNER, call_model: Any = None) -> Iterator[None]:
    """Surround a forward or a backward of a run. The last two arguments are the values for `thread`."""
    before, outer = _swap(True, _signs.get(settings) or _new_sign(settings)), (thread.place, thread.call_model)
    thread.place, thread.call_model = place, call_model
    try:
        yield
    finally:
        thread.place, thread.call_model = outer
        _swap(*before)


def keep_checkpoint_outside() -> None:
    """If an activation checkpoint is recording, make it recompute outside any scope. Call this only outside a scope.

    A run's backward may pass through such a checkpoint, as when a loss or a worker thread has its own autocast. The
    checkpoint would refuse a recomputation under our operator rules, since those rules give other dtypes.
    """
    frame = recording_checkpoint()
    if frame is not None and not hasattr(frame.recompute_fn, "__wrapped__"):
        frame.recompute_fn = _left()(frame.recompute_fn)


@contextmanager
def _left() -> Iterator[None]:
    before = _swap(*_OUTSIDE)
    try:
        yield
    finally:
        _swap(*before)


def carried() -> Any:
    """Return the value that `carry` has set in this thread, or in the thread that started the running backward."""
    return _stashed(_KEY) if _is_stashed(_KEY) else None


def _stash(value: object) -> None:
    if _stash_steals_a_reference():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    _torchs_stash(_KEY, value)


@functools.cache
def _stash_steals_a_reference() -> bool:
    """Return whether torch releases a stashed object without having taken a reference to it, as torch 2.11 does."""
    probe = object()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(probe))  # the reference that such a torch will release
    count = sys.getrefcount(probe)
    _torchs_stash(_KEY, probe)
    return sys.getrefcount(probe) == count


@contextmanager
def carry(value: object) -> Iterator[None]:
    before = carried()
    _stash(value)
    try:
        yield
    finally:
        # Remove the key altogether, since a thread may hang at its exit if an object is left in this storage.
        if before is None and hasattr(torch._C, "_remove_obj_from_tls"):
            private("torch._C:_remove_obj_from_tls")(_KEY)
        else:
            _stash(before)


def check() -> bool:
    """Check that Dynamo's guard tells the signs apart, and that a backward hook sees the sign and the carried value."""
    new_guard, seen = private("torch._C._dynamo.guards").GlobalStateGuard, list[Any]()
    guards, is_outside = [new_guard()], not is_inside()
    with entered(Settings(True, False)):
        guards.append(new_guard())
    with entered(Settings(True, True)), carry(seen):
        (number := one_number()).register_hook(lambda _: seen.append(is_scaled() and carried() is seen))
        private("torch.autograd.graph:_engine_run_backward")(
            (number,), (number.detach(),), False, False, (), True, True
        )
        return is_outside and seen == [True] and not any(guard.check() for guard in guards)
