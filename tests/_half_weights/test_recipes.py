"""Everyday recipes with 8-bit state, stochastic rounding, `Combined` and `skip_spikes`, each against float32."""

import functools

from support.devices import DEVICE
from support.harness import adamw, assert_identical, assert_same_update, batches, mse, overflow, sgd, weights, wide_mlp
from support.loops import backward, data, initialize, made
from support.optimizers import apart, sgd_and_rmsprop
from support.storage import BOTH, CODED

import pytest
import torch
from lightning_fabric import Fabric
from torch import nn

from precision_plugin import fabric
from precision_plugin.optim import Combined, FusedAdamW, FusedLion


def convolutional():
    layers = nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 32, 1), nn.Conv2d(32, 32, 3, padding=1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(128, 4)).to(memory_format=torch.channels_last)


def tied():
    net = wide_mlp()
    net.insert(4, nn.Linear(96, 96))
    net[4].weight = net[2].weight
    return net


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(600, 8, sparse=True), nn.Linear(8, 4)
        nn.init.normal_(self.table.weight, std=0.02)

    def forward(self, x):
        return self.head(x + self.table(torch.arange(16, device=x.device) * 30))


def sparse_and_dense(params):
    table, *rest = params
    return Combined(torch.optim.SparseAdam([table], 1e-2, eps=1e-3), adamw(rest))


def warm_up(self, epoch, index, optimizer, closure):
    for group in optimizer.param_groups:
        group["lr"] = 2e-3 * (index + 1)
    optimizer.step(closure=closure)


def plateau(self):
    optimizer = self.make_optimizer(self.parameters())
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    return dict(optimizer=optimizer, lr_scheduler=dict(scheduler=scheduler, monitor="epoch"))


def noise_in_gradients(self, optimizer):
    for p in self.parameters():
        p.grad += 0.01


def clamp_weights(self, *_):
    for p in self.parameters():
        p.data.clamp_(-0.25, 0.25)


def two_adams(params):
    matrices, rest = apart(params)
    return Combined(adamw(matrices), FusedAdamW(rest, 1e-2, eps=1e-3))


RECIPES = {
    "channels last": lambda pl: (dict(net=convolutional), {}),
    "tied": lambda pl: (dict(net=tied), {}),
    "sparse with momentum": lambda pl: (dict(net=Sparse, optimizer=sgd), {}),
    "accumulation": lambda pl: ({}, dict(accumulate_grad_batches=2)),
    "clip by value": lambda pl: ({}, dict(gradient_clip_val=0.01, gradient_clip_algorithm="value")),
    "warm-up by hand": lambda pl: (dict(optimizer_step=warm_up), {}),
    "plateau": lambda pl: (
        dict(configure_optimizers=plateau, on_train_epoch_end=lambda self: self.log("epoch", 1.0)),
        {},
    ),
    "a gradient hook": lambda pl: (dict(on_before_optimizer_step=noise_in_gradients), {}),
    "clamped weights": lambda pl: (dict(on_train_batch_end=clamp_weights), {}),
    "swa": lambda pl: ({}, dict(callbacks=[pl.callbacks.StochasticWeightAveraging(5e-3, 2, device=None)])),
    "ema": lambda pl: ({}, dict(callbacks=[pl.callbacks.WeightAveraging()])),
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("plugin", "optimizer", "within"),
    [(CODED, adamw, 0.08), (BOTH, adamw, 0.2), (dict(BOTH, skip_spikes=6), two_adams, 0.2)],
    ids=["8 bits", "6 bytes", "all at once"],
)
def test_a_recipe(host, recipe, plugin, optimizer, within):
    def fit(plugin):
        methods, options = RECIPES[recipe](host.pl)
        module = host.module(**{"net": wide_mlp, "optimizer": optimizer, **methods})
        return host.fit(plugin, module, 4, max_epochs=3, **options)

    fit(plugin).assert_like(fit(None), within)


@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-true"])
def test_sparse_adam_beside_adamw(host, precision):
    host.compare(precision, 6, [2], net=Sparse, optimizer=sparse_and_dense)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("plugin", [CODED, BOTH], ids=["8 bits", "6 bytes"])
def test_a_fit_after_a_search_for_the_rate(host, plugin):
    def fit(plugin):
        module, trainer = host.module(wide_mlp, adamw), host.trainer(plugin, max_epochs=2)
        loader = torch.utils.data.DataLoader(batches(6), None)
        host.pl.tuner.Tuner(trainer).lr_find(module, loader, max_lr=0.1, num_training=20, update_attr=False)
        trainer.fit(module, loader)
        return weights(module)

    assert_same_update(fit(plugin), fit(None), weights(host.module(wide_mlp)), 0.2)


@pytest.mark.filterwarnings("ignore:precision-plugin skipped")
@pytest.mark.parametrize("front", ["fabric", "amp"])
@pytest.mark.parametrize("make", [sgd_and_rmsprop, two_adams])
def test_plain_loops(front, make):
    def train(front, without=()):
        model = made(wide_mlp)
        optimizer, settings = make(model.parameters()), dict(state_bits=8, skip_spikes=6, init_scale=8)
        level = "O2" if front == "amp" else None
        model, optimizer = initialize(level, model, optimizer, **settings)
        back = functools.partial(backward, level, optimizers=optimizer)
        if front == "fabric":
            launcher = Fabric(accelerator=DEVICE, devices=1, plugins=fabric.AmpPrecision("16-true", **settings))
            (model, optimizer), back = launcher.setup(model, optimizer), launcher.backward
        for number, x, y in data(26, without):
            optimizer.zero_grad()
            back(overflow(mse(model(x), y), number == 2) * (100 if number == 24 else 1))
            optimizer.step()
        return weights(model)

    assert_same_update(train(front), train(None, [2, 24]), weights(made(wide_mlp)), 0.08)


@pytest.mark.parametrize("make", [sgd_and_rmsprop, functools.partial(FusedLion, state_bits=8)])
def test_under_torchs_grad_scaler(make):
    def train(enabled, without=()):
        model, scaler = made(wide_mlp), torch.amp.GradScaler(DEVICE, enabled=enabled)
        optimizer = make(model.parameters())
        for number, x, y in data(5, without):
            optimizer.zero_grad()
            scaler.scale(overflow(mse(model(x), y), number == 2)).backward()
            scaler.step(optimizer)
            scaler.update()
        return weights(model)

    assert_identical(train(True), train(False, [2]))
