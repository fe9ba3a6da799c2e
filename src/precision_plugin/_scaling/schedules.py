"""The schedules that change a loss scale. The scales are plain numbers on the host, so this is plain Python."""

import math

from precision_plugin._core.scales import LossId, Scales, ScaleState
from precision_plugin._policy import MIN_SCALE, Policy

LONG_RUN = 8  # this many overflows in a row count as a stretch of bad batches, after which the scale climbs back
TARGET = 2.0**9  # the target for the largest scaled gradient, 128 times below float16's limit
LEAP = 2.0**10  # the factor by which the adaptive schedule changes a scale while it has seen no gradient but zero
# If the largest scaled gradient of the parameters is below this, the gradients inside the network lose precision.
UNDERFLOWING = 2.0**-5
# A dynamic scale is raised after this many underflowing batches in a row. If an increase does not help, the schedule
# waits twice as long before it tries again.
FEW = 3


def raised(scale: float, largest: float) -> float:
    """Return `scale` times the power of two that brings the largest scaled gradient closest to TARGET from below.

    `largest` is the largest unscaled gradient. If it is zero, it may have underflowed by any amount, so the scale is
    raised by a large fixed factor.
    """
    return scale * 2.0 ** (math.floor(math.log2(TARGET / scale) - math.log2(largest)) if largest else 20)


def with_room(scale: float, largest: float) -> float:
    """Return the scale for a backward with `create_graph`, whose largest unscaled gradient is `largest`.

    A later backward through the new graph multiplies this backward's scaled values further, for example by 2 for tanh.
    If that overflows, only the later backward's scale would fall, which cannot help. So this backward's scale is
    lowered if its values are not well below float16's limit.
    """
    return raised(scale, largest) if 4 * TARGET < largest * scale < math.inf else scale


def _overflow(state: ScaleState, policy: Policy, divisor: float) -> None:
    if state.overflows == 0:
        state.recover_to = max(state.recover_to, state.scale)
    # If even the lowest scale overflows, then the batches were bad, and the first search counts as over.
    state.has_held |= state.scale <= policy.min_scale
    state.overflows += 1
    state.growth_tracker = 0
    if state.overflows >= policy.hysteresis or not state.has_held:
        state.scale /= divisor


def _rise(state: ScaleState, policy: Policy, largest: float) -> bool:
    """Raise the scale if enough batches in a row have underflowed, and return whether it was raised.

    One underflowing batch is enough while the scale has never held and no earlier rise has failed.
    """
    is_underflowing = largest * state.scale < UNDERFLOWING and state.scale < policy.max_scale
    state.underflows, state.peak = (state.underflows + 1, max(state.peak, largest)) if is_underflowing else (0, 0.0)
    if state.underflows < (FEW * 2 ** min(state.vain_rises, 8) if state.has_held or state.vain_rises else 1):
        return False
    state.risen_from = state.scale if state.peak or not state.risen_from else state.risen_from
    state.scale, state.underflows, state.peak, state.growth_tracker = raised(state.scale, state.peak), 0, 0.0, 0
    return True


def _dynamic(state: ScaleState, policy: Policy, overflow: bool, largest: float) -> None:
    """Follow torch's schedule: halve at an overflow, and double after `growth_interval` batches without one.

    There are two additions. After a long run of overflows, the scale doubles at every clean batch until it is back at
    its old value. An overflow on the way up ends that climb.

    After a few batches whose gradients underflow, the scale rises to a value at which they would not have. An overflow
    at the new scale takes that rise back.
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
    """Set the scale to the power of two that brings the recent peak gradient closest to TARGET from below.

    The headroom above TARGET is for the gradients inside the network, which the step cannot measure. If one of those
    overflows anyway, the peak was too low an estimate, and is raised. Until a peak is known, the scale changes by the
    factor LEAP: down at an overflow, and up while every gradient is zero.
    """
    # The peak has decayed to almost zero and driven the scale far up, so the schedule starts again.
    if overflow and state.overflows and state.scale > LEAP * policy.init_scale:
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
    # While all gradients are zero the peak keeps decaying, so the exponent is capped to keep the scale finite.
    state.scale = 2.0 ** math.floor(min(math.log2(TARGET) - math.log2(state.peak), math.log2(policy.max_scale) + 1))


class MovingScales(Scales):
    """The scales of a run whose `loss_scale` is "dynamic" or "adaptive"."""

    def get(self, loss_id: LossId) -> float:
        return self.states[loss_id].scale if loss_id in self.states else self.policy.init_scale

    def to_search_from(self, loss_id: LossId) -> float | None:
        """Return the scale from which a search by trial backwards should start, or None if no search is needed.

        A scale needs a search until it has held once. A rise after underflows is only a guess, so where a search can
        run, it starts from the scale before the rise, and its result replaces the guess.
        """
        state = self.states[loss_id]
        return state.risen_from if state.has_just_risen else None if state.has_held else state.scale

    def found(self, loss_id: LossId, scale: float) -> None:
        """Adopt the scale that a search found. If it is no higher than before the last rise, that rise failed."""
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
            if state.scale < min(self.policy.min_scale, MIN_SCALE):  # it was saved under a schedule with no floor
                state.has_held, state.recover_to = True, self.policy.init_scale
            self._confine(state)

    def _confine(self, state: ScaleState) -> None:
        state.scale = min(max(state.scale, self.policy.min_scale), self.policy.max_scale)
        state.recover_to = min(state.recover_to, self.policy.max_scale)
        state.risen_from = state.risen_from if self.policy.loss_scale == "dynamic" else 0.0
