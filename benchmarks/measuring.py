"""Clocks, memory gauges and tables for the benchmarks."""

import contextlib
import ctypes
import gc
import itertools
import logging
import multiprocessing
import os
import platform
import re
import sys
import time
import unittest.mock
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from precision_plugin._autocast import registration
from precision_plugin._compat import scope
from precision_plugin._kernels.choice import VARIABLE, backend_for, choice_for

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
warnings.simplefilter("ignore")
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints a line at each start and stop
for name in ("pytorch_lightning", "lightning_fabric", "precision_plugin"):
    logging.getLogger(name).setLevel(logging.ERROR)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GPU = DEVICE == "cuda"
IS_SIMULATED = GPU and not torch.backends.cuda.is_built()


def trainer(plugin: object, **options: object) -> pl.Trainer:
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    return pl.Trainer(accelerator=DEVICE, devices=1, plugins=[plugin], **(quiet | options))


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    """With a peak of its own. On a CPU that takes a new process."""
    if GPU:
        gc.collect()
        reset_peak()
        return function(*arguments)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


@contextlib.contextmanager
def torch_back_end() -> Iterator[None]:
    with unittest.mock.patch.dict(os.environ, {VARIABLE: "torch"}):
        choice_for.cache_clear()
        yield
    choice_for.cache_clear()


@contextlib.contextmanager
def fast_half_products() -> Iterator[None]:
    """Lend a peer our half products for a CPU that has none, where its time is not what is measured."""
    registration.register("cpu", torch.bfloat16)
    with scope.entered(scope.Settings(has_rules=False, is_scaled=False)):
        yield


def torchs_half_products() -> contextlib.AbstractContextManager[object]:
    return unittest.mock.patch.object(registration, "cpu_multiplies", return_value=True)


class Moment:
    """Now; on a GPU, when the device has done what is queued now. Taking one does not wait."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._time, self._event = clock(), None
        if GPU:
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def __sub__(self, earlier: "Moment") -> float:
        if self._event is None:
            return self._time - earlier._time
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1e3


def start(busy: bool) -> Moment:
    """With the GPU idle, so that all of the host's work counts.

    With `busy`, behind 20 ms of queued work instead, as after a backward that the host has run ahead of.
    """
    if GPU:
        torch.cuda.synchronize()
        if busy:
            torch.cuda._sleep(40_000_000)  # cycles, at 2 GHz
    return Moment()


def _status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def resident() -> int:
    ctypes.CDLL(None).malloc_trim(0)
    return _status("VmRSS")


def reset_peak() -> int:
    """Return the bytes in use now. On a CPU this is the resident size, and needs Linux."""
    if GPU:
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    size = resident()
    Path("/proc/self/clear_refs").write_text("5")
    return size


def peak() -> int:
    return torch.cuda.max_memory_allocated() if GPU else _status("VmHWM")


class TensorPeak:
    """The most bytes that torch's allocator has held at once for tensors that were made within this context.

    It needs no new process, and leaves out what `malloc` or CUDA's cache keeps. On a CPU the allocator reports only to
    torch's profiler, which slows everything down until `stop`.
    """

    def __enter__(self) -> "TensorPeak":
        self._profiling = contextlib.ExitStack()
        if GPU:
            self._base = reset_peak()
        else:
            self._profiler = self._profiling.enter_context(torch.autograd.profiler.profile(profile_memory=True))
            torch.autograd._enable_record_function(False)  # to record each operator too would take seconds
            self._profiling.callback(torch.autograd._enable_record_function, True)
        return self

    def __exit__(self, *_: object) -> None:
        self._profiling.close()

    def stop(self) -> int:
        if GPU:
            return peak() - self._base
        self._profiling.close()
        events = [event for event in self._profiler.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return max(itertools.accumulate(event.nbytes() for event in events))


def hardware() -> str:
    if GPU:
        return f"{torch.cuda.get_device_name()}, {backend_for(torch.device('cuda:0')).name}, torch {torch.__version__}"
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    threads = torch.get_num_threads()
    processor = f"{named[1] if named else platform.machine()}, {threads} {'thread' if threads == 1 else 'threads'}"
    return f"{processor}, {backend_for(torch.device('cpu')).name}, torch {torch.__version__}"


def print_row(row: Sequence[object]) -> None:
    print("| " + " | ".join(map(str, row)) + " |", flush=True)


def print_header(header: Sequence[str]) -> None:
    print_row(header)
    print_row(["---"] * len(header))


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print_header(header)
    for row in rows:
        print_row(row)
    print(flush=True)


class BatchClock(pl.Callback):
    """Times whole batches, from one's start to the next one's, without a hook that could read gradients."""

    def __init__(self) -> None:
        self.starts: list[Moment] = []

    def on_train_batch_start(self, *_: object) -> None:
        self.starts.append(Moment())

    def times(self, warm_up: int) -> list[float]:
        return [
            later - earlier for earlier, later in zip(self.starts[warm_up:], self.starts[warm_up + 1 :], strict=False)
        ]
