"""The sums of an accumulation window, for half weights."""

from support.harness import assert_identical, batches, mse, wide_mlp
from support.storage import BOTH, CODED

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def window(host, plugin, count, **methods):
    """The middle layer's gradient, summed over equal batches, which nearest rounding soon stops adding."""
    look = lambda self, _: self.seen.append(self.net[2].weight.grad.to("cpu", copy=True))  # noqa: E731
    module = host.module(wide_mlp, on_before_optimizer_step=look, **methods)
    return host.fit(plugin, module, batches(1) * count, accumulate_grad_batches=count).module.seen[0]


def test_a_long_window_is_summed_in_bfloat16_without_bias(host, device):
    found, true = window(host, BOTH, 400), window(host, None, 1)
    assert found.dtype is torch.bfloat16
    assert float((found * true).sum() / true.square().sum()) == pytest.approx(1, abs=0.01)
    assert (found - true).norm() < 0.06 * true.norm()


@pytest.mark.both
def test_with_masters_it_is_summed_in_float32(host):
    found, one = window(host, CODED, 64), window(host, CODED, 1)
    torch.testing.assert_close(found, one.float(), rtol=1e-5, atol=0)


@pytest.mark.both
@pytest.mark.parametrize("plugin", [BOTH, CODED, "16-true"], ids=str)
def test_hooks_see_the_sum_so_far_before_and_after_a_gradient_arrives(host, plugin):
    def on_train_start(self):
        p = self.net[2].weight
        look = lambda _: self.seen.extend([] if p.grad is None else [p.grad.float().cpu().clone()])  # noqa: E731
        self.net[4].weight.register_hook(look)
        p.register_post_accumulate_grad_hook(look)

    modules = (host.module(wide_mlp, on_train_start=on_train_start) for _ in range(2))
    run, oracle = (host.fit(one, next(modules), 3, accumulate_grad_batches=3) for one in (plugin, None))
    assert len(oracle.module.seen) == 5
    for found, true in zip(run.module.seen, oracle.module.seen, strict=True):
        assert (found - true).norm() < 0.03 * true.norm()


class Mixed(nn.Module):
    """A sparse table, a convolution in another memory format, and a layer in two reentrant checkpoints."""

    def __init__(self):
        super().__init__()
        self.table, self.shared = nn.Embedding(128, 64, sparse=True), nn.Linear(64, 64)
        self.conv, self.last = nn.Conv2d(8, 64, 3, padding=1).to(memory_format=torch.channels_last), nn.Linear(64, 4)

    def forward(self, x):
        x = self.conv(x[:, :, None, None]).flatten(1) + 0.1 * self.table(x.argmax(1))
        for _ in range(2):
            x = checkpoint(self.shared, x.tanh(), use_reentrant=True)
        return self.last(x)


@pytest.mark.both
def test_all_kinds_of_gradients_and_an_overflow_within_a_window(host):
    def look(self, _):
        self.seen.append([p.grad.to_dense().float().cpu().clone() for p in self.parameters()])

    def fit(plugin):
        module = host.module(Mixed, torch.optim.SGD, [5] if plugin else [], on_before_optimizer_step=look)
        return host.fit(plugin, module, 8, accumulate_grad_batches=4)

    run = fit(dict(BOTH, state_bits=32))
    for found, true in zip(run.module.seen[0], fit(None).module.seen[0], strict=True):
        assert (found - true).norm() < 0.03 * true.norm()
    assert run.plugin.skipped_steps == 1


@pytest.mark.parametrize("plugin", [BOTH, CODED], ids=str)
def test_gradients_that_are_zeroed_give_the_same_bits_as_those_that_are_freed(host, plugin):
    zero = dict(optimizer_zero_grad=lambda self, *args: args[-1].zero_grad(set_to_none=False))
    found, expected = (host.fit(plugin, host.module(wide_mlp, **own), accumulate_grad_batches=3) for own in (zero, {}))
    assert_identical(found.weights, expected.weights)


@pytest.mark.both
def test_after_a_fit_with_stochastic_rounding_the_module_trains_on_in_float32(host):
    runs = [host.fit(plugin, host.module(wide_mlp), 1, gradient_clip_val=0.05) for plugin in (BOTH, None)]
    for found, true in zip(*(run.module.parameters() for run in runs), strict=True):
        assert found.grad.dtype is torch.float32 and (found.grad - true.grad).norm() < 0.03 * true.grad.norm()
    module = host.fit(BOTH, host.module(wide_mlp), 1).module
    (optimizer := torch.optim.AdamW(module.parameters())).step()
    optimizer.zero_grad(set_to_none=False)
    mse(module(torch.ones(8)), 0).backward()
    assert {(type(p.grad), p.grad.dtype) for p in module.parameters()} == {(torch.Tensor, torch.float32)}
