"""A GAN batch beside Lightning's plugin, and the examples' quality over three seeds.

python benchmarks/gans.py [speed] [quality]
"""

import itertools
import sys
from statistics import median

import measuring  # first: it puts the examples on the path
import pytorch_lightning as pl
import torch
import turns
from dcgan import Dcgan
from gan_base import NOISE, frechet_distance
from pytorch_lightning.plugins import MixedPrecision
from torch import Tensor, nn
from wgan_gp import WganGp, network

from precision_plugin import AmpPrecision


class DenseGan(Dcgan):
    """The same training step on wide linear layers, where the optimizers have more to do."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = nn.Sequential(*network(NOISE, 512, 64), nn.Tanh())
        self.discriminator = nn.Sequential(*network(64, 512, 1))


class ImageGan(Dcgan):
    """The DCGAN paper's networks, on batches of 1,024 colour images of 64 by 64, which keep a GPU busy."""

    def __init__(self) -> None:
        super().__init__(lr=2e-4)
        up, down = [], []
        for narrow, wide in itertools.pairwise((128, 256, 512, 1024)):
            up[:0] = nn.BatchNorm2d(wide), nn.ReLU(), nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False)
            down += nn.Conv2d(narrow, wide, 4, 2, 1, bias=False), nn.BatchNorm2d(wide), nn.LeakyReLU(0.2)
        project = nn.Linear(NOISE, 1024 * 16), nn.Unflatten(1, (1024, 4, 4))
        paint = nn.BatchNorm2d(128), nn.ReLU(), nn.ConvTranspose2d(128, 3, 4, 2, 1), nn.Tanh()
        self.generator = nn.Sequential(*project, *up, *paint)
        look = nn.Unflatten(1, (3, 64, 64)), nn.Conv2d(3, 128, 4, 2, 1), nn.LeakyReLU(0.2)
        self.discriminator = nn.Sequential(*look, *down, nn.Conv2d(1024, 1, 4))

    def on_after_batch_transfer(self, batch: list[Tensor], index: int) -> list[Tensor]:
        digits = batch[0][torch.arange(1024, device=self.device) % len(batch[0])].view(-1, 1, 8, 8)
        return [nn.functional.interpolate(digits, 64).repeat(1, 3, 1, 1).flatten(1)]


def speed() -> None:
    rows = []
    epochs = {Dcgan: 10, DenseGan: 10, ImageGan: 2} if measuring.GPU else {Dcgan: 60, DenseGan: 8}
    for module, precision in itertools.product(epochs, ("16-mixed", "bf16-mixed")):
        plugins = [AmpPrecision(precision), *(MixedPrecision(precision, measuring.DEVICE) for _ in range(2))]
        ours, theirs, again = turns.take(plugins, module, epochs[module])
        size = sum(p.numel() for p in module().parameters())
        milliseconds = [f"{1e3 * median(times):.2f}" for times in (ours, theirs)]
        ratios = [turns.ratio(times, theirs) for times in (ours, again)]
        rows.append([module.__name__, f"{size:,}", precision, *milliseconds, *ratios])
    header = ["GAN batch", "parameters", "precision", "ours ms", "Lightning's ms", "ratio", "Lightning's to itself"]
    measuring.print_table(header, rows)


def quality() -> None:
    rows = []
    for module, epochs in ((Dcgan, 60), (WganGp, 80)):
        for precision in ("32-true", "16-mixed", "bf16-mixed"):
            distances = []
            for seed in range(3):
                pl.seed_everything(seed, verbose=False)
                measuring.trainer(AmpPrecision(precision), max_epochs=epochs).fit(gan := module())
                distances.append(frechet_distance(gan.samples(2000)))
            rows.append([module.__name__, precision, *(f"{d:.3f}" for d in (*distances, sum(distances) / 3))])
    measuring.print_table(["Frechet distance", "precision", "seed 0", "seed 1", "seed 2", "mean"], rows)


if __name__ == "__main__":
    print(measuring.hardware(), end="\n\n")
    for part in (speed, quality):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
