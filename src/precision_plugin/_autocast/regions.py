"""Runs a module's forward under other autocast settings than the code around it.

This is done with forward hooks, which work in any thread and on DataParallel's replicas.
"""

import functools
import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from precision_plugin._autocast import saved_casts, thin_heads
from precision_plugin._autocast.casts import ArgumentCasts, widened_results, with_cast_arguments
from precision_plugin._autocast.late_rounding.results import of_thin_layer
from precision_plugin._compat import scope
from precision_plugin._core.autocast_state import autocast_disabled, cached_casts, drop_casts
from precision_plugin._half_weights.parameters import HalfWeight
from precision_plugin._shims.modules import own_parameters
from precision_plugin._shims.tensors import version
from precision_plugin._trees import FLOATS, HALF, cast, tensors_in


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[torch.dtype, nn.Module, str, bool, torch.dtype, bool, ArgumentCasts | None]] = []


_thread = _Thread()


def device_type_of(module: nn.Module, args: tuple[Any, ...]) -> str:
    """Return the type of device on which the module runs.

    Its weights decide, since a forward may move its input. The inputs decide only if the module lists no parameters, as
    is the case for DataParallel's replicas.
    """
    candidates: list[Any] = own_parameters(module)
    candidates = candidates or [*itertools.islice(module.parameters(), 1), *tensors_in(args)]
    return str(candidates[0].device.type) if candidates else "cpu"


@contextmanager
def casts_disabled() -> Iterator[None]:
    """Turn off autocast, and the regions that are `optional` as well.

    This state is recorded by setting the dtype of the CPU's autocast to float32. Activation checkpointing restores that
    dtype with the rest of autocast's state, so a forward is recomputed under the casts that it first had.
    """
    with autocast_disabled(), torch.autocast("cpu", torch.float32, enabled=False):
        yield


def casts_are_disabled() -> bool:
    return torch.get_autocast_dtype("cpu") is torch.float32


def _set_autocast(device: str, enabled: bool, dtype: torch.dtype, cached: bool) -> None:
    """Set only the parts of autocast's state that change.

    If the others were set too, Dynamo would put them back to the values that they had inside the user's own autocast.
    """
    if torch.is_autocast_enabled(device) != enabled:
        torch.set_autocast_enabled(device, enabled)
    if torch.get_autocast_dtype(device) != dtype:
        torch.set_autocast_dtype(device, dtype)
    if torch.is_autocast_cache_enabled() != cached:
        torch.set_autocast_cache_enabled(cached)


@dataclass(frozen=True)
class Region:
    dtype: torch.dtype  # autocast's dtype inside the region; float32 turns autocast off
    inputs: torch.dtype | None = None
    outputs: torch.dtype | None = None
    widens: bool = False  # half inputs become float32, and float64 ones stay
    optional: bool = False  # the region is not entered inside `casts_disabled`
    uncached: bool = False  # cast a weight anew at each use

    def install(self, module: nn.Module) -> list[RemovableHandle]:
        """Register the region's hooks around the module's existing hooks, since some of those compute its weight."""
        is_float32 = self.dtype is torch.float32
        enter, leave = (self.enter, self.leave) if is_float32 else (self.enter_eagerly, self.leave_eagerly)
        return [
            module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True),
            module.register_forward_hook(leave, always_call=True),
        ]

    # A half region surrounds a whole model, which may compile into many graphs. No graph may end with autocast's state
    # changed, so such a region is entered and left outside the graphs.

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
        casts = None if self.inputs is None else ArgumentCasts(self.inputs)
        casts = ArgumentCasts(torch.float32, HALF) if self.widens else casts
        _thread.open.append((self.dtype, module, device, enabled, dtype, cached, casts))
        is_half = self.dtype is not torch.float32
        _set_autocast(device, is_half, self.dtype if is_half else dtype, cached and not self.uncached)
        # A float32 region needs no level of nesting, since the autocast around it resets all that the region sets.
        if is_half:
            torch.autocast_increment_nesting()
        return None if casts is None else casts.apply((args, kwargs))

    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        own = [place for place, entry in enumerate(_thread.open) if entry[0] is self.dtype and entry[1] is module]
        if not own:
            return None
        _, _, device, enabled, dtype, cached, casts = _thread.open[own[-1]]
        del _thread.open[own[-1] :]  # this includes any inner regions that Ctrl-C kept from being left
        _set_autocast(device, enabled, dtype, cached)
        if self.dtype is not torch.float32 and torch.autocast_decrement_nesting() == 0:
            drop_casts()
        if casts is not None:
            casts.undo()
        if self.outputs is torch.float32:
            return widened_results(output)
        # This cast may round, so its results go into copies of the model's containers.
        return None if self.outputs is None else cast(output, self.outputs)


