"""Accelerate's `compile_regions` runs shallow copies in the place of a model's modules."""

import copy
import gc
import pickle
import weakref

from support.copies import leftovers
from support.devices import DEVICE
from support.harness import (
    HALF_PRECISIONS,
    assert_same_update,
    batches,
    mse,
    sgd,
    tolerance,
    weights,
)
from support.huggingface import arguments, forget_accelerate, llama, run

import pytest
import torch
from accelerate import Accelerator
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.utils import TorchDynamoPlugin, compile_regions
from torch import nn

from precision_plugin.huggingface import attach

pytest.importorskip("accelerate", minversion="1.16")
pytestmark = pytest.mark.filterwarnings(
    "ignore:The .grad attribute of a Tensor that is not a leaf",  # by Dynamo itself
    "ignore:Dynamo does not know how to trace the builtin `torch.set_autocast",  # keep_float32, before torch 2.13
)
X = batches(1)[0][1].to(DEVICE)


class Block(nn.Module):
    """Its weight is its own, so the block itself is what `keep_float32` hooks."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16, 16) / 4)

    def forward(self, x):
        return nn.functional.linear(x, self.weight).tanh()


class Net(nn.Module):
    """`seen` gets the mode, and the dtypes in which the thin layer, each block and the two thin heads have run."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.blocks = nn.Linear(8, 16), nn.ModuleList([Block(), Block()])
        self.heads, self.seen = nn.ModuleList([nn.Linear(16, 2), nn.Linear(16, 2)]), []

    def forward(self, x):
        results = [self.first(x)]
        for block in self.blocks:
            results.append(block(results[-1]))
        results += [head(results[-1]) for head in self.heads]
        self.seen[:] = self.training, *(result.dtype for result in results)
        return torch.cat(results[-2:], 1)

    def generate(self, x):
        self(x)
        return self.blocks[0](self.first(x))


@pytest.fixture(autouse=True)
def _no_graphs():
    torch.compiler.reset()


def prepared(precision, who, net):
    """`who` compiles: the host, or the user before or after `prepare`, or nobody."""
    forget_accelerate()
    plugin = TorchDynamoPlugin(backend="eager", use_regional_compilation=True) if who == "host" else None
    accelerator = Accelerator(cpu=DEVICE == "cpu", dynamo_plugin=plugin)
    if precision:
        attach(accelerator, precision, keep_float32=["blocks.1"], init_scale=1024.0)
    net = compile_regions(net, backend="eager") if who == "before" else net
    model, optimizer = accelerator.prepare(net, sgd(net.parameters()))
    return accelerator, compile_regions(model, backend="eager") if who == "after" else model, optimizer


def train(accelerator, model, optimizer):
    for _, x, y in batches(3):
        accelerator.backward(mse(model.train()(x.to(DEVICE)), y.to(DEVICE)))
        optimizer.step(), optimizer.zero_grad()


@pytest.mark.parametrize(
    ("who", "precision"), [*(("host", one) for one in HALF_PRECISIONS), ("before", "16-true"), ("after", "bf16-true")]
)
def test_the_copies_are_part_of_the_run_and_ordinary_after_it(who, precision):
    train(*prepared(None, None, oracle := Net()))
    accelerator, model, optimizer = prepared(precision, who, net := Net())
    half, full = torch.bfloat16 if "bf" in precision else torch.float16, torch.float32
    assert model.eval()(X).dtype is full
    assert net.seen == [False, full, half, full, full, full]
    assert model.train().generate(X).dtype is full and net.seen[0]
    train(accelerator, model, optimizer)
    assert_same_update(weights(net), weights(oracle), weights(Net()), tolerance(precision))
    assert leftovers(copy.deepcopy(model)) == [] and b"precision_plugin" not in pickle.dumps(net)
    accelerator.end_training()
    assert leftovers(model) == leftovers(net) == []
    torch.testing.assert_close(model(X), copy.deepcopy(net)(X), rtol=0, atol=0)


def test_a_forward_that_another_library_has_replaced_follows_the_copy():
    accelerator, model, _ = prepared("bf16-mixed", "host", net := add_hook_to_module(Net(), ModelHook()))
    for _ in range(2):
        model.eval()(X)
        assert net.training and net.seen[0] is False
        accelerator.end_training()


def test_a_model_and_its_copies_are_freed_without_the_collector():
    gc.disable()
    try:
        accelerator, model, optimizer = prepared("bf16-true", None, Net())
        train(accelerator, model, optimizer)
        refs = [weakref.ref(one) for one in (*model.modules(), copy.copy(model))]
        accelerator.free_memory()
        del model
        assert [ref() for ref in refs] == [None] * len(refs)
    finally:
        gc.enable()


@pytest.mark.parametrize("hook", ["configure_model", "on_train_start"])
def test_under_lightning_before_or_during_the_run(host, hook):
    def compile_it(self):
        self.net = compile_regions(self.net, backend="eager")

    def on_train_end(self):
        self.net.eval()(X)
        assert self.net.seen[0] is False and leftovers(copy.deepcopy(self.net)) == []

    module = host.module(Net, on_train_end=on_train_end, **{hook: compile_it})
    net = module.net
    host.fit(dict(precision="bf16-true", keep_float32=["net"]), module, 3)
    assert_same_update(weights(net), weights(host.fit(None, host.module(Net), 3).module.net), weights(Net()), 1e-5)
    assert leftovers(module) == leftovers(net) == []


def test_under_transformers_trainer():
    oracle, args = run(llama(), None, arguments(max_steps=2)).train(), arguments(max_steps=2)
    ours = run(compile_regions(llama(), backend="eager"), "16-true", args).train()
    assert_same_update(weights(ours.trainer.model._orig_mod), oracle.weights, oracle.start, tolerance("16-true"))
    assert leftovers(ours.trainer.model) == []
