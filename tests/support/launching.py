"""Runs a script of workers/ in a process of its own, on loopback."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from support import TESTS
from support.devices import ON_CPU

import pytest

WORKERS = Path(__file__).parent / "workers"


def with_libraries(monkeypatch):
    """Let the processes that this test starts import what requirements-libraries.txt lists, without telemetry."""
    if not (folder := Path(sys.prefix, "libraries")).exists():
        pytest.skip("scripts/setup has not installed the libraries into this environment")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    for name, value in dict(RAY_USAGE_STATS_ENABLED="0", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1").items():
        monkeypatch.setenv(name, value)


def launch(script, folder, *arguments, device=ON_CPU):
    return launch_command([sys.executable, WORKERS / script, *arguments], folder, device, script)


def launch_command(command, folder, device=ON_CPU, name="command"):
    loopback = dict(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    environment = {**os.environ, **loopback, **device, "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    log = folder / f"{name}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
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
