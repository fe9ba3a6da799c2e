"""`recompute_activations` is only a way to store. The oracle is the same run without it, bit for bit."""

import gc
import os

from support import huggingface, loops
from support.devices import DEVICE
from support.harness import HALF_PRECISIONS, adamw, assert_identical, mse, weights
from support.recomputing import Block, allocated, convnet, large_batches, transformer

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning_fabric import Fabric
from torch import nn
from torch.utils.checkpoint import checkpoint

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


def penalty(self, batch):
    output = self.net(x := batch[1].clone().requires_grad_())
    return mse(output, batch[2]) + torch.autograd.grad(output.sum(), x, create_graph=True)[0].square().mean()


def offloaded(self, batch):
    hidden = self.net[:2](batch[1])
    with torch.autograd.graph.save_on_cpu():
        return mse(self.net[2:](hidden), batch[2])


def repeated(reentrant):
    return lambda self, batch: mse(
        self.net[3:](checkpoint(self.net[2], self.net[:2](batch[1]), use_reentrant=reentrant)), 0
    )


def partly_compiled(self, batch):
    middle = torch.compile(Block.forward, backend="aot_eager", fullgraph=True)
    return mse(self.net[3:](middle(self.net[2], self.net[:2](batch[1]))), 0)


def per_sample(self, batch):
    slopes = torch.func.vmap(torch.func.grad(lambda row: self.net(row).sum()))(batch[1])
    return mse(slopes, 0) + mse(self.net(batch[1]), 0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
@pytest.mark.parametrize("loss", [penalty, offloaded, repeated(False), repeated(True), partly_compiled, per_sample])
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


class WritesUnseen(torch.autograd.Function):
    """Its kernel writes into its input and tells nobody, as some fused kernels do."""

    @staticmethod
    def forward(ctx, x):
        with torch._C._DisableTorchDispatch():
            x.data.mul_(0.5)
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad


def in_numpy(x):
    if x.is_cpu:
        x.detach().view(torch.int16 if x.itemsize == 2 else torch.int32).numpy()[:] //= 2
    return x


# Each gets the model and two of the tensors that have been made so far.
STEPS = {
    "linear": lambda m, x, y: m.linear(x),
    "norm": lambda m, x, y: m.norm(x),
    "batch norm": lambda m, x, y: m.batch_norm(x),
    "gelu": lambda m, x, y: F.gelu(x),
    "tanh": lambda m, x, y: x.tanh(),
    "gate": lambda m, x, y: x * y.sigmoid(),
    "add": lambda m, x, y: x + y,
    "scale": lambda m, x, y: x * m.norm.weight,
    "float": lambda m, x, y: x.float(),
    "cat": lambda m, x, y: torch.cat([x[:, :32], y[:, 32:]], 1),
    "transposed": lambda m, x, y: x.T.contiguous().T.sin(),
    "dropout": lambda m, x, y: F.dropout(x),
    "relu_": lambda m, x, y: x.relu_(),
    "add_": lambda m, x, y: x.add_(y),
    "a write into a view": lambda m, x, y: (x[:64].mul_(2), x)[1],
    "a write through data": lambda m, x, y: (x.data.add_(1), x)[1],
    "a write of a weight": lambda m, x, y: (m.norm.weight.data.add_(0.1), x)[1],
    "a write by NumPy": lambda m, x, y: in_numpy(x),
    "a write by a kernel": lambda m, x, y: WritesUnseen.apply(x),
    "kept": lambda m, x, y: (m.kept.append(x), x)[1],
}
WRITES = [name for name in STEPS if "write" in name or name.endswith("_")]


class Drawn(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.kept = steps, []
        self.linear, self.norm, self.batch_norm = nn.Linear(64, 64), nn.LayerNorm(64), nn.BatchNorm1d(64)

    def forward(self, x):
        made = [self.linear(x)]
        for name, first, second, window in self.steps:
            made = [*made, STEPS[name](self, made[-1 - first % len(made)], made[-1 - second % len(made)])][-window:]
        return sum(self.linear(one) for one in made)


def outcome(steps, precision, later_write, on):
    fabric = Fabric(accelerator=DEVICE, devices=1, plugins=FabricPlugin(precision, recompute_activations=on))
    model = fabric.setup(net := loops.made(lambda: Drawn(steps)))
    try:
        loss = mse(model(torch.randn(128, 64).to(DEVICE)), 1)
        for tensor in net.kept if later_write else ():
            (tensor.data if later_write == "data" else tensor.detach()).mul_(2)
        fabric.backward(loss, retain_graph=True)
        fabric.backward(loss)
    except RuntimeError as error:
        assert "inplace" in str(error) or "in-place" in str(error), error
        return {}
    return {name: p.grad for name, p in net.named_parameters() if p.grad is not None} | weights(net)


@pytest.mark.parametrize("precision", ["bf16-mixed", "32-true"])
def test_drawn_programs_give_the_same_bits_or_raise_alike(precision):
    names = st.sampled_from([name for name in STEPS if name not in WRITES] * 2 + WRITES)
    step = st.tuples(names, st.sampled_from([0, 0, 0, 1, 2]), st.integers(0, 2), st.integers(1, 3))

    @settings(max_examples=int(os.environ.get("PRECISION_PLUGIN_TEST_DRAWS", 60)))
    @given(st.lists(step, min_size=4, max_size=16), st.sampled_from([None, "data", "detach"]))
    def check(steps, later_write):
        expected, found = (outcome(steps, precision, later_write, on) for on in both_ways)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)

    check()
