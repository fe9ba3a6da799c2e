"""Models that are right in float32, and whose float16 forward overflows."""

from support.harness import batches

import torch
from torch import nn


class Energy(nn.Linear):
    """Its own code overflows, if its inputs are not small."""

    def forward(self, x):
        h = 1000 * super().forward(x)
        return (h * h) / 1e6


def energy():
    return nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16), Energy(16, 16, bias=False), nn.Linear(16, 4))


def calm_energy():
    """It overflows only on the batches that `loud_at` makes loud."""
    net = energy()
    for layer in net[:2]:
        layer.bias = None
    return net


def loud_at(count, numbers):
    return [(number, x * (1 if number in numbers else 0.01), y) for number, x, y in batches(count)]


def gentle(params):
    return torch.optim.SGD(params, 0.02)
