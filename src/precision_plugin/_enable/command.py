"""`precision-plugin run`: runs a command whose Python processes all start with the plugin enabled."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from precision_plugin._enable import environment, watcher


def _read(precision: str | None, settings: Sequence[str]) -> tuple[str | None, dict[str, Any]]:
    from precision_plugin._enable.arguments import from_command_line

    try:
        return from_command_line(precision, settings)
    except TypeError as error:
        raise ValueError(str(error)) from None


def _program(command: Sequence[str]) -> str:
    if not command:
        raise ValueError("Name the command after --, as in: precision-plugin run --precision bf16 -- python train.py")
    if (program := shutil.which(command[0])) is None:
        advice = "Check its name and PATH. A script needs `python` before it"
        if "=" in command[0]:
            advice = "Give each setting a --set of its own, and put variables before `precision-plugin`"
        raise ValueError(f"{command[0]!r} is no command that can be run. {advice}.")
    return program


def run(precision: str | None, settings: Sequence[str], command: Sequence[str]) -> int:
    """Replace this process by the command, so that its signals, its terminal and its exit status are its own."""
    program = _program(command)
    # The check imports torch, which changes what the command would inherit: variables, and the cores that it may use.
    with ProcessPoolExecutor(1) as checker:
        precision, arguments = checker.submit(_read, precision, settings).result()
    marker = tempfile.mkdtemp(prefix="precision-plugin-")
    variables = environment.for_command(precision, arguments, marker)
    if sys.platform == "win32":  # it cannot replace a process, but sends Ctrl-C to each one of the console
        signal.signal(signal.SIGINT, lambda *_: None)
        status = subprocess.call([program, *command[1:]], env=variables)
        watcher.report(marker)
        return status
    watched, held = os.pipe()
    script = [sys.executable, "-I", "-S", watcher.__file__, marker]
    subprocess.run(script, stdin=watched, stdout=subprocess.DEVNULL, start_new_session=True)
    os.set_inheritable(held, True)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program, list(command), variables)
    except OSError as error:
        os.rmdir(marker)
        raise ValueError(
            f"{command[0]!r} cannot be run: {error.strerror}. Put its interpreter, such as `python`, before it."
        ) from None
