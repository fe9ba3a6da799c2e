"""Runs several sweeps in one process, which then pays for its imports only once.

Each argument is `LABEL: ARGUMENTS`. The sweep leaves its cells in LABEL.jsonl, and its output and exit status in
LABEL.txt. Under the label `faults` the plugin has another fault in each precision but bf16-true.
"""

import contextlib
import os
import signal
import sys
from unittest import mock

from support.sweeps import command, runs

from precision_plugin import AmpPrecision


class Faulty(AmpPrecision):
    def backward(self, loss, *args, **kwargs):
        if self.precision == "16-mixed":
            raise RuntimeError("planted")
        if self.precision == "bf16-mixed":
            os.kill(os.getpid(), signal.SIGKILL)
        super().backward(loss * (0.9 if self.precision == "16-true" else 1), *args, **kwargs)


for job in sys.argv[1:]:
    label, arguments = job.split(":")
    plugin = Faulty if label == "faults" else runs.our_plugin
    with (
        open(f"{label}.txt", "w") as file,
        contextlib.redirect_stdout(file),
        mock.patch.object(runs, "our_plugin", plugin),
    ):
        print("exit status", command.main([*arguments.split(), "--results", f"{label}.jsonl"]))
