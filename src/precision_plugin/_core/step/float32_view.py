"""Shows an optimizer's own code float32 weights and gradients, wherever its half parameters come from."""

from contextlib import ExitStack

from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin._core.grads import widen
from precision_plugin._core.model.true_weights import ApexWeight, LoadedWeight, TrueWeight
from precision_plugin._core.step.optimizers import parameters
from precision_plugin._kernels import half_weight
from precision_plugin._kernels.formats import HALF
from precision_plugin._torch_shim import as_stored


class Float32View:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._kinds: list[tuple[Tensor, type]] = []  # the half parameters, and their classes
        self._stack = ExitStack()

    def enter(self) -> None:
        with as_stored():
            self._kinds = [(p, type(p)) for p in parameters(self._optimizer) if p.dtype in HALF]
            for p, kind in self._kinds:
                widen(p)
                if kind in (Tensor, nn.Parameter, ApexWeight, LoadedWeight):
                    p.__class__ = TrueWeight
        if self._kinds:
            self._stack.enter_context(half_weight.sparingly())

    def leave(self) -> None:
        """If it is interrupted, calling it again completes it."""
        self._stack.close()
        half_weight.close([p for p, _ in self._kinds])
        for p, kind in self._kinds:
            if not issubclass(kind, TrueWeight):
                half_weight.let_go(p)
            p.__class__ = kind
        self._kinds = []
