"""What `enable` does for transformers' Trainer or an Accelerator.

Each is attached at its first use, and not when it is built. By then the constructor of a subclass has finished, and the
program may have called `attach` itself.
"""

import functools
from collections.abc import Callable
from typing import Any

from precision_plugin import huggingface
from precision_plugin._enable.settings import Enabled, leave_alone
from precision_plugin._shims import methods

_PRECISIONS = {"no": "32-true", "fp16": "16-mixed", "bf16": "bf16-mixed"}


class _Waiting:
    """Attaches one Trainer or Accelerator when one of these methods is first called, or when it is pickled."""

    def __init__(self, enabled: Enabled, host: str, target: Any, names: str) -> None:
        self._enabled, self._host, self._is_done = enabled, host, False
        for name in (*names.split(), "__reduce_ex__"):
            methods.wrap_for_good(target, name, functools.partial(self._use, name))

    def _use(self, name: str, target: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_done:
            return method(*args, **kwargs)
        accelerator = getattr(target, "accelerator", target)
        if huggingface._is_attached(accelerator):
            leave_alone(self._host, "The program has called attach itself, whose arguments stand.")
        else:
            self._attach(target, accelerator)
            method = getattr(target, name)  # attaching has wrapped it
        self._is_done = True
        return method(*args, **kwargs)

    def _attach(self, target: Any, accelerator: Any) -> None:
        try:
            huggingface._check_host(target, accelerator)
            if (programs := _PRECISIONS.get(accelerator.mixed_precision)) is None:
                raise ValueError(f"It asks for {accelerator.mixed_precision}. Drop that to use our precision.")
        except ValueError as reason:
            methods.unwrap_all(target)
            leave_alone(self._host, reason)
            return
        arguments = self._enabled.plugin_arguments(programs)
        policy = huggingface._policy(accelerator, "no", arguments.pop("precision"), arguments)
        huggingface._attach(target, accelerator, policy)
        self._enabled.tell_of_plugin(self._host, policy.precision, programs)


def build_accelerator(enabled: Enabled, accelerator: Any, build: Callable[[], None]) -> None:
    build()
    _Waiting(enabled, "Accelerator", accelerator, "prepare prepare_model prepare_optimizer autocast")


def build_trainer(enabled: Enabled, trainer: Any, build_its_accelerator: Callable[[], None]) -> None:
    is_new = not hasattr(trainer, "accelerator")  # each trial of a search builds another Accelerator
    build_its_accelerator()
    methods.unwrap_all(trainer.accelerator)  # it is attached together with its Trainer
    if is_new:
        _Waiting(enabled, "Trainer", trainer, "train evaluate predict hyperparameter_search")
