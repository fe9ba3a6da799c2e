import copy
import math
import random

from support.devices import DEVICE
from support.faults import Positions
from support.harness import (
    HALF_PRECISIONS,
    Wide,
    assert_identical,
    batches,
    half_ended_mlp,
    mlp,
    mse,
    normed_mlp,
    weights,
)

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from precision_plugin import AmpPrecision, audit

_, X, Y = (value.to(DEVICE) if torch.is_tensor(value) else value for value in batches(1)[0])


class Variance(nn.Module):
    def forward(self, x):
        x = x + 40
        return (x - 40) / ((x * x).mean(1, keepdim=True) - x.mean(1, keepdim=True).square()).abs().add(0.1).sqrt()


class Time(Wide):
    """Its input is large, and its output goes through a sine."""

    def forward(self, x):
        return super().forward(x + 3000).sin()


class Block(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = Wide(8, 8), middle, Wide(8, 8)

    def forward(self, x):
        return x + self.last(self.middle(self.first(x)))


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) + torch.empty_like(x).uniform_() + random.random() + numpy.random.rand()


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True)


def stack(*middles):
    return nn.Sequential(*map(Block, middles), Wide(8, 4)).to(DEVICE)


def audited(model, precision="bf16-mixed", **options):
    return audit(model, lambda: mse(model(X), Y), precision, **options)


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_a_healthy_model_with_random_draws_gets_an_empty_list(precision):
    attention = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, activation="gelu")
    result = audited(stack(nn.Dropout(0.5), Noise(), attention, Recomputed(nn.Dropout(0.5))), precision)
    assert 0 < result.gradient_error < 0.03 and result.keep_float32 == [] and "Healthy" in str(result)


def test_the_error_is_that_of_plain_autocast():
    model = stack(Positions())
    exact = torch.autograd.grad(mse(model(X), Y), model.parameters())
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = mse(model(X), Y)
    exact, half = (nn.utils.parameters_to_vector(g) for g in (exact, torch.autograd.grad(loss, model.parameters())))
    assert audited(model).gradient_error == pytest.approx(float((half - exact).norm() / exact.norm()), rel=1e-4)


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("culprit", [Positions, Variance])
def test_it_names_the_module_that_loses_the_digits(precision, culprit):
    model = stack(nn.Tanh(), culprit(), nn.Tanh(), nn.Tanh())
    result = audited(model, precision, tolerance=0.03)
    assert result.gradient_error > 0.03 and result.keep_float32 == ["1.middle"]
    assert audited(model, precision, keep_float32=result.keep_float32).gradient_error < 0.03
    assert eval(str(result).splitlines()[-1], {"AmpPrecision": AmpPrecision}).precision == precision
    assert str(result).endswith("keep_float32=['1.middle'])")


def test_several_culprits_one_with_weights():
    model = nn.Sequential(Time(8, 8), stack(nn.Tanh(), Positions(), nn.Tanh(), Positions())).to(DEVICE)
    assert audited(model, "bf16-true").keep_float32 == ["0", "1.1.middle", "1.3.middle"]
    more = audited(model, "bf16-true", keep_float32=["Positions"], cache_casts=True)
    assert more.keep_float32 == ["0"] and str(more).endswith("keep_float32=['Positions', '0'], cache_casts=True)")


class Overflows(nn.Module):
    def forward(self, x):
        return (x * 1e5).tanh() * 0 + (x * 1e5) / 1e5


class Crashes(nn.Module):
    """Only a CPU's kernel converts the factor to float16."""

    def forward(self, x):
        return x.add(x.new_zeros(1), alpha=1e9)


@pytest.mark.parametrize("culprit", [Overflows, pytest.param(Crashes, marks=pytest.mark.cpu)])
def test_a_forward_that_fails_in_float16(culprit):
    result = audited(stack(nn.Tanh(), culprit()), "16-mixed")
    assert result.gradient_error == math.inf and result.keep_float32 == ["1.middle"]


