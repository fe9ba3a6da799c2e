"""Lets an optimizer's own code work on float32 tensors where the model has half weights."""

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from precision_plugin._core.grads import widen
from precision_plugin._core.step.optimizers import family, parameters
from precision_plugin._kernels.formats import HALF, fitted_master, join, master_of, split


class StandIns:
    """Float32 tensors that take the place of one optimizer's half parameters, for the length of a step only.

    Each parameter keeps its stand-in, because wrappers key their own state by it.
    """

    def __init__(self) -> None:
        self._tensors = WeakIdKeyDictionary()
        self._pairs: list[tuple[Tensor, Tensor]] = []  # while they are swapped in

    def _filled(self, p: Tensor) -> Tensor:
        if p not in self._tensors:
            self._tensors[p] = torch.nn.Parameter(torch.empty(0, dtype=torch.float32, device=p.device))
        stand_in: Tensor = self._tensors[p]
        stand_in.grad = None
        stand_in.data = join(p, fitted_master(p))
        stand_in.requires_grad_(p.requires_grad)
        widen(p)
        stand_in.grad = p.grad  # one tensor, so that an edit through either reaches both
        return stand_in

    def swap_in(self, optimizer: Optimizer) -> None:
        self._pairs = [(p, self._filled(p)) for p in parameters(optimizer) if p.dtype in HALF]
        _replace(optimizer, self._pairs)

    def swap_out(self, optimizer: Optimizer) -> None:
        """If it is interrupted, calling it again completes it."""
        pairs = self._pairs
        _replace(optimizer, [(stand_in, p) for p, stand_in in pairs])
        for p, stand_in in pairs:
            split(stand_in.detach(), p, master_of(p))
            if stand_in.grad is None:  # the optimizer called zero_grad
                p.grad = None
        self._pairs = []
        for _, stand_in in pairs:
            stand_in.grad = None
            stand_in.data = stand_in.new_empty(0)


def _replace(optimizer: Optimizer, pairs: list[tuple[Tensor, Tensor]]) -> None:
    """In place, since optimizers such as LBFGS hold on to the lists."""
    if not pairs:
        return
    new = {id(old): other for old, other in pairs}
    for member in family(optimizer):
        for group in member.param_groups:
            group["params"][:] = [new.get(id(p), p) for p in group["params"]]
        state = getattr(member, "state", {})
        for old, other in pairs:
            if old in state:
                state[other] = state[old]
                del state[old]
