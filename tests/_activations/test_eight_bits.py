"""`activation_bits=8` rounds only what it may. The oracle is the same run without it."""

import math

from support.harness import HALF_PRECISIONS, assert_identical, mse
from support.recomputing import (
    LOSSES,
    READS,
    WRITES,
    allocated,
    convnet,
    for_drawn_programs,
    large_batches,
    outcome,
    transformer,
)

import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytestmark = pytest.mark.both


def both_runs(host, plugin, net=transformer, trainer=None, **methods):
    """The text "8" is what a command line gives. Each module's `seen` has the bytes that its forwards have left."""

    def training_step(self, batch, index):
        with allocated() as held:
            loss = self.loss(batch)
        self.seen.append(held.bytes)
        return loss

    plugin = dict(precision=plugin) if isinstance(plugin, str) else plugin
    modules = (host.module(net, training_step=training_step, **methods) for _ in range(2))
    return [
        host.fit({**plugin, **setting}, module, large_batches(2), **(trainer or {}))
        for setting, module in zip((dict(recompute_activations=True), dict(activation_bits="8")), modules, strict=True)
    ]


@pytest.mark.parametrize("precision", [*HALF_PRECISIONS, "32-true"])
@pytest.mark.parametrize("net", [transformer, convnet])
def test_nearly_the_same_update_from_fewer_bytes_than_recomputing_needs(host, precision, net):
    """A second step would differ by more, since any change of a weight flips some ReLUs."""
    exact, coded = both_runs(host, precision, net, dict(max_steps=1))
    coded.assert_like(exact, within=0.03)
    assert coded.module.seen[-1] < 0.75 * exact.module.seen[-1]


@pytest.mark.parametrize(
    ("plugin", "trainer"),
    [
        (dict(precision="16-true"), dict(accumulate_grad_batches=2, gradient_clip_val=0.1)),
        (dict(precision="bf16-true", step_in_backward=True), dict(gradient_clip_val=0.1)),
    ],
    ids=str,
)
def test_beside_the_other_settings(host, plugin, trainer):
    exact, coded = both_runs(host, plugin, trainer=trainer)
    coded.assert_like(exact, within=0.03)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loss", LOSSES)
def test_beside_what_a_model_may_do(host, loss):
    torch.compiler.reset()
    exact, coded = both_runs(host, "bf16-true", loss=loss)
    coded.assert_like(exact, within=0.03)


def two_layers():
    return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))


@pytest.mark.parametrize("layout", ["rows", "planes", "channels last"])
def test_a_small_feature_keeps_its_gradient_beside_a_large_one(host, layout):
    def net():
        return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64) if layout == "rows" else nn.Conv2d(64, 64, 1))

    def loss(self, batch):
        hidden = self.net[0](batch[1]) * torch.logspace(-2, 2, 64, device=self.device)
        if layout != "rows":
            hidden = hidden.view(4, 8, 8, 64).permute(0, 3, 1, 2)
            hidden = hidden.contiguous() if layout == "planes" else hidden
        output = self.net[1](hidden)
        return (output * batch[2].view(output.shape)).mean()

    runs = both_runs(host, "32-true", net, dict(max_steps=1), loss=loss)
    exact, coded = ((run.weights["net.1.weight"] - run.start["net.1.weight"]).flatten(1) for run in runs)
    assert 0.001 < ((coded - exact).norm(dim=0) / exact.norm(dim=0)).max() < 0.012


def attention(hidden):
    return F.scaled_dot_product_attention(*[hidden.view(2, 2, 64, 64)] * 3)


@pytest.mark.parametrize(
    "branch",
    [
        attention,
        F.relu,
        F.leaky_relu,
        lambda hidden: (2 * hidden).sin(),
        lambda hidden: (hidden.softmax(1) + 1e-9).log(),
        lambda hidden: (hidden + 9) ** 0.5,
        lambda hidden: (hidden - hidden.roll(1, 0).detach()) * hidden.relu().bool(),
    ],
)
@pytest.mark.parametrize("is_first", [False, True])
def test_what_is_needed_exactly_stays_exact_beside_a_product_that_may_round(host, branch, is_first):
    """The first layer's bias has a gradient that no input of a product takes part in."""

    def loss(self, batch):
        hidden, parts = self.net[0](batch[1]), []
        for part in (branch, self.net[1]) if is_first else (self.net[1], branch):
            parts.append(part(hidden).reshape(256, 64))
        total = sum(parts)
        del hidden, parts
        return (self.net[1](total) * batch[2]).mean()

    exact, coded = (run.weights for run in both_runs(host, "32-true", two_layers, dict(max_steps=1), loss=loss))
    assert torch.equal(coded["net.0.bias"], exact["net.0.bias"])
    assert not torch.equal(coded["net.1.weight"], exact["net.1.weight"])


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_an_overflow_that_only_a_saved_tensor_shows_is_skipped(host, value):
    def loss(self, batch):
        hidden = self.net[0](batch[1]).clone()
        hidden[3, 5] = value
        return mse(self.net[1](hidden)[4:], 0)

    exact, coded = both_runs(host, "bf16-mixed", two_layers, loss=loss)
    assert coded.plugin.skipped_steps == exact.plugin.skipped_steps == 2
    assert_identical(coded.weights, coded.start)


@pytest.mark.parametrize("precision", ["bf16-mixed", "32-true"])
def test_drawn_programs_give_nearly_the_same_gradients_or_raise_alike(precision):
    @for_drawn_programs(READS * 2 + WRITES)
    def check(steps, later_write):
        expected, found = (outcome(steps, precision, later_write, activation_bits=bits) for bits in (16, 8))
        assert found.keys() == expected.keys()
        if expected:
            found, expected = (
                torch.cat([one[name].flatten() for name in one if name.startswith("grad ")])
                for one in (found, expected)
            )
            assert (found - expected).norm() <= 0.05 * expected.norm()

    check()


@pytest.mark.parametrize("precision", ["bf16-mixed", "32-true"])
def test_drawn_programs_round_nothing_but_the_inputs_of_their_products(precision):
    """No other operator here may round, so the gradient of the bias must keep its bits."""
    rounding = ("norm", "batch norm", "gelu", "tanh", "gate", "scale", "dropout")

    @for_drawn_programs([name for name in READS if name not in rounding] * 2 + ["linear"] * 6 + WRITES)
    def check(steps, later_write):
        expected, found = (outcome(steps, precision, later_write, activation_bits=bits) for bits in (16, 8))
        torch.testing.assert_close(found.get("grad linear.bias"), expected.get("grad linear.bias"), rtol=0, atol=0)

    check()
