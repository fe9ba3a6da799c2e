"""What the core asks of the add-ons. `_engine.py` gives each engine the ones that its settings need."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin._core.scales import LossId
from precision_plugin._core.stats import GradStats


class Models(Protocol):
    """The run's models, which are held weakly. `_autocast/models.py` implements this."""

    # Those on which a forward of the run has used our operator rules. A backward that repeats one needs them too.
    device_types: set[str]

    def __iter__(self) -> Iterator[nn.Module]: ...

    def parameters(self) -> list[Tensor]: ...

    def refresh(self) -> tuple[list[nn.Module], list[Tensor]]:
        """Prepare whatever has been added to the models, and return all their modules and parameters."""

    def use_rules(self, device_type: str) -> None:
        """A forward is about to run on this type of device."""

    def explain(self, error: BaseException) -> None:
        """Add the place and the fix to the message of an error about dtypes."""


class Weights(Protocol):
    """How the parameters are stored. `_half_weights/weights.py` implements this."""

    may_be_packed: bool  # some weight is stored as a half tensor and a master
    stochastic: bool  # updates are rounded at random, by bits that follow from the next two counts
    steps: int
    backwards: int  # since the last step
    has_begun: bool  # to train
    before_grad_is_read: Callable[[], None] | None  # called when user code asks a half weight for its `.grad`

    def pack(self) -> None:
        """Bring the stored parts of all weights up to date with what user code has written."""

    def resume(self, params: list[Tensor]) -> None:
        """An earlier run has stepped these under stochastic rounding."""

    def settle_masters(self, params: list[Tensor]) -> list[Tensor]:
        """Make them ready for a step, and return those that are to lose their masters if the step is taken."""

    def summing(
        self, params: list[Tensor], ddp_averages: bool, ddp_is_behind: bool, after_step: bool
    ) -> AbstractContextManager[tuple[dict[int, Tensor], list[Tensor]]]:
        """Surround a backward, so that it adds to half gradients without losing the small terms."""

    def with_float16_grads(self, params: list[Tensor]) -> list[Tensor]:
        """Those whose `.grad` is float16, and cannot be read without a call of `before_grad_is_read`."""

    def shown_in_float32(self, params: list[Tensor]) -> AbstractContextManager[None]:
        """Surround an optimizer's own code."""


class Diagnosis(Protocol):
    """Looks for the cause when steps keep being skipped. `_extras/diagnosis/` implements this."""

    is_watching: bool  # only then need forwards and backwards be shown to it

    def forward(self, model: nn.Module | None, inputs: Any) -> AbstractContextManager[Callable[[Any], None]]: ...

    def backward(self, losses: list[Tensor], loss_id: LossId, scale: float) -> AbstractContextManager[list[Any]]: ...

    def blame(self, tensors: list[Tensor], found: list[Any]) -> None: ...

    def review(self, streak: int, agree: Callable[[str | None], str | None]) -> None:
        """At the end of a batch, with the number of steps in a row that have been skipped."""


class Spikes(Protocol):
    """Finds gradient norms that are far above the usual ones. `_extras/spikes.py` implements this."""

    def watch(self, optimizer: Optimizer) -> None: ...

    def would_skip(self, optimizer: Optimizer, stats: GradStats) -> bool: ...

    def checked(self, optimizer: Optimizer, stats: GradStats, same_on_all_ranks: bool) -> GradStats:
        """Take note of a step's norm, and return stats that skip the step if it is a spike."""
