"""Finds user code in the hooks that a Trainer calls between a backward and its step.

If those hooks hold no user code, the gradients need no separate pass to unscale them, because the step does that.
"""

from typing import Any

from lightning_utilities.core.overrides import is_overridden

from precision_plugin._core.step.set_up import not_in_backward

AFTER_BACKWARD = ("on_after_backward",)
CLIPPING = ("configure_gradient_clipping", "clip_gradients")
BEFORE_STEP = ("on_before_optimizer_step", *CLIPPING)


def _is_lightnings(lightning: Any, callback: type, hooks: tuple[str, ...]) -> bool:
    """Whether the callback's hooks are Lightning's own, which read no gradients. A LambdaCallback runs user code."""
    methods = (getattr(callback, hook) for hook in hooks if hasattr(callback, hook))
    own = all(method.__module__.startswith(f"{lightning.__name__}.") for method in methods)
    return own and not issubclass(callback, lightning.callbacks.LambdaCallback)


def overrides(owner: Any, parent: type, hook: str) -> bool:
    inherited = getattr(parent, hook, None)
    if inherited is None:
        return False
    return hook in vars(owner) or (getattr(type(owner), hook) is not inherited and is_overridden(hook, owner, parent))


def user_defines(lightning: Any, module: Any, hooks: tuple[str, ...]) -> str | None:
    """Return the name of the first of these hooks that the module or a callback overrides with user code, or None."""
    for one in (module, *module.trainer.callbacks):
        parent = lightning.LightningModule if one is module else lightning.Callback
        for hook in hooks:
            if overrides(one, parent, hook) and (one is module or not _is_lightnings(lightning, type(one), hooks)):
                return f"{type(one).__name__}.{hook}"
    return None


def check_step_in_backward(lightning: Any, module: Any) -> None:
    trainer = module.trainer
    schedules = any(isinstance(one, lightning.callbacks.GradientAccumulationScheduler) for one in trainer.callbacks)
    if trainer.accumulate_grad_batches > 1 or schedules:
        raise not_in_backward("accumulation needs the gradients that it frees. Step at each batch")
    if not module.automatic_optimization:
        raise not_in_backward("manual optimization tells of its clip and step too late. Use automatic optimization")
    if isinstance(trainer.strategy, lightning.strategies.ParallelStrategy):
        raise not_in_backward("ranks average their gradients only after the backward. Use one device")
    if hook := user_defines(lightning, module, ("backward", *AFTER_BACKWARD, *BEFORE_STEP)):
        raise not_in_backward(f"{hook} may read `.grad`, which is freed by then. Remove it")
