"""The step: judge the gradients, then skip, run the kernels, or let the optimizer do its own work.

Hosts call `Stepper.step`. A bare `optimizer.step()` takes the same path through torch's step hooks.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from precision_plugin import _torch_shim
from precision_plugin._core import optimizers
from precision_plugin._core.foreign_step import Closure, ForeignStep
from precision_plugin._core.gradients import holders
from precision_plugin._core.judge import Clip, Judge, Verdict
from precision_plugin._core.policy import Policy
from precision_plugin._core.regions import drop_casts
from precision_plugin._kernels.interface import Control, Rule
from precision_plugin.optim._base import FusedOptimizer, native_rule
from precision_plugin.optim._float32_state import keep_float32_state, widen_state
from precision_plugin.optim._update import update

_KNOWN = ("torch.optim.", "precision_plugin.")  # the modules whose optimizers hold no surprises


@dataclass(eq=False)
class Record:
    """What is known about one optimizer. It must not keep the optimizer alive."""

    hooks: list[RemovableHandle] = field(default_factory=list)
    streak: int = 0  # skips in a row
    doomed: bool = False  # the next step skips, whatever its gradients
    clip: Clip = field(default_factory=Clip)  # for the next step to fold in
    keep_grads: bool = False  # user code may read `.grad` after the step
    plain: bool = False  # known to call its closure once, before it moves any weight
    calls_once: bool | None = None  # as seen so far


@dataclass
class _Step:
    optimizer: Optimizer
    record: Record
    cleanup: ExitStack = field(default_factory=ExitStack)
    verdict: Verdict | None = None
    closure: Closure | None = None  # to hand to the optimizer
    update: Callable[[], None] | None = None  # the kernels' work, where they stand in for the optimizer
    loss: Any = None
    skipped: bool = False  # known before the optimizer is called
    hooked: bool = False  # user code has step hooks on the optimizer
    bare: bool = False
    depth: int = 0  # a subclass that calls `super().step()` runs the hooks twice


class Stepper:
    def __init__(self, policy: Policy, judge: Judge, on_step: Callable[[Record, Verdict], None]) -> None:
        self.records: weakref.WeakKeyDictionary[Optimizer, Record] = weakref.WeakKeyDictionary()
        self.last: weakref.WeakKeyDictionary[Optimizer, Verdict] = weakref.WeakKeyDictionary()
        self._stand_ins = optimizers.StandIns()
        self.doom_all = False
        self._policy, self._judge, self._on_step = policy, judge, on_step
        self._current: _Step | None = None

    def watch(self, optimizer: Optimizer) -> Record:
        """From now on, guard the optimizer's own `step` and keep its state in float32."""
        if (record := self.records.get(optimizer)) is not None:
            return record
        record = self.records[optimizer] = Record()
        if self._policy.passthrough:
            return record
        members = [member for member in optimizers.family(optimizer) if _torch_shim.takes_hooks(member)]
        for member in members:
            widen_state(member)
            if not isinstance(member, FusedOptimizer):
                record.hooks += keep_float32_state(member)
        host = optimizers.local_optimizer(optimizer)
        known = type(host).__module__.startswith(_KNOWN)
        record.plain = known and not isinstance(host, torch.optim.LBFGS)
        if not _torch_shim.takes_hooks(host):
            for member in members[:1]:
                self.watch(member)
            return record
        before = functools.partial(self._before, weakref.ref(optimizer))
        record.hooks.append(host.register_step_pre_hook(before))
        record.hooks.append(_torch_shim.register_first_post_hook(host, self._after))
        return record

    def forget(self, optimizer: Optimizer) -> None:
        for hook in self.records.pop(optimizer).hooks:
            hook.remove()

    def verdict(self, optimizer: Optimizer) -> Verdict:
        params = optimizers.parameters(optimizer)
        doomed = self.watch(optimizer).doomed or (self.doom_all and bool(holders(params)))
        return self._judge.verdict(params, doomed)

    def step(self, optimizer: Optimizer, closure: Closure | None, closure_first: bool, **kwargs: Any) -> Any:
        """With `closure_first`, the closure runs before the optimizer is called, whichever it is."""
        step = self._begin(optimizer, closure, closure_first)
        result = step.loss
        try:
            if step.skipped:
                _torch_shim.mark_stepped(optimizer)
            elif step.update is not None and not (kwargs or step.hooked) and _unwatched(optimizer):
                step.update()
                _torch_shim.mark_stepped(optimizer)
            elif step.closure is None:
                result = optimizer.step(**kwargs)
            else:
                result = optimizer.step(closure=step.closure, **kwargs)
        finally:
            self._finish(step)
        self._report(step)
        return result

    def abandon(self) -> None:
        """Put things back after a bare `optimizer.step()` that raised, and so never reached its post-hook."""
        if self._current is not None:
            self._finish(self._current)

    def _before(self, owner: "weakref.ref[Optimizer]", host: Optimizer, args: Any, kwargs: Any) -> Any:
        if self._current is not None:
            self._current.depth += host is optimizers.local_optimizer(self._current.optimizer)
            return None
        given = args[1] if len(args) > 1 else kwargs.get("closure")
        step = self._begin(owner() or host, given if callable(given) else None, closure_first=False)
        step.depth, step.bare = 1, True
        if step.skipped:
            step.cleanup.enter_context(optimizers.gradients_hidden(host))
            step.closure = (lambda: step.loss) if callable(given) else None
        if step.closure is None:
            return None
        if len(args) > 1:
            return (host, step.closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": step.closure}

    def _after(self, host: Optimizer, *_: Any) -> None:
        step = self._current
        if step is None or host is not optimizers.local_optimizer(step.optimizer):
            return
        step.depth -= 1
        if step.depth == 0:
            self._finish(step)  # before the user's post-hooks look, and before ZeRO broadcasts
            if step.bare:
                self._report(step)

    def _finish(self, step: _Step) -> None:
        self._current = None
        step.closure = None  # it refers back to the step
        drop_casts()
        step.cleanup.close()

    def _report(self, step: _Step) -> None:
        assert step.verdict is not None
        record = step.record
        record.clip, record.doomed, self.last[step.optimizer] = Clip(), False, step.verdict
        if self._judge.ledger.tainted:
            self._judge.ledger.consume_taint(optimizers.parameters(step.optimizer))
        self._on_step(record, step.verdict)

    def _begin(self, optimizer: Optimizer, closure: Closure | None, closure_first: bool) -> _Step:
        record = self.watch(optimizer)
        step = _Step(optimizer, record)
        host = optimizers.local_optimizer(optimizer)
        rule = native_rule(host, self._policy.fuse_optimizers)
        if closure is None or closure_first or record.plain:
            step.loss = _call(closure)
            step.verdict = verdict = self.verdict(optimizer)
            # The kernels skip by themselves, so the host need not wait to hear of it.
            step.hooked = _torch_shim.step_hook_count(host) > 2
            step.skipped = (rule is None or step.hooked) and verdict.skipped
            if step.skipped and record.keep_grads:
                self._judge.make_true(optimizers.parameters(optimizer), verdict, Clip())
        if not step.skipped:
            try:
                self._arrange(step, host, rule, closure)
            except BaseException:
                step.cleanup.close()
                raise
        self._current = step
        return step

    def _arrange(self, step: _Step, host: Optimizer, rule: Rule | None, closure: Closure | None) -> None:
        if self._policy.half_weights and self._policy.master_weights:
            optimizers.give_masters(holders(optimizers.parameters(step.optimizer)))
            if host is not step.optimizer:
                step.cleanup.callback(optimizers.share_masters, step.optimizer)
        if rule is not None and step.verdict is not None:
            step.update = self._native(step, step.verdict, host, rule)
            step.closure = functools.partial(_stand_in, step, host)
        else:
            step.closure = self._foreign(step, host, closure)

    def _native(self, step: _Step, verdict: Verdict, host: Optimizer, rule: Rule) -> Callable[[], None]:
        clip, keep = step.record.clip, step.record.keep_grads
        # Unfold where the kernel cannot leave true gradients behind (float16 ones, ZeRO's other
        # shares), where hooks may read them first, and where LAMB would clip a second time.
        if (
            step.hooked
            or (keep and (self._policy.precision == "16-true" or host is not step.optimizer))
            or (rule is Rule.LAMB and (keep or clip.max_value))
        ):
            self._judge.make_true(optimizers.parameters(step.optimizer), verdict, clip)
            control = Control(None if rule is Rule.LAMB and not verdict.skipped else verdict.measured)
        else:
            control = Control(verdict.measured, verdict.unscale, *clip, write_grads=keep)
            if keep:
                self._judge.unscale_all_but(optimizers.parameters(step.optimizer))
        return functools.partial(update, host, rule, control)

    def _foreign(self, step: _Step, host: Optimizer, closure: Closure | None) -> Closure | None:
        record = step.record

        def accept() -> bool:
            assert step.verdict is not None
            self._judge.make_true(optimizers.parameters(step.optimizer), step.verdict, record.clip)
            return not step.verdict.skipped

        def evaluate() -> tuple[Any, bool]:
            self._current = None  # the closure's own backward and steps are not part of this one
            try:
                loss = _call(closure)
            finally:
                self._current = step
            step.verdict = self.verdict(step.optimizer)
            return loss, accept()

        def conclude() -> None:
            record.calls_once = foreign.calls <= 1 and record.calls_once is not False
            step.verdict = step.verdict or self.verdict(step.optimizer)
            if step.verdict.skipped:
                foreign.undo()

        evaluated = step.verdict is not None and accept()
        risky = closure is not None and not record.plain and not (evaluated and record.calls_once)
        foreign = ForeignStep(host, self._stand_ins, evaluate, [step.loss] if evaluated else [], risky)
        step.cleanup.callback(conclude)
        step.cleanup.enter_context(foreign)
        return None if closure is None else foreign.closure


def _call(closure: Closure | None) -> Any:
    if closure is None:
        return None
    return closure() if torch.is_grad_enabled() else torch.enable_grad()(closure)()


def _stand_in(step: _Step, host: Optimizer) -> Any:
    """The update runs as the optimizer's closure, so that whoever watches sees a normal step."""
    assert step.update is not None
    step.update()
    step.cleanup.enter_context(optimizers.groups_hidden(host))
    return step.loss


def _unwatched(optimizer: Optimizer) -> bool:
    """Whether no profiler or wrapper would miss the call of `step`, which costs more than a small update."""
    link: Any = optimizer.step
    while link is not None:
        if not getattr(link, "__globals__", {}).get("__name__", "").startswith(_KNOWN):
            return False
        link = getattr(link, "__wrapped__", None)
    return not _torch_shim.profiling()
