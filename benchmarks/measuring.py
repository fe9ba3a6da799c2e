"""Clocks, memory gauges and tables for the benchmarks."""

import ctypes
import logging
import platform
import re
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

import pytorch_lightning as pl
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
warnings.simplefilter("ignore")
for name in ("pytorch_lightning", "lightning_fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def trainer(plugin: object, **options: object) -> pl.Trainer:
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    return pl.Trainer(accelerator=DEVICE, devices=1, plugins=[plugin], **quiet, **options)


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch:
    """Times what is done, or queued on a GPU, from now until `stop`.

    On a GPU it starts when the device is idle, so that all of the host's work counts. With `busy`, it
    starts behind 20 ms of queued work, as after a backward that the host has run ahead of.
    """

    def __init__(self, busy: bool = False) -> None:
        self.busy, self._start = busy, now()
        if DEVICE == "cuda":
            self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            if busy:
                torch.cuda._sleep(40_000_000)  # cycles, at 2 GHz
            self._events[0].record()

    def stop(self) -> float:
        if DEVICE == "cpu":
            return now() - self._start
        start, end = self._events
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3


def _status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def reset_peak() -> int:
    """Return the bytes in use now. On a CPU this is the resident size, and needs Linux."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS")


def peak() -> int:
    return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else _status("VmHWM")


def hardware() -> str:
    from precision_plugin._kernels.backends import backend_name

    if DEVICE == "cuda":
        return f"{torch.cuda.get_device_name()}, {backend_name(torch.device('cuda:0'))}, torch {torch.__version__}"
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = f"{named[1] if named else platform.machine()}, {torch.get_num_threads()} threads"
    return f"{processor}, {backend_name(torch.device('cpu'))}, torch {torch.__version__}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


class BatchClock(pl.Callback):
    """Times whole batches, from one's start to the next one's, without a hook that could read gradients."""

    def __init__(self) -> None:
        self.starts: list[float] = []

    def on_train_batch_start(self, *_: object) -> None:
        self.starts.append(now())

    def times(self, warm_up: int) -> list[float]:
        return [
            later - earlier for earlier, later in zip(self.starts[warm_up:], self.starts[warm_up + 1 :], strict=False)
        ]
