"""Runs a module's forward under other casts than those around it.

This is done with forward hooks, which hold in any thread and on DataParallel's replicas.
"""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from precision_plugin._compat import scope
from precision_plugin._core.autocast_state import autocast_disabled, cached_casts, drop_casts
from precision_plugin._half_weights.parameters import HalfWeight
from precision_plugin._shims.modules import own_parameters
from precision_plugin._shims.tensors import version
from precision_plugin._trees import HALF, cast, tensors_in, widened


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[torch.dtype, nn.Module, str, bool, torch.dtype, bool]] = []


_thread = _Thread()


def device_type_of(module: nn.Module, args: tuple[Any, ...]) -> str:
    """By the weights, since a forward may move its input. DataParallel's replicas list none."""
    candidates: list[Any] = own_parameters(module)
    candidates = candidates or [*itertools.islice(module.parameters(), 1), *tensors_in(args)]
    return str(candidates[0].device.type) if candidates else "cpu"


@contextmanager
def casts_disabled() -> Iterator[None]:
    """Turn off the optional regions as well.

    The sign of that is float32 as the dtype of the CPU's autocast. Activation checkpointing restores
    that dtype with the rest of autocast's state, so a forward is repeated under the casts that it had.
    """
    with autocast_disabled(), torch.autocast("cpu", torch.float32, enabled=False):
        yield


def casts_are_disabled() -> bool:
    return torch.get_autocast_dtype("cpu") is torch.float32


def _set_autocast(device: str, enabled: bool, dtype: torch.dtype, cached: bool) -> None:
    """Only what changes. Dynamo would put the rest back to what it was inside the user's own autocast."""
    if torch.is_autocast_enabled(device) != enabled:
        torch.set_autocast_enabled(device, enabled)
    if torch.get_autocast_dtype(device) != dtype:
        torch.set_autocast_dtype(device, dtype)
    if torch.is_autocast_cache_enabled() != cached:
        torch.set_autocast_cache_enabled(cached)


@dataclass(frozen=True)
class Region:
    dtype: torch.dtype  # autocast's; float32 turns it off
    inputs: torch.dtype | None = None
    outputs: torch.dtype | None = None
    widens: bool = False  # half inputs become float32, and float64 ones stay
    optional: bool = False  # give way to `casts_disabled`
    uncached: bool = False  # cast a weight anew at each use

    def install(self, module: nn.Module) -> list[RemovableHandle]:
        """Around the module's present hooks, since some of them compute its weight."""
        is_float32 = self.dtype is torch.float32
        enter, leave = (self.enter, self.leave) if is_float32 else (self.enter_eagerly, self.leave_eagerly)
        return [
            module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True),
            module.register_forward_hook(leave, always_call=True),
        ]

    # A half region surrounds a whole model, and so many graphs, none of which may end with autocast changed.

    @torch.compiler.disable
    def enter_eagerly(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return self.enter(module, args, kwargs)

    @torch.compiler.disable
    def leave_eagerly(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self.leave(module, args, output)

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        device = device_type_of(module, (args, kwargs))
        enabled = torch.is_autocast_enabled(device)
        if self.optional and casts_are_disabled():
            return None
        dtype, cached = torch.get_autocast_dtype(device), torch.is_autocast_cache_enabled()
        _thread.open.append((self.dtype, module, device, enabled, dtype, cached))
        is_half = self.dtype is not torch.float32
        _set_autocast(device, is_half, self.dtype if is_half else dtype, cached and not self.uncached)
        if is_half:  # a float32 region sets nothing that the autocast around it does not reset
            torch.autocast_increment_nesting()
        if self.widens:
            return widened((args, kwargs))
        return None if self.inputs is None else cast((args, kwargs), self.inputs)

    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        own = [place for place, entry in enumerate(_thread.open) if entry[0] is self.dtype and entry[1] is module]
        if not own:
            return None
        _, _, device, enabled, dtype, cached = _thread.open[own[-1]]
        del _thread.open[own[-1] :]  # with any inner regions that Ctrl-C has left open
        _set_autocast(device, enabled, dtype, cached)
        if self.dtype is not torch.float32 and torch.autocast_decrement_nesting() == 0:
            drop_casts()
        return None if self.outputs is None else cast(output, self.outputs)


def follow_autocast(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """A pre-hook for recurrent layers, which pick their kernel by the input's dtype before autocast acts."""
    device = device_type_of(module, (args, kwargs))
    if not torch.is_autocast_enabled(device):
        return None
    return cast((args, kwargs), torch.get_autocast_dtype(device), (torch.float32, *HALF))


def follow_weight(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """A pre-hook for layers that need their inputs in their weight's dtype."""
    weight = getattr(module, "weight_ih_l0" if isinstance(module, nn.RNNBase) else "weight", None)
    return None if not isinstance(weight, Tensor) else cast((args, kwargs), weight.dtype)


def in_scope_of_run(
    dtype: torch.dtype, is_scaled: bool, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Surrounds a forward that DataParallel runs. Its threads enter autocast anew, with the default of float16."""
    device = device_type_of(module, (args, kwargs))
    if not torch.is_autocast_enabled(device):
        return forward(*args, **kwargs)
    if torch.get_autocast_dtype(device) is dtype and (torch.compiler.is_compiling() or scope.is_inside()):
        return forward(*args, **kwargs)
    with torch.autocast(device, dtype, cache_enabled=False), scope.entered(has_rules=True, is_scaled=is_scaled):
        return forward(*args, **kwargs)


def as_it_is(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Surrounds the forward of a module that has our hooks. A compiled graph notices this wrapper, and no new hook."""
    return forward(*args, **kwargs)


def with_float32_output(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return widened(forward(*args, **kwargs))


def as_thin_layer(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Surrounds `forward`, within the hooks by which FSDP2 may gather half weights."""
    is_float32 = all([isinstance(p, HalfWeight) or p.dtype is torch.float32 for p in own_parameters(module)])
    return (in_float32 if is_float32 else with_float32_output)(module, forward, *args, **kwargs)


def in_float32(module: nn.Module, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Surrounds a method."""
    args, kwargs = widened((args, kwargs))
    with torch.autocast(device_type_of(module, (args, kwargs)), enabled=False):
        return method(*args, **kwargs)


def drop_stale_casts(module: nn.Module, args: Any) -> None:
    """A pre-hook: autocast would go on serving the old cast of a weight that was written in place."""
    if torch.compiler.is_compiling():
        return
    now = sum([version(p) for p in own_parameters(module)])
    if cached_casts.versions.setdefault(id(module), now) != now:
        drop_casts()
        cached_casts.versions[id(module)] = now
