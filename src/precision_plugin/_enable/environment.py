"""What `precision-plugin run` tells its processes. Only the environment reaches the ranks that a launcher starts."""

import atexit
import contextlib
import json
import os
from typing import Any

from precision_plugin._enable import watcher

_SETTINGS = "PRECISION_PLUGIN_RUN"
# This names an empty folder, which the first Trainer removes. If it is still there at the end, none was built.
_MARKER = "PRECISION_PLUGIN_RUN_MARKER"


def for_command(precision: str | None, arguments: dict[str, Any], marker: str) -> dict[str, str]:
    """Return an environment in which each Python process starts with the plugin enabled."""
    paths = [os.path.join(os.path.dirname(__file__), "startup"), os.environ.get("PYTHONPATH")]
    ours = {_SETTINGS: json.dumps([precision, arguments, os.getpid()]), _MARKER: marker}
    return {**os.environ, **ours, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def join() -> tuple[str | None, dict[str, Any]] | None:
    """Return the precision and the arguments of this process, or None if a launcher has passed on PYTHONPATH alone."""
    if _SETTINGS not in os.environ:
        return None
    precision, arguments, command_id = json.loads(os.environ[_SETTINGS])
    if command_id == os.getpid():
        # The watcher can report only after the command, when a shell has shown its prompt or a container has stopped.
        atexit.register(watcher.report, os.environ.get(_MARKER, ""))
    return precision, arguments


def note_trainer() -> None:
    with contextlib.suppress(KeyError, OSError):
        os.rmdir(os.environ[_MARKER])
