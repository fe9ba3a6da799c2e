"""Two image classifiers from transformers, and a UNet that segments."""

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from workloads.program import Program, classification, sized


def labelled(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return model(pixel_values=images, labels=labels).loss


def classifier(model: nn.Module, rows: int, side: int) -> Program:
    batch = [torch.randn(rows, 3, side, side), torch.randint(model.config.num_labels, (rows,))]
    return Program([model], batch, [labelled])


def resnet_of(rows: int, side: int, **config: object) -> Program:
    return classifier(transformers.ResNetForImageClassification(transformers.ResNetConfig(**config)), rows, side)


@sized(toy=(4, 32, 4, 1), small=(8, 32, 16, 1), large=(32, 64, 32, 2), gpu=(128, 224, 64, 3))
def resnet(rows: int, side: int, width: int, depth: int) -> Program:
    sizes = dict(embedding_size=width, hidden_sizes=[width, 2 * width, 4 * width], depths=[depth] * 3)
    return resnet_of(rows, side, **sizes, layer_type="basic", num_labels=100)


@sized(toy=(2, 8, 4, 16, 1), small=(8, 32, 8, 64, 2), large=(16, 32, 4, 192, 4), gpu=(64, 224, 16, 768, 12))
def vit(rows: int, side: int, patch: int, width: int, layers: int) -> Program:
    sizes = dict(image_size=side, patch_size=patch, hidden_size=width, intermediate_size=4 * width, num_labels=100)
    config = transformers.ViTConfig(**sizes, num_hidden_layers=layers, num_attention_heads=max(1, width // 64))
    return classifier(transformers.ViTForImageClassification(config), rows, side)


def block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU()),
        *(nn.Conv2d(outputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU()),
    )


class UNet(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.down = nn.ModuleList([block(3, width), block(width, 2 * width)])
        self.middle = block(2 * width, 4 * width)
        self.up = nn.ModuleList([block(6 * width, 2 * width), block(3 * width, width)])
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for up in self.up:
            x = up(torch.cat([functional.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)


@sized(toy=(2, 8, 4), small=(2, 32, 8), large=(4, 64, 32), gpu=(16, 256, 64))
def unet(rows: int, side: int, width: int) -> Program:
    batch = [torch.randn(rows, 3, side, side), torch.randint(4, (rows, side, side))]
    return Program([UNet(width, 4)], batch, [classification])
