"""Finds the operators that work in float32, but fail or lose digits under autocast, without the plugin and with it.

    python benchmarks/operators.py [NAME ...]
    PRECISION_PLUGIN_TEST_DEVICE=cuda python tests/on_device.py benchmarks/operators.py    # on the simulated device

tests/support/operators.py has the samples, and says how they are judged.
"""

import argparse
import sys
import warnings
from pathlib import Path

import torch
from measuring import DEVICE

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import operators


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="as OpInfo names them; default: all")
    parser.add_argument("--samples", type=int, default=8, help="of each operator in OpInfo")
    parser.add_argument("--plugin-only", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    names = arguments.names or operators.names()
    for precision, dtype in operators.PRECISIONS.items():
        contenders = {} if arguments.plugin_only else {"autocast": lambda dtype=dtype: torch.autocast(DEVICE, dtype)}
        with operators.plugin_forward(precision, DEVICE) as ours:
            for contender, forward in {**contenders, "the plugin": ours}.items():
                found = operators.faults(names, forward, dtype, DEVICE, arguments.samples)
                raising = sum(fault.raises for fault in found.values())
                print(f"{precision}, {contender}: {raising} raise, and {len(found) - raising} are off", flush=True)
        for name, fault in found.items():
            print(f"  {name}, {fault.variation}: {fault.text[:110]}")


if __name__ == "__main__":
    main()
