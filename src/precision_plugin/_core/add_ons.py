"""The interfaces through which the core uses the add-ons. `_engine.py` gives an engine the add-ons that it needs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin._compat.scope import Settings
from precision_plugin._core.batch import Batch
from precision_plugin._core.scales import LossId
from precision_plugin._core.stats import GradStats


class Models(Protocol):
    """The run's models, which are held weakly. `_autocast/models.py` implements this."""

    # The device types on which a forward of the run has used our operator rules. A backward that recomputes such a
    # forward needs the rules too.
    device_types: set[str]
    settings: Settings  # those of the run's scope

    def __iter__(self) -> Iterator[nn.Module]: ...

    def parameters(self) -> list[Tensor]: ...

    def refresh(self) -> tuple[list[nn.Module], list[Tensor]]:
        """Prepare whatever has been added to the models, and return all their modules and parameters."""

    def use_rules(self, device_type: str) -> None:
        """Register the operator rules for this type of device, on which a forward is about to run."""

    def explain(self, error: BaseException) -> None:
        """Add the place and the fix to the message of an error about dtypes."""


class Weights(Protocol):
    """How the parameters are stored. `_half_weights/weights.py` implements this."""

    may_be_packed: bool  # some weight is stored as a half tensor and a master
    stochastic: bool  # updates are rounded at random, with bits that are derived from `steps` and `backwards`
    steps: int
    backwards: int  # the number of backwards since the last step
    has_begun: bool  # the run has begun to train
    before_grad_is_read: Callable[[], None] | None  # called when user code asks a half weight for its `.grad`

    def pack(self) -> None:
        """Bring the stored parts of all weights up to date with what user code has written."""

    def resume(self, params: list[Tensor]) -> None:
        """Note that an earlier run has stepped these parameters under stochastic rounding."""

    def settle_masters(self, params: list[Tensor]) -> list[Tensor]:
        """Prepare the parameters for a step, and return those that are to lose their masters if it is taken."""

    def summing(
        self, params: list[Tensor], ddp_averages: bool, ddp_is_behind: bool, after_step: bool
    ) -> AbstractContextManager[tuple[dict[int, Tensor], list[Tensor]]]:
        """Surround a backward, so that it adds to half gradients without losing the small terms."""

    def with_float16_grads(self, params: list[Tensor]) -> list[Tensor]:
        """Return the parameters whose `.grad` is float16 and cannot be read without calling `before_grad_is_read`."""

    def shown_in_float32(self, params: list[Tensor]) -> AbstractContextManager[None]:
        """Surround an optimizer's own code, which is to see these parameters in float32."""


class Diagnosis(Protocol):
    """Looks for the cause when steps keep being skipped. `_extras/diagnosis/` implements this."""

    is_watching: bool  # forwards and backwards need to be shown to the diagnosis only while this is true

    def forward(self, model: nn.Module | None, inputs: Any) -> AbstractContextManager[Callable[[Any], None]]: ...

    def backward(self, losses: list[Tensor], loss_id: LossId, scale: float) -> AbstractContextManager[list[Any]]: ...

    def blame(self, tensors: list[Tensor], found: list[Any]) -> None: ...

    def review(self, streak: int, agree: Callable[[str | None], str | None]) -> None:
        """Review the batch that has just ended. `streak` is the number of steps in a row that have been skipped."""


class Mender(Protocol):
    """Puts a module whose float16 forward overflows into float32. `_extras/mending/` implements this."""

    is_eager: bool  # the next training step is to run without `torch.compile`

    def end_batch(self, batch: Batch) -> None: ...


class Spikes(Protocol):
    """Finds gradient norms that are far above the usual ones. `_extras/spikes.py` implements this."""

    def watch(self, optimizer: Optimizer) -> None: ...

    def would_skip(self, optimizer: Optimizer, stats: GradStats) -> bool: ...

    def checked(self, optimizer: Optimizer, stats: GradStats, same_on_all_ranks: bool) -> GradStats:
        """Take note of a step's norm, and return stats that skip the step if it is a spike."""
