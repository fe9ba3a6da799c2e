"""Programs that nobody has tuned the plugin to. Once somebody does, they belong with the others."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from workloads.program import Program, classification, mlp, regression, sized


class RadianceField(nn.Module):
    """Gives the colour of each ray, from a network's colours and densities at points along it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", 2.0 ** torch.arange(6))
        self.trunk, self.density, self.colour = mlp(36, *[width] * 4), nn.Linear(width, 1), mlp(width, width // 2, 3)

    def forward(self, points: Tensor) -> Tensor:
        angles = (points[..., None] * self.frequencies).flatten(-2)
        features = self.trunk(torch.cat([angles.sin(), angles.cos()], -1)).relu()
        opacity = 1 - torch.exp(-functional.softplus(self.density(features)) * 4 / points.shape[1])
        light = torch.cumprod(torch.cat([torch.ones_like(opacity[:, :1]), 1 - opacity[:, :-1] + 1e-10], 1), 1)
        return (opacity * light * self.colour(features).sigmoid()).sum(1)


@sized(toy=(4, 4, 32), small=(32, 16, 64), large=(256, 64, 128), gpu=(8192, 128, 256))
def nerf(rays: int, samples: int, width: int) -> Program:
    return Program([RadianceField(width)], [torch.rand(rays, samples, 3), torch.rand(rays, 3)], [regression])


class Mixture(nn.Module):
    """A router sends each token to two of its experts."""

    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.norm, self.router = nn.LayerNorm(width), nn.Linear(width, experts)
        self.experts = nn.ModuleList(mlp(width, 2 * width, width, activation=nn.GELU) for _ in range(experts))

    def forward(self, x: Tensor) -> Tensor:
        tokens, result = self.norm(x), torch.zeros_like(x)
        shares, chosen = self.router(tokens).softmax(-1).topk(2)
        for number, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == number)
            result.index_add_(0, rows, (expert(tokens[rows]) * shares[rows, places, None]).to(result.dtype))
        return x + result


@sized(toy=(16, 16, 3), small=(128, 64, 4), large=(2048, 256, 8), gpu=(32_768, 1024, 16))
def mixture_of_experts(tokens: int, width: int, experts: int) -> Program:
    model = nn.Sequential(
        nn.Embedding(64, width), Mixture(width, experts), Mixture(width, experts), nn.Linear(width, 64)
    )
    return Program([model], [torch.randint(64, (tokens,)), torch.randint(64, (tokens,))], [classification])


class PointNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.points, self.head = nn.Sequential(), mlp(8 * width, 4 * width, 40)
        for inputs, outputs in ((3, width), (width, 2 * width), (2 * width, 8 * width)):
            self.points.extend([nn.Conv1d(inputs, outputs, 1, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()])

    def forward(self, cloud: Tensor) -> Tensor:
        return self.head(self.points(cloud).max(2).values)


@sized(toy=(4, 8, 4), small=(8, 128, 16), large=(16, 512, 64), gpu=(128, 4096, 128))
def pointnet(rows: int, points: int, width: int) -> Program:
    return Program([PointNet(width)], [torch.randn(rows, 3, points), torch.randint(40, (rows,))], [classification])


class Flow(nn.Module):
    """Affine couplings, as in RealNVP. It returns the log density of each row, up to a constant."""

    def __init__(self, values: int, width: int, layers: int) -> None:
        super().__init__()
        self.couplings = nn.ModuleList(mlp(values // 2, width, width, values) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        (kept, moved), volume = x.chunk(2, 1), 0
        for coupling in self.couplings:
            scale, shift = coupling(kept).chunk(2, 1)
            scale = scale.tanh()
            kept, moved, volume = moved * scale.exp() + shift, kept, volume + scale.sum(1)
        return volume - 0.5 * torch.cat([kept, moved], 1).square().sum(1)


@sized(toy=(8, 20, 16, 2), small=(64, 32, 64, 4), large=(1024, 128, 384, 8), gpu=(32_768, 784, 1024, 12))
def normalizing_flow(rows: int, values: int, width: int, layers: int) -> Program:
    return Program([Flow(values, width, layers)], [torch.randn(rows, values)], [lambda flow, x: -flow(x).mean()])


class QuantizedAutoencoder(nn.Module):
    """A VQ-VAE. It returns the reconstruction, and the loss of its code book."""

    def __init__(self, width: int, codes: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, width, 4, 2, 1), nn.ReLU(), nn.Conv2d(width, width, 4, 2, 1))
        self.book = nn.Embedding(codes, width)
        self.decoder = nn.Sequential(
            nn.ConvTranspose2d(width, width, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(width, 3, 4, 2, 1)
        )

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        exact, book = self.encoder(images).permute(0, 2, 3, 1), self.book.weight
        distances = exact.square().sum(-1, keepdim=True) - 2 * exact @ book.T + book.square().sum(1)
        coded = self.book(distances.argmin(-1))
        loss = (coded - exact.detach()).square().mean() + 0.25 * (coded.detach() - exact).square().mean()
        return self.decoder((exact + (coded - exact).detach()).permute(0, 3, 1, 2)), loss


def reconstruction(model: nn.Module, images: Tensor) -> Tensor:
    rebuilt, of_book = model(images)
    return functional.mse_loss(rebuilt, images) + of_book


@sized(toy=(2, 8, 12, 4), small=(8, 16, 16, 64), large=(16, 64, 64, 512), gpu=(128, 256, 128, 1024))
def vq_vae(rows: int, side: int, width: int, codes: int) -> Program:
    return Program([QuantizedAutoencoder(width, codes)], [torch.randn(rows, 3, side, side)], [reconstruction])