def _call_in(
    dtype: torch.dtype, sources: tuple[torch.dtype, ...], module: nn.Module, method: Any, args: Any, kwargs: Any
) -> Any:
    """Call a method of the module, on arguments that are cast from the dtypes in `sources`."""
    if not type(module).__module__.startswith("torch.nn."):
        return with_cast_arguments(method, args, kwargs, dtype, sources)
    # torch's own layers write into no argument, and a graph that looks for such writes is not cached on disk.
    args, kwargs = cast((args, kwargs), dtype, sources)
    return method(*args, **kwargs)


def in_weight_dtype(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps the forward of a layer that needs its inputs in its weight's dtype."""
    weight = getattr(module, "weight", None)
    if not isinstance(weight, Tensor):
        return forward(*args, **kwargs)
    return _call_in(weight.dtype, FLOATS, module, forward, args, kwargs)


def in_scope_of_run(
    dtype: torch.dtype, settings: scope.Settings, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Wraps a forward that DataParallel runs, and gives it the run's dtype and scope.

    DataParallel's threads enter autocast anew, with the default dtype of float16.
    """
    device = device_type_of(module, (args, kwargs))
    if not torch.is_autocast_enabled(device):
        return forward(*args, **kwargs)
    if torch.get_autocast_dtype(device) is dtype and (torch.compiler.is_compiling() or scope.is_inside()):
        return forward(*args, **kwargs)
    with torch.autocast(device, dtype, cache_enabled=False), scope.entered(settings):
        return forward(*args, **kwargs)


def as_it_is(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps the forward of a module that has our hooks, and changes nothing.

    A graph that was compiled earlier would not notice a new hook, but it notices this wrapper and is compiled again.
    """
    return forward(*args, **kwargs)


def with_float32_output(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return widened_results(forward(*args, **kwargs))


def as_thin_layer(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps the forward of a thin layer, to run it in float32. If its weights are 16-bit, only its output is widened.

    Unlike a hook, this wrapper runs inside the hooks in which FSDP2 may gather the weights in 16 bits.
    """
    is_float32 = all([isinstance(p, HalfWeight) or p.dtype is torch.float32 for p in own_parameters(module)])
    if is_float32 and len(args) == 1 and thin_heads.suits(forward, module, args[0]):
        return of_thin_layer(thin_heads.in_pieces(module, args[0]))
    if is_float32 and len(args) == 1 and saved_casts.is_worth_it(args[0]):
        return of_thin_layer(saved_casts.call_on_copy(functools.partial(in_float32, module, forward), *args, **kwargs))
    return of_thin_layer((in_float32 if is_float32 else with_float32_output)(module, forward, *args, **kwargs))


def in_float32(module: nn.Module, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps a method of the module, to run it on float32 inputs with autocast off."""
    with torch.autocast(device_type_of(module, (args, kwargs)), enabled=False):
        return _call_in(torch.float32, HALF, module, method, args, kwargs)


def drop_stale_casts(module: nn.Module, args: Any) -> None:
    """A pre-hook that clears autocast's cache after a weight was written in place, since its cast is then stale."""
    if torch.compiler.is_compiling():
        return
    now = sum([version(p) for p in own_parameters(module)])
    if cached_casts.versions.setdefault(id(module), now) != now:
        drop_casts()
        cached_casts.versions[id(module)] = now
