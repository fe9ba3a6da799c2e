"""Models with a planted fault."""

import math

from support.devices import DEVICE
from support.harness import Wide, half_ended_mlp, mse

import torch
from torch import nn


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class BadBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * math.nan


def masked(x, constant=-1e15):
    keep = torch.ones_like(x)
    keep[:, 0] = 0
    return (x + (1 - keep).to(x.dtype) * torch.tensor(constant).to(x.dtype)).softmax(-1)


def planted(function):
    """`net.1.0` holds a harmless mask of -inf, and `net.1.1` the fault."""

    def harmless(x):
        return x + x.masked_fill(torch.arange(16, device=x.device) > 8, -math.inf).softmax(-1).to(x.dtype)

    return lambda: nn.Sequential(Wide(8, 16), nn.Sequential(Apply(harmless), Apply(function)), Wide(16, 4))


def with_loss(function):
    return dict(loss=lambda self, batch: function(self(batch[1]), batch[2]))


def bce(output, target):
    return nn.functional.binary_cross_entropy((output + 9).sigmoid_(), torch.zeros_like(target))


AT_FAULT = "module 'net.1.1'"


FAULTS = {
    "mask": (dict(net=planted(masked)), "forward", AT_FAULT, "mask constant"),
    "masked row": (
        dict(net=planted(lambda x: x.masked_fill(x < 99, -math.inf).softmax(-1))),
        "forward",
        AT_FAULT,
        "unmasked",
    ),
    "sum": (
        dict(net=planted(lambda x: x / 9 + (x + 9000).sum(1, keepdim=True, dtype=x.dtype))),
        "forward",
        AT_FAULT,
        "sum overflows",
    ),
    "logarithm": (dict(net=planted(lambda x: x.relu().log())), "forward", AT_FAULT, "epsilon"),
    "range": (dict(net=planted(lambda x: x * 3000 * 3000)), "forward", AT_FAULT, r"keep_float32=\['net.1.1'\]"),
    "root": (dict(net=planted(lambda x: (x * x.gt(0)).sqrt())), "backward", AT_FAULT, "SqrtBackward.*epsilon"),
    "custom backward": (dict(net=planted(BadBackward.apply)), "backward", AT_FAULT, "custom backward"),
    "input": (
        dict(loss=lambda self, batch: mse(self(NANS[self.device.type]), batch[2])),
        "forward",
        "module 'net.0'",
        "input data",
    ),
    "loss forward": (
        with_loss(lambda out, y: out.float().sqrt().mean()),
        "forward",
        "the loss, outside any module",
        "epsilon",
    ),
    "loss backward": (
        with_loss(lambda out, y: (out - out.detach()).float().sqrt().mean()),
        "backward",
        "the loss, outside any module",
        "epsilon",
    ),
    "BCELoss": (
        dict(with_loss(bce), net=half_ended_mlp),
        "backward",
        "the loss, outside any module",
        "BCEWithLogitsLoss",
    ),
}


NANS = {device: torch.full((16, 8), math.nan, device=device) for device in ("cpu", DEVICE)}


class Positions(nn.Module):
    """It counts in its input's dtype, and has no weights."""

    def forward(self, x):
        places = torch.arange(5001, 5001 + len(x), device=x.device).to(x.dtype)
        return x * places.sin()[:, None]
