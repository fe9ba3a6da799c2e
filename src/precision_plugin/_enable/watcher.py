"""Tells the user if the command of `precision-plugin run` has ended without building a Trainer.

The command takes over the process of `run`, so this file runs beside it as a script. Its input is a pipe that only the
command holds open, and that therefore ends when the command does.
"""

import contextlib
import os
import select
import sys

MESSAGE = (
    "precision-plugin: the command built no Trainer, Fabric or Accelerator on this machine, so the plugin did nothing "
    "here. If it did train in one, install precision-plugin for the Python that it uses, and check that it keeps "
    "PYTHONPATH, which python -I and -E do not."
)


def report(marker: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(marker)
        print(MESSAGE, file=sys.stderr)


# The fork keeps the watcher from being a child of the command, which might wait for all of its children.
if __name__ == "__main__" and os.fork() == 0:
    while os.path.exists(sys.argv[1]) and not select.select([sys.stdin], [], [], 1)[0]:
        pass
    report(sys.argv[1])
