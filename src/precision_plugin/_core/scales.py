"""Loss scales: plain numbers on the host, one per loss id."""

from dataclasses import dataclass

from precision_plugin._policy import Policy

LossId = int | str
MAX_LOSS_IDS = 64
OWN_ID = "backward"  # of a `loss.backward()` that the user calls


@dataclass
class ScaleState:
    """What a checkpoint keeps of one scale."""

    scale: float
    growth_tracker: int = 0  # clean batches since the scale last moved or overflowed
    overflows: int = 0  # in a row
    has_held: bool = False  # the first search is over
    recover_to: float = 0.0  # the scale before the present or the last long run of overflows
    peak: float = 0.0  # the largest unscaled gradient: a fading one if adaptive, and else that of the underflows
    underflows: int = 0  # underflowing batches in a row
    risen_from: float = 0.0  # the scale before the last rise, until the new one has grown or overflowed
    vain_rises: int = 0  # those that did not help

    @property
    def has_just_risen(self) -> bool:
        return self.risen_from > 0 and self.growth_tracker == 0


class Scales:
    """A fixed scale, or none. Loaded states are carried along unused, for a later resume.

    `_scaling/schedules.py` has the subclass whose scales move.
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
        """The scale for a backward that is about to run."""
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
        """Learn from one batch, whose largest unscaled gradient was `largest` if it did not overflow."""

    def load(self, states: dict[LossId, ScaleState]) -> None:
        self.states = states
