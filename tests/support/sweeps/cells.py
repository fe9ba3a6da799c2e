"""Runs the cells of a sweep, one process at a time."""

import functools
import gc
from dataclasses import dataclass

from support.sweeps import runs
from support.sweeps.programs import Program, as_variant
from support.sweeps.verdicts import NOT_APPLICABLE, judge, judge_bits, why_unusable
from support.sweeps.worker import Worker, WorkerLostError

import torch


@dataclass
class Result:
    name: str
    variant: str
    sample: int | None
    precision: str
    verdict: str
    reason: str
    has_weights: bool = False
    has_half_weights: bool = False
    traceback: str = ""


def _warm_up(options):
    """Do here what torch and Lightning do only once in a process, so that no worker has to."""
    # Autograd starts a thread for each device at its first backward, and a forked worker could not use those. So that
    # backward must come before the compiler, which under a CUDA build of torch pretends that there is a GPU.
    torch.ones((), requires_grad=True).backward()
    variant = "compiled" if any(one.startswith("compiled") for one in options.variants) else "eager"
    net = as_variant(torch.nn.Linear(2, 2), variant, options.backend)
    program = Program(net, torch.ones(2), lambda net, x: (net(x).sum(), x), "train", net)
    outcome = runs.run(lambda: program, "float32")
    if outcome.error:
        raise SystemExit(
            f"A linear layer does not train in float32, so nothing could be compared.\n{outcome.traceback}"
        )
    gc.collect()
    gc.freeze()  # A collection in a worker would copy every page that it visits.


def _outcome(worker, *arguments):
    try:
        return worker(*arguments)
    except WorkerLostError as error:
        return runs.Outcome(error=str(error))


def _results_of(case, options, plain, ours):
    exact = _outcome(plain, case, "float32")
    unusable = why_unusable(exact)
    for precision in options.precisions:
        if unusable:
            yield Result(*case, precision, NOT_APPLICABLE, unusable, traceback=exact.traceback)
            continue
        found = _outcome(ours, case, "ours", precision)
        if found.error:
            ours.stop()  # What the failed run has left behind must not fail the next cell.
        verdict = judge(precision, exact, found, functools.partial(_outcome, plain, case, "lightning", precision))
        if options.recompute and not found.error:
            verdict = judge_bits(found, found := _outcome(ours, case, "recomputing", precision))
        yield Result(*case, precision, *verdict, found.has_weights, found.has_half_weights, found.traceback)


def results(sweep, names, options):
    """Yield each cell's result. The references come from a process in which our plugin has never run."""

    def run(case, *subject):
        return runs.run(lambda: sweep.program(case, options), *subject)

    _warm_up(options)
    plain, ours = Worker(run, options.timeout), Worker(run, options.timeout)
    for name in names:
        try:
            for case in sweep.cases(name, options):
                yield from _results_of(case, options, plain, ours)
        finally:
            plain.stop()
            ours.stop()
