"""Tells the user when a run's precision has no hardware on its device."""

import logging
import os

import torch
import torch.distributed as dist

from precision_plugin._engine import Engine
from precision_plugin._hardware import fastest_precision, is_emulated

# What a user of amp passes to `initialize` for each precision that "auto" can choose. amp itself has no "auto".
_UNDER_AMP = {
    "bf16-mixed": "half_dtype=torch.bfloat16",
    "16-mixed": "half_dtype=torch.float16",
    "32-true": 'opt_level="O0"',
}


def _is_first_rank() -> bool:
    """A plain loop may set up its model before its process group. Only the launcher's variable tells the rank then."""
    return dist.get_rank() == 0 if dist.is_available() and dist.is_initialized() else os.environ.get("RANK", "0") == "0"


def tell_if_slow(engine: Engine, device: torch.device, under_amp: bool = False) -> None:
    """Write one line to the log if the device only emulates the run's dtype.

    A host calls this before it adds a model. Only the call before the run's first model has an effect.
    """
    policy = engine.policy
    if engine.models or policy.is_auto or not is_emulated(device, policy.compute_dtype) or not _is_first_rank():
        return
    fastest, _ = fastest_precision(device)
    advice = f'The precision "auto" takes the fastest, which is {fastest} here'
    if under_amp:
        advice = f'For the fastest, which "auto" would take under a Trainer, give amp.initialize {_UNDER_AMP[fastest]}'
    logging.getLogger("precision_plugin").warning(
        "precision-plugin runs %s on a %s device that has no %s hardware, so expect no more than float32's speed. %s.",
        *(policy.precision, device.type, str(policy.compute_dtype).removeprefix("torch."), advice),
    )
