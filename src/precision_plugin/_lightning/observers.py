"""Where a Trainer lets user code look at gradients. If it looks nowhere, they are never unscaled in memory."""

from typing import Any

from lightning_utilities.core.overrides import is_overridden

AFTER_BACKWARD = ("on_after_backward",)
CLIPPING = ("configure_gradient_clipping", "clip_gradients")
BEFORE_STEP = ("on_before_optimizer_step", *CLIPPING)
AFTER_STEP = ("optimizer_step", "on_train_batch_end", "on_before_zero_grad", "optimizer_zero_grad")


def _is_lightnings(lightning: Any, callback: type, hooks: tuple[str, ...]) -> bool:
    """Lightning's own callbacks read no gradients, unless they are made of the user's functions."""
    methods = (getattr(callback, hook) for hook in hooks if hasattr(callback, hook))
    own = all(method.__module__.startswith(lightning.__name__) for method in methods)
    return own and not issubclass(callback, lightning.callbacks.LambdaCallback)


def overrides(owner: Any, parent: type, hook: str) -> bool:
    inherited = getattr(parent, hook, None)
    if inherited is None:
        return False
    return hook in vars(owner) or (getattr(type(owner), hook) is not inherited and is_overridden(hook, owner, parent))


def user_defines(lightning: Any, module: Any, hooks: tuple[str, ...]) -> bool:
    """Whether the module, or a callback of its Trainer, has user code in one of these hooks."""
    callbacks = [c for c in module.trainer.callbacks if not _is_lightnings(lightning, type(c), hooks)]
    owners = [(module, lightning.LightningModule), *((callback, lightning.Callback) for callback in callbacks)]
    return any([overrides(owner, parent, hook) for owner, parent in owners for hook in hooks])


def after_batch(lightning: Any, module: Any) -> tuple[str, ...]:
    """The hooks that may see what this batch leaves in `.grad`."""
    trainer, callbacks = module.trainer, lightning.callbacks
    stoppers = (callbacks.Timer, *([callbacks.EarlyStopping] if trainer.val_check_interval != 1.0 else []))
    may_be_last = (
        trainer.is_last_batch
        or trainer.should_stop
        or 0 <= trainer.max_steps <= trainer.global_step + 1
        or any(isinstance(callback, stoppers) for callback in trainer.callbacks)
        or overrides(module, lightning.LightningModule, "on_train_batch_start")  # which ends the epoch with -1
    )
    return ("on_train_batch_end", "on_train_epoch_end") if may_be_last else ("on_train_batch_end",)
