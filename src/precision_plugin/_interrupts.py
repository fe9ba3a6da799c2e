"""Delays Ctrl-C while weights are being changed, so that a step is taken completely or not at all."""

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
    """A SIGINT handler that delays the first signal. A second signal is handled at once, in case the step hangs."""

    handler: Callable[..., Any]
    holds: bool = True
    is_pending: bool = False

    def __call__(self, number: int, frame: Any) -> None:
        self.is_pending = self.holds and not self.is_pending
        if not self.is_pending:
            self.handler(number, frame)


def _handler() -> Any:
    """Return the current SIGINT handler, or None outside the main thread, since signals interrupt only that thread."""
    return _signal.getsignal(_signal.SIGINT) if threading.current_thread() is threading.main_thread() else None


def uninterrupted(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Decorate a function, so that a Ctrl-C during the call takes effect only when the function has ended."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not callable(handler := _handler()) or (isinstance(handler, _Guard) and handler.holds):
            return function(*args, **kwargs)
        _signal.signal(_signal.SIGINT, guard := _Guard(handler))
        try:
            return function(*args, **kwargs)
        finally:
            if _handler() is guard:  # user code may have installed a handler of its own meanwhile
                _signal.signal(_signal.SIGINT, handler)
            guard.holds = False
            if guard.is_pending:
                guard(_signal.SIGINT, None)

    return wrapper


def interruptible(function: Callable[[], _R]) -> _R:
    """Call `function` so that Ctrl-C ends it at once, even from within an `uninterrupted` function."""
    if not isinstance(guard := _handler(), _Guard) or not guard.holds:
        return function()
    try:
        guard.holds = False
        if guard.is_pending:
            guard(_signal.SIGINT, None)
        return function()
    finally:
        guard.holds = True
