"""Finds a small set of modules that must run in float32, for the audit and for a forward that has overflowed."""

import re
from collections.abc import Sequence
from typing import Any, Protocol

from torch import nn

# These modules round nothing, so they are never candidates. Keeping one in float32 would only widen the input of what
# follows it, which may hide the real cause on one batch.
EXACT = (
    *(nn.Identity, nn.Flatten, nn.Unflatten, nn.ReLU, nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.PixelShuffle),
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
)
_MARGIN = 0.7  # the share of the tolerance that a search aims for, since other batches will differ


class Trials(Protocol):
    count: int  # the passes so far
    retries: int  # the further passes that a run may need

    def run(self, kept: tuple[str, ...]) -> tuple[Sequence[float], Any]:
        """Run with the `kept` modules in float32. The first result holds the errors."""


def outermost(names: set[str]) -> tuple[str, ...]:
    return tuple(sorted(name for name in names if not any(name.startswith(f"{other}.") for other in names)))


class Search:
    """Finds a small set of modules that must stay in float32 for one batch.

    The search starts with all modules in float32. It returns them to half precision by bisection, wherever the error
    stays low. Parents are tried before their children, so a parent stays in float32 only if its own code needs that. A
    module that runs after the one that loses the accuracy cannot bring it back, and so does not stay. Corresponding
    modules of repeated blocks are first tried as one group. The `pinned` modules always stay.
    """

    def __init__(self, trials: Trials, names: list[str], pinned: set[str], tolerance: float, passes: int) -> None:
        self._trials, self._limit = trials, trials.count + passes
        self._errors: dict[tuple[str, ...], float] = {}
        self.kept, self.cut_short = set(names), False
        least = self._error(self.kept)
        self._aim = _MARGIN * tolerance if least <= _MARGIN * tolerance else tolerance
        if least <= tolerance:
            roles: dict[str, set[str]] = {}
            for name in [name for name in names if name not in pinned]:
                role = re.sub(r"\d+(?=\.)", "*", name)
                # Reinserting the group moves it to the end of the dict, behind all of its parents.
                roles[role] = roles.pop(role, set()) | {name}
            self._let_go(list(roles.values()))
            self._let_go([{name} for name in names if name in self.kept - pinned])
        self.error = self._error(self.kept)

    def _error(self, kept: set[str]) -> float:
        if (names := outermost(kept)) not in self._errors:
            self._errors[names] = max(self._trials.run(names)[0])
        return self._errors[names]

    def _holds(self, kept: set[str]) -> bool:
        """Return whether the error is low enough with these modules in float32. If no passes are left, return False."""
        if outermost(kept) not in self._errors and self._trials.count + self._trials.retries >= self._limit:
            self.cut_short = True
            return False
        return self._error(kept) <= self._aim

    def _let_go(self, groups: list[set[str]]) -> None:
        """Return these groups to half precision if the error stays low. Otherwise try each half of the list in turn."""
        if self._holds(rest := self.kept.difference(*groups)):
            self.kept = rest
        elif len(groups) > 1:
            self._let_go(groups[: len(groups) // 2])
            self._let_go(groups[len(groups) // 2 :])
