"""Puts things back after a step, even if Ctrl-C arrives in the middle of that."""

from collections.abc import Callable


class Undo:
    """Each action is added before the change that it undoes, and must bear being run twice."""

    def __init__(self) -> None:
        self._actions: list[Callable[[], object]] = []

    def add(self, action: Callable[[], object]) -> None:
        self._actions.append(action)

    def run(self) -> None:
        """The latest first. An action that was interrupted stays, for the next call."""
        while self._actions:
            try:
                self._actions[-1]()
            except Exception:
                self._actions.pop()
                raise
            self._actions.pop()
