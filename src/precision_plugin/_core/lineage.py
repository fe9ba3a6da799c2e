"""Distinguishes a new model from the one that a plugin has trained so far."""

import weakref
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin._shims.modules import own_parameters
from precision_plugin.optim._stepping import parameters


class Lineage:
    """Remembers the optimizers and layers to which the plugin's current scales and counts belong.

    A lineage outlasts a run, so it holds them by weak references. It holds no reference to a parameter, since torch
    refuses to move a sharded parameter that has a weak reference.
    """

    def __init__(self) -> None:
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        # The layer that owns each parameter, by the parameter's id.
        self._owners: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def is_new_optimizer(self, optimizer: Optimizer) -> bool:
        return optimizer not in self._optimizers

    def is_new_model(self, optimizer: Optimizer) -> bool:
        """Return whether the optimizer trains only parameters that are not known yet.

        Frozen parameters do not count, since two different models may share a frozen base.
        """
        trained = {id(p) for p in parameters(optimizer) if p.requires_grad}
        known: list[Iterable[Tensor]] = [*map(own_parameters, self._layers), *map(parameters, self._optimizers)]
        return bool(trained) and trained.isdisjoint(id(p) for some in known for p in some)

    def add(self, optimizer: Optimizer, models: Iterable[nn.Module]) -> None:
        """Remember an optimizer, and the layers that own its parameters.

        There may be many optimizers, so the models are searched only if some parameter's layer is not known yet.
        """
        params = parameters(optimizer)
        if not all([id(p) in self._owners and id(p) in map(id, own_parameters(self._owners[id(p)])) for p in params]):
            layers = [layer for model in models for layer in model.modules()]
            self._owners.update({id(p): layer for layer in layers for p in own_parameters(layer)})
        self._optimizers.add(optimizer)
        self._layers.update(self._owners[id(p)] for p in params if id(p) in self._owners)
