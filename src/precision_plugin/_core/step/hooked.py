"""Handles the steps in which the optimizer's own `step` method runs.

That happens if user code calls `step` directly, if the optimizer has hooks or wrappers of the user's, or if the kernels
have no update rule for it. Our work is then done in torch's step hooks, on the optimizer and on each of its parts. A
part is an optimizer that does updates on this rank, such as the local optimizer of ZeRO.

A part that has an update rule is updated by the kernels, and its own code then finds no parameter groups. Any other
part runs its own code, on float32 weights and unscaled gradients.
"""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._core.autocast_state import autocast_disabled, drop_casts
from precision_plugin._core.grads import with_grads
from precision_plugin._core.step.calls import Closure, Record, StepCall, StepOptions, no_closure
from precision_plugin._core.step.foreign import ForeignStep, Overflow
from precision_plugin._core.step.parts import family, parts_of
from precision_plugin._core.step.update import Updates
from precision_plugin._core.undo import Undo
from precision_plugin._interrupts import interruptible, uninterrupted
from precision_plugin._shims.optimizers import count_step_hooks, keep_innermost, takes_hooks
from precision_plugin._store import packed
from precision_plugin.optim._stepping import Update, parameters


@dataclass
class _Progress:
    """The progress of one call of an optimizer's `step`."""

    call: StepCall
    can_abort: bool  # true if the engine itself has called `step`, and so will catch an Overflow
    # The `step` methods that are running: the optimizer's, its parts', and `super().step()`.
    running: list[tuple[Optimizer, Undo]] = field(default_factory=list)
    around_pre_hooks: Undo = field(default_factory=Undo)  # contexts that surround the user's step pre-hooks
    is_over: bool = False


