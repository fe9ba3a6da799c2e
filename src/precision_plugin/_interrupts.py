"""Holds Ctrl-C back while weights are being changed, so that a step is taken whole or not at all."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps each call in an enum, which costs more than the call
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


@dataclass
class _Guard:
    """A handler that passes the first signal on later. A second goes through at once, in case the step hangs."""

    handler: Callable[..., Any]
    holds: bool = True
    is_pending: bool = False

    def __call__(self, number: int, frame: Any) -> None:
        self.is_pending = self.holds and not self.is_pending
        if not self.is_pending:
            self.handler(number, frame)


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
            guard.holds = False
            if guard.is_pending:
                guard(_signal.SIGINT, None)

    return wrapper


def interruptible(function: Callable[[], _R]) -> _R:
    """Call it, within an `uninterrupted` function, so that Ctrl-C ends it at once."""
    if not isinstance(guard := _handler(), _Guard) or not guard.holds:
        return function()
    try:
        guard.holds = False
        if guard.is_pending:
            guard(_signal.SIGINT, None)
        return function()
    finally:
        guard.holds = True
