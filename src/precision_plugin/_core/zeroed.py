"""Saves in a checkpoint which parameters have the zero gradients that `zero_grad(set_to_none=False)` leaves.

An optimizer goes on stepping a parameter whose gradient is zero, by its momentum and its weight decay, even if the
parameter is frozen or unused. It passes over a parameter that has no gradient. So a resumed run needs those zeros back,
and no host saves them.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._shims.tensors import as_stored, on_stored


class ZeroedGrads:
    """A parameter is identified by its place, which is its index among the parameters of the run."""

    def __init__(self, places: Sequence[int] = ()) -> None:
        self.are_kept = False  # the program zeroes gradients in place
        self.missing = set(places)  # the places whose zeros the first backward after a resume is to restore
        # For each optimizer: one parameter that has kept its gradient since the optimizer's last step, and whether a
        # backward has begun since that step.
        self._witnesses: weakref.WeakKeyDictionary[Optimizer, tuple[Tensor, bool]] = weakref.WeakKeyDictionary()

    def before_backward(self) -> None:
        with as_stored():
            for optimizer, (p, _) in list(self._witnesses.items()):
                self._witnesses.pop(optimizer) if p.grad is None else self._witnesses.update({optimizer: (p, True)})

    def after_step(self, optimizer: Optimizer, params: list[Tensor]) -> None:
        """Detect that the program zeroes gradients in place, in a run that does not wrap `zero_grad`.

        The evidence is a gradient that was still there when the next backward began, and lasted until this step.
        """
        self.are_kept = self.are_kept or self._witnesses.pop(optimizer, (None, False))[1]
        with as_stored():
            for p in () if self.are_kept else params:
                if p.grad is not None:
                    self._witnesses[optimizer] = p, False
                    break

    @on_stored
    def places(self, params: list[Tensor]) -> list[int]:
        kept = {place for place, p in enumerate(params) if p.grad is not None} if self.are_kept else set()
        return sorted(self.missing | kept)

    @on_stored
    def restore(self, params: list[Any]) -> None:
        for place, p in enumerate(params):
            if place in self.missing and p.grad is None and p.is_floating_point():
                p.grad = torch.zeros_like(p, dtype=p.grad_dtype or p.dtype)
        self.missing, self.are_kept = set(), True
