"""Records which engine each model and optimizer belongs to, since apex's functions take no such argument."""

import weakref
from collections.abc import Iterable
from typing import Any, ClassVar

from torch import nn
from torch.optim import Optimizer

from precision_plugin._core.step.parts import family
from precision_plugin._engine import Engine


class State:
    latest: Engine | None = None
    num_losses = 1
    # The keys are models and optimizers.
    by_owner: ClassVar["weakref.WeakKeyDictionary[Any, Engine]"] = weakref.WeakKeyDictionary()


def listed(value: Any) -> list[Any]:
    single = isinstance(value, nn.Module) or hasattr(value, "param_groups") or not isinstance(value, Iterable)
    return [] if value is None else [value] if single else list(value)


def latest_engine() -> Engine:
    if State.latest is None:
        raise RuntimeError("amp is not set up. Call amp.initialize(model, optimizer) first.")
    return State.latest


def engine_of(optimizers: list[Optimizer]) -> Engine:
    members = (member for optimizer in optimizers for member in family(optimizer))
    return next((State.by_owner[member] for member in members if member in State.by_owner), None) or latest_engine()
