"""The part of the interface of `torch.amp.GradScaler` that code written for a GradScaler uses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._core import checkpoint
from precision_plugin._engine import Engine


def _refuse_backward(*_: object, **__: object) -> None:
    raise RuntimeError(
        "scaler.scale(loss).backward() would leave gradients that the plugin takes for unscaled. "
        "Call self.manual_backward(loss), fabric.backward(loss) or accelerator.backward(loss), which scale the loss."
    )


class Scaler:
    """The object that users find as `trainer.scaler` and `accelerator.scaler`."""

    def __init__(self, engine: Callable[[], Engine]) -> None:
        self._engine = engine

    def get_scale(self) -> float:
        return self._engine().scales().get(0)

    def scale(self, outputs: Any) -> Any:
        """Return the loss, or each of several losses, in float32 and multiplied by the scale.

        This is for `torch.autograd.grad`, as in torch's recipes. Calling `backward` on the result raises an error.
        """
        if not isinstance(outputs, Tensor):
            scaled = [self.scale(output) for output in outputs]
            return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled
        if not self.is_enabled():
            return outputs
        loss = outputs.to(torch.promote_types(outputs.dtype, torch.float32)) * self.get_scale()
        loss.backward = _refuse_backward  # type: ignore[method-assign]
        return loss

    def is_enabled(self) -> bool:
        return self._engine().policy.loss_scale is not None

    def unscale_(self, optimizer: Optimizer) -> None:
        """Unscale the gradients. Wherever user code normally runs they are unscaled already, and this does nothing."""
        self._engine().unscale()

    def state_dict(self) -> dict[str, Any]:
        return checkpoint.as_grad_scaler(self._engine().scales())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict != {}:
            self._engine().load_state_dict(state_dict, checkpoint.KEY)
