"""The loss scales of a run. There is one for each loss id, and each is a plain number on the host."""

from dataclasses import dataclass

from precision_plugin._policy import Policy

LossId = int | str
MAX_LOSS_IDS = 64
OWN_ID = "backward"  # the loss id of a `loss.backward()` that user code calls directly


@dataclass
class ScaleState:
    """One loss scale and the state of its schedule. A checkpoint saves all of these fields."""

    scale: float
    growth_tracker: int = 0  # batches without an overflow since the scale last changed or overflowed
    overflows: int = 0  # the number of overflows in a row
    has_held: bool = False  # the search for a first working scale is over
    recover_to: float = 0.0  # the scale to climb back to: that before the current, or the last long, run of overflows
    # The largest unscaled gradient. The adaptive schedule keeps a decaying maximum here, and the dynamic schedule the
    # maximum over the current run of underflowing batches.
    peak: float = 0.0
    underflows: int = 0  # the number of underflowing batches in a row
    # The scale before the last rise, which is an increase in response to underflows. It returns to zero once the new
    # scale has grown or overflowed.
    risen_from: float = 0.0
    vain_rises: int = 0  # the number of rises that did not help

    @property
    def has_just_risen(self) -> bool:
        return self.risen_from > 0 and self.growth_tracker == 0


class Scales:
    """The scales of a run whose loss scale is fixed, or that has none.

    States that were loaded from a checkpoint are not used, but are saved again for a later resume.
    `_scaling/schedules.py` has the subclass whose scales change.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._fixed = 1.0 if isinstance(policy.loss_scale, str) else policy.loss_scale or 1.0
        self.limit = MAX_LOSS_IDS
        self.states: dict[LossId, ScaleState] = {}
        self.in_use: list[LossId] = []

    def get(self, loss_id: LossId) -> float:
        return self._fixed

    def use(self, loss_id: LossId) -> float:
        """Register the loss id, and return the scale for its backward, which is about to run."""
        if type(loss_id) not in (int, str):
            raise TypeError(f'loss_id={loss_id!r} is invalid. Pass a string or an int, such as "critic" or 1.')
        if loss_id not in self.in_use and len(self.in_use) >= self.limit:
            raise ValueError(
                f"loss_id={loss_id!r} is one too many: the limit is {self.limit} different ids. An id names a "
                'kind of loss and keeps its own scale, so pass a constant such as "critic", not the batch index.'
            )
        if loss_id not in self.in_use:
            self.in_use.append(loss_id)
        if self.policy.loss_scale is not None and loss_id not in self.states:
            self.states[loss_id] = ScaleState(self.get(loss_id))
        return self.states[loss_id].scale if self.policy.moving_scale else self._fixed

    def update(self, loss_id: LossId, overflow: bool, largest: float, creates_graph: bool = False) -> None:
        """Update a scale after one batch. A fixed scale has nothing to update.

        `largest` is the batch's largest unscaled gradient, if the batch did not overflow.
        """

    def load(self, states: dict[LossId, ScaleState]) -> None:
        self.states = states
