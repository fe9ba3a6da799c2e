"""The step: measure the gradients, then skip, run the kernels, or let the optimizer do its own work.

Front ends call `Stepper.step`. A bare `optimizer.step()` takes the same path through torch's step hooks.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from precision_plugin import _torch_shim
from precision_plugin._core.grad_stats import Clip, Flag, GradStats
from precision_plugin._core.grads import Grads, with_grads
from precision_plugin._core.model.half_weights import give_masters
from precision_plugin._core.model.regions import drop_casts
from precision_plugin._core.policy import Policy
from precision_plugin._core.step import optimizers, storage
from precision_plugin._core.step.combined import CombinedStep
from precision_plugin._core.step.foreign import ForeignStep, Habits, Overflow
from precision_plugin._core.step.native import NativeStep
from precision_plugin._core.step.options import Closure, StepOptions, StepResult
from precision_plugin._core.step.spikes import Spikes
from precision_plugin._core.step.undo import Undo
from precision_plugin.optim import Combined
from precision_plugin.optim._base import FusedOptimizer, native_rule
from precision_plugin.optim._float32_state import keep_float32_state, widen_state
from precision_plugin.optim._step_counts import give_counts_back, save_counts_on_host
from precision_plugin.optim._update import torch_rule


class Owner(Protocol):
    """What a step needs of the engine."""

    def unscale(self) -> None: ...
    def _force_skip(self, optimizer: Optimizer) -> Flag: ...
    def _after_step(self, optimizer: Optimizer, stats: GradStats) -> None: ...


@dataclass
class _Record:
    """What is kept for one optimizer. It must not keep the optimizer alive."""

    hooks: list[RemovableHandle] = field(default_factory=list)
    pre_hook: int | None = None  # the key of ours
    habits: Habits = field(default_factory=Habits)


@dataclass
class _Step:
    optimizer: Optimizer
    options: StepOptions
    bare: bool = False
    undo: Undo = field(default_factory=Undo)
    stats: GradStats | None = None
    closure: Closure | None = None  # to hand to the optimizer
    native: NativeStep | CombinedStep | None = None
    loss: Any = None
    skipped: bool = False  # known before the optimizer is called
    completed: bool = False
    depth: int = 0  # a subclass that calls `super().step()` runs the hooks twice


class Stepper:
    def __init__(self, policy: Policy, grads: Grads, spikes: Spikes, owner: Owner) -> None:
        self._policy, self._grads, self._spikes, self._owner = policy, grads, spikes, owner
        self._records: weakref.WeakKeyDictionary[Optimizer, _Record] = weakref.WeakKeyDictionary()
        self._current: _Step | None = None

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self._records)

    def watch(self, optimizer: Optimizer) -> None:
        """From now on, guard the optimizer's own `step` and keep its state in float32."""
        if optimizer in self._records:
            return
        storage.check(optimizer, self._policy)
        self._spikes.watch(optimizer)
        record = self._records[optimizer] = _Record(storage.loading_hooks(optimizer, self._policy))
        members = [member for member in optimizers.family(optimizer) if _torch_shim.takes_hooks(member)]
        for member in members:
            widen_state(member)
            if not isinstance(member, FusedOptimizer):
                record.hooks += keep_float32_state(member)
            if torch_rule(member) is not None:
                record.hooks.append(member.register_state_dict_post_hook(save_counts_on_host, prepend=True))
        inner = optimizers.local_optimizer(optimizer)
        if _torch_shim.takes_hooks(inner):
            before = inner.register_step_pre_hook(functools.partial(self._before, weakref.ref(optimizer)))
            record.hooks += before, _torch_shim.register_first_post_hook(inner, self._after)
            record.pre_hook = before.id
        elif members:
            self.watch(members[0])

    def release(self) -> None:
        self.reset()
        for optimizer in self.optimizers:
            for hook in self._records.pop(optimizer).hooks:
                hook.remove()
            for member in optimizers.family(optimizer):
                if isinstance(member, FusedOptimizer) or torch_rule(member) is not None:
                    give_counts_back(member)

    def reset(self) -> None:
        """Put things back after a bare step that raised, and keep our pre-hook behind any that the user has added."""
        if self._current is not None:
            self._finish(self._current)
        for optimizer, record in self._records.items():
            if record.pre_hook in (table := _torch_shim.step_pre_hooks(optimizer)):
                table.move_to_end(record.pre_hook)

    def step(self, optimizer: Optimizer, closure: Closure | None, options: StepOptions) -> StepResult:
        self.watch(optimizer)
        step = _Step(optimizer, options)
        with _torch_shim.as_shown():  # Ctrl-C may skip the end of an `as_stored` in here
            try:
                try:
                    value = self._call(step, closure)
                    self._complete(step)
                finally:
                    self._finish(step)
            finally:
                self._finish(step)  # in case Ctrl-C has ended the first try
            self._report(step)
        return StepResult(value, step.stats)

    def _call(self, step: _Step, closure: Closure | None) -> Any:
        optimizer = step.optimizer
        arguments = {**step.options.arguments, **({} if closure is None else {"closure": closure})}
        arguments = self._run_pre_hooks(step, arguments)
        self._begin(step, arguments.pop("closure", None), must_call=bool(arguments))
        try:
            if step.native is not None and step.native.direct:
                step.native.run()
            elif not step.skipped:
                with storage.around_step(optimizer, self._policy):
                    return optimizer.step(**arguments, **({} if step.closure is None else {"closure": step.closure}))
        except Overflow:
            pass
        _torch_shim.mark_stepped(optimizer)
        return step.loss

    def _run_pre_hooks(self, step: _Step, arguments: dict[str, Any]) -> dict[str, Any]:
        """The user's, before the closure as in float32, and on the model's own true gradients."""
        ours = self._records[step.optimizer].pre_hook
        hooks = {key: hook for key, hook in _torch_shim.step_pre_hooks(step.optimizer).items() if key != ours}
        if not hooks:
            return arguments
        self._owner.unscale()
        measured_next = step.options.hooks_only or "closure" not in arguments
        with self._grads.overflows_kept() if measured_next else nullcontext():
            for hook in hooks.values():
                if (changed := hook(step.optimizer, (step.optimizer,), arguments)) is not None:
                    arguments = {**changed[1], **dict(zip(["closure"], changed[0][1:], strict=False))}
        optimizers.hide_pre_hooks(step.optimizer, list(hooks), step.undo)
        return arguments

    def _before(self, owner: "weakref.ref[Optimizer]", inner: Optimizer, args: Any, kwargs: Any) -> Any:
        if self._current is not None:
            self._current.depth += inner is optimizers.local_optimizer(self._current.optimizer)
            return None
        given = args[1] if len(args) > 1 else kwargs.get("closure")
        step = _Step(owner() or inner, StepOptions(), bare=True, depth=1)
        self._begin(step, given if callable(given) else None, must_call=True)
        if step.skipped:
            optimizers.hide_grads(inner, step.undo)
            step.closure = (lambda: step.loss) if callable(given) else None
        if step.closure is None:
            return None
        if len(args) > 1:
            return (inner, step.closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": step.closure}

    def _after(self, inner: Optimizer, *_: Any) -> None:
        step = self._current
        if step is None or inner is not optimizers.local_optimizer(step.optimizer):
            return
        step.depth -= 1
        if step.depth == 0:
            self._complete(step)
            self._finish(step)  # before the user's post-hooks look, and before ZeRO broadcasts
            if step.bare:
                self._report(step)

    def _complete(self, step: _Step) -> None:
        step.stats = step.stats or self._measure(step)  # for an optimizer that never called its closure
        step.completed = True

    def _finish(self, step: _Step) -> None:
        step.undo.run()
        step.closure = step.native = None  # the one refers back to the step, the other to the gradients
        drop_casts()
        self._current = None

    def _report(self, step: _Step) -> None:
        assert step.stats is not None
        self._owner._after_step(step.optimizer, step.stats)

    def _measure(self, step: _Step, planned: Callable[[], Any] | None = None) -> GradStats:
        params, force_skip = optimizers.parameters(step.optimizer), self._owner._force_skip(step.optimizer)
        stats = self._grads.stats(params, force_skip, step.options.same_grads, planned)
        return self._spikes.checked(step.optimizer, stats, step.options.same_grads)

    def _give_masters(self, optimizer: Optimizer) -> None:
        if self._policy.half_weights and self._policy.master_weights:
            give_masters(with_grads(optimizers.parameters(optimizer)))

    def _begin(self, step: _Step, closure: Closure | None, must_call: bool) -> None:
        """An optimizer that we do not know decides when its closure runs. For the others it runs here."""
        inner = optimizers.local_optimizer(step.optimizer)
        known = optimizers.starts_with_closure(inner)
        rule = native_rule(inner, self._policy.fuse_optimizers)
        if closure is None or step.options.hooks_only or known or rule is not None:
            step.loss = _call(closure)
            self._give_masters(step.optimizer)
            self._measure_first(step, inner, must_call)
        elif self._grads.scale != 1.0:
            self._owner.unscale()  # it may look at what has accumulated
        self._current = step
        if step.native is not None and not step.native.direct:
            step.closure = functools.partial(_stand_in, step, step.native, inner)
        elif step.native is None and not step.skipped:
            self._begin_foreign(step, inner, closure, known)

    def _measure_first(self, step: _Step, inner: Optimizer, must_call: bool) -> None:
        optimizer, options = step.optimizer, step.options
        hooked = _torch_shim.step_hook_count(inner) > 2
        # Calling `step` costs more than a small update, so it is left out if nobody would miss it.
        direct = not (must_call or hooked or optimizers.is_wrapped(optimizer) or _torch_shim.profiling())
        native: NativeStep | CombinedStep | None = None
        if type(optimizer) is Combined:
            native = CombinedStep(optimizer, self._policy, options.clip(), direct, step.undo)
        elif (rule := native_rule(inner, self._policy.fuse_optimizers)) is not None:
            native = NativeStep(optimizer, rule, self._policy, options.clip(), options.keep_grads, hooked, direct)
        step.stats = stats = self._measure(step, native.total if native else None)
        # The kernels skip by themselves, so the host need not wait to hear of it.
        step.skipped = (hooked or not isinstance(native, NativeStep)) and stats.found_inf
        if native is not None and not step.skipped:
            native.accept(stats, self._grads)
            step.native = native
        elif options.keep_grads or not step.skipped:
            self._grads.unscale_and_clip(
                optimizers.parameters(optimizer), stats, Clip() if step.skipped else options.clip()
            )

    def _begin_foreign(self, step: _Step, inner: Optimizer, closure: Closure | None, known: bool) -> None:
        def evaluate() -> tuple[Any, bool]:
            self._current = None  # the closure's own backward and steps are not part of this one
            step.loss = _call(closure)
            self._current = step
            self._give_masters(step.optimizer)
            step.stats = self._measure(step)
            self._grads.unscale_and_clip(optimizers.parameters(step.optimizer), step.stats, step.options.clip())
            return step.loss, not step.stats.found_inf

        habits, known_losses = self._records[step.optimizer].habits, [] if step.stats is None else [step.loss]
        self._give_masters(step.optimizer)
        foreign = ForeignStep(
            inner, habits, None if known or closure is None else evaluate, known_losses, not step.bare
        )
        step.undo.add(lambda: foreign.close(step.stats.found_inf if step.completed and step.stats else None))
        foreign.enter()
        step.closure = None if closure is None else foreign.closure


def _call(closure: Closure | None) -> Any:
    if closure is None:
        return None
    return closure() if torch.is_grad_enabled() else torch.enable_grad()(closure)()


def _stand_in(step: _Step, native: NativeStep | CombinedStep, inner: Optimizer) -> Any:
    """The update runs as the optimizer's closure, so that whoever watches sees a normal step."""
    native.run()
    optimizers.hide_groups(inner, step.undo)
    return step.loss
