"""`state_bits=8` and `stochastic_rounding=True`, through a real Trainer."""

import copy
import functools
import io
import itertools

from support.devices import DEVICE
from support.harness import HALF_PRECISIONS, adamw, assert_identical, batches, mse, sgd, weights, wide_mlp
from support.loops import data, made
from support.reference import Lookahead
from support.storage import BOTH, CODED, is_coded, stored_bytes

import pytest
import torch
from lightning_fabric import Fabric
from torch import nn

from precision_plugin import fabric
from precision_plugin.optim import FusedAdagrad, FusedAdamW, FusedLAMB, FusedLion, FusedNovoGrad

ROUNDED = dict(BOTH, state_bits=32)


@pytest.mark.parametrize(("plugin", "low", "high"), [(CODED, 8, 8.4), (BOTH, 6, 6.4), (ROUNDED, 12, 12.1)])
def test_bytes_per_parameter(host, plugin, low, high):
    def net():
        return nn.Sequential(nn.Linear(8, 1024), nn.LayerNorm(1024), nn.Linear(1024, 1024), nn.Linear(1024, 4))

    before = stored_bytes()
    module = host.module(net, adamw, on_train_batch_end=lambda self, *_: self.seen.append(stored_bytes()))
    host.trainer(plugin, gradient_clip_val=1.0).fit(module, torch.utils.data.DataLoader(batches(3), None))
    assert low <= (module.seen[-1] - before) / sum(p.numel() for p in module.parameters()) <= high


@pytest.mark.parametrize("precision", [*HALF_PRECISIONS, "32-true"])
@pytest.mark.parametrize("optimizer", [adamw, sgd])
@pytest.mark.both
def test_8_bits_train_like_float32_in_every_precision(host, precision, optimizer):
    plugin, clip = dict(precision=precision, state_bits=8), dict(gradient_clip_val=0.1)
    run, _ = host.compare(plugin, 8, [0, 3], 0.05, clip, net=wide_mlp, optimizer=optimizer)
    assert is_coded(run.trainer.optimizers[0]) and run.plugin.skipped_steps == 2


@pytest.mark.both
def test_a_rate_too_small_for_bfloat16_trains_with_stochastic_rounding(host):
    def progress(plugin):
        module = host.module(wide_mlp, lambda params: torch.optim.AdamW(params, 1e-5))
        for p in module.parameters():
            p.data = p.data.bfloat16().float()
        run = host.fit(plugin, module, batches(1) * 100)
        return torch.cat([(value - run.start[name]).flatten() for name, value in run.weights.items()])

    true = progress(None)
    assert float(progress(BOTH) @ true / (true @ true)) == pytest.approx(1, abs=0.05)
    assert float(progress(dict(precision="bf16-true", master_weights=False)) @ true / (true @ true)) < 0.2


def test_torchs_generator_draws_what_it_would_in_float32(host):
    def noted(plugin):
        module = host.module(wide_mlp, adamw, on_train_batch_end=lambda self, *_: self.seen.append(torch.rand(1)))
        return host.fit(plugin, module).module.seen

    assert_identical(noted(BOTH), noted(None))


def saved(host, plugin, optimizer=adamw):
    """While the fit runs, as ModelCheckpoint does."""
    module = host.module(wide_mlp, optimizer, on_train_end=lambda self: self.trainer.save_checkpoint("a.ckpt"))
    return host.fit(plugin, module, 4)


@pytest.mark.parametrize("plugin", [CODED, BOTH, ROUNDED, dict(precision="16-mixed", state_bits=8)], ids=str)
@pytest.mark.parametrize("optimizer", [adamw, sgd, functools.partial(torch.optim.SGD, lr=0.1), FusedLion, FusedLAMB])
def test_a_resume_is_bit_exact(host, plugin, optimizer):
    saved(host, plugin, optimizer)
    resumed, whole = (
        host.fit(plugin, host.module(wide_mlp, optimizer), 4, path, max_epochs=2) for path in ("a.ckpt", None)
    )
    assert_identical([resumed.weights, resumed.optimizer_state], [whole.weights, whole.optimizer_state])


@pytest.mark.parametrize(
    ("first", "second"),
    [*itertools.product([CODED], [None, "32-true", *HALF_PRECISIONS]), (None, CODED), ("16-true", CODED)],
    ids=str,
)
@pytest.mark.both
def test_a_checkpoint_resumes_with_other_settings(host, first, second):
    saved(host, first)
    for own in torch.load("a.ckpt", weights_only=True)["optimizer_states"][0]["state"].values():
        assert {key: value.dtype for key, value in own.items()} == dict.fromkeys(
            ["step", "exp_avg", "exp_avg_sq"], torch.float32
        )
    states = []
    module = host.module(wide_mlp, adamw, on_train_start=lambda self: states.append(is_coded(self.optimizers())))
    run = host.fit(second, module, 4, "a.ckpt", max_epochs=2)
    run.assert_like(host.fit(None, host.module(wide_mlp, adamw), 4, max_epochs=2), 0.05)
    assert states == [second is CODED]


@pytest.mark.parametrize(("first", "second"), [(BOTH, None), (None, BOTH), (BOTH, "16-mixed")], ids=str)
@pytest.mark.parametrize("optimizer", [adamw, sgd])
def test_stochastic_rounding_begins_or_ends_at_a_resume(host, first, second, optimizer):
    saved(host, first, optimizer)
    run = host.fit(second, host.module(wide_mlp, optimizer), 4, "a.ckpt", max_epochs=2)
    run.assert_like(host.fit(None, host.module(wide_mlp, optimizer), 4, max_epochs=2), 0.2)


