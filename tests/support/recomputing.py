"""Models whose activations are large enough to be recomputed, drawn ones too, and a gauge for what a forward leaves."""

import contextlib
import os
import types

from support import loops
from support.devices import DEVICE
from support.harness import mse, weights

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning_fabric import Fabric
from torch import nn
from torch.utils.checkpoint import checkpoint

from precision_plugin.fabric import AmpPrecision as FabricPlugin


def large_batches(count):
    generator = torch.Generator().manual_seed(1)
    return [
        (i, torch.randn(256, 64, generator=generator), torch.randn(256, 64, generator=generator)) for i in range(count)
    ]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x):
        hidden = self.up(self.norm(x))
        return x + self.down(0.5 * hidden * (1 + torch.tanh(hidden + 0.04 * hidden**3)))


def transformer():
    return nn.Sequential(nn.Linear(64, 64), Block(), Block(), Block())


def convnet():
    def unit():
        return nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)

    body = *unit(), nn.Upsample(scale_factor=2), *unit(), *unit(), nn.MaxPool2d(2)
    return nn.Sequential(nn.Linear(64, 64), nn.Unflatten(1, (16, 2, 2)), *body, nn.Flatten())


@contextlib.contextmanager
def allocated():
    """Afterwards, `bytes` is what the allocator holds of all that was allocated inside."""
    gauge = types.SimpleNamespace()
    if DEVICE == "cuda":
        # cuBLAS and cuBLASLt take their workspaces anew in each fit, at their first product.
        torch.addmm(*(torch.ones(shape, device=DEVICE) for shape in [(16,), (16, 16), (16, 16)]))
        torch.mm(*torch.ones(2, 16, 16, device=DEVICE))
        before = torch.cuda.memory_allocated()
        yield gauge
        gauge.bytes = torch.cuda.memory_allocated() - before
        return
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        yield gauge
    gauge.bytes = sum(event.nbytes() for event in profiler.kineto_results.events() if event.name() == "[memory]")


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


LOSSES = [penalty, offloaded, repeated(False), repeated(True), partly_compiled, per_sample]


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
        bits = x.detach().view(torch.int16 if x.itemsize == 2 else torch.int32)
        bits.numpy()[:] ^= torch.iinfo(bits.dtype).min  # negates each value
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
    "sine": lambda m, x, y: (2 * x).sin(),
    "quotient": lambda m, x, y: x / (y.sigmoid() + 1),
    "mask": lambda m, x, y: x * y.relu().bool(),
    "leaky": lambda m, x, y: F.leaky_relu(x + y),
    "pool": lambda m, x, y: F.max_pool2d(x[None], 3, 1, 1)[0],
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
READS = [name for name in STEPS if name not in WRITES]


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


def outcome(steps, precision, later_write, **plugin):
    fabric = Fabric(accelerator=DEVICE, devices=1, plugins=FabricPlugin(precision, **plugin))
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
    return {f"grad {name}": p.grad for name, p in net.named_parameters() if p.grad is not None} | weights(net)


def for_drawn_programs(names):
    """Decorates a check of (steps, later_write), whose steps are drawn from these."""
    step = st.tuples(st.sampled_from(names), st.sampled_from([0, 0, 0, 1, 2]), st.integers(0, 2), st.integers(1, 3))
    drawn = given(st.lists(step, min_size=4, max_size=16), st.sampled_from([None, "data", "detach"]))
    return lambda check: settings(max_examples=int(os.environ.get("PRECISION_PLUGIN_TEST_DRAWS", 60)))(drawn(check))
