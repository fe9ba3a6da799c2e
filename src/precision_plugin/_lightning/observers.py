"""The hooks that a Trainer calls between a backward and its step. Without user code there, one pass does for both."""

from typing import Any

from lightning_utilities.core.overrides import is_overridden

AFTER_BACKWARD = ("on_after_backward",)
CLIPPING = ("configure_gradient_clipping", "clip_gradients")
BEFORE_STEP = ("on_before_optimizer_step", *CLIPPING)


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
