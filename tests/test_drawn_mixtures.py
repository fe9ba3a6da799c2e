"""Drawn runs in which the features meet: front ends, `Combined`, 8 bits, stochastic rounding, spikes and resumes.

Each run must follow float32 without its bad batches, and must end with the bits of the same run without its resume.
PRECISION_PLUGIN_TEST_DRAWS sets how many are drawn.
"""

import copy
import os
from typing import NamedTuple

from support import loops
from support.devices import DEVICE
from support.harness import HALF_PRECISIONS, Host, assert_identical, mse, overflow, weights, wide_mlp

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from lightning_fabric import Fabric

from precision_plugin import amp
from precision_plugin.fabric import AmpPrecision as FabricPlugin
from precision_plugin.optim import Combined, FusedAdamW, FusedSGD

DRAWS = int(os.environ.get("PRECISION_PLUGIN_TEST_DRAWS", 40))
STEPS, SPIKE = 26, 23
# Each with its twin from torch.
PARTS = {
    "adamw": [lambda params: torch.optim.AdamW(params, 0.05, eps=0.1)] * 2,
    "sgd": [lambda params: torch.optim.SGD(params, 0.1, 0.8, nesterov=True)] * 2,
    "fused adamw": [
        lambda params: FusedAdamW(params, 0.05, eps=0.1, master_weights=True),
        lambda params: torch.optim.AdamW(params, 0.05, eps=0.1),
    ],
    "fused sgd": [lambda params: FusedSGD(params, 0.1, 0.8), lambda params: torch.optim.SGD(params, 0.1, 0.8)],
    "rmsprop": [lambda params: torch.optim.RMSprop(params, 0.02, eps=0.1)] * 2,
}


class Subclass(Combined):
    pass


class Mixture(NamedTuple):
    plugin: dict
    parts: list[str]
    combined: type
    front_ends: tuple[str, str]  # before the resume, and after it
    resumes_at: int
    overflows_at: int
    clip: float | None
    decays: bool  # user code writes the weights
    reads_moments: bool
    accumulation: int


@st.composite
def mixtures(draw):
    precision = draw(st.sampled_from([*HALF_PRECISIONS, "bf16-true", "bf16-true"]))
    stochastic = precision == "bf16-true" and draw(st.booleans())
    plugin = dict(precision=precision, init_scale=16, state_bits=draw(st.sampled_from([8, 32])))
    plugin |= dict(stochastic_rounding=stochastic, skip_spikes=draw(st.sampled_from([None, 6.0])))
    ours = st.sampled_from([name for name in PARTS if name != "rmsprop"])
    parts = [draw(ours), *draw(st.lists(ours if stochastic else st.sampled_from(list(PARTS)), max_size=2))]
    front_end, step = st.sampled_from(["trainer", "fabric", "amp"]), st.integers(1, STEPS - 1)
    front_ends = (first := draw(front_end), draw(st.just(first) | front_end))
    clip = None if plugin["skip_spikes"] else draw(st.sampled_from([None, 0.3]))  # a clip by hand would hide the spike
    kind, flags = draw(st.sampled_from([Combined, Subclass])), (draw(st.booleans()), draw(st.booleans()))
    accumulation = draw(st.sampled_from([1, 2]))
    return Mixture(plugin, parts, kind, front_ends, draw(step), draw(st.integers(0, 21)), clip, *flags, accumulation)


def split(net, mixture, twins):
    """The first part gets the large layer."""
    layers, count = [net[2], net[0], net[4]], len(mixture.parts)
    shares = [[p for layer in layers[place::count] for p in layer.parameters()] for place in range(count)]
    return [PARTS[name][twins](share) for name, share in zip(mixture.parts, shares, strict=True)]


def optimizer_for(net, mixture):
    parts = split(net, mixture, twins=False)
    return parts[0] if len(parts) == 1 else mixture.combined(*parts)


def loss_of(model, batch, mixture):
    number, x, y = batch
    factor = 300 if number == SPIKE and mixture.plugin["skip_spikes"] else 1
    return overflow(mse(model(x), x[:, :4] + y / 2) * factor, number == mixture.overflows_at)


def pieces(batch, mixture):
    number, x, y = batch
    return [
        (number, *piece) for piece in zip(x.chunk(mixture.accumulation), y.chunk(mixture.accumulation), strict=True)
    ]


