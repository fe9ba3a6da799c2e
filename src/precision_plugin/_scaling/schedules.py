"""The schedules by which a loss scale moves. The scales are plain numbers on the host, so this is plain Python."""

import math

from precision_plugin._core.scales import LossId, Scales, ScaleState
from precision_plugin._policy import MIN_SCALE, Policy

LONG_RUN = 8  # overflows in a row that count as a bad stretch, to be recovered from
TARGET = 2.0**9  # the aim for the largest scaled gradient: 128 times below float16's limit
LEAP = 2.0**10
UNDERFLOWING = 2.0**-5  # with no scaled gradient above this, those inside the network lose their digits
# A dynamic scale rises after so many underflowing batches in a row. If a rise does not help, it waits twice as long.
FEW = 3


def raised(scale: float, largest: float) -> float:
    """The scale times the power of two that brings this unscaled gradient closest below TARGET.

    A gradient of zero may be an underflow of any size, so the scale then leaps.
    """
    return scale * 2.0 ** (math.floor(math.log2(TARGET / scale) - math.log2(largest)) if largest else 20)


def with_room(scale: float, largest: float) -> float:
    """The scale for a backward with `create_graph`, whose largest unscaled gradient is `largest`.

    The backward through its graph multiplies its scaled values further, as by 2 for tanh. If that overflows, only the
    later backward's scale would fall, which cannot help. So these values must stay well below the limit.
    """
    return raised(scale, largest) if 4 * TARGET < largest * scale < math.inf else scale


def _overflow(state: ScaleState, policy: Policy, divisor: float) -> None:
    if state.overflows == 0:
        state.recover_to = max(state.recover_to, state.scale)
    # A search that fails at the floor too was no search: the batches were bad.
    state.has_held |= state.scale <= policy.min_scale
    state.overflows += 1
    state.growth_tracker = 0
    if state.overflows >= policy.hysteresis or not state.has_held:
        state.scale /= divisor


def _rise(state: ScaleState, policy: Policy, largest: float) -> bool:
    """Say whether the scale has risen. Until it has held, it does so at the first underflowing batch."""
    is_underflowing = largest * state.scale < UNDERFLOWING and state.scale < policy.max_scale
    state.underflows, state.peak = (state.underflows + 1, max(state.peak, largest)) if is_underflowing else (0, 0.0)
    if state.underflows < (FEW * 2 ** min(state.vain_rises, 8) if state.has_held or state.vain_rises else 1):
        return False
    state.risen_from = state.scale if state.peak or not state.risen_from else state.risen_from
    state.scale, state.underflows, state.peak, state.growth_tracker = raised(state.scale, state.peak), 0, 0.0, 0
    return True


def _dynamic(state: ScaleState, policy: Policy, overflow: bool, largest: float) -> None:
    """torch's schedule: halve at an overflow, double after `growth_interval` clean batches.

    After a long run of overflows, double at every clean batch until the old scale is back.
    An overflow on the way up ends that climb.

    After a few batches whose gradients underflow, rise to a scale at which they would not have. An overflow at that
    scale takes the rise back.
    """
    if overflow and state.risen_from:
        state.scale, state.risen_from, state.growth_tracker = state.risen_from, 0.0, 0
        state.vain_rises += 1
        return
    if overflow:
        _overflow(state, policy, 2.0)
        return
    if _rise(state, policy, largest):
        return
    if state.overflows and (state.overflows < LONG_RUN or not state.has_held):
        state.recover_to = 0.0
    state.growth_tracker += 1
    if state.scale < state.recover_to:
        state.scale, state.growth_tracker = min(2 * state.scale, state.recover_to), 0
    elif state.growth_tracker >= policy.growth_interval:
        state.scale, state.growth_tracker, state.risen_from, state.vain_rises = 2 * state.scale, 0, 0.0, 0
    if state.scale >= state.recover_to:
        state.recover_to = 0.0


def _adaptive(state: ScaleState, policy: Policy, overflow: bool, largest: float) -> None:
    """Take the power of two that brings the recent peak gradient closest below TARGET.

    The headroom is for gradients inside the network, which pass one cannot see. If one of
    them overflows all the same, the peak was too low a guess, and is raised. Until there is
    a peak, leap: down at an overflow, and up while every gradient is zero.
    """
    if overflow and state.overflows and state.scale > LEAP * policy.init_scale:  # the peak has faded to nothing
        state.peak, state.has_held = 0.0, False
    if overflow:
        _overflow(state, policy, 4.0 if state.peak else LEAP)
        return
    if state.peak and 0 < state.overflows < LONG_RUN:
        state.peak = max(state.peak, TARGET / state.scale)
    state.recover_to = 0.0
    state.peak = max(largest, state.peak * 0.99)
    if not state.peak:
        state.scale *= LEAP
        return
    # While all gradients are zero the peak fades without end, and the scale must stay a number.
    state.scale = 2.0 ** math.floor(min(math.log2(TARGET) - math.log2(state.peak), math.log2(policy.max_scale) + 1))


class MovingScales(Scales):
    def get(self, loss_id: LossId) -> float:
        return self.states[loss_id].scale if loss_id in self.states else self.policy.init_scale

    def to_search_from(self, loss_id: LossId) -> float | None:
        """A scale is tried until it has held once. A rise is a guess, which a search replaces where it can run."""
        state = self.states[loss_id]
        return state.risen_from if state.has_just_risen else None if state.has_held else state.scale

    def found(self, loss_id: LossId, scale: float) -> None:
        state = self.states.setdefault(loss_id, ScaleState(scale))
        if scale <= state.risen_from:
            state.risen_from, state.vain_rises = 0.0, state.vain_rises + 1
        state.scale = scale

    def update(self, loss_id: LossId, overflow: bool, largest: float, creates_graph: bool = False) -> None:
        state = self.states.setdefault(loss_id, ScaleState(self.get(loss_id)))
        if self.policy.loss_scale == "adaptive":
            _adaptive(state, self.policy, overflow, largest)
        else:
            _dynamic(state, self.policy, overflow, largest)
        if not overflow:
            state.overflows, state.has_held = 0, state.has_held or not state.has_just_risen
        if creates_graph and not overflow:
            state.scale = with_room(state.scale, largest)
        self._confine(state)

    def load(self, states: dict[LossId, ScaleState]) -> None:
        self.states = states
        for state in states.values():
            if state.scale < min(self.policy.min_scale, MIN_SCALE):  # it sank under a schedule with no floor
                state.has_held, state.recover_to = True, self.policy.init_scale
            self._confine(state)

    def _confine(self, state: ScaleState) -> None:
        state.scale = min(max(state.scale, self.policy.min_scale), self.policy.max_scale)
        state.recover_to = min(state.recover_to, self.policy.max_scale)
        state.risen_from = state.risen_from if self.policy.loss_scale == "dynamic" else 0.0
