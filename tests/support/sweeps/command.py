"""The command line of `scripts/sweep`."""

import argparse
import dataclasses
import fnmatch
import importlib
import json
import logging
import os
import warnings

from support.harness import HALF_PRECISIONS
from support.sweeps import cells, report
from support.sweeps.programs import shuffled
from support.sweeps.verdicts import BOTH_FAIL, NOT_APPLICABLE, WORSE

DESCRIPTION = """Compare the plugin with float32, and with Lightning's own plugin of the same precision.

A cell is 'worse' if ours raises where Lightning's runs, or if our error against float32 is above both the tolerance of
16 bits and three times Lightning's error. It is 'both fail' if ours departs from float32 and Lightning's does too, and
'not applicable' if float32 cannot run it. The exit status is 1 if any cell is worse, and 2 if none was applicable."""
VARIANTS = """The variants of modules are eager, no_grad, compiled and compiled-no_grad. Those of architectures are
plain, checkpointed, lora, generate, subclass, subclass-checkpointed, compiled and compiled-no_grad."""


def _parser():
    parser = argparse.ArgumentParser("scripts/sweep", description=DESCRIPTION, epilog=VARIANTS)
    add = parser.add_argument
    add("sweep", choices=["modules", "architectures"])
    add("names", nargs="*", metavar="NAME", help="such as Linear, 'Conv*' or llama; by default all")
    add("--precision", action="append", dest="precisions", choices=[*HALF_PRECISIONS, "all"],
        help="may be repeated; by default all for modules, and bf16-true for architectures")  # fmt: skip
    add("--variant", action="append", dest="variants", metavar="VARIANT", help="may be repeated; by default all")
    add("--backend", default="aot_eager", help="of torch.compile; by default %(default)s")
    add("--draw", type=int, metavar="N", help="take only this many of the names")
    add("--seed", type=int, default=0, help="chooses the names, samples and compiled architectures that are drawn")
    add("--samples", type=int, default=8, metavar="N", help="of each module; by default at most %(default)s")
    add("--compiled-samples", type=int, default=2, metavar="N", help="how many of them are compiled; by default 2")
    add("--sample", type=int, metavar="INDEX", help="take only this sample of each module")
    add("--compile-all", action="store_true", help="compile each architecture; by default a third, or those named")
    add("--recompute", action="store_true", help="ask instead whether recompute_activations changes any bit")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="for one run; by default %(default)s")
    add("--results", default=os.devnull, metavar="FILE", help="write each cell there at once, as a line of JSON")
    add("--verbose", action="store_true", help="print every cell, and tracebacks")
    return parser


def _parse(arguments):
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    sweep = importlib.import_module(f"support.sweeps.{options.sweep}")
    options.precisions = options.precisions or sweep.PRECISIONS
    options.precisions = HALF_PRECISIONS if "all" in options.precisions else options.precisions
    options.variants = options.variants or sweep.VARIANTS
    if unknown := set(options.variants) - set(sweep.VARIANTS):
        parser.error(f"{options.sweep} have no variant {min(unknown)}. They have {', '.join(sweep.VARIANTS)}.")
    names = sweep.names()
    if unknown := [pattern for pattern in options.names if not fnmatch.filter(names, pattern)]:
        parser.error(f"{unknown[0]} matches none of the {options.sweep}. They are {', '.join(names)}.")
    names = {name for pattern in options.names or ["*"] for name in fnmatch.filter(names, pattern)}
    return sweep, sorted(shuffled(sorted(names), options.seed)[: options.draw]), options


def main(arguments):
    sweep, names, options = _parse(arguments)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    results = []
    with open(options.results, "w") as file:
        for result in cells.results(sweep, names, options):
            results.append(result)
            print(json.dumps(dataclasses.asdict(result)), file=file, flush=True)
            if options.verbose or result.verdict in (WORSE, BOTH_FAIL):
                print(report.line(result), flush=True)
            if options.verbose and result.traceback:
                print(result.traceback, flush=True)
    print("", report.table(results), sweep.note(options), sep="\n")
    verdicts = {result.verdict for result in results}
    return 1 if WORSE in verdicts else 2 if verdicts <= {NOT_APPLICABLE} else 0
