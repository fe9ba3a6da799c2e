"""What `activation_bits=8` does to gradients and to learning.

    OMP_NUM_THREADS=1 python benchmarks/coded_activations.py [gradients] [columns] [fine-tune] [gan]

An error is the distance of one batch's gradient from that in float32 without the plugin, over the latter's length.
A column is what a weight holds for one input feature. The text is that of long_runs.py, and the images are crops of
scikit-learn's two photographs.
"""

import argparse
import functools
import statistics
from collections.abc import Callable

import measuring  # first: it puts the examples on the path

# isort: split
import long_runs
import pytorch_lightning as pl
import torch
import transformers
from dcgan import Dcgan
from gan_base import frechet_distance
from pytorch_lightning.plugins import MixedPrecision
from sklearn.datasets import load_sample_images
from torch import Tensor, nn

from precision_plugin import AmpPrecision

Task = tuple[nn.Module, Callable[[nn.Module], Tensor]]
OURS = {
    "bf16-mixed": functools.partial(AmpPrecision, "bf16-mixed"),
    "8-bit activations": functools.partial(AmpPrecision, "bf16-mixed", activation_bits=8),
}
SETTINGS = {"Lightning's bf16-mixed": functools.partial(MixedPrecision, "bf16-mixed", measuring.DEVICE), **OURS}


class OneBatch(pl.LightningModule):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.model, self.loss = task

    def training_step(self, *_: object) -> Tensor:
        return self.loss(self.model)

    def on_after_backward(self) -> None:
        self.grads = [p.grad.to("cpu", copy=True) for p in self.parameters() if p.grad is not None]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.0)


def gradients_of(task: Callable[[], Task], plugin: object) -> list[Tensor]:
    pl.seed_everything(0, verbose=False)
    measuring.trainer(plugin, max_steps=1).fit(module := OneBatch(task()), [0])
    return module.grads


def distilgpt2() -> Task:
    module, sequences, _ = long_runs.fine_tune(1, 0.0)
    tokens = sequences[:16].reshape(4, 128).to(measuring.DEVICE)
    return module.model, lambda model: model(tokens, labels=tokens, use_cache=False).loss


def vision(name: str) -> Task:
    photos = torch.stack([torch.tensor(image) for image in load_sample_images().images]).permute(0, 3, 1, 2) / 64 - 1.8
    crops = [photos[..., top : top + 224, left : left + 224] for top in (0, 200) for left in (50, 350)]
    images, labels = torch.cat(crops).contiguous().to(measuring.DEVICE), torch.arange(8, device=measuring.DEVICE) % 2
    model = transformers.AutoModelForImageClassification.from_pretrained(name).train()
    return model, lambda model: model(images, labels=labels).loss


class Features(nn.Module):
    """The features that the second layer reads differ ten thousandfold, and its weights make up for that."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        sizes = torch.logspace(-2, 2, 256)[torch.randperm(256)]
        self.first, self.second = nn.Linear(256, 256, bias=False), nn.Linear(256, 256)
        self.first.weight.data *= sizes[:, None]
        self.second.weight.data /= sizes
        self.rest = nn.Sequential(
            *[one for _ in range(depth) for one in (nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 256))]
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.rest(self.second(self.first(x)))


def features(depth: int) -> Task:
    x, y = torch.randn(2, 512, 256).to(measuring.DEVICE)
    return Features(depth), lambda model: nn.functional.mse_loss(model(x), y)


def column_errors(found: Tensor, exact: Tensor, inputs: int) -> Tensor:
    def lengths(weight: Tensor) -> Tensor:
        return weight.transpose(0, inputs).flatten(1).norm(dim=1)

    return (lengths(found - exact) / lengths(exact))[lengths(exact) > 0]


def gradients() -> None:
    """Also each column's error over its error under our bf16-mixed, in the weights of all products."""
    tasks = {name: functools.partial(vision, name) for name in ("facebook/dinov2-small", "microsoft/resnet-50")}
    measuring.print_header(["error", *SETTINGS, "8 over 16 bits", "by column: median", "99th percentile", "largest"])
    for name, task in {"distilbert/distilgpt2": distilgpt2, **tasks}.items():
        exact, *others = [gradients_of(task, make()) for make in (long_runs.SETTINGS["float32"], *SETTINGS.values())]
        whole = torch.cat([grad.flatten() for grad in exact])
        errors = [(torch.cat([grad.flatten() for grad in one]) - whole).norm() / whole.norm() for one in others]
        inputs = 0 if task is distilgpt2 else 1  # GPT-2's weights are transposed, and its first two are embeddings
        weights = [place for place, grad in enumerate(exact) if grad.ndim in (2, 4) and place >= 2]
        plain, coded = (torch.cat([column_errors(one[i], exact[i], inputs) for i in weights]) for one in others[1:])
        ratios = errors[2] / errors[1], *(coded / plain).quantile(torch.tensor([0.5, 0.99, 1]))
        measuring.print_row([name, *(f"{error:.2%}" for error in errors), *(f"{ratio:.2f}" for ratio in ratios)])


def columns() -> None:
    measuring.print_header(["median and largest error of a column", *SETTINGS])
    for depth in (0, 8):
        task = functools.partial(features, depth)
        exact, *others = [gradients_of(task, make())[1] for make in (long_runs.SETTINGS["float32"], *SETTINGS.values())]
        errors = [column_errors(one, exact, 1) for one in others]
        measuring.print_row([f"{2 + depth} layers", *(f"{one.median():.2%}, {one.max():.2%}" for one in errors)])


def fine_tune() -> None:
    (base, other), settings = OURS, list(OURS.values())
    measuring.print_header(["held-out loss", base, f"gap of {other}"])
    long_runs.compare("distilgpt2, 20 steps", functools.partial(long_runs.fine_tune, 20, 1e-4), 1, settings)


def gan() -> None:
    """The example is four times as wide as by default, so that its activations are large enough to be coded."""
    seeds = range(10)  # a GAN's result varies so much that three seeds cannot tell two settings apart
    measuring.print_header(["Frechet distance", *(f"seed {seed}" for seed in seeds), "mean"])
    for bits in (16, 8):
        distances = []
        for seed in seeds:
            pl.seed_everything(seed, verbose=False)
            measuring.trainer(AmpPrecision("bf16-mixed", activation_bits=bits), max_epochs=20).fit(module := Dcgan(32))
            distances.append(frechet_distance(module.samples(2000)))
        measuring.print_row([f"{bits} bits", *(f"{one:.3f}" for one in (*distances, statistics.mean(distances)))])


def main() -> None:
    parts = {"gradients": gradients, "columns": columns, "fine-tune": fine_tune, "gan": gan}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(parts)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(measuring.hardware())
    for name in names:
        print()
        parts[name]()


if __name__ == "__main__":
    main()
