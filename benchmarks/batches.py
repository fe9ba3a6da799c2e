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
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import median
from types import SimpleNamespace
from typing import NamedTuple

import measuring
import pytorch_lightning as pl
import torch
import transformers
from measuring import DEVICE, GPU
from pytorch_lightning.plugins import HalfPrecision, MixedPrecision, Precision
from torch import Tensor, nn

from precision_plugin import AmpPrecision

WARM_UP = 6 if GPU else 1
Workload = tuple[nn.Module, dict[str, Tensor]]  # a model that returns its loss as Hugging Face's do, and its batch


def language_model(layers: int, width: int, words: int, rows: int, tokens: int) -> Workload:
    sizes = dict(n_layer=layers, n_embd=width, n_head=max(2, width // 64), vocab_size=words, n_positions=tokens)
    text = torch.randint(words, (rows, tokens))
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False)), dict(
        input_ids=text, labels=text
    )


class Readme(nn.Linear):
    """The README's first example."""

    def forward(self, x: Tensor) -> SimpleNamespace:
        return SimpleNamespace(loss=(super().forward(x) - x.flip(1)).square().mean())


def resnet(rows: int, side: int, **sizes: object) -> Workload:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **sizes))
    return model, dict(pixel_values=torch.randn(rows, 3, side, side), labels=torch.randint(1000, (rows,)))


MODELS: dict[str, Callable[[], Workload]] = {
    "readme": lambda: (Readme(16, 16), dict(x=torch.randn(16, 16))),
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


class Contender(NamedTuple):
    plugin: Callable[[], Precision]
    fused: bool | None = None
    clip: float | None = None


def ours(precision: str, clip: float | None = None, **options: object) -> Contender:
    return Contender(functools.partial(AmpPrecision, precision, **options), clip=clip)


SMALLEST = dict(state_bits=8, stochastic_rounding=True)
CONTENDERS = {
    "float32": Contender(Precision),
    "Lightning 16-mixed, fused": Contender(functools.partial(MixedPrecision, "16-mixed", DEVICE), fused=True),
    "ours 16-mixed": ours("16-mixed"),
    "ours 16-true": ours("16-true"),
    "Lightning bf16-mixed, fused": Contender(functools.partial(MixedPrecision, "bf16-mixed", DEVICE), fused=True),
    "ours bf16-mixed": ours("bf16-mixed"),
    "Lightning bf16-true, fused": Contender(functools.partial(HalfPrecision, "bf16-true"), fused=True),
    "ours bf16-true": ours("bf16-true"),
    "ours bf16-true, 8 bits, stochastic": ours("bf16-true", **SMALLEST),
    "the same, step in backward": ours("bf16-true", **SMALLEST, step_in_backward=True),
    "clipped": ours("bf16-true", 1.0, **SMALLEST),
    "clipped, step in backward": ours("bf16-true", 1.0, **SMALLEST, step_in_backward=True),
}
BRIEF = [name for name in CONTENDERS if name in ("float32", "ours bf16-true") or "mixed" in name]


class Module(pl.LightningModule):
    def __init__(self, model: nn.Module, fused: bool | None) -> None:
        super().__init__()
        self.model, self.fused = model, fused

    def training_step(self, batch: dict[str, Tensor], index: int) -> Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-5, fused=self.fused)

    def on_train_end(self) -> None:
        self.peak = measuring.peak()

    def cpu(self) -> "Module":
        return self  # the Trainer's teardown need not copy it


def fit(workload: Callable[[], Workload], contender: Contender) -> tuple[list[float], int]:
    """The times of two seconds' worth of batches, and the peak in bytes."""
    gc.collect()
    base = measuring.reset_peak()
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model, batch = workload()
    module, clock = Module(model, contender.fused), measuring.BatchClock()

    def batches() -> Iterator[dict[str, Tensor]]:
        yield from [batch] * (WARM_UP + 1)
        end = time.perf_counter() + 2
        while time.perf_counter() < end or len(clock.starts) < WARM_UP + 2:
            yield batch

    trainer = measuring.trainer(contender.plugin(), max_epochs=1, callbacks=[clock], gradient_clip_val=contender.clip)
    trainer.fit(module, batches())
    return clock.times(WARM_UP), module.peak - base


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", help=", ".join(MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--brief", action="store_true", help="only the mixed precisions, float32 and our bf16-true")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"unknown model {unknown.pop()!r}; choose from {', '.join(MODELS)}")
    transformers.logging.set_verbosity_error()
    print(measuring.hardware(), end="\n\n")
    for model in arguments.models or (ON_GPU if GPU else ON_CPU):
        times, peaks = defaultdict(list), {}
        for name in (BRIEF if arguments.brief else list(CONTENDERS)) * arguments.rounds:
            with measuring.torchs_half_products() if model == "host" else contextlib.nullcontext():
                found, peaks[name] = fit(MODELS[model], CONTENDERS[name])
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
