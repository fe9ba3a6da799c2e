"""Optimizers that several tests use, and the norm of their gradients."""

from support.harness import (
    sgd,
)

import torch

from precision_plugin.optim import Combined


def norm(params):
    return float(torch.stack([p.grad.float().norm() for p in params if p.grad is not None]).norm())


TORCH_OPTIMIZERS = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD Muon NAdam RAdam RMSprop Rprop SGD".split()


def apart(params):
    params = list(params)
    return [p for p in params if p.ndim == 2], [p for p in params if p.ndim != 2]


def sgd_and_rmsprop(params):
    matrices, rest = apart(params)
    return Combined(sgd(matrices), torch.optim.RMSprop(rest, eps=0.1, momentum=0.5))


class Early(torch.optim.Optimizer):
    """It acts before it calls its closure."""

    def __init__(self, params, habit):
        super().__init__(params, {})
        self.habit, self.count = habit, 0

    @torch.no_grad()
    def step(self, closure):
        params, self.count = self.param_groups[0]["params"], self.count + 1
        velocities = [self.state[p].setdefault("velocity", torch.zeros_like(p)) for p in params]
        ahead = "ahead" in self.habit and ("late" not in self.habit or self.count > 4)
        if self.habit == "zero_grad":
            self.zero_grad()
        for p, velocity in zip(params, velocities, strict=True):
            if ahead:
                (p.data if "data" in self.habit else p).add_(velocity, alpha=0.9)
            if self.habit == "decay first":
                velocity.mul_(0.5)
        with torch.enable_grad():
            loss = closure()
        for p, velocity in zip(params, velocities, strict=True):
            p.sub_(velocity, alpha=0.9 * ahead)
            p.add_(velocity.mul_(0.9).sub_(p.grad, alpha=0.2 / self.count**0.5))
        return loss
