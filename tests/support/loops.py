"""Plain training loops. With `level=None` they run in float32, without amp."""

import contextlib

from support.devices import DEVICE
from support.harness import batches, mlp, overflow, sgd, weights

import torch
from torch import nn

from precision_plugin import amp

LEVELS = ["O0", "O1", "O2", "O3"]
WITHIN = {"O0": 1e-6, "O1": 0.01, "O2": 0.01, "O3": 0.15}


def data(count=5, without=()):
    return [(number, x.to(DEVICE), y.to(DEVICE)) for number, x, y in batches(count, without)]


def made(make=mlp):
    torch.manual_seed(0)
    return make().to(DEVICE)


def initialize(level, models, optimizers, **options):
    if level is None:
        return models, optimizers
    return amp.initialize(models, optimizers, opt_level=level, **{"init_scale": 1024.0, **options})


def backward(level, loss, optimizers, loss_id=0, retain_graph=False, **options):
    context = contextlib.nullcontext(loss) if level is None else amp.scale_loss(loss, optimizers, loss_id, **options)
    with context as scaled:
        scaled.backward(retain_graph=retain_graph)


def scales():
    return [entry["loss_scale"] for entry in amp.state_dict().values()]


def critic():
    return mlp()[:4].append(nn.Linear(16, 1, bias=False))


def train_critic(level, wrap=lambda model: model, shift=0.0, overflows=(), without=()):
    """Three losses with three ids, one of them a gradient penalty."""
    model = made(critic)
    model, optimizer = initialize(level, model, sgd(model.parameters()), num_losses=3)
    wrapped = wrap(model)
    for number, x, _ in data(without=without):
        optimizer.zero_grad()
        backward(level, -wrapped(x + 1 + shift).mean(), optimizer, 0)
        fake = (x * 0.5).requires_grad_()
        with getattr(wrapped, "no_sync", contextlib.nullcontext)():
            score = wrapped(fake)
            (slope,) = torch.autograd.grad(score.sum(), fake, create_graph=True)
            backward(level, overflow((slope.norm(dim=1) - 1).square().mean(), number in overflows), optimizer, 1, True)
            backward(level, score.mean() / 2, optimizer, 2)
        backward(level, wrapped(fake).mean() / 2, optimizer, 2)
        optimizer.step()
    return weights(model)
