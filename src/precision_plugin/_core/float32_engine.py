"""The engine of `32-true`, and with it the interface of both: each call does what plain torch would."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin._core import checkpoint
from precision_plugin._core.grad_stats import Clip, GradStats
from precision_plugin._core.loss_scale import MAX_LOSS_IDS, LossId, Scales
from precision_plugin._core.model.fitting import Models
from precision_plugin._core.policy import Policy
from precision_plugin._core.step import optimizers
from precision_plugin._core.step.options import Closure, StepOptions, StepResult


class Float32Engine:
    """A front end makes four calls a batch: `forward`, `backward`, `step` and `end_batch`.

    An engine holds models and optimizers weakly. With `steps_end_batches`, for front ends that
    know no batches, each step ends one. This one only carries the scales of a checkpoint along.
    """

    def __init__(self, policy: Policy, steps_end_batches: bool = False) -> None:
        self.policy, self.steps_end_batches = policy, steps_end_batches
        self._models = Models(policy)
        self._scales = Scales(policy)
        self._skipped_before = 0
        self._last: weakref.WeakKeyDictionary[Optimizer, StepResult] = weakref.WeakKeyDictionary()

    # A batch.

    @contextmanager
    def forward(self, model: nn.Module | None = None, inputs: Any = None) -> Iterator[Callable[[Any], None]]:
        """Surround a training step, or else one model's forward, whose output the result is to be called on."""
        yield lambda output: None

    @contextmanager
    def backward(
        self,
        loss: Tensor,
        loss_id: LossId = 0,
        *,
        unscale: bool = True,
        inputs: Any = None,
        guarded: Sequence[Optimizer] = (),
    ) -> Iterator[Tensor]:
        """Yield the loss to call backward on.

        With `unscale`, gradients are true on exit, and this backward alone moves its scale. Without, they stay
        scaled for the step. If the backward spoils one of the `guarded` optimizers, the next step of all is skipped.
        """
        self._scales.use(loss_id)
        yield loss

    def step(self, optimizer: Optimizer, closure: Closure | None, options: StepOptions) -> StepResult:
        if closure is None:
            return StepResult(optimizer.step(**options.arguments))

        def evaluate() -> Any:
            loss = closure()
            self.clip(optimizer, options.clip())
            return loss

        return StepResult(optimizer.step(closure=evaluate, **options.arguments))

    def end_batch(self) -> None:
        """Move the scales, and raise if too many steps have been skipped."""

    # For user code within a batch.

    def unscale(self) -> None:
        """Make all gradients true."""

    def hooks(self, see_grads: bool) -> AbstractContextManager[None]:
        """Surround user code that runs between a backward and its step, and may see gradients that it left true."""
        return nullcontext()

    def clip(self, optimizer: Optimizer, clip: Clip) -> None:
        if clip.max_norm:
            nn.utils.clip_grad_norm_(optimizers.parameters(optimizer), clip.max_norm)
        if clip.max_value:
            nn.utils.clip_grad_value_(optimizers.parameters(optimizer), clip.max_value)

    def grad(self, outputs: Any, inputs: Any, loss_id: LossId, training: bool, **kwargs: Any) -> Any:
        """`torch.autograd.grad` under a scale."""
        return torch.autograd.grad(outputs, inputs, **kwargs)

    def skip_together(self, together: Sequence[Optimizer]) -> None:
        """If one of these would skip its next step, all will."""

    # Questions, which wait for the device.

    def found_inf(self, optimizer: Optimizer) -> bool:
        """Whether a backward has left a non-finite gradient for the optimizer."""
        return False

    def last_step(self, optimizer: Optimizer) -> StepResult:
        return self._last.get(optimizer, StepResult(None))

    def steps_of_batch(self) -> list[GradStats]:
        """Those that the batch has taken so far."""
        return []

    def scales(self) -> Scales:
        """Up to date, and for reading only."""
        return self._scales

    def skipped_steps(self) -> int:
        return self._skipped_before

    # A run.

    @property
    def models(self) -> list[nn.Module]:
        return self._models.roots

    @property
    def optimizers(self) -> list[Optimizer]:
        return []

    def add_model(self, model: nn.Module, training: bool = True) -> None:
        """Without `training`, weights that came in 16 bits have no need of more digits."""
        self._models.add(model, training)

    def settle(self) -> None:
        """After the ranks have sent each other the weights, which opens them, and may happen on another stream."""
        self._models.settle()

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """From now on its own `step` is guarded too."""

    def allow_loss_ids(self, count: int) -> None:
        self._scales.limit = max(MAX_LOSS_IDS, count)

    def add_ddp(self, ddp: nn.parallel.DistributedDataParallel) -> None:
        """Agree with its other ranks."""

    def join_ranks(self, device: torch.device, sharded: bool) -> None:
        """Agree with all other ranks, where there is no DDP."""

    def release(self) -> None:
        """Give models and optimizers back, with true gradients, unrounded weights and no hooks."""
        self._models.release()

    def state_dict(self) -> dict[str, Any]:
        return checkpoint.dump(self.scales(), self.skipped_steps())

    def load_state_dict(self, state: Any, path: str) -> None:
        saved = checkpoint.parse(state, path)
        self.scales().load(checkpoint.usable(saved.scales, self.policy.init_scale))
        self._skipped_before = saved.skipped_steps

    def take_over(self, earlier: "Float32Engine") -> None:
        """Go on from its scales, its count and its last steps."""
        self.load_state_dict(earlier.state_dict(), "state")
        self._last = earlier._last

    def __reduce__(self) -> tuple[Any, ...]:
        from precision_plugin._core.engine import _rebuild

        return _rebuild, (self.policy, self.steps_end_batches, self.state_dict())
