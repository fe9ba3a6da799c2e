"""Updates far below bfloat16's last digit add up, whoever makes them. The oracle is arithmetic."""

import copy

from support import loops
from support.devices import DEVICE
from support.harness import assert_identical, batches, wide_mlp
from support.storage import BOTH

import pytest
import torch
from lightning_fabric import Fabric
from torch import nn

from precision_plugin import amp, optim
from precision_plugin.fabric import AmpPrecision as FabricPlugin
from precision_plugin.optim import Combined, FusedAdamW, FusedLion, FusedMixedPrecisionLamb, FusedSGD

ROUNDED = dict(precision="bf16-true", stochastic_rounding=True)
STEPS, RATE = 200, 1e-4  # a weight of 1 is to move by five of its last digits


def ones():
    layers = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(2))
    for layer in layers:
        nn.init.ones_(layer.weight)
    return layers


def slope_of_one(net):
    return sum(layer(torch.ones(1, 64, device=DEVICE)).float().sum() for layer in net)


def assert_moved_by_five_digits(net):
    for layer in net:
        moved = 1 - layer.weight.detach()
        assert moved.mean().item() == pytest.approx(STEPS * RATE, rel=0.05)
        assert (moved == 0).float().mean() < 0.02  # chance leaves 0.6% where they were


def fit(host, plugin=ROUNDED, **module):
    return host.fit(plugin, host.module(ones, loss=lambda self, _: slope_of_one(self.net), **module), STEPS)


@pytest.mark.parametrize("plugin", [ROUNDED, BOTH], ids=["32 bits", "8 bits"])
@pytest.mark.parametrize(
    "make",
    [
        lambda params: FusedAdamW(params, RATE, weight_decay=0, master_weights=True),
        lambda params: FusedMixedPrecisionLamb(params, RATE, weight_decay=0),
        lambda params: Combined(*(FusedLion([p], RATE, master_weights=True) for p in params)),
    ],
    ids=["adamw", "lamb", "combined"],
)
def test_an_optimizer_that_wants_masters_rounds_at_random_too(host, plugin, make):
    assert_moved_by_five_digits(fit(host, plugin, optimizer=make).module.net)


@pytest.mark.parametrize("front_end", ["fabric", "amp"])
@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, FusedLion])
def test_each_new_optimizer_draws_new_bits(front_end, every, kind):
    net, fabric = loops.made(ones), Fabric(accelerator=DEVICE, devices=1, plugins=FabricPlugin(**ROUNDED))
    fabric.setup(net) if front_end == "fabric" else None
    for step in range(STEPS):
        if step % every == 0 and front_end == "fabric":
            optimizer = fabric.setup_optimizers(kind(net.parameters(), RATE))
        elif step % every == 0:
            options = dict(opt_level="O2", half_dtype=torch.bfloat16, stochastic_rounding=True)
            _, optimizer = amp.initialize(net, kind(net.parameters(), RATE), **options)
        optimizer.zero_grad()
        fabric.backward(slope_of_one(net)) if front_end == "fabric" else loops.backward(
            "O2", slope_of_one(net), optimizer
        )
        optimizer.step()
    assert_moved_by_five_digits(net)


def test_state_that_is_cleared_draws_new_bits(host):
    def on_train_batch_end(self, *_):
        self.trainer.optimizers[0].state.clear()

    run = fit(host, optimizer=lambda params: torch.optim.Adam(params, RATE), on_train_batch_end=on_train_batch_end)
    assert_moved_by_five_digits(run.module.net)


def one_each(self, batch, index):
    self.zero_grad()
    self.manual_backward(self.loss(batch))
    for optimizer in self.optimizers():
        optimizer.step()


def test_optimizers_of_one_parameter_each_draw_different_bits(host):
    run = fit(host, optimizer=lambda params: [FusedSGD([p], RATE) for p in params], manual=True, training_step=one_each)
    assert_moved_by_five_digits(run.module.net)
    assert (run.module.net[0].weight == run.module.net[1].weight).float().mean() < 0.3


@pytest.mark.parametrize(
    "write",
    [
        lambda p: p.data.mul_(1 - RATE),
        lambda p: p.sub_(RATE),
        lambda p: setattr(p, "data", p.data - RATE),
        lambda p: torch._foreach_mul_([p], 1 - RATE),
        lambda p: p.view(-1).lerp_(torch.zeros(4096, device=DEVICE), RATE),
    ],
    ids=["data", "in place", "new data", "foreach", "view"],
)
def test_what_user_code_writes_is_rounded_at_random(host, write):
    @torch.no_grad()
    def on_train_batch_end(self, *_):
        for p in self.parameters():
            write(p)

    run = fit(host, optimizer=lambda params: torch.optim.SGD(params, 1e-12), on_train_batch_end=on_train_batch_end)
    assert_moved_by_five_digits(run.module.net)


