"""Tests on the device of toy_device.py, which needs a process of its own."""

from support.harness import Host, adamw, assert_same_update, batches, mse, normed_mlp, overflow, sgd, weights
from support.manual_steps import CLIPS, pair, simple
from support.programs import interpreter, operations, subsets

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from lightning_fabric import Fabric, accelerators, strategies
from toy_device import TOY, clock, place, products

from precision_plugin.fabric import AmpPrecision as FabricPlugin
from precision_plugin.optim import FusedLAMB

host = Host()


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])  # half weights need `p.data = ...`, which it lacks
@pytest.mark.parametrize("optimizer", [sgd, adamw])
@pytest.mark.parametrize("manual", [False, True])
def test_it_trains(precision, optimizer, manual):
    module = dict(net=normed_mlp, optimizer=optimizer)
    module.update(dict(manual=True, training_step=simple(CLIPS["lightning norm"])) if manual else {})
    clip = {} if manual else dict(gradient_clip_val=0.1)
    oracle = host.fit(None, host.module(**module), batches(4, [1]), **clip)
    products.clear()
    run = host.fit(precision, host.module(overflows=[1], **module), 4, **place(), **clip)
    run.assert_like(oracle)
    assert (run.plugin.backend, run.plugin.skipped_steps) == ("torch", 1)
    assert products == {torch.float32, torch.bfloat16 if "bf" in precision else torch.float16}  # edges and middle


def test_the_operator_rules_hold():
    def forward(self, x):
        self.seen.append((hidden := self.net[:3](x)).dtype)
        self.seen.append(hidden.mean().dtype)
        return self.net[3:](hidden)

    assert host.fit("bf16-mixed", host.module(forward=forward), 1, **place()).module.seen == [
        torch.bfloat16,
        torch.float32,
    ]


def tick(*_):
    clock.batch += 1


def waits(first=2, last=8):
    """The reads of a value that the device may still be working on. The first step looks before it creates state."""
    assert clock.batch >= last
    return [(now, made) for now, made in clock.reads if first <= now <= last and now - made < 2]


@pytest.fixture(autouse=True)
def _new_clock():
    clock.batch, clock.reads = 0, []


def two_losses(self, batch, index):
    for optimizer, number in zip(self.optimizers(), (0, 1), strict=True):
        optimizer.zero_grad(set_to_none=bool(number))
        for _ in range(2):
            self.manual_backward(self.net.losses(batch)[number])
        self.clip_gradients(optimizer, 0.1, "value" if number else "norm")
        optimizer.step()


def look(self, optimizer):
    self.seen.append(self.net[2].weight.grad.norm())


PROGRAMS = {
    "plain": lambda: (host.module(normed_mlp, adamw), dict(gradient_clip_val=0.1)),
    "lamb": lambda: (host.module(optimizer=FusedLAMB), dict(gradient_clip_val=0.1, gradient_clip_algorithm="value")),
    "a hook": lambda: (host.module(on_before_optimizer_step=look), dict(gradient_clip_val=0.1)),
    "manual": lambda: (host.module(normed_mlp, manual=True, training_step=simple(CLIPS["torch value"])), {}),
    "two optimizers": lambda: (pair(host, two_losses, share=True), {}),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("plugin", ["bf16-mixed", dict(precision="16-mixed", loss_scale=64.0)], ids=str)
def test_without_a_moving_scale_a_healthy_step_does_not_wait(name, plugin):
    module, options = PROGRAMS[name]()
    callback = host.pl.callbacks.LambdaCallback(on_train_batch_start=tick, on_train_end=tick)
    run = host.fit(plugin, module, 8, **place(), **options, callbacks=[callback])
    assert waits() == [] and run.plugin.skipped_steps == 0


def test_a_moving_scale_reads_one_verdict_a_step_and_not_before_the_next_backward():
    host.fit("16-mixed", host.module(normed_mlp, on_train_batch_start=tick, on_train_end=tick), 8, **place())
    assert waits() == [(batch, batch - 1) for batch in range(2, 9)]


def test_fabric_does_not_wait_either():
    class Accelerator(accelerators.CPUAccelerator):
        def setup_device(self, device):
            pass

    def train(fabric, data):
        torch.manual_seed(0)
        model = normed_mlp()
        start = weights(model)
        model, optimizer = fabric.setup(model, sgd(fabric.to_device(model).parameters()))
        for number, x, y in fabric.to_device(data):
            tick()
            optimizer.zero_grad()
            fabric.backward(overflow(mse(model(x), y), number == 9))
            fabric.backward(mse(model(x), 0))
            CLIPS["torch value"](model, optimizer)
            optimizer.step()
        return weights(model), start

    toy = dict(accelerator=Accelerator(), strategy=strategies.SingleDeviceStrategy(TOY))
    found, start = train(Fabric(plugins=FabricPlugin("bf16-mixed"), **toy), batches(14))
    assert waits() == []
    assert_same_update(found, train(Fabric(accelerator="cpu"), batches(14, [9]))[0], start, 0.05)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("limit", [1, 3, 4, 9])
def test_a_run_stops_at_its_limit_though_the_host_lags(limit):
    module = host.module(overflows=range(3, 20), on_train_batch_start=tick)
    with pytest.raises(FloatingPointError, match=f"after {limit} skipped"):
        host.fit(dict(precision="bf16-mixed", max_consecutive_skips=limit), module, 20, **place())
    assert clock.batch == 3 + limit


@settings(max_examples=60, phases=[Phase.generate])  # shrinking a whole run takes minutes
@given(
    owners=st.lists(subsets, min_size=3, max_size=3),
    program=st.lists(st.lists(operations, min_size=3, max_size=8), min_size=2, max_size=6),
)
def test_drawn_programs_with_their_overflows_kept_on_the_device(owners, program):
    module, _, left_out = interpreter(host, owners, program)
    oracle = host.fit(None, module, len(program))
    plugin = dict(precision="32-true", fuse_optimizers=True, diagnose=False)
    run = host.fit(plugin, interpreter(host, owners, program)[0], len(program), **place())
    torch.testing.assert_close(run.weights, oracle.weights)
    assert run.plugin.skipped_steps == len(left_out)


def test_step_counts_are_saved_and_left_on_the_host():
    def on_train_end(self):
        optimizer = self.trainer.optimizers[0]
        self.seen = [
            {own["step"].device for own in s.values()} for s in (optimizer.state, optimizer.state_dict()["state"])
        ]

    run = host.fit("bf16-mixed", host.module(optimizer=adamw, on_train_end=on_train_end), 2, **place())
    assert run.module.seen == [{TOY}, {torch.device("cpu")}]
    assert [own["step"].tolist() for own in run.trainer.optimizers[0].state.values() if own["step"].is_cpu] == [2] * 6