def test_code_that_reads_and_edits_moments_sees_float32(host):
    def on_train_batch_end(self, *_):
        for own in self.optimizers().state.values():
            self.seen.append(own["exp_avg_sq"].sqrt().mean())
            own["exp_avg"].zero_()

    run, oracle = host.compare(CODED, net=wide_mlp, optimizer=adamw, on_train_batch_end=on_train_batch_end)
    torch.testing.assert_close(run.module.seen, oracle.module.seen, rtol=0.05, atol=0)


def test_a_copy_of_the_optimizer_and_the_optimizer_after_the_fit_are_torchs_own(host):
    run = host.fit(BOTH, host.module(wide_mlp, adamw))
    torch.save(optimizer := run.trainer.optimizers[0], file := io.BytesIO())
    assert b"precision_plugin" not in file.getvalue()
    results = []
    for one in (copy.deepcopy(optimizer), optimizer):
        results.append(params := one.param_groups[0]["params"])
        for p in params:
            p.grad = torch.ones_like(p)
        one.step()
    assert_identical(*results)
    assert all(p.dtype is torch.float32 for p in run.module.parameters())


def test_layers_that_thaw_and_groups_that_are_added_get_codes_too(host):
    def configure_optimizers(self):
        self.net[2].requires_grad_(False)
        return adamw([p for p in self.parameters() if p.requires_grad])

    def on_train_batch_start(self, batch, index):
        if index == 2:
            self.optimizers().add_param_group({"params": self.net[2].requires_grad_().parameters()})

    methods = dict(configure_optimizers=configure_optimizers, on_train_batch_start=on_train_batch_start)
    for plugin, within in ((CODED, 0.05), (BOTH, 0.2)):
        run, _ = host.compare(plugin, 8, within=within, net=wide_mlp, **methods)
        assert is_coded(run.trainer.optimizers[0])


def test_frozen_weights_keep_their_digits_under_stochastic_rounding(host):
    module = host.module(wide_mlp, adamw)
    module.net[2].requires_grad_(False)
    run = host.fit(BOTH, module)
    assert_identical(run.weights["net.2.weight"], run.start["net.2.weight"])


@pytest.mark.both
def test_fabric_takes_both_arguments_and_resumes_bit_for_bit():
    def train(steps, resume=False, optimizer=adamw):
        launcher = Fabric(accelerator=DEVICE, devices=1, plugins=fabric.AmpPrecision(**BOTH))
        model = made(wide_mlp)
        model, optimizer = launcher.setup(model, optimizer(model.parameters()))
        if resume:
            launcher.load("a.ckpt", dict(model=model, optimizer=optimizer))
            assert is_coded(optimizer)
        for _, x, y in data(1) * steps:
            optimizer.zero_grad()
            launcher.backward(loss := mse(model(x), y))
            optimizer.step()
        launcher.save("a.ckpt", dict(model=model, optimizer=optimizer))
        return loss.item(), weights(model)

    whole, first = train(20), train(2)
    assert whole[0] < first[0] / 4
    assert_identical(train(18, resume=True), whole)
    with pytest.raises(ValueError, match="RMSprop cannot"):
        train(0, optimizer=torch.optim.RMSprop)


def test_the_precision_may_come_from_the_trainer(host):
    plugin = host.AmpPrecision(state_bits=8, stochastic_rounding=True)
    assert is_coded(host.fit(plugin, host.module(wide_mlp, adamw), precision="bf16-true").trainer.optimizers[0])
    with pytest.raises(ValueError, match=r"precision is '16-mixed'.*Use .bf16-true"):
        host.fit(host.AmpPrecision(stochastic_rounding=True), precision="16-mixed")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(state_bits=16), "state_bits=16 is invalid. Pass 8 or 32"),
        (dict(state_bits=True), "state_bits=True is invalid"),
        (dict(state_bits=8, fuse_optimizers=False), "Drop fuse_optimizers=False"),
        (dict(BOTH, precision="16-true"), 'Use "bf16-true"'),
        (dict(BOTH, master_weights=True), "Drop master_weights=True"),
        (dict(BOTH, stochastic_rounding="maybe"), "stochastic_rounding"),
    ],
)
def test_bad_settings_fail_at_construction(host, arguments, message):
    with pytest.raises(ValueError, match=message):
        host.AmpPrecision(**arguments)


@pytest.mark.parametrize(
    ("plugin", "optimizer", "message"),
    [
        (CODED, torch.optim.RMSprop, "RMSprop cannot keep its state in 8 bits. Use torch.optim.Adam"),
        (CODED, torch.optim.Adagrad, "Adagrad cannot keep its state in 8 bits"),
        (CODED, functools.partial(torch.optim.Adam, amsgrad=True), "Drop amsgrad=True"),
        (ROUNDED, torch.optim.RMSprop, "cannot stand in for RMSprop. Drop stochastic_rounding"),
        (ROUNDED, lambda params: Lookahead(adamw(params)), "cannot stand in for Lookahead"),
    ],
)
def test_an_optimizer_that_cannot_do_it_is_refused_before_anything_is_lost(host, plugin, optimizer, message):
    module = host.module(wide_mlp, optimizer, on_train_batch_start=lambda self, *_: self.seen.append(1))
    start = copy.deepcopy(module.state_dict())
    with pytest.raises(ValueError, match=message):
        host.fit(plugin, module)
    assert not module.seen
    assert_identical(module.state_dict(), start)


@pytest.mark.parametrize("make", [FusedAdagrad, FusedNovoGrad, functools.partial(FusedAdamW, amsgrad=True)])
def test_a_fused_optimizer_that_cannot_do_it_says_so(make):
    with pytest.raises(ValueError, match="state_bits=8 does not work here"):
        make(wide_mlp().parameters(), state_bits=8)
