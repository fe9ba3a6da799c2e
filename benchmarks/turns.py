"""Lets contenders train the same program at the same time, and take turns at it.

Each contender has a process of its own for the whole benchmark. The plugin's kernels stay registered once a run has
used them, so in a shared process they would slow the peer down. Only one process works at a time, and a turn is so
short that a drift in the machine's speed meets all contenders alike.
"""

import contextlib
import gc
import itertools
import logging
import math
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Generator, Iterator, Sequence
from multiprocessing.connection import Connection
from statistics import median
from typing import NamedTuple

import measuring
import torch
import workloads
from hosts import HOSTS, Contender
from measuring import DEVICE, GPU, Moment
from torch import Tensor

_IS_TIMED_GPU = GPU and not measuring.IS_SIMULATED
WARM_UP = 4 if _IS_TIMED_GPU else 2  # batches; the second is the first that begins with the optimizer's state in memory
TURN = 0.05 if GPU else 0.002  # seconds, after which a contender starts no further batch in its turn
# A turn's first batch finds cold caches, or an idle GPU. It counts only if it takes more than this many seconds.
LONG = math.inf if _IS_TIMED_GPU else 0.025
ROUND = 0.2  # seconds. If the rounds are shorter than this, there are more of them than were asked for.


class Job(NamedTuple):
    program: str
    size: str
    host: str


class Result(NamedTuple):
    peak: int  # in bytes
    turns: list[float]  # the median time of a batch in each turn, in seconds


class NoResult(NamedTuple):
    reason: str
    is_failure: bool = False


def _has_one_thread() -> bool:
    return not GPU and torch.get_num_threads() == 1


class _Batches:
    """The same batch again and again, for as long as the pipe grants turns. A batch ends when the next is asked for.

    The first batches are a warm-up. After them the peak of memory is sent, and after each turn its time.
    """

    def __init__(self, batch: Sequence[Tensor], pipe: Connection, memory: measuring.TensorPeak) -> None:
        self._batch, self._pipe, self._memory = batch, pipe, memory

    def __len__(self) -> int:
        return sys.maxsize // 2  # without a length, the Trainer would ask for each batch one batch early

    def __iter__(self) -> Iterator[Sequence[Tensor]]:
        yield from [self._batch] * WARM_UP
        self._pipe.send(self._memory.stop())
        while self._pipe.recv():
            seconds = yield from self._timed(0)
            if seconds < LONG:
                seconds = yield from self._timed(TURN)
            self._pipe.send(seconds)

    def _timed(self, seconds: float) -> Generator[Sequence[Tensor], None, float]:
        """Yield at least one batch, and more until the time is over. Return the median of their times."""
        # On one thread the process's own clock gives the same time, less what other processes have taken of it.
        clock = time.process_time if _has_one_thread() else time.perf_counter
        moments, end = [Moment(clock)], time.perf_counter() + seconds
        while len(moments) == 1 or time.perf_counter() < end:
            yield self._batch
            moments.append(Moment(clock))
        return median(later - earlier for earlier, later in itertools.pairwise(moments))


def _train(job: Job, contender: Contender, pipe: Connection) -> NoResult | None:
    workload = workloads.ALL[job.program]
    torch.manual_seed(0)
    with measuring.TensorPeak() as memory:
        try:
            with torch.device(DEVICE):
                program = workload.build(*workload.sizes["gpu" if GPU and job.size == "large" else job.size])
        except ModuleNotFoundError as error:
            return NoResult(f"needs {error.name}")
        if not contender.can_train(program):
            return NoResult("not offered")
        for network in program.networks if contender.change else ():
            contender.change(network)
        HOSTS[job.host](program, contender, _Batches(program.batch, pipe, memory))
    return None


def _serve(contender: Contender, pipe: Connection) -> None:
    """Train each job that arrives. The last message about a job is None, or else why it has no result."""
    logging.disable(logging.WARNING)
    if _has_one_thread():  # all contenders take the same core, since one core may be slower than another for seconds
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    while True:
        job = pipe.recv()
        try:
            outcome = _train(job, contender, pipe)
        except Exception as error:
            traceback.print_exc()
            outcome = NoResult(type(error).__name__, is_failure=True)
        # The job's tensors must be gone before the next peak is taken. What is left has been imported, and freezing
        # it keeps later collections short.
        gc.collect()
        gc.freeze()
        if GPU:
            torch.cuda.empty_cache()
        pipe.send(outcome)


class Contest:
    """The processes of some contenders. Use it as a context, and before this process has computed anything."""

    def __init__(self, contenders: Sequence[Contender]) -> None:
        self._pipes: list[Connection] = []
        self._processes = contextlib.ExitStack()
        # A fork saves the seconds of the imports, but CUDA does not survive one.
        context = multiprocessing.get_context("spawn" if torch.backends.cuda.is_built() else "fork")
        for contender in contenders:
            ours, theirs = context.Pipe()
            (process := context.Process(target=_serve, args=(contender, theirs), daemon=True)).start()
            theirs.close()
            self._processes.callback(process.kill)  # the Trainer's handler would put SIGTERM off
            self._pipes.append(ours)

    def __enter__(self) -> "Contest":
        return self

    def __exit__(self, *_: object) -> None:
        self._processes.close()

    def run(self, job: Job, rounds: int) -> list[Result | NoResult]:
        """Return what each contender has achieved in at least so many turns."""
        results: dict[Connection, Result | NoResult] = {}
        for pipe in self._pipes:
            answer = _ask(pipe, job)
            results[pipe] = answer if isinstance(answer, NoResult) else Result(answer, [])
        done, end, goes_on = 0, time.perf_counter() + rounds * ROUND, True
        while goes_on:
            goes_on = done < rounds or time.perf_counter() < end  # the last round ends each contender's run
            for pipe, result in results.items():
                if isinstance(result, Result):
                    if isinstance(answer := _ask(pipe, goes_on), NoResult):
                        results[pipe] = answer
                    elif goes_on:
                        result.turns.append(answer)
            done += 1
        return list(results.values())


def _ask(pipe: Connection, request: Job | bool) -> float | NoResult | None:
    pipe.send(request)
    return pipe.recv()
