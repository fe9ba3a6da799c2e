"""What a transformers Trainer needs beyond its Accelerator. Each `train`, `evaluate` or `predict` is one run."""

import functools
from typing import Any

from torch import nn

from precision_plugin._core.undo import Undo
from precision_plugin._hosts.huggingface.accelerator import Link, Method
from precision_plugin._shims import methods
from precision_plugin._shims.accelerate import SAVE_SCALER, WRAP_MODEL, tell_of_plain_gradients


def _save_no_scaler(*_: Any, **__: Any) -> None:
    """Write no scaler.pt, since a checkpoint with one resumes only under `fp16=True`.

    The plugin's state is saved in the optimizer's file instead.
    """


class Runs:
    """Wraps the methods of one Trainer. Each wrapper is given the trainer, the original method, and its arguments."""

    def __init__(self, trainer: Any, link: Link) -> None:
        self._link = link
        tell_of_plain_gradients(trainer)
        methods.wrap_for_good(trainer, SAVE_SCALER, _save_no_scaler)
        methods.wrap_for_good(trainer, WRAP_MODEL, self._wrap_model)
        for name in ("train", "evaluate", "predict"):
            methods.wrap_for_good(trainer, name, functools.partial(self._run, name == "train"))
        for name in ("call_model_init", "log", "save_model"):
            methods.wrap_for_good(trainer, name, getattr(self, name))

    def _run(self, trains: bool, trainer: Any, method: Method, *args: Any, **kwargs: Any) -> Any:
        """Call `train`, `evaluate` or `predict` as one run.

        The model is prepared first. A Trainer loads a checkpoint before it calls `Accelerator.prepare`, and would round
        the loaded weights to whatever dtype the model has at that point.
        """
        if self._link.trainer_runs:
            return method(*args, **kwargs)
        with Undo() as undo:
            undo.set(self._link, "trainer_runs", True)
            undo.set(self._link, "trains", trains)
            undo.set(trainer.accelerator, "scaler", self._link.scaler)
            undo.callback(self._link.close)
            # Drop any DDP wrapper afterwards, because it would not notice that the weights' dtypes have changed.
            undo.callback(lambda: setattr(trainer, "model_wrapped", trainer.model))
            if not (trains and trainer.model_init is not None):
                self._link.adopt(self._link.unwrapped(trainer.accelerator, trainer.model))
            return method(*args, **kwargs)

    def call_model_init(self, trainer: Any, build: Method, *args: Any, **kwargs: Any) -> nn.Module:
        model: nn.Module = build(*args, **kwargs)
        if self._link.trainer_runs:
            self._link.adopt(self._link.unwrapped(trainer.accelerator, model))
        return model

    def _wrap_model(self, trainer: Any, wrap: Method, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        outer = wrap(model, *args, **kwargs)
        return outer if outer is model else self._link.follow(trainer.accelerator, outer)

    def log(self, _: Any, log: Method, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and not (engine := self._link.engine).policy.passthrough:
            logs["amp/loss_scale"], logs["amp/skipped_steps"] = engine.scales().get(0), engine.skipped_steps()
        log(logs, *args, **kwargs)

    def save_model(self, trainer: Any, save: Method, *args: Any, **kwargs: Any) -> None:
        engine = self._link.engine

        def state_dict(_: nn.Module, collect: Method, *args: Any, **kwargs: Any) -> Any:
            return engine.weights_to_save(functools.partial(collect, *args, **kwargs))

        with engine.saving(), methods.wrapped(trainer.model, "state_dict", state_dict):
            save(*args, **kwargs)
