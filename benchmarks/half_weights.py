"""A whole distilgpt2 training step in `bf16-true`, beside Lightning's `bf16-mixed`.

    python benchmarks/half_weights.py [--steps 12] [--length 16]

Each run has a process of its own, so that its peak memory is its own. The text is this
project's licence. A second seed, which changes only the dropout, shows the noise.
"""

import argparse
import multiprocessing
from pathlib import Path
from statistics import mean, median

import measuring  # first: it puts the examples on the path
import pytorch_lightning as pl
from finetune_gpt2 import LanguageModel

from precision_plugin import AmpPrecision
from precision_plugin._kernels.formats import master_of
from precision_plugin._shims.tensors import as_stored


class Weighing(LanguageModel):
    def on_train_start(self) -> None:
        measuring.reset_peak()

    def on_train_epoch_end(self) -> None:
        self.peak, state = measuring.peak(), self.trainer.optimizers[0].state
        held = [
            t for p in self.parameters() for t in (p, p.grad, master_of(p), *dict.values(state[p])) if t is not None
        ]
        with as_stored():
            self.bytes = sum(t.nbytes for t in held) / sum(p.numel() for p in self.parameters())


def run(name: str, seed: int, steps: int, length: int) -> tuple[float, int, list[float], list[float]]:
    plugin = (
        AmpPrecision("bf16-true")
        if name.startswith("ours")
        else pl.plugins.MixedPrecision("bf16-mixed", measuring.DEVICE)
    )
    model, clock = Weighing(str(Path(__file__).parents[1] / "LICENSE"), length=length), measuring.BatchClock()
    pl.seed_everything(seed, verbose=False)
    trainer = measuring.trainer(plugin, max_epochs=1, gradient_clip_val=1.0, callbacks=[clock])
    trainer.fit(model, iter(model.sequences[:steps, None]))
    return model.bytes, model.peak, clock.times(warm_up=2), model.losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--length", type=int, default=16)
    arguments = parser.parse_args()
    print(measuring.hardware(), end="\n\n")
    rows, first = [], None
    for seed in (0, 1):
        for name in ("Lightning bf16-mixed", "ours bf16-true"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                size, peak, times, losses = pool.apply(run, (name, seed, arguments.steps, arguments.length))
            first = first or losses
            gap = mean(abs(a - b) for a, b in zip(losses, first, strict=True))
            rows.append(
                [
                    name,
                    seed,
                    f"{size:.2f}",
                    f"{peak / 1e6:.0f}",
                    f"{median(times):.2f}",
                    f"{mean(losses):.3f}",
                    f"{gap:.3f}",
                ]
            )
    header = ["distilgpt2", "seed", "bytes per parameter", "peak MB", "s per step", "mean loss", "mean gap to row 1"]
    measuring.print_table(header, rows)


if __name__ == "__main__":
    main()
