"""The calls of `enable` that are in force, and what each has told the user."""

import os
import threading
import warnings
from typing import Any

_in_force: list["Enabled"] = []


class Enabled:
    """What `enable` returns. It is in force from that call on, until its `with` block ends, if it has one."""

    def __init__(self, precision: str | int | None, arguments: dict[str, Any]) -> None:
        self._precision, self._arguments = precision, arguments
        self._thread = threading.current_thread()
        self._reaches_other_threads = True
        self._told: set[str] = set()
        _in_force.append(self)

    def __enter__(self) -> "Enabled":
        # A library may train in threads of its own, so the main thread's blocks reach those. A worker's block does
        # not, since the trials of a search run side by side, each with its own settings or with none.
        self._thread = threading.current_thread()
        self._reaches_other_threads = self._thread is threading.main_thread()
        if self not in _in_force:
            _in_force.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self in _in_force:
            _in_force.remove(self)

    def plugin_arguments(self, programs: str) -> dict[str, Any]:
        """Return the arguments of the plugin for a program that has asked for the precision `programs`."""
        follows = self._precision is None and self._arguments.get("opt_level") is None and "16" in programs
        return {**self._arguments, "precision": programs if follows else self._precision}

    def tell_of_plugin(self, host: str, precision: str, programs: str) -> None:
        """Write one line to the log. It is not repeated, since some libraries build a Trainer for each prediction."""
        import logging

        instead = "" if precision == programs else f", where it would have used {programs}"
        line = f"precision-plugin runs this program's {host} in {precision}{instead}."
        if line not in self._told and os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0":
            self._told.add(line)
            logging.getLogger("precision_plugin").warning(line)


def leave_alone(host: str, reason: object) -> None:
    warnings.warn(f"precision-plugin leaves this {host} as the program has built it. {reason}", stacklevel=2)


def current() -> Enabled | None:
    """Return this thread's latest `enable`, or else the latest that reaches it from another thread."""
    thread, latest_first = threading.current_thread(), _in_force[::-1]
    own = [one for one in latest_first if one._thread is thread]
    return next(iter(own or [one for one in latest_first if one._reaches_other_threads]), None)
