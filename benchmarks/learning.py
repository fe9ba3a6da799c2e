"""Whether the memory settings learn like float32, and what skipping spikes saves.

    python benchmarks/learning.py curves [--plot learning.png]
    python benchmarks/learning.py spikes

A seed sets the order of the batches, the dropout, and the digit classifier's first weights. Losses are measured in
float32 on held-out data. The text is that of Python's own `pydoc_data.topics`.
"""

import argparse
import functools
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import measuring  # first: it puts the examples on the path
import pytorch_lightning as pl
import torch
from digits import Classifier
from finetune_gpt2 import LanguageModel
from matplotlib import pyplot
from torch import Tensor

from precision_plugin import AmpPrecision

SEEDS = range(3)
SETTINGS = {
    "float32": dict(precision="32-true"),
    "8 bits": dict(precision="bf16-true", state_bits=8),
    "8 bits, stochastic": dict(precision="bf16-true", state_bits=8, stochastic_rounding=True),
    "no masters, to nearest": dict(precision="bf16-true", master_weights=False),
}


def digits(lr: float, steps: int) -> tuple[pl.LightningModule, list[Any], Any]:
    """The module, its batches, and its held-out loss."""
    model = Classifier(lr=lr)
    batches = [batch for _ in range(steps // len(model.train_dataloader()) + 1) for batch in model.train_dataloader()]
    x, y = (torch.cat(parts).to(measuring.DEVICE) for parts in zip(*model.test_dataloader(), strict=True))
    return model, batches[:steps], lambda: torch.nn.functional.cross_entropy(model.net(x), y)


def distilgpt2(lr: float, steps: int) -> tuple[pl.LightningModule, list[Any], Any]:
    with TemporaryDirectory() as folder:
        (path := Path(folder, "text.txt")).write_text(" ".join(" ".join(topics.values()).split())[:150_000], "utf-8")
        model = LanguageModel(str(path), length=32, lr=lr)
    held_out, rest = (
        model.sequences[::64].to(measuring.DEVICE),
        model.sequences[torch.arange(len(model.sequences)) % 64 > 0],
    )
    return (
        model,
        list(rest[torch.randperm(len(rest))].split(4))[:steps],
        lambda: model.model(held_out, labels=held_out).loss,
    )


def train(
    task: Any, seed: int, plugin: AmpPrecision, spoil: Any = None, points: int = 4, clip: float | None = 1.0
) -> dict[int, float]:
    """The held-out loss by step."""
    pl.seed_everything(seed, verbose=False)
    (model, batches, held_out_loss), curve = task(), {}
    if spoil:
        spoil(batches)

    @torch.no_grad()
    def measure(*_: object) -> None:
        if model.global_step % (len(batches) // points) == 0:
            model.eval()
            curve[model.global_step] = float(held_out_loss())
            model.train()

    watcher = pl.callbacks.LambdaCallback(on_train_start=measure, on_train_batch_end=measure)
    measuring.trainer(plugin, max_epochs=1, gradient_clip_val=clip, callbacks=[watcher]).fit(model, iter(batches))
    return curve


def curves(path: str) -> None:
    tasks = [(digits, 3e-3, 300), (digits, 3e-5, 2000), (distilgpt2, 5e-5, 40), (distilgpt2, 5e-6, 40)]
    figure, axes = pyplot.subplots(2, 2, figsize=(8, 5.5), layout="constrained")
    rows = []
    for (task, lr, steps), axis in zip(tasks, axes.flat, strict=True):
        rows.append([title := f"{task.__name__}, lr {lr:g}"])
        for (name, arguments), style in zip(SETTINGS.items(), ("k-", "C0--", "C1:", "C3-."), strict=True):
            runs = [train(functools.partial(task, lr, steps), seed, AmpPrecision(**arguments)) for seed in SEEDS]
            losses = torch.tensor([list(run.values()) for run in runs])
            axis.plot(list(runs[0]), losses.mean(0), style, label=name)
            axis.fill_between(list(runs[0]), *losses.aminmax(dim=0), color=style.rstrip("-:."), alpha=0.15, linewidth=0)
            rows[-1].append("{:.3f} ({:.3f} to {:.3f})".format(losses[:, -1].mean(), *losses[:, -1].aminmax()))
        axis.set(title=title, xlabel="step", ylabel="held-out loss")
    axes[0, 0].legend()
    figure.savefig(path, dpi=90)
    measuring.print_table(["last loss: mean (range)", *SETTINGS], rows)


def spikes() -> None:
    def repeat_two_tokens(batches: list[Tensor]) -> None:
        batches[30] = torch.randint(50_000, (4, 2), generator=torch.Generator().manual_seed(0)).repeat(1, 16)

    def scale_up(batches: list[Any]) -> None:
        batches[270] = [batches[270][0] * 1000, batches[270][1].roll(1)]

    tasks = {
        "distilgpt2": (functools.partial(distilgpt2, 1e-4, 40), repeat_two_tokens),
        "digits": (functools.partial(digits, 3e-3, 280), scale_up),
    }
    guards = {"neither": (None, None), "clipping": (1.0, None), "clipping and skip_spikes": (1.0, 6.0)}
    rows = []
    for name, (task, spoil) in tasks.items():
        for guard, (clip, limit), spoilt in [
            ("no bad batch", (1.0, 6.0), None),
            *((*pair, spoil) for pair in guards.items()),
        ]:
            plugins = [AmpPrecision("bf16-mixed", skip_spikes=limit) for _ in SEEDS]
            losses = [[*train(task, seed, plugins[seed], spoilt, 1, clip).values()][-1] for seed in SEEDS]
            skips = ", ".join(str(plugin.skipped_steps) for plugin in plugins)
            rows.append([name, guard, f"{mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})", skips])
    measuring.print_table(["model", "guard", "loss 10 steps later: mean (range)", "skipped"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["curves", "spikes"])
    parser.add_argument("--plot", default="learning.png")
    arguments = parser.parse_args()
    print(measuring.hardware(), end="\n\n")
    curves(arguments.plot) if arguments.part == "curves" else spikes()


if __name__ == "__main__":
    main()
