"""Holds Ctrl-C back while weights are being changed, so that a step is taken whole or not at all."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps each call in an enum, which costs more than the call
import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


class _Guard:
    """A handler that passes the first signal on later. A second goes through at once, in case the step hangs."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler, self.holds, self._pending = handler, True, False

    def __call__(self, number: int, frame: Any) -> None:
        self._pending = self.holds and not self._pending
        if not self._pending:
            self.handler(number, frame)

    def let_through(self) -> None:
        self.holds = False
        if self._pending:
            self(_signal.SIGINT, None)


def _handler() -> Any:
    """None outside the main thread, which no signal interrupts."""
    return _signal.getsignal(_signal.SIGINT) if threading.current_thread() is threading.main_thread() else None


def uninterrupted(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Ctrl-C during the function takes effect when it has returned."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not callable(handler := _handler()) or (isinstance(handler, _Guard) and handler.holds):
            return function(*args, **kwargs)
        _signal.signal(_signal.SIGINT, guard := _Guard(handler))
        try:
            return function(*args, **kwargs)
        finally:
            if _handler() is guard:  # user code may have set its own
                _signal.signal(_signal.SIGINT, handler)
            guard.let_through()

    return wrapper


def interruptible(function: Callable[[], _R]) -> _R:
    """Call it, within an `uninterrupted` function, so that Ctrl-C ends it at once."""
    if not isinstance(guard := _handler(), _Guard) or not guard.holds:
        return function()
    try:
        guard.let_through()
        return function()
    finally:
        guard.holds = True