def test_it_says_so_when_no_set_helps():
    model, eye = mlp().to(DEVICE), nn.Parameter(torch.eye(8, device=DEVICE))
    result = audit(model, lambda: mse(model((X + 500) @ eye - 500), Y), "bf16-mixed")
    assert result.gradient_error > 0.05 and result.keep_float32 == [] and "No set of modules helps" in str(result)


@pytest.mark.parametrize("interrupted", [False, True])
def test_everything_is_left_as_it_was(interrupted):
    model, outside = stack(nn.BatchNorm1d(8), Positions(), nn.Dropout()), torch.ones(1, requires_grad=True)
    model[0].first.weight.grad = grad = torch.ones(16, 16, device=DEVICE)
    model.calls, calls = [], []

    def loss():
        model.calls.append(calls.append(random.random()))
        if interrupted and len(calls) == 3:
            raise KeyboardInterrupt
        return mse(model(X), Y) * outside.to(DEVICE)

    before = weights(model), list(model.parameters()), torch.get_rng_state(), random.getstate()
    try:
        audit(model, loss, "16-true")
    except KeyboardInterrupt:
        assert interrupted
    assert_identical(weights(model), before[0])
    assert all(p is q and type(p) is nn.Parameter for p, q in zip(model.parameters(), before[1], strict=True))
    assert torch.equal(torch.get_rng_state(), before[2]) and random.getstate() == before[3]
    assert [p.grad for p in model.parameters() if p.grad is not None] == [grad] and grad.eq(1).all()
    assert outside.grad is None and model.calls == [] and len(set(calls)) == 1 and len(calls) >= 3
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_a_frozen_base_in_16_bits():
    model = stack(nn.Tanh(), nn.Tanh())
    model[0].requires_grad_(False).bfloat16()
    assert 0 < audited(model).gradient_error < 0.02 and model[0].first.weight.dtype is torch.bfloat16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: audit(model, mse(model(X), Y), 16), "a function that returns the loss"),
        (lambda model: audit(model, lambda: model(X), 16), "one number"),
        (lambda model: audit(model, lambda: model(X).sum() * 0, 16), "all zero"),
        (lambda model: audited(model, tolerance=0), "tolerance=0 is invalid"),
        (lambda model: audited(model, keep_float32=["head"]), "no module of that name"),
        (lambda model: audited(model.requires_grad_(False)), "Unfreeze"),
        (lambda model: audited(nn.LazyLinear(4)), "Run one forward"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(mlp().to(DEVICE))


def manual_step(self, batch):
    optimizer = self.optimizers()
    with self.toggled_optimizer(optimizer):
        optimizer.zero_grad()
        self.manual_backward(loss := self.loss(batch))
        optimizer.step()
    self.log("loss", loss)
    self.seen.append(loss.item())


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
@pytest.mark.parametrize("style", [{}, dict(manual=True, training_step=manual_step)], ids=["automatic", "manual"])
def test_the_callback_prints_its_table_and_changes_nothing(host, precision, style, capsys):
    def net():
        return nn.Sequential(normed_mlp()[:-1].append(Wide(16, 4)), Positions(), nn.Dropout(), Wide(4, 4))

    callback, plugin = host.ours.PrecisionAudit(), dict(precision=precision, keep_float32=["net.3"])
    run = host.fit(plugin, host.module(net, **style), 3, callbacks=[callback])
    assert callback.result.keep_float32 == ["net.1"] and "keep_float32=['net.3', 'net.1']" in capsys.readouterr().out
    plain = host.fit(plugin, host.module(net, **style), 3)
    assert_identical(run.weights, plain.weights)
    assert run.trainer.global_step == 3 and run.module.seen == plain.module.seen
    assert not any(m._forward_pre_hooks for m in copy.deepcopy(run.module.net).modules())


class Level(nn.Module):
    """Its outputs lie near 1,000, and vary by less than bfloat16's step of 4."""

    def forward(self, x):
        return x + 1000


def test_it_judges_the_output_where_the_gradient_is_fine():
    model = nn.Sequential(half_ended_mlp(), Level()).to(DEVICE)
    result = audit(model, lambda: (model(X).float() * Y).mean(), "bf16-mixed")
    assert result.gradient_error < 0.02 and result.output_error > 0.5 and result.keep_float32 == ["1"]


def test_it_judges_the_loss_where_the_gradient_is_fine():
    model = nn.Sequential(half_ended_mlp(), Level(), nn.Softplus()).to(DEVICE)
    result = audit(
        model, lambda: (model(X).float() - 1000).square().detach().mean() + model[0](X).float().mean(), "bf16"
    )
    assert result.gradient_error < 0.02 and result.loss_error > 0.05 and result.keep_float32 == ["1"]


def test_a_loss_that_is_near_zero_by_chance_is_healthy():
    model = mlp().to(DEVICE)
    level = float(model(X).mean().detach())
    assert "Healthy" in str(audit(model, lambda: model(X).float().mean() - level, "bf16-mixed"))


class Fragile(nn.Module):
    """It loses the digits of the batches that it is told to."""

    shift = 0

    def forward(self, x):
        return x + self.shift - self.shift


def test_advice_that_fails_on_a_batch_which_it_did_not_see_is_extended():
    model = stack(Fragile(), nn.Dropout(), Fragile())

    def batch(*shifts):
        def loss():
            model[0].middle.shift, model[2].middle.shift = shifts
            return mse(model(X), Y)

        return loss

    result = audit(model, [batch(0, 0), batch(500, 0), batch(0, 300)], "bf16-mixed")
    assert result.keep_float32 == ["0.middle", "2.middle"] and "also on other batches" in str(result)
    assert "audit more batches" in str(audit(model, [batch(500, 0), batch(0, 300)], "bf16-mixed"))


def test_it_names_no_module_that_rounds_nothing():
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout = nn.Dropout(0.1)

        def forward(self, x):
            return self.dropout(x) + 500 - 500

    assert audited(stack(Sum())).keep_float32 == ["0.middle"]


def test_a_healthy_table_explains_its_large_figures():
    model = nn.ModuleList([mlp(), nn.Sequential(Wide(8, 4), Positions())]).to(DEVICE)
    result = str(audit(model, lambda: mse(1e-4 * model[1](X) + model[0](X), Y), "bf16-mixed"))
    assert "Healthy" in result and "further off in 1.0, 1, but there it is small: 0.0%" in result
    assert "The output is further off in 1.1, 1, but" in result


def test_the_callback_looks_again_later(host, capsys):
    def on_train_batch_end(self, *_):
        self.net[1].shift = 500 * (self.global_step >= 4)

    callback = host.ours.PrecisionAudit(batches=2, every_n_steps=4)
    module = host.module(lambda: nn.Sequential(half_ended_mlp(), Fragile()), on_train_batch_end=on_train_batch_end)
    host.fit("bf16-mixed", module, 8, callbacks=[callback])
    _, first, second = capsys.readouterr().out.split("Precision audit at step ")
    assert first.startswith("1:") and "Healthy. In bf16-mixed, at worst over 2 batches" in first
    assert second.startswith("6:") and callback.result.keep_float32 == ["net.1"]


def test_a_fit_that_is_shorter_than_the_audit_gets_one_at_its_end(host):
    host.fit("bf16-mixed", data=2, callbacks=[callback := host.ours.PrecisionAudit()])
    assert "over 2 batches" in str(callback.result)


def test_a_preference_loss_that_is_exact_while_the_policy_equals_its_reference(host, capsys):
    """Both models round alike until they differ. Then the difference of their large scores is lost."""

    def loss(self, batch):
        policy, reference = (model(batch[1]) for model in self.net)
        return -nn.functional.logsigmoid(((policy - reference.detach()) * batch[2]).sum(1)).mean()

    def net():
        policy = nn.Sequential(half_ended_mlp(), Fragile())
        policy[1].shift = 100
        return nn.ModuleList([policy, copy.deepcopy(policy).requires_grad_(False)])

    callback = host.ours.PrecisionAudit(batches=1, every_n_steps=5)
    host.fit("bf16-mixed", host.module(net, loss=loss), callbacks=[callback])
    assert "the loss by 0.0%" in capsys.readouterr().out.split("Precision audit")[1]
    assert callback.result.gradient_error > 0.05 and callback.result.keep_float32 == ["net.0.1", "net.1.1"]
