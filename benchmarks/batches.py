"""Whole training batches in a Trainer, with AdamW, beside float32 and Lightning's own plugins.

    python benchmarks/batches.py [MODEL ...] [--rounds 3] [--brief]

Contenders take turns, one short fit each per round. A batch lasts from its start to the next one's. Only the last rows
clip, since Lightning's float16 plugin refuses that beside a fused optimizer. "host" is "tiny" with torch's own half
products, so that what is left is the Python that a GPU would wait for.
"""

import argparse
import contextlib
import functools
import gc
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import median

import hosts
import measuring
import pytorch_lightning as pl
import torch
import transformers
from hosts import SMALLEST, Contender
from measuring import DEVICE, GPU
from torch import Tensor
from workloads import Program, dense, language, vision

WARM_UP = 6 if GPU else 1

language_model, resnet = language.gpt2.build, functools.partial(vision.resnet_of, num_labels=1000)
MODELS: dict[str, Callable[[], Program]] = {
    "readme": functools.partial(dense.one_layer.build, 16, 16),
    "tiny": functools.partial(language_model, 24, 16, 64, 2, 8),
    "host": functools.partial(language_model, 24, 16, 64, 2, 8),
    "transformer": functools.partial(language_model, 4, 256, 1024, 4, 128),
    "convnet": functools.partial(resnet, 32, 64, depths=[1, 1, 1], hidden_sizes=[32, 64, 128], layer_type="basic"),
    "toy-resnet": functools.partial(resnet, 2, 32, depths=[1, 1], hidden_sizes=[32, 64]),  # these two rehearse the next
    "toy-gpt2": functools.partial(language_model, 1, 64, 256, 2, 16),
    "resnet50": functools.partial(resnet, 128, 224),
    "gpt2": functools.partial(language_model, 12, 768, 50304, 16, 1024),
    "gpt2-large": functools.partial(language_model, 36, 1280, 50304, 4, 1024),
}
ON_CPU = ["readme", "tiny", "host", "transformer", "convnet"]
ON_GPU = ["readme", "tiny", "transformer", "convnet", "resnet50", "gpt2", "gpt2-large"]

CONTENDERS = {
    "float32": Contender("32-true", fused=False),
    "Lightning 16-mixed, fused": Contender("16-mixed"),
    "ours 16-mixed": Contender("16-mixed", {}),
    "ours 16-true": Contender("16-true", {}),
    "Lightning bf16-mixed, fused": Contender("bf16-mixed"),
    "ours bf16-mixed": Contender("bf16-mixed", {}),
    "Lightning bf16-true, fused": Contender("bf16-true"),
    "ours bf16-true": Contender("bf16-true", {}),
    "ours bf16-true, 8 bits, stochastic": Contender("bf16-true", SMALLEST),
    "the same, step in backward": Contender("bf16-true", SMALLEST | dict(step_in_backward=True)),
    "clipped": Contender("bf16-true", SMALLEST),
    "clipped, step in backward": Contender("bf16-true", SMALLEST | dict(step_in_backward=True)),
}
BRIEF = [name for name in CONTENDERS if name in ("float32", "ours bf16-true") or "mixed" in name]


class Gauge(pl.Callback):
    def on_train_end(self, *_: object) -> None:
        self.peak = measuring.peak()


def fit(build: Callable[[], Program], name: str) -> tuple[list[float], int]:
    """The times of two seconds' worth of a contender's batches, and the peak in bytes."""
    gc.collect()
    base = measuring.reset_peak()
    torch.manual_seed(0)
    with torch.device(DEVICE):
        program = build()
    clock, gauge = measuring.BatchClock(), Gauge()

    def batches() -> Iterator[Sequence[Tensor]]:
        yield from [program.batch] * (WARM_UP + 1)
        end = time.perf_counter() + 2
        while time.perf_counter() < end or len(clock.starts) < WARM_UP + 2:
            yield program.batch

    clip = 1.0 if name.startswith("clipped") else None
    hosts.under_trainer(program, CONTENDERS[name], batches(), callbacks=[clock, gauge], gradient_clip_val=clip)
    return clock.times(WARM_UP), gauge.peak - base


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", help=", ".join(MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--brief", action="store_true", help="only the mixed precisions, float32 and our bf16-true")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"unknown model {unknown.pop()!r}; choose from {', '.join(MODELS)}")
    transformers.logging.set_verbosity_error()
    logging.disable(logging.INFO)  # the plugin for Fabric imports Lightning under its other name, with another logger
    print(measuring.hardware(), end="\n\n")
    for model in arguments.models or (ON_GPU if GPU else ON_CPU):
        times, peaks = defaultdict(list), {}
        for name in (BRIEF if arguments.brief else list(CONTENDERS)) * arguments.rounds:
            with measuring.torchs_half_products() if model == "host" else contextlib.nullcontext():
                found, peaks[name] = fit(MODELS[model], name)
            times[name] += found
        rows = [
            [
                name,
                f"{1e3 * median(own):.1f}",
                f"{median(own) / median(times['float32']):.2f}",
                f"{peaks[name] / 1e6:,.0f}",
            ]
            for name, own in times.items()
        ]
        measuring.print_table([model, "ms", "times float32", "peak MB"], rows)


if __name__ == "__main__":
    main()
