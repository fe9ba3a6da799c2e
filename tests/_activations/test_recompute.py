"""`recompute_activations` is only a way to store. The oracle is the same run without it, bit for bit."""

import gc

from support import huggingface, loops
from support.devices import DEVICE
from support.harness import HALF_PRECISIONS, adamw, assert_identical, mse, weights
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
from lightning_fabric import Fabric
from torch import nn

from precision_plugin.fabric import AmpPrecision as FabricPlugin

pytestmark = pytest.mark.both
both_ways = (False, True)


def assert_same_bits(host, plugin, net=transformer, trainer=None, **methods):
    plugin = dict(precision=plugin) if isinstance(plugin, str) else plugin
    modules = (host.module(net, adamw, **methods) for _ in both_ways)
    plain, lean = (
        host.fit({**plugin, "recompute_activations": on}, module, large_batches(2), **(trainer or {}))
        for on, module in zip(both_ways, modules, strict=True)
    )
    assert_identical(lean.weights, plain.weights)
    assert not torch.equal(lean.weights["net.0.weight"], lean.start["net.0.weight"])
    return plain, lean


@pytest.mark.parametrize("precision", [*HALF_PRECISIONS, "32-true"])
@pytest.mark.parametrize(("net", "share"), [(transformer, 0.7), (convnet, 0.7)])
def test_the_same_bits_from_fewer_bytes(host, precision, net, share):
    def training_step(self, batch, index):
        with allocated() as held:
            loss = self.loss(batch)
        self.seen.append(held.bytes)
        return loss

    plain, lean = assert_same_bits(host, precision, net, training_step=training_step)
    assert lean.module.seen[-1] < share * plain.module.seen[-1]


def test_nothing_waits_for_the_garbage_collector(host):
    def training_step(self, batch, index):
        gc.disable()
        try:
            with allocated() as held:
                self.loss(batch)
            self.seen.append(held.bytes)
        finally:
            gc.enable()

    module = host.module(convnet, training_step=training_step)
    host.fit(dict(precision="bf16-mixed", recompute_activations=True), module, large_batches(2))
    assert module.seen[-1] < 10_000  # the copies of the norms' statistics


@pytest.mark.parametrize(
    ("plugin", "trainer"),
    [
        (dict(precision="16-true"), dict(accumulate_grad_batches=2, gradient_clip_val=0.1)),
        (dict(precision="bf16-true", state_bits=8, stochastic_rounding=True), {}),
        (dict(precision="bf16-true", step_in_backward=True), dict(gradient_clip_val=0.1)),
        (dict(precision="bf16-mixed", step_in_backward=True), {}),
        (dict(precision="16-mixed", keep_float32=["net.1"], cache_casts=True), {}),
    ],
    ids=str,
)
def test_beside_the_other_settings(host, plugin, trainer):
    assert_same_bits(host, plugin, trainer=trainer)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
@pytest.mark.parametrize("loss", LOSSES)
def test_beside_what_a_model_may_do(host, precision, loss):
    torch.compiler.reset()
    assert_same_bits(host, precision, loss=loss)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_a_weight_that_is_stepped_between_a_forward_and_its_backward(host, precision):
    """Autocast has saved a cast of such a weight, and so GANs get away with it."""

    def training_step(self, batch, index):
        first, second = self.optimizers()
        self.manual_backward(loss := self.loss(batch), retain_graph=True)
        first.step()
        self.net[1].norm.weight.data.clamp_(max=0.9)
        self.manual_backward(2 * loss)
        second.step()
        self.zero_grad()

    def configure_optimizers(self):
        return [adamw(self.net[1].up.parameters()), adamw(self.net[0].parameters())]

    methods = dict(training_step=training_step, configure_optimizers=configure_optimizers)
    assert_same_bits(host, precision, manual=True, **methods)


@pytest.mark.parametrize("front_end", ["fabric", "O1", "O2"])
def test_in_a_plain_loop(front_end):
    def train(on):
        net = loops.made(convnet)
        if front_end == "fabric":
            fabric = Fabric(accelerator=DEVICE, devices=1, plugins=FabricPlugin("bf16-true", recompute_activations=on))
            (model, optimizer), backward = fabric.setup(net, adamw(net.parameters())), fabric.backward
        else:
            model, optimizer = loops.initialize(front_end, net, adamw(net.parameters()), recompute_activations=on)
            backward = lambda loss: loops.backward(front_end, loss, optimizer)  # noqa: E731
        for _, x, _ in large_batches(2):
            x = x.to(DEVICE)
            with allocated() as held:
                loss = mse(model(x), 0)
            backward(loss)
            optimizer.step()
        return weights(net), held.bytes

    (expected, before), (found, after) = map(train, both_ways)
    assert_identical(found, expected)
    assert after < 0.7 * before


def test_under_hugging_faces_trainer(monkeypatch):
    monkeypatch.setattr("precision_plugin._activations.tracer.LARGE", 64)
    plugins = [dict(precision="bf16-true", recompute_activations=on) for on in both_ways]
    plain, lean = (huggingface.run(huggingface.llama(), plugin) for plugin in plugins)
    assert_identical(lean.weights, plain.weights)


@pytest.mark.parametrize("precision", ["bf16-mixed", "32-true"])
def test_drawn_programs_give_the_same_bits_or_raise_alike(precision):
    @for_drawn_programs(READS * 2 + WRITES)
    def check(steps, later_write):
        expected, found = (outcome(steps, precision, later_write, recompute_activations=on) for on in both_ways)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)

    check()


def masked(self, x):
    return x.masked_fill(x > 1, 0)


def frozen_convolution(self, x):
    return F.conv2d(x, x.new_ones(3, 3, 1, 1))


@pytest.mark.parametrize(
    ("layer", "side", "share"),
    [
        (masked, 61, 0.15),
        (frozen_convolution, 61, 0.01),
        (lambda self, x: F.max_pool2d(x, 2), 181, 0.1),
        (lambda self, x: F.max_pool2d(x, 2), 182, 0.2),  # the last indices of a plane need more than 16 bits
        (lambda self, x: F.avg_pool2d(x.contiguous(memory_format=torch.channels_last), 2), 61, 0.01),
    ],
)
def test_masks_indices_and_shapes_are_packed_without_loss(host, layer, side, share):
    def net():
        return nn.ParameterList([torch.randn(1, 3, side, side)])

    def loss(self, batch):
        return layer(self, self.net[0] * 2).flatten().cumsum(0).sum()

    def training_step(self, batch, index):
        with allocated() as held:
            loss = self.loss(batch)
        self.seen.append(held.bytes)
        return loss

    modules = [host.module(net, loss=loss, training_step=training_step) for _ in both_ways]
    plain, lean = (
        host.fit(dict(precision="32-true", recompute_activations=on), module, 2)
        for on, module in zip(both_ways, modules, strict=True)
    )
    assert_identical(lean.weights, plain.weights)
    assert lean.module.seen[-1] < share * plain.module.seen[-1] + 2000
