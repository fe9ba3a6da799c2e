"""Ordinary programs under each host: our time and peak memory, over those of the host's own mixed precision.

    OMP_NUM_THREADS=1 python benchmarks/programs.py [PROGRAM ...] [--hosts trainer amp] [--sizes large]

The peer is the host's "bf16-mixed" with torch's fused AdamW, or its "16-mixed" under --float16. For amp that is a plain
loop under torch.autocast. On a CPU without hardware for the dtype, the peer is float32. "8-bit" is "bf16-true" with
state_bits=8 and stochastic_rounding=True, and "float32" is the host without the plugin.
"""

import argparse
import itertools
import sys
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import measuring
import torch
import workloads
from hosts import HOSTS, SMALLEST, Contender
from turns import Contest, Job, NoResult, Result

from precision_plugin._hardware import is_emulated

FLOAT32 = Contender("32-true")
SETTINGS = {
    "bf16-mixed": Contender("bf16-mixed", {}),
    "bf16-true": Contender("bf16-true", {}),
    "8-bit": Contender("bf16-true", SMALLEST),
    "16-mixed": Contender("16-mixed", {}),
    "16-true": Contender("16-true", {}),
    "float32": FLOAT32,
}
GROUPS = {"ordinary": workloads.ORDINARY, "held-out": workloads.HELD_OUT}
QUANTITIES = ("time", "memory")
WORST = 8  # cells that are named for each quantity


class Cell(NamedTuple):
    job: Job
    setting: str
    time: float
    memory: float


def cell_of(job: Job, setting: str, own: Result, peer: Result) -> Cell:
    """Each turn is compared with the peer's turn of the same round, when the machine was about as fast."""
    time = median(ours / theirs for ours, theirs in zip(own.turns, peer.turns, strict=True))
    return Cell(job, setting, time, own.peak / peer.peak)


def measure(contest: Contest, jobs: Sequence[Job], settings: Sequence[str], rounds: int) -> tuple[list[Cell], bool]:
    """Print a row for each job as soon as it is done. Return the cells, and whether any run has failed."""
    times, memories = ([f"{quantity}: {name}" for name in settings] for quantity in QUANTITIES)
    measuring.print_header([*Job._fields, "peer, ms", *times, "peer, MB", *memories])
    cells, has_failed = [], False
    for job in jobs:
        if job.size != "large" and job.host == jobs[0].host:
            # Each kernel checks itself at its first use in a process, in more memory than a small program needs.
            contest.run(job, rounds=0)
        peer, *others = results = contest.run(job, rounds)
        has_failed |= any(isinstance(one, NoResult) and one.is_failure for one in results)
        if isinstance(peer, NoResult):
            measuring.print_row([*job, peer.reason, *[""] * (2 * len(settings) + 1)])
            continue
        columns = [(f"{1e3 * median(peer.turns):.3g}", f"{peer.peak / 1e6:.3g}")]
        for setting, own in zip(settings, others, strict=True):
            if isinstance(own, NoResult):
                columns.append((own.reason, ""))
            else:
                cells.append(cell := cell_of(job, setting, own, peer))
                columns.append((f"{cell.time:.2f}", f"{cell.memory:.2f}"))
        measuring.print_row([*job, *itertools.chain(*zip(*columns, strict=True))])
    print()
    return cells, has_failed


def print_summary(cells: Sequence[Cell], sizes: Sequence[str], settings: Sequence[str]) -> None:
    """Print a row for each program, with the worst of the hosts in each column."""

    def worst(program: str, quantity: str, setting: str) -> str:
        own = [cell for cell in cells if (cell.job.program, cell.setting) == (program, setting)]
        by_size = [[getattr(cell, quantity) for cell in own if cell.job.size == size] for size in sizes]
        return "; ".join(f"{max(ratios):.2f}" for ratios in by_size if ratios)

    print(f"The worst of the hosts ({'; '.join(sizes)}):\n")
    columns = list(itertools.product(QUANTITIES, settings))
    programs = dict.fromkeys(cell.job.program for cell in cells)
    rows = [[program, *(worst(program, *column) for column in columns)] for program in programs]
    measuring.print_table(["program", *map(": ".join, columns)], rows)


def print_worst(cells: Sequence[Cell]) -> None:
    for quantity in QUANTITIES:
        ranked = sorted(((getattr(cell, quantity), cell) for cell in cells), reverse=True)
        ratios = [ratio for ratio, _ in ranked]
        above = f"{sum(ratio > 1.2 for ratio in ratios)} of {len(ratios)} cells are above 1.2"
        print(f"In {quantity}, the median is {median(ratios):.2f}, and {above}. The worst are:\n")
        for ratio, cell in ranked[:WORST]:
            print(f"- {ratio:.2f}: {', '.join(cell.job)}, {cell.setting}")
        print()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = f"{', '.join(workloads.ORDINARY)}; or a group: ordinary, which is the default, or held-out"
    parser.add_argument("programs", nargs="*", metavar="PROGRAM", help=names)
    parser.add_argument("--hosts", nargs="+", choices=list(HOSTS), default=list(HOSTS))
    parser.add_argument("--sizes", nargs="+", choices=["toy", "small", "large"], default=["small", "large"])
    parser.add_argument("--settings", nargs="+", choices=list(SETTINGS), help="default: ours in the peer's dtype")
    parser.add_argument("--float16", action="store_true", help="compare float16 in the place of bfloat16")
    parser.add_argument(
        "--rounds", type=int, default=5, help="turns of each contender, and more if they are short; default: 5"
    )
    arguments = parser.parse_args()
    arguments.programs = [name for one in arguments.programs or ["ordinary"] for name in GROUPS.get(one, [one])]
    if unknown := [name for name in arguments.programs if name not in workloads.ALL]:
        parser.error(f"there is no program {unknown[0]!r}; choose from {names}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    peer = Contender("16-mixed" if arguments.float16 else "bf16-mixed")
    settings = arguments.settings or [name for name, one in SETTINGS.items() if one.dtype is peer.dtype]
    if not measuring.GPU and is_emulated(torch.device("cpu"), peer.dtype):
        peer = FLOAT32
    jobs = list(itertools.starmap(Job, itertools.product(arguments.programs, arguments.sizes, arguments.hosts)))
    with Contest([peer, *(SETTINGS[name] for name in settings)]) as contest:
        name = "float32" if peer.dtype is torch.float32 else peer.precision
        print(f"{measuring.hardware()}. The peer is each host's own {name}, with fused AdamW.\n")
        cells, has_failed = measure(contest, jobs, settings, arguments.rounds)
    if cells and len(arguments.hosts) > 1:
        print_summary(cells, arguments.sizes, settings)
    if cells:
        print_worst(cells)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
