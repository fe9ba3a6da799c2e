"""AdamW's step over GPT-2's shapes with each memory setting, beside the optimizers that save memory today.

    pip install bitsandbytes torchao deepspeed ninja
    python benchmarks/low_memory.py [name ...] [--rounds 3]

Each contender has a process of its own in each round, and they take turns. The clock covers `optimizer.step()`.
Under the plugin that includes the search for an overflow, which the others leave out. The peak is that of the
whole process, less its size before the model was made.
"""

import argparse
import ctypes
import functools
import importlib
import multiprocessing
from collections import defaultdict
from statistics import median

import measuring
import shapes
import torch
from lightning_fabric import Fabric
from step import Gradients
from torch import nn

from precision_plugin.fabric import AmpPrecision

ADAMW = "torch.optim.AdamW"
CONTENDERS = {  # the optimizer, its keywords, and the plugin's
    "torch fused": (ADAMW, dict(fused=True), None),
    "FusedAdamW": ("precision_plugin.optim.FusedAdamW", {}, None),
    "FusedAdamW, 8 bits": ("precision_plugin.optim.FusedAdamW", dict(state_bits=8), None),
    "bf16-true": (ADAMW, {}, {}),
    "bf16-true, 8 bits": (ADAMW, {}, dict(state_bits=8)),
    "bf16-true, 8 bits, stochastic": (ADAMW, {}, dict(state_bits=8, stochastic_rounding=True)),
    "DeepSpeed": ("deepspeed.ops.adam.DeepSpeedCPUAdam", {}, None),
    "bitsandbytes": ("bitsandbytes.optim.AdamW8bit", {}, None),
    "torchao": ("torchao.optim.AdamW8bit", {}, None),
}


def run(name: str) -> tuple[list[float], float]:
    ctypes.CDLL(None).mallopt(-3, 2**17)  # M_MMAP_THRESHOLD: a freed tensor goes back to the system at once
    path, keywords, plugin = CONTENDERS[name]
    module, _, kind = path.rpartition(".")
    make = functools.partial(getattr(importlib.import_module(module), kind), **keywords)
    plugins = [] if plugin is None else [AmpPrecision("bf16-true", **plugin)]
    fabric = Fabric(accelerator="cpu" if name == "DeepSpeed" else measuring.DEVICE, devices=1, plugins=plugins)
    base = measuring.reset_peak()
    weights = nn.ParameterList(torch.empty(shape).uniform_(-0.1, 0.1) for shape in shapes.gpt2())
    _, optimizer = fabric.setup(weights, make(weights.parameters()))
    times = []
    for _ in range(8):
        optimizer.zero_grad(set_to_none=True)
        with fabric.autocast():
            loss = Gradients.apply(*weights)
        fabric.backward(loss)
        started = measuring.start(busy=False)
        optimizer.step()
        times.append(measuring.Moment() - started)
    return times[2:], (measuring.peak() - base) / sum(p.numel() for p in weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="the beginnings of: " + "; ".join(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(measuring.hardware(), end="\n\n")
    times, peaks = defaultdict(list), {}
    for name in [name for name in CONTENDERS if name.startswith(tuple(arguments.names or [""]))] * arguments.rounds:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            found, peaks[name] = pool.apply(run, (name,))
        times[name] += found
    rows = [[name, f"{1e3 * median(times[name]):.0f}", f"{peak:.1f}"] for name, peak in peaks.items()]
    measuring.print_table(["GPT-2, 124M", "ms", "peak, bytes per parameter"], rows)


if __name__ == "__main__":
    main()
