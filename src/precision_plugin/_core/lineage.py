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
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._owners: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # by a parameter's id

    def is_new_optimizer(self, optimizer: Optimizer) -> bool:
        return optimizer not in self._optimizers

    def is_new_model(self, optimizer: Optimizer) -> bool:
        """Whether it trains none of the known parameters. Two models may well share a frozen base."""
        trained = {id(p) for p in parameters(optimizer) if p.requires_grad}
        known: list[Iterable[Tensor]] = [*map(own_parameters, self._layers), *map(parameters, self._optimizers)]
        return bool(trained) and trained.isdisjoint(id(p) for some in known for p in some)

    def add(self, optimizer: Optimizer, models: Iterable[nn.Module]) -> None:
        """The models are searched only for parameters whose layer is not known, since there may be many optimizers."""
        params = parameters(optimizer)
        if not all([id(p) in self._owners and id(p) in map(id, own_parameters(self._owners[id(p)])) for p in params]):
            layers = [layer for model in models for layer in model.modules()]
            self._owners.update({id(p): layer for layer in layers for p in own_parameters(layer)})
        self._optimizers.add(optimizer)
        self._layers.update(self._owners[id(p)] for p in params if id(p) in self._owners)
