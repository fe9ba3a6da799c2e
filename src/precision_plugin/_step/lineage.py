"""Tells a new model from the one that a plugin has trained so far."""

import weakref
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin._shims.modules import own_parameters
from precision_plugin.optim._stepping import parameters


class Lineage:
    """The optimizers and layers that the scales and counts were earned on. It outlasts a run, and holds them weakly.

    It refers to no parameter, since torch refuses to move a sharded one that has a weak reference.
    """

    def __init__(self) -> None:
        self.has_trained = False  # state that is new, or has just been loaded, belongs to whichever model trains next
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def is_new_optimizer(self, optimizer: Optimizer) -> bool:
        return self.has_trained and optimizer not in self._optimizers

    def is_new_model(self, optimizer: Optimizer) -> bool:
        """Whether it trains none of the known parameters. Two models may well share a frozen base."""
        if not self.has_trained:
            return False
        trained = {id(p) for p in parameters(optimizer) if p.requires_grad}
        known: list[Iterable[Tensor]] = [*map(own_parameters, self._layers), *map(parameters, self._optimizers)]
        return bool(trained) and trained.isdisjoint(id(p) for some in known for p in some)

    def add(self, optimizer: Optimizer, models: Iterable[nn.Module]) -> None:
        own, layers = set(map(id, parameters(optimizer))), [layer for model in models for layer in model.modules()]
        self._optimizers.add(optimizer)
        self._layers.update(layer for layer in layers if not own.isdisjoint(map(id, own_parameters(layer))))
