"""Searches for the modules to keep in float32, and checks what it finds on batches that it did not search on."""

import re
from typing import NamedTuple

from torch import nn

from precision_plugin._extras.trials import Trials

# They round nothing. In float32 one would only widen what follows it, which may hide the cause on one batch.
_EXACT = (
    *(nn.Identity, nn.Flatten, nn.Unflatten, nn.ReLU, nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.PixelShuffle),
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
)
_MARGIN = 0.7  # the share of the tolerance that a search aims for, since other batches will differ


class Advice(NamedTuple):
    kept: list[str]
    error: float  # the largest, over all batches
    unseen: int  # how many of those the search did not see
    cut_short: bool


def _outermost(names: set[str]) -> tuple[str, ...]:
    return tuple(sorted(name for name in names if not any(name.startswith(f"{other}.") for other in names)))


class _Search:
    """Starts with all modules in float32, and lets them go, half of them at a time, wherever the error stays low.

    Parents go before their children, so a parent stays only for its own code. A module after the one that has lost
    the digits cannot bring them back, and so it goes. Like modules of repeated blocks are first tried as one.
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
                roles[role] = roles.pop(role, set()) | {name}  # it moves to the end, behind all of its parents
            self._let_go(list(roles.values()))
            self._let_go([{name} for name in names if name in self.kept - pinned])
        self.error = self._error(self.kept)

    def _error(self, kept: set[str]) -> float:
        if (names := _outermost(kept)) not in self._errors:
            self._errors[names] = max(self._trials.run(names)[0])
        return self._errors[names]

    def _holds(self, kept: set[str]) -> bool:
        if _outermost(kept) not in self._errors and self._trials.count + self._trials.retries >= self._limit:
            self.cut_short = True
            return False
        return self._error(kept) <= self._aim

    def _let_go(self, groups: list[set[str]]) -> None:
        if self._holds(rest := self.kept.difference(*groups)):
            self.kept = rest
        elif len(groups) > 1:
            self._let_go(groups[: len(groups) // 2])
            self._let_go(groups[len(groups) // 2 :])


def advise(
    root: nn.Module, called: list[str], first: Trials, others: list[Trials], tolerance: float, passes: int
) -> Advice:
    """Where the advice fails on another batch, the search goes on with that one, and only adds modules."""
    names = [name for name in called if type(root.get_submodule(name)) not in _EXACT]
    batch, unseen, kept, cut_short = first, list(others), set[str](), False
    while True:
        search = _Search(batch, names, kept, tolerance, passes)
        kept, cut_short = search.kept, cut_short or search.cut_short
        if search.error > tolerance:
            return Advice([], search.error, 0, cut_short)
        errors = {one: max(one.run(_outermost(kept))[0]) for one in (first, *others) if one is not batch}
        if not (failed := [one for one in unseen if errors[one] > tolerance]):
            listed = [name for name in names if name in _outermost(kept)]
            return Advice(listed, max([search.error, *errors.values()]), len(unseen), cut_short)
        unseen.remove(batch := max(failed, key=errors.__getitem__))
