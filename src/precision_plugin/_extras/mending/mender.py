"""Checks the calls of a model in evaluation and after skipped steps, and mends those that have overflowed."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from precision_plugin._autocast.promotions import Promotions
from precision_plugin._compat import scope
from precision_plugin._core.batch import Batch
from precision_plugin._core.history import History
from precision_plugin._core.ranks import Ranks
from precision_plugin._extras.mending.cure import Call, find_cure
from precision_plugin._extras.mending.faults import LOW, NAN, faults_in, nodes_between, saved_faults
from precision_plugin._extras.mending.snapshot import Snapshot
from precision_plugin._extras.mending.watch import Watch
from precision_plugin._hardware import is_capturing
from precision_plugin._shims import autograd, repeats
from precision_plugin._shims.fsdp import is_fully_sharded
from precision_plugin._shims.tensors import is_sharded, versions_kept

_REASON = "its float16 forward has overflowed"


class Check(NamedTuple):
    call: Call
    before: Snapshot
    collectives: repeats.Collectives  # how many collective calls there had been before the call
    evaluates: bool


class Mender:
    def __init__(self, promotions: Promotions, history: History, ranks: Ranks, in_plain_loop: bool) -> None:
        self._promotions, self._history, self._ranks, self._in_plain_loop = promotions, history, ranks, in_plain_loop
        self.calls = 0  # this does not count the calls that are part of a compiled graph
        self.start_afresh()

    def start_afresh(self) -> None:
        self._watch = Watch(self._history, self._ranks)
        self._is_watching = self.is_eager = False
        self._found: list[str] = []  # the modules that this rank has found, until all ranks are told of them
        self._will_recompute = False  # an activation checkpoint of this batch may have yet to repeat its forward
        self._harmless: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()

    def call_model(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a call of a module by the user's step. Dynamo may compile `forward`, but none of the code around it."""
        self.calls += 1
        if scope.thread.in_training_step and not self._is_watching:
            return forward(*args, **kwargs)
        if (check := self.begin(module, forward, args, kwargs)) is None:
            return forward(*args, **kwargs)
        # The list holds the only reference to the result, so that its graph can be freed before the call is repeated.
        result = [forward(*args, **kwargs)]
        self.review(check, result)
        return result[0]

    @torch.compiler.disable
    def begin(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Check | None:
        """Prepare to check a call that is about to run, or return None if it needs no check."""
        evaluates = not scope.thread.in_training_step
        if self._in_plain_loop:  # a call without gradients may be a teacher's, or that of a reentrant checkpoint
            evaluates = not (torch.is_grad_enabled() or module.training) and autograd.repeatable_region() is None
            evaluates = evaluates and not any([root.training for root in self._promotions.roots])
        if not (evaluates or self._is_watching):
            return None
        is_traced = torch.jit.is_tracing() or torch.compiler.is_compiling() or autograd.in_transform()
        if is_traced or is_capturing():
            return None
        before = Snapshot(module, (args, kwargs))
        return Check(Call(module, forward, args, kwargs), before, repeats.collectives_so_far(), evaluates)

    @torch.compiler.disable
    def review(self, check: Check, result: list[Any]) -> None:
        """Check a call that has ended. If it has overflowed, look for a cure, and put the new result in its place."""
        call, before, collectives, evaluates = check
        # If the forward has talked to other ranks, then no rank can repeat it alone.
        now = repeats.collectives_so_far()
        has_talked = now.of_all != collectives.of_all or (self._ranks.sharded and _has_shards(call.module))
        largest = functools.partial(self._largest, has_talked and self._ranks.size > 1)
        # A checkpoint refuses to recompute in other dtypes than it first saw, so a cure must then wait for the step.
        in_checkpoint = autograd.repeatable_region() is not None
        self._will_recompute |= in_checkpoint and not evaluates
        must_wait = in_checkpoint and torch.is_grad_enabled() if evaluates else self._will_recompute
        faults = self._faults(check, result)
        obstacle = before.obstacle() if faults or has_talked else None
        if has_talked and self._ranks.size == 1 and dist.get_world_size() > 1:
            obstacle = "it talks to ranks that the plugin does not know"
        if now.of_some != collectives.of_some and not has_talked:  # the ranks outside that group may be anywhere
            obstacle = "it talks to only some of the ranks"
        has_faults, has_nan, is_stuck = largest([float(bool(faults)), float(NAN in faults), float(bool(obstacle))])
        if has_nan and is_stuck and evaluates:
            raise _cannot_repeat(call.module, obstacle or "it changes its arguments on another rank")
        if is_stuck or not has_faults:
            return
        wanted = Snapshot(call.module, (call.args, call.kwargs)) if must_wait else before
        if not must_wait:
            result.clear()
        with versions_kept(wanted.tensors):
            try:
                cure = find_cure(call, before, faults, self._promotions.candidates(), largest)
            finally:
                wanted.restore()
        self._harmless.setdefault(call.module, set()).update(cure.harmless)
        names, is_agreed = self._promotions.names_of(cure.modules), has_talked or self._ranks.size == 1
        self._found += [] if evaluates and is_agreed and not must_wait else names
        if not must_wait:
            tell = self._ranks.is_first if is_agreed else evaluates and self._in_plain_loop
            self._promotions.add(names, _REASON, tell, is_listed=is_agreed)
            with torch.compiler.set_stance("force_eager"):
                result.append(call.run(cure.modules))

    def _faults(self, check: Check, result: Any) -> set[str]:
        """Return what is wrong with the call's result. That is nothing if its inputs were bad already."""
        inputs = check.call.args, check.call.kwargs
        nodes = [] if check.evaluates else nodes_between(inputs, result)
        self._will_recompute = self._will_recompute or any(map(repeats.is_recomputed, nodes))
        faults = faults_in(result) | (saved_faults(nodes) if self._watch.is_deep else set())
        # With no skipped step to suggest otherwise, -inf is taken for a mask.
        faults -= self._harmless.get(check.call.module, set()) | ({LOW} if check.evaluates else set())
        return set() if faults and faults_in(inputs) - {LOW} else faults

    def _largest(self, is_joint: bool, values: list[float]) -> list[float]:
        return self._ranks.largest(torch.tensor(values, device="cpu")).tolist() if is_joint else values

    def share(self) -> bool:
        """Put what any rank has found into float32, and return whether there was any. All ranks must call this."""
        found, self._found = self._ranks.union(self._found), []
        self._promotions.add(found, _REASON, tell=self._ranks.is_first)
        return bool(found)

    def end_batch(self, batch: Batch) -> None:
        if is_capturing():
            return
        was_watching = self._is_watching and bool(batch.steps)
        self._watch.note(batch)
        if was_watching and self.share():
            self._watch.note_cure()
        self._is_watching, self._will_recompute = self._watch.is_on, self._will_recompute and not batch.steps
        self.is_eager = self._watch.is_eager


autograd.never_compile_alone(Mender.call_model)


def _has_shards(module: nn.Module) -> bool:
    return any(map(is_fully_sharded, module.modules())) or any(map(is_sharded, module.parameters()))


def _cannot_repeat(module: nn.Module, obstacle: str) -> FloatingPointError:
    return FloatingPointError(
        f"{type(module).__name__} gave NaN from finite inputs in float16, and the call cannot be repeated in float32, "
        f"since {obstacle}. Call the model once on these inputs without a cache, so that the plugin can find the "
        'module that overflows. Or name that module in keep_float32, or use "bf16-mixed". To get the NaN, pass '
        "auto_float32=False."
    )
