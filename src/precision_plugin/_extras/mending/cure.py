"""Repeats a call that has overflowed with various modules in float32, to find the fewest and smallest that cure it."""

import math
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from precision_plugin._autocast.regions import in_float32
from precision_plugin._extras.comparison import output_error, sample
from precision_plugin._extras.mending.faults import NAN, faults_in, nodes_between, saved_faults
from precision_plugin._extras.mending.snapshot import Snapshot
from precision_plugin._extras.search import EXACT, Search, outermost
from precision_plugin._shims import methods
from precision_plugin._shims.autograd import outside_checkpoint

# An overflow can vanish in a later operation and leave a result that is finite but wrong. So a cure must also bring the
# result this close to float32's, which is far more than rounding costs.
_TOLERANCE = 0.25
_PASSES = 200
Largest = Callable[[list[float]], list[float]]  # the maximum over the ranks that repeat the call together


class Call(NamedTuple):
    module: nn.Module
    forward: Callable[..., Any]
    args: Any
    kwargs: Any

    def run(self, kept: Collection[nn.Module]) -> Any:
        """Run the call. Its module's forward has begun already, so no wrapper can put that one into float32."""
        if self.module in kept:
            return in_float32(self.module, self.forward, *self.args, **self.kwargs)
        return self.forward(*self.args, **self.kwargs)


class Cure(NamedTuple):
    modules: list[nn.Module]  # empty if float32 does not help
    harmless: set[str]  # the infinities that float32 gives too


class _Trials:
    retries = count = 0

    def __init__(self, call: Call, before: Snapshot, named: dict[str, nn.Module], largest: Largest) -> None:
        self._call, self._before, self._named, self._largest = call, before, named, largest
        self._is_random = before.has_drawn()  # the same seed may give other numbers in another dtype
        self.called = {call.module}
        self.unavoidable, self._expected = self._pass(named)

    def _in_float32(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.called.add(module)
        return in_float32(module, forward, *args, **kwargs)

    def _pass(self, names: Collection[str]) -> tuple[set[str], Tensor]:
        """Run the call with these modules in float32, and return its faults and a sample of its result."""
        call, kept = self._call, {self._named[name] for name in names}
        self.count += 1
        self._before.restore()
        with ExitStack() as stack:
            for module in kept - {call.module}:
                stack.enter_context(methods.wrapped(module, "forward", self._in_float32))
            try:
                result = call.run(kept)
            except (RuntimeError, TypeError, ValueError, AssertionError):  # a kernel may take only 16 bits
                return {NAN}, torch.zeros(0)
        return faults_in(result) | saved_faults(nodes_between((call.args, call.kwargs), result)), sample(result)

    def run(self, kept: Collection[str]) -> tuple[list[float], None]:
        faults, values = self._pass(kept)
        error = 0.0 if self._is_random else output_error(values, self._expected.float())
        error = math.inf if faults - self.unavoidable else error
        return self._largest([0.0 if NAN in self.unavoidable else error]), None


def find_cure(call: Call, before: Snapshot, faults: set[str], known: Collection[nn.Module], largest: Largest) -> Cure:
    """Search among the `known` modules for those that rid the call of its faults. The caller must restore its state."""
    named = {
        name: module
        for name, module in call.module.named_modules(prefix="model")
        if module in known and type(module) not in EXACT and not isinstance(module, torch.jit.ScriptModule)
    }
    with torch.compiler.set_stance("force_eager"), outside_checkpoint():
        trials = _Trials(call, before, named, largest)
        helps = NAN not in trials.unavoidable and bool(faults - trials.unavoidable)
        harmless = set() if NAN in trials.unavoidable else trials.unavoidable
        helps_any, *called = largest([float(helps), *(float(module in trials.called) for module in named.values())])
        if not helps_any:
            return Cure([], harmless)
        names = [name for name, is_called in zip(named, called, strict=True) if is_called]
        search = Search(trials, names, set(), _TOLERANCE, _PASSES)
    return Cure([named[name] for name in outermost(search.kept) if search.error <= _TOLERANCE], harmless)
