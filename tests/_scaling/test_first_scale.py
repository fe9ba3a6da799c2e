"""The first search for a scale costs no step."""

from support import loops
from support.devices import DEVICE
from support.harness import assert_identical, assert_same_update, mse, normed_mlp, weights
from support.manual_steps import simple, true_grad

import pytest
import torch
from lightning_fabric import Fabric
from torch import nn
from torch.utils.checkpoint import checkpoint

from precision_plugin.fabric import AmpPrecision as FabricPlugin


def large(self, batch):
    return mse(self(batch[1]), batch[2]) * 1e4


def slow(params):
    return torch.optim.SGD(params, lr=1e-5, momentum=0.9)


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("rule", ["dynamic", "adaptive"])
@pytest.mark.parametrize("manual", [False, True])
def test_a_short_fit_loses_no_step(host, precision, rule, manual):
    module = dict(loss=large, optimizer=slow, **(dict(manual=True, training_step=simple()) if manual else {}))
    run, _ = host.compare(host.AmpPrecision(precision, loss_scale=rule), 5, **module)
    assert run.plugin.skipped_steps == 0 and run.plugin.get_scale() < 64


def test_a_trial_that_runs_out_of_memory_costs_only_the_search(host):
    def unpack(tensor):
        if faults:
            raise faults.pop()
        return tensor

    def loss(self, batch):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
            return mse(self(batch[1]), batch[2])

    faults = [torch.OutOfMemoryError("out of memory")]
    run = host.fit("16-mixed", host.module(loss=loss))
    run.assert_like(host.fit(None))
    assert not faults and run.plugin.skipped_steps == 0


def test_lbfgs_loses_no_step(host):
    lbfgs = lambda params: torch.optim.LBFGS(params, lr=0.3, max_iter=3)  # noqa: E731
    run, _ = host.compare(host.AmpPrecision(), 2, within=0.05, loss=large, optimizer=lbfgs)
    assert run.plugin.skipped_steps == 0


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_a_later_batch_of_the_first_window_may_need_a_lower_scale(host, precision):
    def loss(self, batch):
        return large(self, batch) * (1 if batch[0] % 3 == 2 else 1e-4)

    window = dict(accumulate_grad_batches=3)
    run, _ = host.compare(host.AmpPrecision(precision), trainer=window, loss=loss, optimizer=slow)
    assert run.plugin.skipped_steps == 0


def test_a_model_with_a_sparse_buffer(host):
    def net():
        model = normed_mlp()
        model.register_buffer("adjacency", torch.eye(3).to_sparse(), persistent=False)
        return model

    run, _ = host.compare(host.AmpPrecision(), 3, net=net, loss=large, optimizer=slow)
    assert run.plugin.skipped_steps == 0


def test_a_gradient_penalty(host):
    def loss(self, batch):
        x = batch[1].clone().requires_grad_()
        return true_grad(self, self(x).float().sum() * 100, x).square().mean()

    run, _ = host.compare(host.AmpPrecision(), 3, loss=loss, optimizer=slow)
    assert run.plugin.skipped_steps == 0 and run.plugin.get_scale("grad") < 1024


@pytest.mark.parametrize("front_end", ["O1", "O2", "fabric"])
def test_plain_loops(front_end):
    def train(front_end):
        model = loops.made()
        optimizer = slow(model.parameters())
        if front_end == "fabric":
            fabric = Fabric(accelerator=DEVICE, devices=1, plugins=FabricPlugin())
            model, optimizer = fabric.setup(model, optimizer)
        else:
            loops.initialize(front_end, model, optimizer, init_scale=65536.0)
        for _, x, y in loops.data(3):
            optimizer.zero_grad()
            loss = mse(model(x), y) * 1e4
            fabric.backward(loss) if front_end == "fabric" else loops.backward(front_end, loss, optimizer)
            optimizer.step()
        return weights(model)

    assert_same_update(train(front_end), train(None), weights(loops.made()), 0.01)


def test_it_leaves_no_trace(host):
    """Not in random state, statistics or hooks, though checkpointing runs the forward again."""

    def fit(plugin):
        def forward(self, x):
            def noisy(grad):
                backwards.append(self.global_step)
                return grad + 0 * torch.rand_like(grad)

            x = checkpoint(self.net, x, use_reentrant=False)
            x.register_hook(noisy)
            return x

        backwards, calls = [], []
        module = host.module(lambda: normed_mlp().append(nn.Dropout()), slow, forward=forward, loss=large)
        module.net[2].weight.register_hook(lambda grad: calls.append(1))
        run = host.fit(plugin, module, 3)
        return run, backwards, [run.weights, len(calls), torch.rand(3, device=DEVICE)]

    run, backwards, outcome = fit(host.AmpPrecision())
    assert_identical(outcome, fit(dict(loss_scale=run.plugin.get_scale()))[2])
    assert backwards == [0, 1, 2]


class InPlace(torch.autograd.Function):
    """As fused losses do, it writes over what it has saved."""

    @staticmethod
    def forward(ctx, x):
        ctx.slope = 2 * x
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return ctx.slope.mul_(grad)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: InPlace.apply(self.net(x).float()),
        lambda self, x: checkpoint(self.net, x.requires_grad_(), use_reentrant=True),
    ],
)
def test_a_backward_that_cannot_run_twice_runs_once(host, forward):
    host.compare("16-mixed", 3, forward=forward)
    run = host.fit(host.AmpPrecision(), host.module(forward=forward, loss=large), 2)
    assert (run.plugin.skipped_steps, run.plugin.get_scale()) == (2, 16384)


def test_outside_training_a_finite_grad_runs_once(host):
    x = torch.tensor([3.0], requires_grad=True)
    (slope,) = host.plugin("16-mixed").grad(InPlace.apply(x).sum(), x, create_graph=False)
    assert slope.item() == 6
