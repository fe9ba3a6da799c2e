"""Runs one batch in float32 and in half precision, and measures the difference."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from precision_plugin._engine import Engine
from precision_plugin._gradients.graph import Graph
from precision_plugin._policy import Policy, make_policy
from precision_plugin._tools.sandbox import sandbox
from precision_plugin._trees import tensors_in
from precision_plugin._undo import Undo
from precision_plugin._weights.true_weights import is_dtype_error

_SAMPLE = 4096  # so many values of each module's output are compared
_RETRIES = 3  # with a lower loss scale, over all passes


class Pass(NamedTuple):
    grads: dict[str, Tensor]  # by parameter
    outputs: dict[str, Tensor]  # by module, of its first call
    failure: str = ""


def relative_error(pairs: Iterable[tuple[Tensor | None, Tensor]]) -> float:
    """The norm of the differences over that of the expected values, which come second."""
    error = size = 0.0
    for actual, expected in pairs:
        difference = actual - expected if actual is not None and actual.shape == expected.shape else expected
        error += float(difference.norm(dtype=torch.float64)) ** 2
        size += float(expected.norm(dtype=torch.float64)) ** 2
    if not math.isfinite(error):
        return math.inf
    return math.sqrt(error / size) if size else 0.0


def _sample(output: Any) -> Tensor:
    tensors = [t for t in tensors_in(output) if t.is_floating_point()]
    if not tensors or tensors[0].layout is not torch.strided or tensors[0].is_nested:
        return torch.zeros(0)
    values = tensors[0].detach().flatten()
    return values[:: (len(values) // _SAMPLE) | 1].to(torch.float32, copy=True)


def _real(grad: Tensor) -> Tensor:
    return torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad.to_dense().float()


def _checked(loss: Any) -> Tensor:
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise ValueError(
            "The audit needs a loss: one number, as a tensor that requires grad. "
            "Have loss_fn run the forward and return the loss, and leave backward to the audit."
        )
    return loss


class Trials:
    def __init__(
        self,
        root: nn.Module,
        loss_fn: Callable[[], Tensor],
        policy: Policy,
        agree: Callable[[Any], Any],
        tick: Callable[[], object],
    ) -> None:
        """`agree` gives every rank the first one's value, so that all make the same passes."""
        self._root, self._loss_fn, self._policy, self._agree, self._tick = root, loss_fn, policy, agree, tick
        self._device = next(root.parameters()).device
        self.retries, self.count = _RETRIES if policy.moving_scale else 0, 0
        self.reference = self._run(make_policy("32-true"), None)
        peak = max([float(grad.abs().max()) for grad in self.reference.grads.values() if grad.numel()], default=0.0)
        finite = all(grad.isfinite().all() for grad in self.reference.grads.values())
        if not agree(finite and peak > 0):
            raise ValueError(
                "In float32 this batch's gradients are all zero, or not finite, so there is nothing to compare with. "
                "Use another batch, and check that the loss depends on the module's parameters."
            )
        self._scale = float(policy.loss_scale or 1.0) if not policy.moving_scale else self._settled_scale(peak)

    def _settled_scale(self, peak: float) -> float:
        """About where a moving scale would be after its first search."""
        adaptive = self._policy.loss_scale == "adaptive"
        fitting = 2.0 ** math.floor(math.log2((512 if adaptive else 16384) / (peak or 1.0)))
        highest = self._policy.max_scale if adaptive else self._policy.init_scale
        return max(self._policy.min_scale, min(fitting, highest))

    def run(self, kept: Iterable[str]) -> tuple[float, Pass]:
        """The gradient's error with these modules in float32 too."""
        policy = dataclasses.replace(self._policy, keep_float32=(*self._policy.keep_float32, *kept))
        while True:
            result = self._run(policy, self._scale)
            pairs = [(result.grads.get(name), grad) for name, grad in self.reference.grads.items()]
            error, failed = self._agree((math.inf if result.failure else relative_error(pairs), bool(result.failure)))
            if error < math.inf or failed or not self.retries:
                return error, result
            self.retries -= 1
            self._scale = max(self._policy.min_scale, self._scale / 16)

    def _run(self, policy: Policy, scale: float | None) -> Pass:
        self.count += 1
        root, outputs, is_half = self._root, dict[str, Tensor](), policy.compute_dtype is not torch.float32
        engine = Engine(dataclasses.replace(policy, loss_scale=scale))
        with Undo() as undo:
            undo.callback(self._tick)
            undo.enter_context(sandbox(root, self._device, in_float32=not is_half))
            undo.enter_context(torch.enable_grad())
            undo.enter_context(torch.autocast(self._device.type, enabled=False))
            trained = {name: p for name, p in root.named_parameters() if p.requires_grad}
            undo.callback(engine.close)
            engine.add_model(root)
            self._record(outputs)
            try:
                with engine.autocast(self._device):
                    loss = _checked(self._loss_fn())
                if is_half and not loss.isfinite():
                    return Pass({}, outputs, "The loss is not finite.")
                for leaf in Graph([loss]).leaves:  # some may be no part of the module, and so no copies
                    undo.set(leaf, "grad", None)
                with engine.backward(loss) as scaled:
                    scaled.backward()
            except Exception as error:
                if not (is_half and is_dtype_error(error)):
                    raise
                return Pass({}, outputs, str(error))
            return Pass({name: _real(p.grad) for name, p in trained.items() if p.grad is not None}, outputs)

    def _record(self, outputs: dict[str, Tensor]) -> None:
        """The sandbox takes these hooks away."""
        for name, module in self._root.named_modules():

            def note(module: nn.Module, args: Any, output: Any, name: str = name) -> None:
                if name not in outputs:
                    outputs[name] = _sample(output)

            if name and not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_hook(note)
