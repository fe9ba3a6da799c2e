"""Accelerate's loops, against the same loop in float32 with nothing attached."""

import gc
import math
import pickle
import weakref

from support.devices import DEVICE
from support.harness import (
    EXACT,
    HALF_PRECISIONS,
    adamw,
    assert_identical,
    assert_same_update,
    batches,
    mse,
    normed_mlp,
    overflow,
    sgd,
    tolerance,
    weights,
    wide_mlp,
)
from support.huggingface import SMALLEST, forget_accelerate, llama, rounded, rows

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import AutocastKwargs
from torch import nn

from precision_plugin import amp, optim
from precision_plugin.huggingface import attach


class Loop:
    """Accelerate's own example, with `between` in the place of the clip."""

    def __init__(self, plugin=None, net=wide_mlp, dtype=torch.float32, optimizer=sgd, **options):
        forget_accelerate()
        torch.manual_seed(0)
        self.accelerator, model = Accelerator(cpu=DEVICE == "cpu", **options), rounded(net(), dtype)
        plugin = dict(precision=plugin) if isinstance(plugin, str) else plugin
        self.attached = None if plugin is None else attach(self.accelerator, **plugin)
        self.start, self.seen, optimizer = weights(model), [], optimizer(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        self.model, self.optimizer, self.scheduler = self.accelerator.prepare(model, optimizer, scheduler)

    def train(self, data=None, between=None, overflows=()):
        for number, x, y in batches(8) if data is None else data:
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(overflow(mse(self.model(x.to(DEVICE)), y.to(DEVICE)), number in overflows))
                if self.accelerator.sync_gradients:
                    self.seen.append(float((between or clip)(self.accelerator, list(self.model.parameters()))))
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
        return self

    def assert_like(self, oracle, within):
        assert_same_update(weights(self.model), weights(oracle.model), oracle.start, within)
        assert self.scheduler.get_last_lr() == oracle.scheduler.get_last_lr()


def clip(accelerator, params):
    return accelerator.clip_grad_norm_(params, 0.1)


@pytest.mark.both
@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_the_usual_loop_on_a_model_that_was_loaded_in_bfloat16(precision, accumulation):
    oracle = Loop(gradient_accumulation_steps=accumulation).train()
    ours = Loop(precision, dtype=torch.bfloat16, gradient_accumulation_steps=accumulation).train()
    ours.assert_like(oracle, tolerance(precision))
    assert ours.seen == pytest.approx(oracle.seen, rel=tolerance(precision))


def then(change):
    def between(accelerator, params):
        norm = clip(accelerator, params)
        change(params)
        return norm

    return between


def by_value(accelerator, params):
    accelerator.clip_grad_value_(params, 0.01)
    return params[0].grad.abs().max()


BETWEEN = {
    "by value": by_value,
    "another norm": lambda accelerator, params: accelerator.clip_grad_norm_(params, 0.01, norm_type=math.inf),
    "torch's own": lambda _, params: nn.utils.clip_grad_norm_(params, 0.1),
    "only measured": lambda accelerator, params: accelerator.clip_grad_norm_(iter(params), math.inf),
    "a part": lambda accelerator, params: clip(accelerator, params[2:]),
    "each part": lambda accelerator, params: clip(accelerator, params[2:]) + clip(accelerator, params[:2]),
    "twice": lambda accelerator, params: clip(accelerator, params) + accelerator.clip_grad_norm_(params, 0.05),
    "then read": lambda accelerator, params: clip(accelerator, params) * params[0].grad.norm(),
    "then scaled": then(lambda params: params[0].grad.mul_(3)),
    "then dropped": then(lambda params: setattr(params[2], "grad", None)),
    "then replaced": then(lambda params: setattr(params[2], "grad", torch.full_like(params[2], 1e-3))),
    "then a penalty": then(lambda params: (1e-3 * params[2].square().sum()).backward()),
}


@pytest.mark.parametrize("plugin", [EXACT, dict(precision="16-true")], ids=["exact", "16-true"])
@pytest.mark.parametrize("name", BETWEEN)
def test_whatever_stands_between_the_backward_and_the_step(name, plugin):
    oracle, ours = (Loop(one).train(between=BETWEEN[name]) for one in (None, plugin))
    ours.assert_like(oracle, within := tolerance(plugin["precision"]))
    assert ours.seen == pytest.approx(oracle.seen, rel=within)


@pytest.mark.parametrize("optimizer", [lambda params: optim.FusedLAMB(params, max_grad_norm=0.05), torch.optim.NAdam])
def test_the_clip_holds_with_optimizers_that_clip_or_run_their_own_code(optimizer):
    Loop(EXACT, optimizer=optimizer).train().assert_like(Loop(optimizer=optimizer).train(), 1e-3)


@pytest.mark.both
@pytest.mark.parametrize("between", [clip, by_value])
@pytest.mark.parametrize("precision", ["16-true", "bf16-mixed"])
def test_a_window_that_overflows_leaves_no_trace(precision, between):
    oracle = Loop(net=normed_mlp, gradient_accumulation_steps=2).train(batches(8, without=(2, 3)), between)
    ours = Loop(precision, normed_mlp, gradient_accumulation_steps=2).train(batches(4), between, overflows=[2])
    assert ours.accelerator.optimizer_step_was_skipped and ours.attached.skipped_steps == 1
    ours.train(batches(8)[4:], between).assert_like(oracle, 3 * tolerance(precision))
    assert not ours.accelerator.optimizer_step_was_skipped


def test_the_scale_falls_for_an_overflow_that_only_the_second_optimizer_meets():
    loop = Loop("16-mixed", optimizer=lambda params: sgd(list(params)[:2]))
    second = loop.accelerator.prepare(sgd(list(loop.model.parameters())[2:]))
    loop.train(batches(1))
    loop.model.zero_grad()
    scale, before = loop.attached.get_scale(), weights(loop.model)
    _, x, y = batches(1)[0]
    loop.accelerator.backward(mse(loop.model(x.to(DEVICE)), y.to(DEVICE)) + overflow(loop.model[4].bias.sum()))
    loop.optimizer.step(), second.step()
    assert (loop.optimizer.step_was_skipped, second.step_was_skipped) == (False, True)
    assert loop.attached.get_scale() == scale / 2 and torch.equal(weights(loop.model)["2.weight"], before["2.weight"])


def test_autocast_covers_code_outside_the_model():
    loop, layer, x = Loop("16-true"), nn.Linear(16, 16).to(DEVICE), torch.randn(16, 16, device=DEVICE)
    with loop.accelerator.autocast():
        assert layer(x).dtype is torch.float16 and loop.model(x[:, :8]).dtype is torch.float32
        with loop.accelerator.autocast(AutocastKwargs(enabled=False)):
            assert layer(x).dtype is torch.float32


@pytest.mark.both
@pytest.mark.parametrize(
    "plugin", [dict(precision="16-true", growth_interval=3), SMALLEST, dict(SMALLEST, compact_checkpoints=True)]
)
def test_load_state_is_bit_exact(plugin):
    whole = Loop(plugin, dtype=torch.bfloat16, optimizer=adamw).train(batches(4), overflows=[1])
    whole.accelerator.save_state("state")
    whole.train(batches(8)[4:])
    resumed = Loop(plugin, dtype=torch.bfloat16, optimizer=adamw)
    resumed.accelerator.load_state("state")
    assert_identical(weights(resumed.train(batches(8)[4:]).model), weights(whole.model))
    assert (resumed.attached.get_scale(), resumed.attached.skipped_steps) == (whole.attached.get_scale(), 1)


@pytest.mark.parametrize(("first", "second"), [(None, "16-true"), ("16-true", None)])
def test_state_moves_between_attached_and_not(first, second):
    Loop(first).train(batches(4)).accelerator.save_state("state")
    resumed = Loop(second)
    resumed.accelerator.load_state("state")
    resumed.train(batches(8)[4:]).assert_like(Loop().train(), tolerance("16-true"))


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_gradscaler_reads_our_file_and_we_read_its(precision):
    loop = Loop(precision).train()
    loop.accelerator.save_state("state")
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
    scaler.load_state_dict(torch.load("state/scaler.pt"))
    assert scaler.get_scale() == (loop.attached.get_scale() if precision == "16-mixed" else 65536.0)
    Loop().train().accelerator.save_state("plain")
    torch.save(torch.amp.GradScaler("cpu", init_scale=512.0).state_dict(), "plain/scaler.pt")
    (loop := Loop("16-true")).accelerator.load_state("plain")
    assert loop.attached.get_scale() == 512.0


def test_save_pretrained_in_the_middle_of_a_run_keeps_every_digit():
    forget_accelerate()
    accelerator, model, row = Accelerator(cpu=DEVICE == "cpu"), llama(torch.bfloat16), rows()[0]["labels"][None]
    attach(accelerator, "bf16-true")
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-5))
    accelerator.backward(model(row.to(DEVICE), labels=row.to(DEVICE)).loss), optimizer.step()
    accelerator.unwrap_model(model).save_pretrained("saved")
    accelerator.end_training()
    assert_identical(weights(type(model).from_pretrained("saved")), weights(model))