class HookedSteps:
    def __init__(self, updates: Updates) -> None:
        self._updates, self._gradients = updates, updates.gradients
        # This has an entry for each optimizer or part that has our step hooks.
        self._records: weakref.WeakKeyDictionary[Optimizer, Record] = weakref.WeakKeyDictionary()
        self.progress: _Progress | None = None

    def add(self, optimizer: Optimizer, record: Record) -> None:
        # The optimizer itself if it takes hooks, or else the outermost optimizer that it wraps and that does.
        outermost = [*filter(takes_hooks, family(optimizer))][:1]
        for member in {*outermost, *filter(takes_hooks, parts_of(optimizer))}:
            if member not in self._records:
                self._records[member] = record
                record.members.add(member)
                record.handles += (
                    member.register_step_pre_hook(self._before),
                    member.register_step_post_hook(self._after),
                )
                record.handles.append(member.register_state_dict_pre_hook(lambda _: self.unwind_failed_step()))

    def remove(self, record: Record) -> None:
        for member in record.members:
            self._records.pop(member, None)

    def is_unguarded(self, optimizer: Optimizer) -> bool:
        """Return whether an optimizer that is about to step is neither guarded nor part of a step in progress.

        If the optimizer has our hooks, they are also reordered to run between the user's pre-hooks and post-hooks.
        """
        if optimizer in self._records:
            keep_innermost(optimizer, self._before, self._after)
        return self.progress is None and not any([member in self._records for member in family(optimizer)])

    def unwind_failed_step(self) -> None:
        """Undo our temporary changes after a direct call of `step` has raised. torch calls no hook in that case."""
        if self.progress is not None and not self.progress.can_abort:
            self._unwind(self.progress)

    @uninterrupted
    def step(self, call: StepCall, closure: Closure | None) -> Any:
        """Call the optimizer's `step` for a host, and return its result."""
        self.unwind_failed_step()
        optimizer, outer = call.optimizer, self.progress
        self.progress = progress = _Progress(call, can_abort=True)
        try:
            if count_step_hooks(optimizer)[0] > takes_hooks(optimizer):  # the user's hooks run before ours
                self._gradients.unscale(call.params)
                progress.around_pre_hooks.enter_context(self._gradients.overflows.kept_through_hooks())
            if not takes_hooks(optimizer):
                closure = self._enter(progress, optimizer, closure)
            value = optimizer.step(**call.options.arguments, **({} if closure is None else {"closure": closure}))
            self._finish(progress)
            return value
        except Overflow:
            self._finish(progress)
            return call.loss
        finally:
            self._unwind(progress)
            self.progress = outer

    @torch.compiler.disable  # the user may have compiled `optimizer.step`
    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self.progress is None:
            self.progress = _Progress(StepCall(optimizer, StepOptions(), self._records[optimizer]), can_abort=False)
        if not self.progress.running and optimizer is not self.progress.call.optimizer:
            return None
        given = args[1] if len(args) > 1 else kwargs.get("closure")
        try:
            closure = self._enter(self.progress, optimizer, given if callable(given) else None)
        except (Exception, KeyboardInterrupt):
            self.unwind_failed_step()
            raise
        if closure is None:
            return None
        return ((optimizer, closure, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": closure})

    @torch.compiler.disable
    @uninterrupted
    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        progress = self.progress
        if progress is None or not progress.running or progress.running[-1][0] is not optimizer:
            return
        if len(progress.running) > 1:
            progress.running.pop()[1].close()
        else:
            self._finish(progress)  # finish now, before the user's post-hooks look at the optimizer

    @uninterrupted
    def _enter(self, progress: _Progress, optimizer: Optimizer, closure: Closure | None) -> Closure | None:
        """Do our work at the start of the optimizer's `step`, or of a part's. Return the closure for that `step`."""
        call, is_repeated = progress.call, any([optimizer is other for other, _ in progress.running])
        progress.running.append((optimizer, undo := Undo()))
        if is_repeated or not (optimizer is call.optimizer or optimizer in call.rules):
            return closure
        if optimizer is call.optimizer:
            progress.around_pre_hooks.close()
            if closure not in (None, no_closure) and not call.is_predictable:
                return self._leave_closure_to_optimizer(progress, undo, closure)
            self._evaluate(progress, closure)
            closure = closure and (lambda: call.loss)
            call.stats = call.options.own_update(call) if call.options.own_update else None
        rule, params = call.rules.get(optimizer), call.params if optimizer is call.optimizer else parameters(optimizer)
        with packed(params):
            update = self._decide(progress) if call.stats is None else None
            if call.control is not None and rule is not None:
                (update or call.plan(optimizer, self._updates.weights)).run(call.control)
                undo.set(optimizer, "param_groups", [])
        if call.control is None:
            for p in with_grads(params):  # the step is skipped: without gradients, no optimizer updates anything
                undo.set(p, "grad", None)
        elif rule is None and (optimizer in call.rules or not call.is_predictable):
            undo.enter_context(self._own_code(params))
        return closure

    def _decide(self, progress: _Progress) -> Update | None:
        update = self._updates.decide(progress.call)
        if progress.call.control is None and progress.can_abort:
            raise Overflow
        return update

    def _evaluate(self, progress: _Progress, closure: Closure | None) -> None:
        """Run the closure and the host's hooks. Any backward or step that they start is no part of this step."""
        call, self.progress = progress.call, None
        try:
            with torch.enable_grad():
                call.loss = None if closure is None else interruptible(closure)
                call.clip = interruptible(call.options.before_update)
            call.params = parameters(call.optimizer)  # the closure may have added a parameter group
        finally:
            self.progress = progress

    def _leave_closure_to_optimizer(self, progress: _Progress, undo: Undo, closure: Closure | None) -> Closure:
        call = progress.call

        def evaluate() -> tuple[Any, bool]:
            self._evaluate(progress, closure)
            with packed(call.params):
                self._decide(progress)
            return call.loss, call.control is not None

        def close() -> None:
            step.close(not call.stats.found_inf if progress.is_over and call.stats else None)
            if progress.can_abort:
                call.record.steps_to_watch = step.steps_to_watch

        self._gradients.reclaim(call.params)
        if self._gradients.carried != 1.0:
            self._gradients.unscale([])  # the optimizer may look at what has accumulated
        with packed(call.params):
            self._updates.weights.settle_masters(call.params)
        steps_to_watch = call.record.steps_to_watch if progress.can_abort else math.inf
        step = ForeignStep(call.optimizer, steps_to_watch, evaluate, lambda: self._own_code(call.params))
        undo.callback(close)
        return step.closure

    @contextmanager
    def _own_code(self, params: list[Tensor]) -> Iterator[None]:
        with autocast_disabled(), self._updates.weights.shown_in_float32(params):
            yield

    def _finish(self, progress: _Progress) -> None:
        if not progress.is_over:
            # The optimizer may never have called its closure, in which case nothing has been measured yet.
            stats = progress.call.stats or self._updates.measure(progress.call)
            progress.is_over = True
            self._unwind(progress)
            self._updates.conclude(progress.call, stats)

    def _unwind(self, progress: _Progress) -> None:
        self.progress = None
        with Undo() as all_of_them:
            all_of_them.callback(drop_casts)
            while progress.running:
                all_of_them.enter_context(progress.running.pop(0)[1])
