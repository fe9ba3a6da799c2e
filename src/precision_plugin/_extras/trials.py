"""Runs one batch in float32 and in half precision, and measures the difference."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from precision_plugin._core.graph import Graph
from precision_plugin._core.undo import Undo
from precision_plugin._engine import new_engine
from precision_plugin._extras.comparison import output_error, relative_error, sample
from precision_plugin._extras.sandbox import sandbox
from precision_plugin._policy import Policy, make_policy
from precision_plugin._scaling.schedules import UNDERFLOWING, raised
from precision_plugin._trees import HALF

_RETRIES = 3  # how often one batch may be repeated with a lower loss scale after an overflow, over all its passes


class Pass(NamedTuple):
    """The results of one forward and backward."""

    grads: dict[str, Tensor]  # by the parameter's name
    outputs: dict[str, Tensor]  # by the module's name: a sample of its first call's output, in the output's dtype
    loss: float = math.nan
    failure: str = ""


class Errors(NamedTuple):
    """The errors of a pass in half precision, each relative to the result in float32."""

    gradient: float
    loss: float
    output: float

    @staticmethod
    def worst(some: Iterable["Errors"]) -> "Errors":
        return Errors(*map(max, zip(*some, strict=True)))


def _result_error(actual: Tensor | None, expected: Tensor) -> float:
    """Return the error of the model's final output.

    If that output is in half precision, its rounding error is also compared with the spread of its values. For example,
    bfloat16 rounds forecasts near 1,000 to multiples of 4, which is a small relative error but may make them useless.
    """
    error, values = output_error(actual, expected), expected[expected.isfinite()].double()
    if (
        actual is None
        or actual.dtype not in HALF
        or len(values) < 2
        or not (spread := float((values - values.mean()).norm()))
    ):
        return error
    return max(error, float((values.to(actual.dtype) - values).norm()) / spread)


def _real(grad: Tensor) -> Tensor:
    return (torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad.to_dense().float()).cpu()


def _checked(loss: Any) -> Tensor:
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise ValueError(
            "The audit needs a loss: one number, as a tensor that requires grad. "
            "Have loss_fn run the forward and return the loss, and leave backward to the audit."
        )
    return loss


class Trials:
    """Runs one batch in half precision, with various modules kept in float32, and compares each pass with float32."""

    def __init__(
        self,
        root: nn.Module,
        loss_fn: Callable[[], Tensor],
        policy: Policy,
        agree: Callable[[Any], Any],
        tick: Callable[[], object],
        seed: int | None = None,
    ) -> None:
        """Run the reference pass in float32.

        `agree` returns the first rank's value on every rank, so that all ranks make the same passes. `tick` is called
        after each pass. With a `seed`, each pass draws its random numbers from that seed, and not from the current
        random state.
        """
        self._root, self._loss_fn, self._policy, self._agree, self._tick = root, loss_fn, policy, agree, tick
        self._device, self._seed = next(root.parameters()).device, seed
        # An estimate of how far the loss moves if each weight changes by its own size, with a random sign.
        self._steepness = 0.0
        self.retries, self.count = _RETRIES if policy.moving_scale else 0, 0
        self.reference = self._run(make_policy("32-true"), None)
        peak = max([float(grad.abs().max()) for grad in self.reference.grads.values() if grad.numel()], default=0.0)
        finite = all(grad.isfinite().all() for grad in self.reference.grads.values())
        self.is_usable = agree(finite and peak > 0)
        peak = peak if self.is_usable else 1.0
        self._scale = float(policy.loss_scale or 1.0) if not policy.moving_scale else self._settled_scale(peak)

    def _settled_scale(self, peak: float) -> float:
        """Estimate the value that a dynamic or adaptive scale would have after its first search."""
        adaptive = self._policy.loss_scale == "adaptive"
        fitting = 2.0 ** math.floor(math.log2((512 if adaptive else 16384) / (peak or 1.0)))
        is_underflowing = adaptive or peak * self._policy.init_scale < UNDERFLOWING
        highest = min(raised(1.0, peak or 1.0), self._policy.max_scale) if is_underflowing else self._policy.init_scale
        return max(self._policy.min_scale, min(fitting, highest))

    def run(self, kept: Iterable[str]) -> tuple[Errors, Pass]:
        """Run the batch with the `kept` modules in float32 too, and return the errors and the pass."""
        policy = dataclasses.replace(self._policy, keep_float32=(*self._policy.keep_float32, *kept))
        while True:
            result = self._run(policy, self._scale)
            errors, failed = self._agree((self._errors(result), bool(result.failure)))
            if errors.gradient < math.inf or failed or not self.retries:
                return errors, result
            self.retries -= 1
            self._scale = max(self._policy.min_scale, self._scale / 16)

    def _errors(self, result: Pass) -> Errors:
        if result.failure:
            return Errors(math.inf, math.inf, 0.0)
        reference = self.reference
        gradient = relative_error([(result.grads.get(name), grad) for name, grad in reference.grads.items()])
        last = [name for name, output in reference.outputs.items() if len(output) > 1][-1:]  # the model's result
        outputs = [_result_error(result.outputs.get(name), reference.outputs[name]) for name in last]
        return Errors(gradient, abs(result.loss - reference.loss) / self._size_of_loss(), max(outputs, default=0.0))

    def _size_of_loss(self) -> float:
        """Return the size against which the error of the loss is measured.

        A loss that is a difference, as a critic's is, may be near zero by chance although its terms are large. The
        loss's sensitivity to the weights then stands in for the size of those terms.
        """
        return max(abs(self.reference.loss), self._steepness) or math.inf

    def _run(self, policy: Policy, scale: float | None) -> Pass:
        self.count += 1
        root, outputs, is_half = self._root, dict[str, Tensor](), policy.compute_dtype is not torch.float32
        engine = new_engine(dataclasses.replace(policy, loss_scale=scale, auto_float32=False))
        with Undo() as undo:
            undo.callback(self._tick)
            undo.enter_context(sandbox(root, self._device, in_float32=not is_half))
            if self._seed is not None:
                torch.manual_seed(self._seed)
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
                    return Pass({}, outputs, failure="The loss is not finite.")
                # a leaf outside the module is not a copy, so its `.grad` must be restored
                for leaf in Graph([loss]).leaves:
                    undo.set(leaf, "grad", None)
                with engine.backward(loss) as scaled:
                    scaled.backward()
            except (RuntimeError, TypeError) as error:  # float32 has run already, so the 16 bits are at fault
                if not is_half or isinstance(error, torch.OutOfMemoryError):
                    raise
                return Pass({}, outputs, failure=str(error))
            grads = {name: _real(p.grad) for name, p in trained.items() if p.grad is not None}
            if not is_half:
                self._steepness = math.hypot(
                    *(float((_real(trained[name].detach()) * grad).norm()) for name, grad in grads.items())
                )
            return Pass(grads, outputs, float(loss.detach()))

    def _record(self, outputs: dict[str, Tensor]) -> None:
        """Register hooks that put a sample of each module's output into `outputs`. The sandbox removes the hooks."""
        for name, module in self._root.named_modules():

            def note(module: nn.Module, args: Any, output: Any, name: str = name) -> None:
                if name not in outputs:
                    outputs[name] = sample(output)

            if name and not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_hook(note)
