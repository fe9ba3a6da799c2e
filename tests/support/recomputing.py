"""Models whose activations are large enough to be recomputed, and a gauge for the memory that a forward leaves."""

import contextlib
import types

from support.devices import DEVICE

import torch
from torch import nn


def large_batches(count):
    generator = torch.Generator().manual_seed(1)
    return [
        (i, torch.randn(256, 64, generator=generator), torch.randn(256, 64, generator=generator)) for i in range(count)
    ]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x):
        hidden = self.up(self.norm(x))
        return x + self.down(0.5 * hidden * (1 + torch.tanh(hidden + 0.04 * hidden**3)))


def transformer():
    return nn.Sequential(nn.Linear(64, 64), Block(), Block(), Block())


def convnet():
    def unit():
        return nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)

    body = *unit(), nn.Upsample(scale_factor=2), *unit(), *unit(), nn.MaxPool2d(2)
    return nn.Sequential(nn.Linear(64, 64), nn.Unflatten(1, (16, 2, 2)), *body, nn.Flatten())


@contextlib.contextmanager
def allocated():
    """Afterwards, `bytes` is what the allocator holds of all that was allocated inside."""
    gauge = types.SimpleNamespace()
    if DEVICE == "cuda":
        before = torch.cuda.memory_allocated()
        yield gauge
        gauge.bytes = torch.cuda.memory_allocated() - before
        return
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        yield gauge
    gauge.bytes = sum(event.nbytes() for event in profiler.kineto_results.events() if event.name() == "[memory]")