@pytest.mark.parametrize("window", [1, 50], ids=["at a rate of zero", "between two steps"])
def test_the_same_small_write_adds_up_while_no_step_moves_the_weight(host, window):
    def on_train_batch_end(self, *_):
        for p in self.parameters() if self.global_step else ():  # until the first step they have masters
            p.data.sub_(RATE)

    methods = dict(loss=lambda self, _: slope_of_one(self.net), on_train_batch_end=on_train_batch_end)
    module = host.module(ones, lambda params: torch.optim.SGD(params, 0.0), **methods)
    assert_moved_by_five_digits(
        host.fit(ROUNDED, module, STEPS + window - 1, accumulate_grad_batches=window).module.net
    )


def test_a_weight_that_is_frozen_in_the_middle_of_an_accumulation_window(host):
    freeze = lambda self, batch, index: self.net[2].requires_grad_(index < 3) and None  # noqa: E731
    large = lambda params: torch.optim.SGD(params, 1.0)  # noqa: E731
    module = dict(net=wide_mlp, optimizer=large, on_train_batch_start=freeze)
    host.compare(ROUNDED, within=0.15, trainer=dict(accumulate_grad_batches=2), **module)


def test_a_resume_draws_the_same_bits_for_writes_and_for_fresh_state(host):
    def on_train_batch_start(self, batch, index):
        self.net[2].weight.data.mul_(1 - RATE)
        if index == 2:
            self.trainer.optimizers[0].state.clear()

    def run(epochs, path=None):
        module = host.module(on_train_batch_start=on_train_batch_start)
        return host.fit(ROUNDED, module, batches(4), path, max_epochs=epochs)

    run(1).trainer.save_checkpoint("a.ckpt")
    assert_identical(run(3, "a.ckpt").weights, run(3).weights)


FUSED = [FusedAdamW, FusedSGD, FusedLion, optim.FusedAdagrad, optim.FusedNovoGrad, optim.FusedLAMB]


def stepped(kind, dtype, steps, each=None, **options):
    """Weights of one, with steady gradients and a rate far too small for bfloat16."""
    p = torch.nn.Parameter(torch.ones(8192, dtype=dtype, device=DEVICE))
    for step in range(steps):
        if step % (each or steps) == 0:
            optimizer = kind([p], lr=1e-4, **options)
        p.grad = torch.ones_like(p)
        optimizer.step()
    return 1 - p.detach().float().cpu(), optimizer


@pytest.mark.both
@pytest.mark.parametrize("kind", [*FUSED, optim.FusedMixedPrecisionLamb])
def test_a_fused_optimizer_rounds_at_random_without_the_plugin(kind):
    found, optimizer = stepped(kind, torch.bfloat16, 100, stochastic_rounding=True)
    true = stepped(kind, torch.float32, 100)[0].mean()
    assert found.mean() > 0 and abs(found.mean() - true) < 4 * found.std() / len(found) ** 0.5 + 0.01 * true
    assert "master_param" not in optimizer.state_dict()["state"][0]
    assert copy.deepcopy(optimizer).stochastic_rounding


def test_new_fused_optimizers_draw_new_bits_and_leave_torchs_generator_alone():
    before = torch.get_rng_state()
    found, _ = stepped(optim.FusedSGD, torch.bfloat16, 200, each=1, stochastic_rounding=True)
    assert float(found.mean()) == pytest.approx(0.02, rel=0.05) and found.max() < 0.1
    assert torch.equal(torch.get_rng_state(), before)


def test_a_fused_optimizer_with_stochastic_rounding_resumes_bit_for_bit():
    _, first = stepped(optim.FusedAdamW, torch.bfloat16, 5, stochastic_rounding=True, state_bits=8)
    p = copy.deepcopy(first.param_groups[0]["params"][0])
    (second := optim.FusedAdamW([p], stochastic_rounding=True, state_bits=8)).load_state_dict(first.state_dict())
    for _ in range(5):
        p.grad = torch.ones_like(p)
        second.step()
    assert torch.equal(
        1 - p.float().cpu(), stepped(optim.FusedAdamW, p.dtype, 10, stochastic_rounding=True, state_bits=8)[0]
    )


def test_a_fused_optimizer_refuses_it_for_float16_and_beside_masters():
    with pytest.raises(ValueError, match=r"model\.bfloat16"):
        stepped(optim.FusedSGD, torch.float16, 1, stochastic_rounding=True)
    with pytest.raises(ValueError, match="Drop master_weights"):
        stepped(optim.FusedSGD, torch.bfloat16, 1, stochastic_rounding=True, master_weights=True)
