"""Training steps for manual optimization."""

from support.harness import (
    Wide,
    mlp,
    mse,
    sgd,
)

import torch
from torch import nn


class Pair(nn.Module):
    """Two heads over one shared layer."""

    def __init__(self):
        super().__init__()
        self.shared, self.a, self.b = Wide(8, 8), mlp(), mlp()

    def losses(self, batch):
        hidden = self.shared(batch[1])
        return mse(self.a(hidden), batch[2]), mse(self.b(hidden), -batch[2])


def pair(host, step, overflows=(), share=False, **methods):
    def configure_optimizers(self):
        shared = [*self.net.shared.parameters()] if share else []
        return [sgd([*head.parameters(), *shared]) for head in (self.net.a, self.net.b)]

    return host.module(
        Pair, overflows=overflows, manual=True, training_step=step, configure_optimizers=configure_optimizers, **methods
    )


def simple(clip=None, raw=False):
    def training_step(self, batch, index):
        optimizer = self.optimizers(use_pl_optimizer=not raw)
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        if clip:
            clip(self, optimizer)
        optimizer.step()

    return training_step


CLIPS = {
    "lightning norm": lambda self, optimizer: self.clip_gradients(optimizer, 0.1, "norm"),
    "torch norm": lambda self, _: nn.utils.clip_grad_norm_(self.parameters(), 0.1),
    "lightning value": lambda self, optimizer: self.clip_gradients(optimizer, 0.01, "value"),
    "torch value": lambda self, _: nn.utils.clip_grad_value_(self.parameters(), 0.01),
    "surgery": lambda self, _: [setattr(p, "grad", p.grad.nan_to_num(1.0, 1.0, 1.0) / 2) for p in self.parameters()],
}


def true_grad(module, outputs, inputs):
    plugin = module.trainer.precision_plugin
    return getattr(plugin, "grad", torch.autograd.grad)(outputs, inputs, create_graph=True)[0]
