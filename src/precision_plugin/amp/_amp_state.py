"""The part of apex's `amp._amp_state` that programs read: `loss_scalers[i].loss_scale()`."""

from typing import Any

from precision_plugin.amp._state import State, latest_engine


class _LossScaler:
    def __init__(self, loss_id: int) -> None:
        self._loss_id = loss_id

    def loss_scale(self) -> float:
        return latest_engine().scales().get(self._loss_id)

    _loss_scale = property(loss_scale)


def __getattr__(name: str) -> Any:
    if name != "loss_scalers" or State.latest is None:
        raise AttributeError(f"amp._amp_state has no {name}. It has loss_scalers, once amp.initialize has been called.")
    return [_LossScaler(loss_id) for loss_id in range(State.num_losses)]
