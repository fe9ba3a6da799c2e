"""What the two GAN examples share: data, a measure of quality, and a picture of samples."""

from pathlib import Path

import command_line
import digits_data
import torch
from matplotlib.image import imsave
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader

NOISE = 16


class Gan(LightningModule):
    generator: nn.Module

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False

    def train_dataloader(self) -> DataLoader:
        return digits_data.loader(train=True, batch_size=32)

    def fakes(self, count: int) -> Tensor:
        return self.generator(torch.randn(count, NOISE, device=self.device)).flatten(1)

    @torch.no_grad()
    def samples(self, count: int) -> Tensor:
        """The same noise each time, as images of 64 values from 0 to 1."""
        noise = torch.randn(count, NOISE, generator=torch.Generator().manual_seed(0)).to(self.device)
        return (self.generator.eval()(noise).flatten(1).cpu() + 1) / 2


def frechet_distance(fake: Tensor) -> float:
    """Between Gaussians fitted to the pixels of these images and of the training digits. Lower is better."""
    real, fake = digits_data.split()[0][0].double(), fake.double()
    a, b = real.T.cov(), fake.T.cov()
    overlap = torch.linalg.eigvals(a @ b).real.clamp(min=0).sqrt().sum()
    return float((real.mean(0) - fake.mean(0)).square().sum() + a.trace() + b.trace() - 2 * overlap)


def main(module: type[Gan]) -> None:
    cli = command_line.parse(module)
    cli.trainer.fit(cli.model)
    samples = cli.model.samples(2000)
    tiles = nn.functional.pad(samples[:96].view(6, 16, 8, 8), (1, 1, 1, 1))
    picture = tiles.permute(0, 2, 1, 3).reshape(60, 160).repeat_interleave(5, 0).repeat_interleave(5, 1)
    path = Path(cli.trainer.default_root_dir, "samples.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    imsave(path, picture.numpy(), cmap="gray_r", vmin=0, vmax=1)
    print(f"Frechet distance {frechet_distance(samples):.3f}, {command_line.summary(cli.trainer)}, samples in {path}")
