"""Programs from the wild that work on gradients, each against itself in float32."""

import copy

from support.harness import Wide, mlp, mse

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(x, strength):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.strength = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


class Balance(torch.autograd.Function):
    """Gives two branches gradients of a set norm, as EnCodec's balancer does."""

    @staticmethod
    def forward(ctx, x):
        return x.clone(), x.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, one, other):
        return 0.1 * one / one.norm() + 0.05 * other / other.norm()


class AuxiliaryLoss(torch.autograd.Function):
    """As mixtures of experts add their balancing loss: with a gradient that is made up."""

    @staticmethod
    def forward(ctx, x, loss):
        ctx.device = loss.device
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones((), device=ctx.device)


def hidden(self, x):
    return self.net[:4](x)


def gradient_reversal(self, x, y):
    return mse(self.net[4](Reverse.apply(hidden(self, x), 0.5)), y)


def balancer(self, x, y):
    one, other = Balance.apply(self(x))
    return mse(one, y) + 100 * other.float().abs().mean()


def auxiliary_loss(self, x, y):
    features = hidden(self, x)
    return mse(self.net[4](AuxiliaryLoss.apply(features, features.float().square().mean())), y)


def function_defined_in_the_step(self, x, y):
    class Sign(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: 0.01 * (100 * gradient).tanh())

    return mse(Sign.apply(self(x)), y)


def adversarial_example(self, x, y):
    delta = torch.zeros_like(x, requires_grad=True)
    for _ in range(3):
        (1e-7 * mse(self(x + delta), y)).backward(inputs=[delta])
        delta.data += 0.3 * delta.grad / delta.grad.norm(dim=1, keepdim=True)
        delta.grad.zero_()
    return mse(self(x + delta.detach()), y)


def class_activation_map(self, x, y):
    features = hidden(self, x)
    (output := self.net[4](features))[:, 0].sum().backward(inputs=[features], retain_graph=True)
    return mse(output, y) + (features * features.grad).square().mean()


def adaptive_weight(self, x, y):
    """As VQGAN weighs its two losses."""
    output = self(x)
    one, other = mse(output, y), 1e-6 * output.float().abs().mean()
    norms = [grad(loss, self.net[2].weight, retain_graph=True)[0].float().norm() for loss in (one, other)]
    return one + (norms[0] / norms[1]).detach() * other


def laplacian(self, x, y):
    x = x.clone().requires_grad_()
    (first,) = grad(self(x)[:, 0].sum(), x, create_graph=True)
    (second,) = grad(first[:, 0].sum(), x, create_graph=True)
    return mse(second[:, :4] * 30, y) + mse(self(x), y)


def hessian_vector_product(self, x, y):
    _, product = torch.autograd.functional.vhp(lambda x: mse(self(x), y), x, torch.ones_like(x))
    return mse(self(x + 100 * product), y)


def jacobian_vector_product(self, x, y):
    output, product = torch.autograd.functional.jvp(self, x, torch.ones_like(x), create_graph=True)
    return mse(output, y) + product.float().square().mean()


def implicit_layer(self, x, y):
    """A deep equilibrium model: the hook solves for its gradient with backwards of its own."""
    step = lambda z: (0.3 * self.net(functional.pad(z, (0, 4)) + x)).float()  # noqa: E731
    with torch.no_grad():
        z = step(step(torch.zeros_like(y)))
    output, start = step(z), z.clone().requires_grad_()
    end = step(start)

    def solve(gradient):
        total = gradient
        for _ in range(4):
            total = gradient + grad(end, start, total, retain_graph=True)[0]
        return total

    output.register_hook(solve)
    return mse(output, y)


def gradient_cache(self, x, y):
    """The loss is differentiated on detached features, and its gradient is then sent through the encoder in chunks."""
    with torch.no_grad():
        cached = self(x).float()
    mse(cached.requires_grad_(), y).backward()
    return sum((self(part).float() * own).sum() for part, own in zip(x.chunk(2), cached.grad.chunk(2), strict=True))


def noise_and_normalisation_in_hooks(self, x, y):
    features = hidden(self, x)
    features.register_hook(lambda gradient: gradient + 0.002 * torch.ones_like(gradient))
    features.register_hook(lambda gradient: 0.05 * gradient / (gradient.norm() + 1e-3))
    return mse(self.net[4](features), y)


def retained_inside_a_checkpoint(self, x, y):
    def block(x):
        if (features := hidden(self, x)).requires_grad:
            features.retain_grad()
            self.kept = features
        return self.net[4](features)

    earlier = getattr(self, "kept", None)
    weight = 1 if earlier is None else 1 + 10 * earlier.grad.norm()
    return weight * mse(checkpoint(block, x.clone().requires_grad_(), use_reentrant=True), y)


def fisher_of_a_copy(self, x, y):
    twin = copy.deepcopy(self.net)
    twin.zero_grad()
    (1e-8 * mse(twin(x), y)).backward()
    return mse(self(x), y) + (1e9 * twin[2].weight.grad * self.net[2].weight).square().sum()


def earlier_gradient_as_a_weight(self, x, y):
    grads = [p.grad for p in self.parameters() if p.grad is not None]
    return mse(self(x), y) / (1 + (nn.utils.get_total_norm(grads) if grads else 0))


PROGRAMS = [
    gradient_reversal, balancer, auxiliary_loss, function_defined_in_the_step, adversarial_example,
    class_activation_map, adaptive_weight, laplacian, hessian_vector_product, jacobian_vector_product, implicit_layer,
    gradient_cache, noise_and_normalisation_in_hooks, retained_inside_a_checkpoint, fisher_of_a_copy,
    earlier_gradient_as_a_weight,
]  # fmt: skip


@pytest.mark.both
@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-true"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_it_trains_as_in_float32(host, program, precision):
    trainer = dict(accumulate_grad_batches=2, gradient_clip_val=1.0)
    loss = lambda self, batch: program(self, *batch[1:])  # noqa: E731
    within = 0.02 if precision.startswith("16") else 0.1
    net = lambda: mlp()[:4].append(Wide(16, 4))  # noqa: E731
    assert host.compare(precision, within=within, trainer=trainer, net=net, loss=loss)[0].plugin.skipped_steps == 0
