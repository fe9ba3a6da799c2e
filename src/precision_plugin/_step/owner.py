"""The step: measure the gradients, and then update all parts of the optimizer, or none.

The optimizer's own `step` is always called, so that hooks, schedulers and wrappers see an ordinary step. Our work is
done in torch's step hooks, on the optimizer and on each of its parts, and so a bare `optimizer.step()` is guarded too.
A part that has a rule is updated by the kernels, and its own code then finds nothing to do. Any other part runs its
own code, on true weights and gradients.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._forward.fitting import Models
from precision_plugin._forward.regions import autocast_disabled, drop_casts
from precision_plugin._gradients.owner import Gradients, Owed
from precision_plugin._gradients.stats import Clip, GradStats, unless
from precision_plugin._gradients.tensors import rescale, with_grads
from precision_plugin._hardware import is_capturing
from precision_plugin._interrupts import interruptible, uninterrupted
from precision_plugin._kernels.backend import Control
from precision_plugin._kernels.choice import backend_for
from precision_plugin._policy import Policy
from precision_plugin._shims.autograd import in_backward
from precision_plugin._shims.optimizers import keep_innermost, step_hooks, takes_hooks
from precision_plugin._shims.tensors import owns_its_memory
from precision_plugin._step import set_up
from precision_plugin._step.calls import Closure, Record, StepCall, StepOptions, no_closure
from precision_plugin._step.foreign import ForeignStep, Overflow
from precision_plugin._step.in_backward import InBackward
from precision_plugin._step.parts import family, is_predictable, parts_of
from precision_plugin._step.spikes import Spikes
from precision_plugin._undo import Undo
from precision_plugin._weights import store
from precision_plugin._weights.owner import Weights
from precision_plugin._weights.true_weights import shown_in_float32
from precision_plugin.optim._base import native_rule
from precision_plugin.optim._stepping import Update, parameters


class Steps:
    def __init__(
        self,
        policy: Policy,
        weights: Weights,
        gradients: Gradients,
        spikes: Spikes,
        models: Models,
        on_step: Callable[[], None],
    ) -> None:
        self._policy, self._weights, self._gradients, self._spikes = policy, weights, gradients, spikes
        self._in_backward, self._on_step = InBackward(policy, weights, models, spikes), on_step
        self.last: weakref.WeakKeyDictionary[Optimizer, GradStats] = weakref.WeakKeyDictionary()
        self._records: weakref.WeakKeyDictionary[Optimizer, Record] = weakref.WeakKeyDictionary()
        self._hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._call: StepCall | None = None

    @property
    def optimizers(self) -> list[Optimizer]:
        """Those that the host knows."""
        return [optimizer for optimizer, record in self._records.items() if not record.is_stranger]

    def watch(self, optimizer: Optimizer) -> None:
        """From now on, guard the optimizer's own `step` and keep its state in float32."""
        if optimizer in self._records and not self._records[optimizer].is_stranger:
            return
        set_up.check(optimizer, self._policy, lambda p: store.stored_dtype(p) is torch.bfloat16)
        self._spikes.watch(optimizer)
        self._let_go(optimizer)
        self._hook(optimizer, Record([], self._policy))

    def is_new(self, optimizer: Optimizer) -> bool:
        """Whether nothing guards a step that it is about to take."""
        return self._call is None and optimizer not in self._hooked and self._hooked.isdisjoint(family(optimizer))

    def watch_stranger(self, optimizer: Optimizer) -> None:
        self._hook(optimizer, Record([], replace(self._policy, fuse_optimizers=False, state_bits=32), True))

    def _hook(self, optimizer: Optimizer, record: Record) -> None:
        record.hooks += set_up.prepare(optimizer, record.policy)
        self._records[optimizer] = record
        members = [*filter(takes_hooks, family(optimizer))][:1]  # itself, or else what it wraps
        for member in {*members, *filter(takes_hooks, parts_of(optimizer))} - set(self._hooked):
            self._hooked.add(member)
            record.members.add(member)
            record.hooks += member.register_step_pre_hook(self._before), member.register_step_post_hook(self._after)
            record.hooks.append(member.register_state_dict_pre_hook(lambda _: self.reset()))
        for part in parts_of(optimizer) if self._weights.stochastic else ():
            record.hooks.append(part.register_load_state_dict_post_hook(self._resume))
            self._resume(part)
        self.reset()

    def _resume(self, part: Optimizer) -> None:
        self._weights.resume([p for p in parameters(part) if part.state.get(p)])

    def release(self) -> None:
        self.reset()
        for optimizer in list(self._records):
            self._let_go(optimizer)

    def _let_go(self, optimizer: Optimizer) -> None:
        if (record := self._records.pop(optimizer, None)) is not None:
            self._hooked -= record.members
            for hook in record.hooks:
                hook.remove()
            set_up.give_back(optimizer)

    def reset(self) -> None:
        """Put things back after a bare step that raised, and keep our hooks inside any that the user has added."""
        if self._call is not None and not self._call.can_abort:
            self._unwind(self._call)
        for optimizer in self._hooked:
            keep_innermost(optimizer, self._before, self._after)

    def watching_forward(self) -> AbstractContextManager[Any]:
        """Surround a training step."""
        return self._in_backward.watching_forward() if self._policy.step_in_backward else nullcontext()

    def skip_together(self, optimizers: Sequence[Optimizer]) -> None:
        """If one of these would skip its next step, all will."""
        found = {one: self._gradients.measure(parameters(one), self._gradients.must_skip(one)) for one in optimizers}
        spiked = [one for one, stats in found.items() if self._spikes.would_skip(one, stats)]
        if spiked or any([stats.found_inf for stats in found.values()]):
            self._gradients.condemn(one for one in found if one not in spiked)  # each of those notes its own spike

    @uninterrupted
    def step(self, optimizer: Optimizer, closure: Closure | None, options: StepOptions) -> Any:
        """Return what `optimizer.step` returned."""
        self.watch(optimizer)
        self.reset()
        outer, call = self._call, self._begin(optimizer, options, can_abort=True)
        try:
            if len(step_hooks(optimizer)[0]) > takes_hooks(optimizer):  # the user's run first, and see true gradients
                self._gradients.unscale(call.params)
                call.pre_hooks.enter_context(self._gradients.overflows_kept())
            if not takes_hooks(optimizer):
                closure = self._enter(call, optimizer, closure)
            value = optimizer.step(**options.arguments, **({} if closure is None else {"closure": closure}))
            self._finish(call)
            return value
        except Overflow:
            self._finish(call)
            return call.loss
        finally:
            self._unwind(call)
            self._call = outer

    def _begin(self, optimizer: Optimizer, options: StepOptions, can_abort: bool) -> StepCall:
        record = self._records.get(optimizer) or next(r for r in self._records.values() if optimizer in r.members)
        rules = {part: native_rule(part, record.policy.fuse_optimizers) for part in parts_of(optimizer)}
        predictable = rules.get(optimizer) is not None or is_predictable(optimizer)
        call = StepCall(optimizer, parameters(optimizer), options, record, rules, predictable, can_abort)
        if is_capturing():
            set_up.check_capture(self._policy, call.only_kernels_see_grads())
        self._call = call
        return call

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        call = self._call or self._begin(optimizer, StepOptions(), can_abort=False)
        if not call.running and optimizer is not call.optimizer:
            return None
        given = args[1] if len(args) > 1 else kwargs.get("closure")
        try:
            closure = self._enter(call, optimizer, given if callable(given) else None)
        except (Exception, KeyboardInterrupt):
            self.reset()
            raise
        if closure is None:
            return None
        return ((optimizer, closure, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": closure})

    @uninterrupted
    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        call = self._call
        if call is None or not call.running or call.running[-1][0] is not optimizer:
            return
        if len(call.running) > 1:
            call.running.pop()[1].close()
        else:
            self._finish(call)  # before the user's post-hooks look

    @uninterrupted
    def _enter(self, call: StepCall, optimizer: Optimizer, closure: Closure | None) -> Closure | None:
        """At the start of the optimizer's `step`, or of a part's. Return the closure that this is to get."""
        is_repeated = any([optimizer is other for other, _ in call.running])
        call.running.append((optimizer, undo := Undo()))
        if is_repeated or not (optimizer is call.optimizer or optimizer in call.rules):
            return closure
        if optimizer is call.optimizer:
            call.pre_hooks.close()
            if closure not in (None, no_closure) and not call.is_predictable:
                return self._leave_to(call, undo, closure)
            self._evaluate(call, closure)
            closure = closure and (lambda: call.loss)
            if (backward := call.options.put_off()) is not None:
                call.stats = self._in_backward.step(call, backward)
        rule, params = call.rules.get(optimizer), call.params if optimizer is call.optimizer else parameters(optimizer)
        with self._closed(params):
            update = self._decide(call) if call.stats is None else None
            if call.control is not None and rule is not None:
                (update or call.plan(optimizer, rule, self._weights)).run(call.control)
                undo.set(optimizer, "param_groups", [])
        if call.control is None:
            for p in with_grads(params):  # which leaves any optimizer nothing to do
                undo.set(p, "grad", None)
        elif rule is None and (optimizer in call.rules or not call.is_predictable):
            undo.enter_context(self._own_code(params))
        return closure

    def _evaluate(self, call: StepCall, closure: Closure | None) -> None:
        """User code, whose own backwards and steps are no part of this step."""
        self._call = None
        try:
            with torch.enable_grad():
                call.loss = None if closure is None else interruptible(closure)
                call.clip = interruptible(call.options.before_update)
        finally:
            self._call = call

    def _leave_to(self, call: StepCall, undo: Undo, closure: Closure | None) -> Closure:
        def evaluate() -> tuple[Any, bool]:
            self._evaluate(call, closure)
            with self._closed(call.params):
                self._decide(call)
            return call.loss, call.control is not None

        def close() -> None:
            step.close(not call.stats.found_inf if call.is_over and call.stats else None)
            record.steps_to_watch = step.steps_to_watch

        self._gradients.reclaim(call.params)
        if self._gradients.carried != 1.0:
            self._gradients.unscale([])  # it may look at what has accumulated
        with self._closed(call.params):
            self._weights.settle_masters(call.params)
        record = call.record if call.can_abort else replace(call.record, steps_to_watch=math.inf)
        step = ForeignStep(call.optimizer, record.steps_to_watch, evaluate, lambda: self._own_code(call.params))
        undo.callback(close)
        return step.closure

    @contextmanager
    def _own_code(self, params: list[Tensor]) -> Iterator[None]:
        with autocast_disabled(), shown_in_float32(params, self._weights):
            yield

    def _closed(self, params: list[Tensor]) -> AbstractContextManager[None]:
        return store.closed(params) if self._weights.may_be_packed else nullcontext()

    def _measure(self, call: StepCall, planned: Callable[[], Tensor | None] | None = None) -> GradStats:
        same, skip = call.options.same_grads or call.record.is_stranger, self._gradients.must_skip(call.optimizer)
        stats = self._gradients.measure(call.params, skip, same, planned)
        call.stats = stats if call.record.is_stranger else self._spikes.checked(call.optimizer, stats, same)
        return call.stats

    def _decide(self, call: StepCall) -> Update | None:
        """Measure, and say in `control` what the parts are to do. Return the plan, if one serves both passes.

        Where only the kernels see the gradients, they unscale, clip and skip by themselves, and the host need not wait.
        """
        gradients, own_rule = self._gradients, call.rules.get(call.optimizer)
        call.clip, total = gradients.take_clip(call.params) or (call.clip, None)
        gradients.reclaim(call.params)
        to_round = self._weights.settle_masters(call.params)
        only_kernels = call.only_kernels_see_grads()
        can_clip = not call.has_rule_that_clips() or (own_rule and not call.clip.max_value)  # one norm serves both
        fuses = only_kernels and can_clip
        update = call.plan(call.optimizer, own_rule, self._weights) if fuses and own_rule and not to_round else None
        stats = self._measure(call, total.clone if total is not None else update.total if update else None)
        if to_round and not stats.found_inf_flag:
            store.drop_masters(to_round)
        if (stats.on_host or not only_kernels) and stats.found_inf:
            call.control = None
            if call.can_abort:
                raise Overflow
        elif fuses:
            self._leave_to_kernels(call, stats)
        else:
            gradients.unscale_and_clip(call.params, stats, call.clip)
            call.control = Control(found_inf=None if stats.on_host else torch.as_tensor(stats.found_inf_flag))
        return update

    def _leave_to_kernels(self, call: StepCall, stats: GradStats) -> None:
        """They write the true gradients back only where that is free, or where no mark could put it off."""
        gradients, params, clip = self._gradients, call.params, call.clip
        backend = backend_for(stats.measured.device, next(iter(call.rules.values())))
        is_free = backend.unscales_in_place and not self._policy.half_weights  # half gradients it widens first
        pays = is_free or not all(map(owns_its_memory, [p.grad for p in with_grads(params[:1])]))
        writes = pays and self._policy.precision != "16-true" and call.kernels_can_write_grads()  # none fits float16
        call.control = Control(stats.measured, stats.unscale, *clip, write_grads=writes)
        if writes:
            gradients.unscale_all_but(params)
        if writes and stats.unscale != 1.0 and not stats.measured.is_cpu:  # a skip will have written nothing
            call.owed = Owed(params, lambda some: rescale(some, unless(stats.found_inf_flag, 1.0, stats.unscale)))
        elif not writes and clip != Clip():
            call.owed = Owed(params, lambda some: gradients.unscale_and_clip(some, stats, clip))

    def _finish(self, call: StepCall) -> None:
        if call.is_over:
            return
        stats, call.is_over = call.stats or self._measure(call), True  # an optimizer may never call its closure
        self._unwind(call)
        # Loading a sharded checkpoint takes a step with no backward and a rate of zero, which is none of the run's.
        if self._weights.stochastic and (self._weights.backwards or _has_a_rate(call.optimizer)):
            self._weights.steps += 1
        self.last[call.optimizer] = stats
        self._gradients.after_step(call.optimizer, stats, call.record.is_stranger)
        if call.owed or self._gradients.carried != 1.0:
            self._gradients.leave(call.params, call.owed)
        if not (call.record.is_stranger or in_backward()):
            self._on_step()

    def _unwind(self, call: StepCall) -> None:
        self._call = None
        with Undo() as all_of_them:
            all_of_them.callback(drop_casts)
            while call.running:
                all_of_them.enter_context(call.running.pop(0)[1])


def _has_a_rate(optimizer: Optimizer) -> bool:
    return any(isinstance(group["lr"], Tensor) or group["lr"] != 0 for group in optimizer.param_groups)
