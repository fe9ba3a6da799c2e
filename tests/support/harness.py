"""A small real model under a real Trainer, and the comparison with its float32 twin."""

import copy
import importlib
import math
import os
from dataclasses import dataclass

from support.devices import DEVICE

import pytest
import torch
from torch import nn

HALF_PRECISIONS = ["16-mixed", "bf16-mixed", "16-true", "bf16-true"]
# Float32 arithmetic under a scale of powers of two: any error in the bookkeeping shows in full.
EXACT = dict(precision="32-true", loss_scale="dynamic", fuse_optimizers=True)
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
QUIET = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)


def tolerance(precision):
    return {"16": 0.01, "bf16": 0.05, "32": 1e-4}[precision.split("-")[0]]


# The toy data has 8 inputs and 4 outputs. So a model's first and last layers are thin, and run in float32 as they do
# for users. Only its middle runs in 16 bits, and a test of half weights must look there: at index 2 of an `mlp`.


def mlp(width=16):
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 4))


def normed_mlp():
    middle = nn.Linear(16, 16, bias=False), nn.BatchNorm1d(16)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), *middle, nn.Tanh(), nn.Linear(16, 4))


def wide_mlp():
    """Its middle layer is large enough for moments in 8 bits."""
    return mlp(96)


class Wide(nn.Linear):
    """A layer that is not thin, for a place with few inputs or outputs. It pads the former and drops the latter."""

    def __init__(self, inputs, outputs, bias=True):
        super().__init__(max(inputs, 16), max(outputs, 16), bias)
        self.outputs = outputs

    def forward(self, x):
        x = nn.functional.pad(x, (0, self.in_features - x.shape[-1]))
        return nn.functional.linear(x, self.weight, self.bias)[..., : self.outputs].contiguous()


def half_ended_mlp():
    """Its last layer is not thin, so its output is half."""
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), Wide(16, 4))


def sgd(params):
    return torch.optim.SGD(params, lr=0.1, momentum=0.9)


def adamw(params):
    return torch.optim.AdamW(params, lr=1e-2, eps=1e-3)


def batches(count, without=()):
    """Each is (number, inputs, targets)."""
    generator = torch.Generator().manual_seed(1)
    made = [(i, torch.randn(16, 8, generator=generator), torch.randn(16, 4, generator=generator)) for i in range(count)]
    return [batch for batch in made if batch[0] not in without]


def overflow(loss, when=True):
    """The loss stays finite, but its gradient does not."""
    if when:
        loss = loss * 1
        loss.register_hook(lambda grad: grad * math.inf)
    return loss


def mse(output, target):
    return (output.float() - target).square().mean()


def weights(module):
    return {name: value.detach().cpu().clone() for name, value in module.state_dict().items()}


def stored_dtypes(module):
    """What each parameter's own memory holds, whatever it tells user code."""
    with torch._C.DisableTorchFunctionSubclass():
        return {name: p.dtype for name, p in module.named_parameters()}


def assert_same_update(actual, expected, start, within):
    """The two runs moved each tensor alike, relative to how far the expected run moved it."""
    assert actual.keys() == expected.keys()
    assert any(not torch.equal(expected[name], start[name]) for name in start), "the oracle did not train"
    for name, value in expected.items():
        moved = (value.double() - start.get(name, 0)).norm()
        error = (actual[name].double() - value).norm()
        assert error <= within * moved + 1e-7, f"{name}: off by {error:.3g} of {moved:.3g}"


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


class Toy:
    def __init__(self, net=mlp, optimizer=sgd, overflows=()):
        super().__init__()
        torch.manual_seed(0)
        self.net = net()
        self.make_optimizer, self.overflows = optimizer, overflows
        self.seen = []

    def forward(self, x):
        return x() if callable(x) else self.net(x)

    def loss(self, batch):
        number, x, y = batch
        return overflow(mse(self(x), y), number in self.overflows)

    def training_step(self, batch, index):
        return self.loss(batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def in_model(method):
    """Makes a method of a Toy run inside its `forward`. There the results of modules are half, as a step's are not."""
    return lambda self, *args: self.forward(lambda: method(self, *args))


@dataclass
class Run:
    module: object
    trainer: object
    plugin: object
    start: dict

    @property
    def weights(self):
        return weights(self.module)

    @property
    def optimizer_state(self):
        return copy.deepcopy([optimizer.state_dict()["state"] for optimizer in self.trainer.optimizers])

    def assert_like(self, oracle, within=None):
        within = within or tolerance(self.plugin.precision)
        assert_same_update(self.weights, oracle.weights, oracle.start, within)


class Host:
    """One of Lightning's two namespaces, with its plugin."""

    def __init__(self, namespace="pytorch_lightning"):
        self.pl = importlib.import_module(namespace)
        ours = importlib.import_module("precision_plugin" + ("" if "_" in namespace else ".lightning"))
        self.AmpPrecision, self.PrecisionReport = ours.AmpPrecision, ours.PrecisionReport
        self.ours = ours

    def module(self, net=mlp, optimizer=sgd, overflows=(), manual=False, **methods):
        """A test's own `loss` runs as a part of the model, unless the test brings its own `forward` too."""
        if "loss" in methods and "forward" not in methods:
            methods["loss"] = in_model(methods["loss"])
        module = type("Toy", (Toy, self.pl.LightningModule), methods)(net, optimizer, overflows)
        module.automatic_optimization = not manual
        return module

    def plugin(self, spec):
        """From a precision or keywords. The scale starts where the toy does not overflow by itself."""
        if not isinstance(spec, str | dict):
            return spec
        return self.AmpPrecision(**{"init_scale": 1024.0, **({"precision": spec} if isinstance(spec, str) else spec)})

    def trainer(self, plugin=None, others=(), **options):
        options = {**QUIET, "max_epochs": 1, "accelerator": DEVICE, "devices": 1, **options}
        return self.pl.Trainer(plugins=[*([] if plugin is None else [self.plugin(plugin)]), *others], **options)

    def fit(self, plugin, module=None, data=6, ckpt_path=None, **options):
        module = self.module() if module is None else module
        trainer, start = self.trainer(plugin, **options), weights(module)
        data = batches(data) if isinstance(data, int) else data
        trainer.fit(module, torch.utils.data.DataLoader(data, batch_size=None), ckpt_path=ckpt_path)
        return Run(module, trainer, trainer.precision_plugin, start)

    def compare(self, plugin, count=6, skipped=(), within=None, trainer=None, **module):
        """Train with the plugin, and in float32 with the overflowing batches left out."""
        oracle = self.fit(None, self.module(**module), batches(count, without=skipped), **(trainer or {}))
        run = self.fit(plugin, self.module(overflows=skipped, **module), count, **(trainer or {}))
        run.assert_like(oracle, within)
        return run, oracle


def each_back_end():
    """Chooses the device's kernels and then torch's operations, and yields how the back end's name begins."""
    from precision_plugin._kernels import choice  # the rest of this file must work without the package

    for name in ("native", "torch"):
        os.environ[choice.VARIABLE] = name.replace("native", "")
        choice.choice_for.cache_clear()
        yield name


def all_kernels():
    from precision_plugin._kernels import choice, rules

    extension = choice.extension()
    of_rules = (extension.kernels_of(rule.name, coded) for rule in rules.RULES for coded in (False, True))
    return extension.shared_kernels().union(*of_rules)