def test_a_pickle_opens_without_us():
    loop = Loop("bf16-true").train()
    saved = pickle.dumps((loop.model, loop.optimizer))
    assert b"precision_plugin" not in saved
    assert_identical(weights(pickle.loads(saved)[0]), weights(loop.model))


def test_the_model_is_given_back_at_the_end_or_freed_when_it_is_dropped():
    loop = Loop("bf16-true").train()
    before = weights(loop.model)
    loop.accelerator.end_training()
    assert {type(p) for p in loop.model.parameters()} == {nn.Parameter} and not loop.model._forward_hooks
    assert_identical(weights(loop.model), before)
    loop = Loop("16-true", dtype=torch.bfloat16).train()
    accelerator, weight = loop.accelerator, weakref.ref(loop.model[2].weight)
    del loop
    accelerator.free_memory(), gc.collect()
    assert weight() is None


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_under_amp_a_backward_that_passes_scale_loss_by_is_scaled_all_the_same(level):
    def trained(enabled):
        loop = Loop(optimizer=lambda params: torch.optim.SGD(params, lr=1e7))
        amp.initialize(loop.model, loop.optimizer.optimizer, enabled, level)
        for _, x, y in batches(4):
            loop.accelerator.backward(1e-8 * mse(loop.model(x.to(DEVICE)), y.to(DEVICE)))
            loop.optimizer.step(), loop.optimizer.zero_grad()
        return loop

    trained(True).assert_like(trained(False), tolerance("16-true"))
