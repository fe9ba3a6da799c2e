"""GANs, with an optimizer for each of their two networks."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from workloads.program import Program, mlp, sized

LATENT = 32


def judged(scores: Tensor, label: float) -> Tensor:
    return functional.binary_cross_entropy_with_logits(scores, torch.full_like(scores, label))


def discriminator_loss(discriminator: nn.Module, generator: nn.Module, real: Tensor, noise: Tensor) -> Tensor:
    return judged(discriminator(real), 1) + judged(discriminator(generator(noise).detach()), 0)


def generator_loss(discriminator: nn.Module, generator: nn.Module, real: Tensor, noise: Tensor) -> Tensor:
    return judged(discriminator(generator(noise)), 1)


@sized(toy=(4, 2), small=(8, 8), large=(32, 32), gpu=(1024, 128))
def dcgan(rows: int, width: int) -> Program:
    def up(inputs: int, outputs: int, stride: int = 2) -> list[nn.Module]:
        return [
            nn.ConvTranspose2d(inputs, outputs, 4, stride, stride - 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
        ]

    def down(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2)]

    generator = nn.Sequential(*up(LATENT, 4 * width, 1), *up(4 * width, 2 * width), *up(2 * width, width))
    generator.extend([nn.ConvTranspose2d(width, 3, 4, 2, 1), nn.Tanh()])
    discriminator = nn.Sequential(nn.Conv2d(3, width, 4, 2, 1), nn.LeakyReLU(0.2))
    discriminator.extend([*down(width, 2 * width), *down(2 * width, 4 * width), nn.Conv2d(4 * width, 1, 4)])
    batch = [torch.rand(rows, 3, 32, 32) * 2 - 1, torch.randn(rows, LATENT, 1, 1)]
    return Program([discriminator, generator], batch, [discriminator_loss, generator_loss])


def critic_loss(critic: nn.Module, generator: nn.Module, real: Tensor, noise: Tensor, share: Tensor) -> Tensor:
    fake = generator(noise).detach()
    between = (share * real + (1 - share) * fake).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    return critic(fake).mean() - critic(real).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()


def forger_loss(critic: nn.Module, generator: nn.Module, real: Tensor, noise: Tensor, share: Tensor) -> Tensor:
    return -critic(generator(noise)).mean()


@sized(toy=(8, 16, 16), small=(64, 64, 128), large=(512, 784, 512), gpu=(16_384, 3072, 2048))
def wgan_gp(rows: int, values: int, width: int) -> Program:
    networks = [mlp(values, width, width, 1, activation=nn.LeakyReLU), mlp(LATENT, width, width, values)]
    batch = [torch.randn(rows, values), torch.randn(rows, LATENT), torch.rand(rows, 1)]
    return Program(networks, batch, [critic_loss, forger_loss])
