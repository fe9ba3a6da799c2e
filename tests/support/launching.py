"""Runs a script of workers/ in a process of its own, on loopback."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from support import TESTS
from support.devices import ON_CPU

WORKERS = Path(__file__).parent / "workers"


def launch(script, folder, *arguments, device=ON_CPU):
    loopback = dict(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    environment = {**os.environ, **loopback, **device, "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    log = folder / f"{script}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, WORKERS / script, *arguments],
            cwd=folder,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            process.wait(900)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # a rank that was left waiting
    return process.returncode, log.read_text()[-6000:]