def after_step(net, optimizer, mixture):
    if mixture.decays:
        net[2].weight.data.mul_(0.99)
    for own in optimizer.state.values() if mixture.reads_moments else ():
        assert {value.dtype for value in own.values() if torch.is_tensor(value)} <= {torch.float32}


def with_trainer(mixture, data, saved):
    def on_train_batch_end(self, outputs, batch, index):
        if (index + 1) % mixture.accumulation == 0:
            after_step(self.net, self.trainer.optimizers[0], mixture)

    host, data = Host(), [piece for batch in data for piece in pieces(batch, mixture)]
    module = host.module(
        wide_mlp,
        loss=lambda self, batch: loss_of(self, batch, mixture),
        configure_optimizers=lambda self: optimizer_for(self.net, mixture),
        on_train_batch_end=on_train_batch_end,
        on_train_start=lambda self: load(parts(self), saved),
        on_train_end=lambda self: self.seen.extend(save(parts(self))),
    )
    parts = lambda self: (self.net, self.trainer.optimizers[0], self.trainer.precision_plugin)  # noqa: E731
    options = dict(gradient_clip_val=mixture.clip, accumulate_grad_batches=mixture.accumulation)
    return host.fit(mixture.plugin, module, data, **options).module.seen


def with_loop(mixture, data, saved, front_end):
    optimizer = optimizer_for(net := loops.made(wide_mlp), mixture)
    if front_end == "fabric":
        fabric = Fabric(accelerator=DEVICE, devices=1, plugins=(owner := FabricPlugin(**mixture.plugin)))
        (model, optimizer), backward = fabric.setup(net, optimizer), fabric.backward
    else:
        options, owner = dict(mixture.plugin), amp
        precision = options.pop("precision")
        half = torch.bfloat16 if "bf" in precision else torch.float16
        model, _ = loops.initialize("O1" if "mixed" in precision else "O2", net, optimizer, half_dtype=half, **options)
        backward = lambda loss: loops.backward("O2", loss, optimizer)  # noqa: E731
    load((net, optimizer, owner), saved)
    for batch in data:
        optimizer.zero_grad()
        for piece in pieces(batch, mixture):
            backward(loss_of(model, piece, mixture) / mixture.accumulation)
        if mixture.clip:
            torch.nn.utils.clip_grad_norm_(net.parameters(), mixture.clip)
        optimizer.step()
        after_step(net, optimizer, mixture)
    return save((net, optimizer, owner))


def save(parts):
    return copy.deepcopy([part.state_dict() for part in parts])


def load(parts, saved):
    for part, state in zip(parts, saved, strict=False):
        part.load_state_dict(state)


def train(mixture, front_end, data, saved=()):
    return with_trainer(mixture, data, saved) if front_end == "trainer" else with_loop(mixture, data, saved, front_end)


def in_float32(mixture, data):
    parts = split(net := loops.made(wide_mlp), mixture, twins=True)
    for batch in data:
        if batch[0] not in (mixture.overflows_at, mixture.plugin["skip_spikes"] and SPIKE):
            net.zero_grad()
            loss_of(net, batch, mixture).backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), mixture.clip or torch.inf)
            for part in parts:
                part.step()
        after_step(net, parts[0], mixture)
    return weights(net)


@pytest.mark.both
@settings(max_examples=DRAWS, phases=[Phase.generate])
@given(mixture=mixtures())
def test_drawn_mixtures(mixture):
    data, (first, second) = loops.data(STEPS), mixture.front_ends
    saved = train(mixture, first, data[: mixture.resumes_at])
    found = train(mixture, second, data[mixture.resumes_at :], saved)
    expected, start = in_float32(mixture, data), weights(loops.made(wide_mlp))
    error, moved = (
        sum((some[name].cpu() - expected[name]).square().sum() for name in start) ** 0.5 for some in (found[0], start)
    )
    assert error <= (0.08 if mixture.plugin["stochastic_rounding"] else 0.04) * moved
    if first == second:
        whole = train(mixture, first, data)
        assert_identical([found[0], found[1]["state"]], [whole[0], whole[1]["state"]])
        assert found[2] == whole[2]
