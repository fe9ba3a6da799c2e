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
from precision_plugin._core.distributed import share_masters
from precision_plugin._core.grads import holders
from precision_plugin._core.judge import Clip, Judge, Total, Verdict
from precision_plugin._core.model.half_weights import give_masters
from precision_plugin._core.model.regions import drop_casts
from precision_plugin._core.policy import Policy
from precision_plugin._core.step import optimizers
from precision_plugin._core.step.foreign import Closure, ForeignStep
from precision_plugin._core.step.native import NativeStep, unwatched
from precision_plugin._core.step.stand_ins import StandIns
from precision_plugin.optim._base import FusedOptimizer, native_rule
from precision_plugin.optim._float32_state import keep_float32_state, widen_state
from precision_plugin.optim._step_counts import give_counts_back, save_counts_on_host
from precision_plugin.optim._update import torch_rule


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
    native: NativeStep | None = None
    loss: Any = None
    skipped: bool = False  # known before the optimizer is called
    bare: bool = False
    depth: int = 0  # a subclass that calls `super().step()` runs the hooks twice


class Stepper:
    def __init__(self, policy: Policy, judge: Judge, on_step: Callable[[Record, Verdict], None]) -> None:
        self.records: weakref.WeakKeyDictionary[Optimizer, Record] = weakref.WeakKeyDictionary()
        self.last: weakref.WeakKeyDictionary[Optimizer, Verdict] = weakref.WeakKeyDictionary()
        self._stand_ins = StandIns()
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
            if torch_rule(member) is not None:
                record.hooks.append(member.register_state_dict_post_hook(save_counts_on_host, prepend=True))
        host = optimizers.local_optimizer(optimizer)
        known = type(host).__module__.startswith(optimizers.KNOWN_MODULES)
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
        for member in optimizers.family(optimizer):
            if torch_rule(member) is not None:
                give_counts_back(member)

    def verdict(self, optimizer: Optimizer, planned: Total | None = None) -> Verdict:
        params = optimizers.parameters(optimizer)
        doomed = self.watch(optimizer).doomed or (self.doom_all and bool(holders(params)))
        return self._judge.verdict(params, doomed, planned)

    def step(self, optimizer: Optimizer, closure: Closure | None, closure_first: bool, **kwargs: Any) -> Any:
        """With `closure_first`, the closure runs before the optimizer is called, whichever it is."""
        step = self._begin(optimizer, closure, closure_first, must_call=bool(kwargs))
        result = step.loss
        try:
            if step.skipped:
                _torch_shim.mark_stepped(optimizer)
            elif step.native is not None and step.native.direct:
                step.native.run()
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
        step = self._begin(owner() or host, given if callable(given) else None, closure_first=False, must_call=True)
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
        step.closure = step.native = None  # the one refers back to the step, the other to the gradients
        drop_casts()
        step.cleanup.close()

    def _report(self, step: _Step) -> None:
        assert step.verdict is not None
        record = step.record
        record.clip, record.doomed, self.last[step.optimizer] = Clip(), False, step.verdict
        ledger = self._judge.ledger
        if ledger.overflows.certain or (ledger.overflows and record.streak):  # a healthy step does not wait to ask
            ledger.consume_overflows(optimizers.parameters(step.optimizer))
        self._on_step(record, step.verdict)

    def _begin(self, optimizer: Optimizer, closure: Closure | None, closure_first: bool, must_call: bool) -> _Step:
        record = self.watch(optimizer)
        step = _Step(optimizer, record)
        judged_first = closure is None or closure_first or record.plain
        step.loss = _call(closure) if judged_first else None
        masters = self._policy.half_weights and self._policy.master_weights
        if masters:
            give_masters(holders(optimizers.parameters(optimizer)))
        host = optimizers.local_optimizer(optimizer)
        if judged_first:
            self._judge_first(step, host, must_call)
        if not step.skipped:
            if masters and host is not optimizer:  # any rank may be asked for a `state_dict`
                step.cleanup.callback(share_masters, *_torch_shim.zero_layout(optimizer))
            if step.native is None:
                step.closure = self._foreign(step, host, closure)
            elif not step.native.direct:
                step.closure = functools.partial(_stand_in, step, step.native, host)
        self._current = step
        return step

    def _judge_first(self, step: _Step, host: Optimizer, must_call: bool) -> None:
        optimizer, record = step.optimizer, step.record
        hooked = _torch_shim.step_hook_count(host) > 2
        native = None
        if (rule := native_rule(host, self._policy.fuse_optimizers)) is not None:
            direct = not (must_call or hooked) and unwatched(optimizer)
            float16 = self._policy.precision == "16-true"
            native = NativeStep(optimizer, rule, record.clip, record.keep_grads, float16, hooked, direct)
        step.verdict = verdict = self.verdict(optimizer, native.total if native else None)
        # The kernels skip by themselves, so the host need not wait to hear of it.
        step.skipped = (native is None or hooked) and verdict.skipped
        if step.skipped and record.keep_grads:
            self._judge.make_true(optimizers.parameters(optimizer), verdict, Clip())
        if native is not None and not step.skipped:
            native.accept(verdict, self._judge)
            step.native = native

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


def _stand_in(step: _Step, native: NativeStep, host: Optimizer) -> Any:
    """The update runs as the optimizer's closure, so that whoever watches sees a normal step."""
    native.run()
    step.cleanup.enter_context(optimizers.groups_hidden(host))
    return step.loss
