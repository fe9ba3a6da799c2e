"""The step of an optimizer: run the closure, measure the gradients, decide, and update all parameters or none."""

import weakref
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from precision_plugin._core.autocast_state import drop_casts
from precision_plugin._core.step import set_up
from precision_plugin._core.step.calls import Closure, Record, StepCall, StepOptions
from precision_plugin._core.step.hooked import HookedSteps
from precision_plugin._core.step.parts import parts_of
from precision_plugin._core.step.update import Updates
from precision_plugin._interrupts import uninterrupted
from precision_plugin._policy import Policy
from precision_plugin._shims.optimizers import HAS_STEPPED, has_plain_step
from precision_plugin._store import packed, stored_dtype
from precision_plugin.optim._stepping import parameters


class Steps:
    def __init__(self, policy: Policy, updates: Updates) -> None:
        self._policy, self._updates, self.hooked = policy, updates, HookedSteps(updates)
        # The optimizers that the host knows.
        self.managed: weakref.WeakKeyDictionary[Optimizer, Record] = weakref.WeakKeyDictionary()
        self._unmanaged: weakref.WeakKeyDictionary[Optimizer, Record] = weakref.WeakKeyDictionary()

    def step(self, optimizer: Optimizer, closure: Closure | None, options: StepOptions) -> Any:
        """Step the optimizer, and return what `optimizer.step` would return.

        That method itself is called only if the kernels cannot stand in for everything that it does.
        """
        call = StepCall(optimizer, options, self.managed.get(optimizer) or self.watch(optimizer))
        if not (call.record.rule and call.only_kernels_see_grads and has_plain_step(optimizer)) or options.arguments:
            return self.hooked.step(call, closure)
        with torch.enable_grad():
            call.loss = None if closure is None else closure()
            call.clip = options.before_update()
        call.params = parameters(optimizer)  # the closure may have added a parameter group
        self._update(call)
        return call.loss

    @uninterrupted
    def _update(self, call: StepCall) -> None:
        updates, own_update = self._updates, call.options.own_update
        if own_update is None or (stats := own_update(call)) is None:
            with packed(call.params) if updates.weights.may_be_packed else nullcontext():
                update = updates.decide(call)
                if call.control is not None:
                    (update or call.plan(call.optimizer, updates.weights)).run(call.control)
            stats = call.stats
        assert stats is not None
        drop_casts()
        vars(call.optimizer)[HAS_STEPPED] = True
        updates.conclude(call, stats)

    def watch(self, optimizer: Optimizer) -> Record:
        """From now on, guard the optimizer's own `step` and keep its state in float32."""
        if optimizer not in self.managed:
            set_up.check(optimizer, self._policy, lambda p: stored_dtype(p) is torch.bfloat16)
            if self._updates.spikes is not None:
                self._updates.spikes.watch(optimizer)
            if optimizer in self._unmanaged:
                self._let_go(optimizer, self._unmanaged.pop(optimizer))
            self.managed[optimizer] = self._prepare(optimizer, Record(optimizer, self._policy, is_unmanaged=False))
        return self.managed[optimizer]

    def watch_unmanaged(self, optimizer: Optimizer) -> None:
        policy = replace(self._policy, fuse_optimizers=False, state_bits=32)
        self._unmanaged[optimizer] = self._prepare(optimizer, Record(optimizer, policy, is_unmanaged=True))

    def _prepare(self, optimizer: Optimizer, record: Record) -> Record:
        record.handles += set_up.prepare(optimizer, record.policy)
        self.hooked.add(optimizer, record)
        for part in parts_of(optimizer) if self._updates.weights.stochastic else ():
            record.handles.append(part.register_load_state_dict_post_hook(self._resume))
            self._resume(part)
        return record

    def _resume(self, part: Optimizer) -> None:
        self._updates.weights.resume([p for p in parameters(part) if part.state.get(p)])

    def release(self) -> None:
        self.hooked.unwind_failed_step()
        for records in (self.managed, self._unmanaged):
            while records:
                self._let_go(*records.popitem())

    def _let_go(self, optimizer: Optimizer, record: Record) -> None:
        self.hooked.remove(record)
        for handle in record.handles:
            handle.remove()
        set_up.give_back(optimizer)
