"""What a training loop calls after `initialize`."""

import inspect
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._core import checkpoint
from precision_plugin._core.scales import LossId, ScaleState
from precision_plugin._half_weights.weights import exposed_master
from precision_plugin._shims.autograd import never_compile
from precision_plugin._trees import HALF
from precision_plugin.amp._state import State, engine_of, latest_engine, listed
from precision_plugin.optim._stepping import parameters


@torch.compiler.disable
@contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: LossId = 0,
    model: Any = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Yield the float32 loss times its scale. On exit, the gradients are unscaled and the scale is updated.

    After an overflow, the next `step()` of each of `optimizers` does nothing. `delay_unscale` and
    `delay_overflow_check` postpone only the update of the scale.
    """
    named = listed(optimizers)
    engine = engine_of(named)
    for optimizer in named:
        engine.add_optimizer(optimizer)
        State.by_owner.setdefault(optimizer, engine)
    with engine.backward(loss, loss_id, guarded=named) as scaled:
        yield scaled
    if not delay_unscale and not delay_overflow_check:
        engine.end_batch()


never_compile(inspect.unwrap(scale_loss))  # its generator runs after the call itself has returned


def master_params(optimizer: Optimizer) -> Iterator[Tensor]:
    """Yield the float32 values that the optimizer updates, with the gradients that it will use."""
    engine = engine_of([optimizer])
    for p in parameters(optimizer):
        yield exposed_master(p) if engine.policy.master_weights and p.dtype in HALF else p


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the loss scales in apex's layout.

    The state of `skip_spikes`, `stochastic_rounding` and `auto_float32` is added to the first scale's entry.
    """
    scales = latest_engine().scales()
    destination = OrderedDict() if destination is None else destination
    ids = list(dict.fromkeys([*range(State.num_losses), *scales.states]))
    for index, loss_id in enumerate(ids):
        state = scales.states.get(loss_id, ScaleState(scales.get(loss_id), has_held=True))
        destination[f"loss_scaler{index}"] = checkpoint.as_apex(index, loss_id, state)
    destination["loss_scaler0"] |= {k: v for k, v in latest_engine().state_dict().items() if k in checkpoint.OPTIONAL}
    return destination


def load_state_dict(state_dict: dict[str, Any]) -> None:
    """Load a state that `amp.state_dict` returned, in this package or in apex."""
    latest_engine().load_state_dict(state_dict, "amp")
