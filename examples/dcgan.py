"""A DCGAN on digits. The module is plain float32 code, with nothing in it about precision.

python examples/dcgan.py --config configs/dcgan.yaml
"""

import gan_base
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus


class Dcgan(gan_base.Gan):
    def __init__(self, width: int = 8, lr: float = 2e-3) -> None:
        super().__init__()
        self.lr = lr
        self.generator = nn.Sequential(
            nn.Linear(gan_base.NOISE, 2 * width * 16, bias=False),
            nn.Unflatten(1, (2 * width, 4, 4)),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
            nn.ConvTranspose2d(2 * width, 1, 4, stride=2, padding=1),
            nn.Tanh(),
        )
        self.discriminator = nn.Sequential(
            nn.Unflatten(1, (1, 8, 8)),
            nn.Conv2d(1, width, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(width, 4 * width, 4),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
            nn.Linear(4 * width, 1),
        )

    def training_step(self, batch: list[Tensor], index: int) -> None:
        for_discriminator, for_generator = self.optimizers()
        real = batch[0] * 2 - 1
        fake = self.fakes(len(real))

        loss = softplus(-self.discriminator(real)).mean() + softplus(self.discriminator(fake.detach())).mean()
        for_discriminator.zero_grad()
        self.manual_backward(loss)
        for_discriminator.step()

        with self.toggled_optimizer(for_generator):
            for_generator.zero_grad()
            self.manual_backward(softplus(-self.discriminator(fake)).mean())
            for_generator.step()
        self.log("discriminator_loss", loss, prog_bar=True)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [
            torch.optim.Adam(net.parameters(), self.lr, (0.5, 0.999)) for net in (self.discriminator, self.generator)
        ]


if __name__ == "__main__":
    gan_base.main(Dcgan)
