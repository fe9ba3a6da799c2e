"""Contexts by which a host says that it is saving or moving weights, for which their float32 memory is not needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor

from precision_plugin._kernels.formats import master_of
from precision_plugin._store import materialized_value, unrounded_copy
from precision_plugin._trees import HALF


@dataclass
class Saving:
    """What is collected during one call of `state_dict` for a checkpoint."""

    compact: bool
    copies: dict[int, Tensor] = field(default_factory=dict)  # float32 copies on the host, by the id of their weight
    # The `state_dict` entries of weights that came in 16 bits and are still in 16 bits.
    as_loaded: list[Tensor] = field(default_factory=list)

    def entry_for(self, weight: Tensor) -> Tensor | None:
        """Return the tensor to save for a half weight, or None if its materialized memory will do."""
        if self.compact and master_of(weight) is None and materialized_value(weight) is None:
            return weight.data
        if weight.is_cpu:  # On the host, materializing the weight takes less memory than a copy.
            return None
        if id(weight) not in self.copies:  # a tied weight appears under several names
            self.copies[id(weight)] = unrounded_copy(weight, torch.device("cpu"))
        return self.copies[id(weight)]

    def note_loaded(self, entry: Tensor) -> Tensor:
        self.as_loaded += [entry] if entry.dtype in HALF else []
        return entry


saving: ContextVar[Saving | None] = ContextVar("saving", default=None)
is_moving = ContextVar("is_moving", default=False)


@contextmanager
def being_saved(compact: bool) -> Iterator[Saving]:
    """Within this context, `state_dict` makes its float32 copies of half weights on the host.

    With `compact`, a weight that has no digits beyond its 16 bits is saved as it is stored.
    """
    token = saving.set(collected := Saving(compact))
    try:
        yield collected
    finally:
        saving.reset(token)


@contextmanager
def being_moved() -> Iterator[None]:
    """Surround `Module.to` or a similar method, which then moves weights and gradients as they are stored.

    They remain the same objects. This does not apply if `torch.__future__` tells modules to replace their parameters.
    """
    flags = torch.__future__
    replaces = flags.get_overwrite_module_params_on_conversion() or flags.get_swap_module_params_on_conversion()
    token = is_moving.set(not replaces)
    try:
        yield
    finally:
        is_moving.reset(token)
