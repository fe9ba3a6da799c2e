"""One optimizer under automatic optimization, against float32 without the plugin."""

import functools
import math
import random
import types

from support.devices import DEVICE
from support.harness import (
    EXACT,
    HALF_PRECISIONS,
    Wide,
    adamw,
    assert_identical,
    batches,
    in_model,
    mse,
    normed_mlp,
    overflow,
    sgd,
    weights,
)
from support.optimizers import TORCH_OPTIMIZERS, norm
from support.reference import Lamb, Lookahead

import pytest
import torch
from torch import nn

from precision_plugin.optim import LARC, FusedAdamW, FusedLAMB, FusedSGD

PLUGINS = [*HALF_PRECISIONS, EXACT]
CLIPS = [{}, dict(gradient_clip_val=0.1), dict(gradient_clip_val=0.01, gradient_clip_algorithm="value")]


def test_the_advertised_line_trains_in_float16(each_host):
    def training_step(self, batch, index):
        self.seen.append(self.net[:3](batch[1]).dtype)
        return self.loss(batch)

    run = each_host.fit(each_host.AmpPrecision(), each_host.module(training_step=in_model(training_step)), precision=16)
    assert set(run.module.seen) == {torch.float16}
    assert run.plugin.backend.startswith("native") and run.trainer.scaler.get_scale() == 65536
    run.assert_like(each_host.fit(None))


@pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.both
def test_autocast_covers_the_four_steps_and_nothing_else(host, precision):
    seen = {}

    def note(name):
        seen[name] = torch.is_autocast_enabled(DEVICE) and torch.get_autocast_dtype(DEVICE)

    def training_step(self, batch, index):
        note("train")
        loss = self.loss(batch)
        loss.register_hook(lambda _: note("backward"))
        return loss

    class Noting(torch.optim.SGD):
        def step(self, closure=None):
            result = super().step(closure)
            note("step")
            return result

    def noting(name):
        return lambda self, batch, index: note(name) or 0

    steps = {f"{name}_step": noting(name) for name in ("validation", "test", "predict")}
    run = host.fit(precision, host.module(optimizer=Noting, training_step=training_step, **steps))
    for stage in (run.trainer.validate, run.trainer.test, run.trainer.predict):
        stage(
            run.module,
            torch.utils.data.DataLoader(range(1)),
            **({} if stage == run.trainer.predict else {"verbose": False}),
        )
    half = torch.float16 if precision == "16-mixed" else torch.bfloat16
    assert seen == dict(train=half, validation=half, test=half, predict=half, backward=False, step=False)


@pytest.mark.parametrize("plugin", PLUGINS, ids=str)
@pytest.mark.parametrize("clip", CLIPS, ids=str)
@pytest.mark.parametrize("accumulate", [1, 3])
def test_clipping_and_accumulation(host, plugin, clip, accumulate):
    run, _ = host.compare(plugin, 7, trainer=dict(accumulate_grad_batches=accumulate, **clip))
    assert run.plugin.skipped_steps == 0


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("fuse", [True, False])
def test_torchs_fused_adamw_is_clipped(each_host, precision, fuse):
    def optimizer(params):
        return torch.optim.AdamW(params, lr=0.1, eps=1.0, fused=True)  # with such an eps, a wrong scale shows

    each_host.compare(dict(precision=precision, fuse_optimizers=fuse), optimizer=optimizer, trainer=CLIPS[1])


@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
@pytest.mark.parametrize("clip", CLIPS[1:], ids=str)
def test_every_torch_optimizer(host, name, clip):
    def optimizer(params):
        return getattr(torch.optim, name)([p for p in params if p.ndim == 2 or name != "Muon"])

    host.compare(EXACT, skipped=[0, 3], optimizer=optimizer, trainer=clip, within=0.02 if name == "Muon" else 1e-3)


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping"])
@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_hooks_see_true_gradients(host, hook, precision):
    def look(self, *args, **kwargs):
        self.seen.append(norm(self.parameters()))
        if hook == "configure_gradient_clipping":
            self.clip_gradients(*args, **kwargs)
            self.seen.append(norm(self.trainer.precision_plugin.main_params(args[0])))

    options = dict(accumulate_grad_batches=2, gradient_clip_val=0.1)
    fused = lambda params: torch.optim.SGD(params, lr=0.1, fused=True)  # noqa: E731
    run, oracle = host.compare(precision, optimizer=fused, trainer=options, **{hook: look})
    assert run.module.seen == pytest.approx(oracle.module.seen, rel=0.02) and oracle.module.seen


@pytest.mark.parametrize("plugin", ["16-mixed", "16-true", "bf16-true"])
@pytest.mark.parametrize(
    "hook", ["on_before_optimizer_step", "on_train_batch_end", "on_before_zero_grad", "on_train_epoch_end"]
)
def test_callbacks_see_true_gradients_also_after_the_step(host, plugin, hook):
    def look(trainer, module, *_):
        if trainer.global_step:
            module.seen.append(norm(module.parameters()))

    callback = type("Looking", (host.pl.Callback,), {hook: lambda self, *args: look(*args)})
    for made in (callback(), host.pl.callbacks.LambdaCallback(**{hook: look})):
        run, oracle = host.compare(plugin, trainer=dict(callbacks=[made], gradient_clip_val=0.1))
        assert run.module.seen == pytest.approx(oracle.module.seen, rel=0.01) and oracle.module.seen


@pytest.mark.parametrize("bare", [False, True])
def test_an_optimizer_step_that_runs_the_closure_itself(each_host, bare):
    def optimizer_step(self, epoch, index, optimizer, closure):
        closure()
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)
        (optimizer.optimizer if bare else optimizer).step()

    run, _ = each_host.compare("16-mixed", skipped=[2], optimizer_step=optimizer_step)
    assert (run.plugin.get_scale(), run.plugin.skipped_steps) == (512, 1)


def test_gradients_are_true_after_the_fit(each_host):
    run, oracle = each_host.compare("16-mixed")
    assert norm(run.module.parameters()) == pytest.approx(norm(oracle.module.parameters()), rel=0.01)


@pytest.mark.parametrize("plugin", PLUGINS, ids=str)
def test_a_batch_that_returns_none_keeps_its_window(host, plugin):
    def training_step(self, batch, index):
        return None if index in (1, 2, 3) else self.loss(batch)

    host.compare(plugin, training_step=training_step, trainer=dict(accumulate_grad_batches=2))


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("clip", CLIPS, ids=str)
@pytest.mark.both
def test_one_infinite_gradient_skips_the_step(host, precision, clip):
    def on_after_backward(self):
        if self.trainer.precision != "32-true" and self.global_step == 2:
            self.net[2].weight.grad[3, 3] = math.inf

    oracle = host.fit(None, data=batches(6, without=[2]), **clip)
    run = host.fit(precision, host.module(on_after_backward=on_after_backward), **clip)
    run.assert_like(oracle)
    assert (run.plugin.skipped_steps, run.plugin.get_scale()) == (1, 512 if precision.startswith("16") else 1)


def test_an_overflow_that_user_code_hides_still_skips(each_host):
    def on_before_optimizer_step(self, optimizer):
        for p in self.parameters():
            p.grad = p.grad.nan_to_num(1.0, 1.0, 1.0)

    each_host.compare(EXACT, skipped=[1], on_before_optimizer_step=on_before_optimizer_step)


@pytest.mark.parametrize("skipped", [[0, 1, 4], [1, 3, 5]])
@pytest.mark.parametrize("make", [sgd, torch.optim.RMSprop])
def test_per_step_schedulers_wait(host, skipped, make):
    def optimizer(params):
        made = make(params)
        each_step, each_epoch = (torch.optim.lr_scheduler.ExponentialLR(made, 0.5) for _ in range(2))
        return [made], [{"scheduler": each_step, "interval": "step"}, each_epoch]

    run, _ = host.compare(EXACT, skipped=skipped, optimizer=optimizer)
    assert [(c.scheduler.last_epoch, c.frequency) for c in run.trainer.lr_scheduler_configs] == [(3, 1), (1, 1)]


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("options", [dict(fused=True), dict(dampening=0.5)], ids=str)
def test_momentum_after_a_skipped_first_step(host, fuse, options):
    def optimizer(params):
        return torch.optim.SGD(params, lr=0.1, momentum=0.9, **options)

    host.compare(dict(fuse_optimizers=fuse), skipped=[0], optimizer=optimizer)


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("make", [adamw, sgd, FusedLAMB, torch.optim.NAdam])
def test_a_skipped_step_changes_nothing(host, precision, make):
    skipping = host.fit(precision, host.module(normed_mlp, make, overflows=[0, 3]), 4)
    plain = host.fit(dict(precision=precision, init_scale=512), host.module(normed_mlp, make), batches(3, without=[0]))
    assert_identical([skipping.weights, skipping.optimizer_state], [plain.weights, plain.optimizer_state])


def lbfgs(params):
    return torch.optim.LBFGS(params, lr=0.3, max_iter=3)


@pytest.mark.parametrize("plugin", ["16-mixed", "16-true", EXACT], ids=str)
def test_lbfgs_follows_float32(host, plugin):
    host.compare(plugin, 2, optimizer=lbfgs, within=1e-4 if plugin is EXACT else 0.05)


def test_an_overflow_in_the_middle_of_lbfgs_undoes_the_step(host):
    def training_step(self, batch, index):
        self.seen.append(batch[0])
        return overflow(self.loss(batch), batch[0] == 1 and self.seen.count(1) == 3)

    run = host.fit(EXACT, host.module(optimizer=lbfgs, training_step=training_step), 3)
    run.assert_like(host.fit(None, host.module(optimizer=lbfgs), batches(3, without=[1])))
    assert (run.plugin.skipped_steps, run.plugin.get_scale()) == (1, 512)


@pytest.mark.parametrize(("cache", "casts"), [(True, 1), (False, 500)])
def test_a_layer_used_500_times_is_cast_once(host, cache, casts):
    saved = []

    def training_step(self, batch, index):
        x = batch[1][:2].repeat(1, 2)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t.detach(), lambda t: t):
            for _ in range(500):
                x = self(x.requires_grad_())
        return x.float().mean()

    host.fit(dict(cache_casts=cache), host.module(lambda: nn.Linear(16, 16), training_step=training_step), 1)
    assert len({t.data_ptr() for t in saved if t.shape == (16, 16)}) == casts


def test_a_no_grad_pass_first_and_a_weight_changed_in_between(host):
    def training_step(self, batch, index):
        with torch.no_grad():
            self(batch[1])
            self.net[2].weight.mul_(0.5)
        return self.loss(batch)

    def no_grad_first(self, batch, index):
        with torch.no_grad():
            self(batch[1])
        return self.loss(batch)

    host.compare("16-mixed", training_step=training_step)
    host.compare("16-mixed", training_step=no_grad_first)


@pytest.mark.parametrize("plugin", ["16-mixed", "16-true", "bf16-true", EXACT], ids=str)
@pytest.mark.parametrize("wrap", [LARC, Lookahead])
def test_optimizers_that_wrap_another_follow_float32(host, plugin, wrap):
    host.compare(plugin, skipped=[0, 3], optimizer=lambda params: wrap(sgd(params)), trainer=CLIPS[1])


@pytest.mark.parametrize("clip", CLIPS, ids=str)
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (FusedAdamW, torch.optim.AdamW),
        (lambda p: FusedSGD(p, 0.1, 0.9), sgd),
        (lambda p: FusedLAMB(p, 0.01, max_grad_norm=0.05), lambda p: Lamb(p, 0.01, max_grad_norm=0.05)),
    ],
)
def test_our_optimizers_under_the_plugin(host, ours, theirs, clip):
    run = host.fit(EXACT, host.module(optimizer=ours, overflows=[2]), **clip)
    run.assert_like(host.fit(None, host.module(optimizer=theirs), batches(6, without=[2]), **clip), 1e-3)


def test_plain_adamw_runs_natively_and_keeps_its_layout_and_hooks(host):
    calls = []

    def optimizer(params):
        made = adamw(params)
        made.register_step_pre_hook(lambda o, *_: calls.append(("before", len(o.param_groups))))
        made.register_step_post_hook(lambda o, *_: calls.append(("after", int(next(iter(o.state.values()))["step"]))))
        return made

    oracle = host.fit(None, host.module(optimizer=optimizer), batches(4, without=[1]))
    # A pre-hook runs before the backward, when nobody can know that the step will be skipped.
    expected, calls[:] = [*calls[:2], ("before", 1), *calls[2:]], []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        run = host.fit(EXACT, host.module(optimizer=optimizer, overflows=[1]), 4)
    assert calls == expected and not any("addcdiv" in event.name for event in profile.events())
    assert type(run.trainer.optimizers[0]) is torch.optim.AdamW
    torch.testing.assert_close(run.optimizer_state, oracle.optimizer_state, check_device=False)


def test_parameters_that_no_kernel_takes(host):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.table = Wide(8, 4), nn.Embedding(16, 4, sparse=True)
            self.wide = nn.Parameter(torch.ones(4, dtype=torch.float64))
            self.strided = nn.Parameter(torch.ones(4, 2)[:, 0])
            self.complex = nn.Parameter(torch.ones(4, dtype=torch.complex64))
            self.unused, self.empty = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(0))

        def forward(self, x):
            rows = self.table(torch.arange(16, device=x.device) // 2)
            return self.linear(x) * self.wide * self.strided * self.complex.real + rows + self.empty.sum()

    runs = [host.fit(None, host.module(Odd), batches(6, without=[1])), host.fit(EXACT, host.module(Odd, overflows=[1]))]
    torch.testing.assert_close(runs[1].weights, runs[0].weights)


@pytest.mark.parametrize("clip", CLIPS, ids=str)
@pytest.mark.parametrize("overflows", [[], [4]])
def test_float32_is_bit_identical_to_no_plugin(host, clip, overflows):
    runs = [
        host.fit(p, host.module(normed_mlp, adamw, overflows), accumulate_grad_batches=2, **clip)
        for p in (None, "32-true")
    ]
    torch.testing.assert_close(*([run.weights, run.optimizer_state] for run in runs), rtol=0, atol=0, equal_nan=True)


def scales_of(host, plugin, count, overflows, **options):
    def on_train_batch_end(self, *_):
        self.seen.append(self.trainer.scaler.get_scale())

    return host.fit(plugin, host.module(overflows=overflows, on_train_batch_end=on_train_batch_end), count, **options)


def test_the_scale_follows_grad_scaler_step_for_step(host):
    overflows = random.Random(0).sample(range(80), 14)
    scaler, expected = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=3), []
    p = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([p])
    for index in range(80):
        p.grad = None
        scaler.scale(overflow(p.sum(), index in overflows)).backward()
        scaler.step(optimizer)
        scaler.update()
        expected.append(scaler.get_scale())
    run = scales_of(host, {**EXACT, "growth_interval": 3}, 80, overflows)
    assert run.module.seen == expected and run.trainer.scaler.state_dict() == scaler.state_dict()


def test_floor_ceiling_static_scale_and_windows(host):
    bounded = dict(init_scale=8, min_scale=4, max_scale=16, growth_interval=1)
    assert scales_of(host, bounded, 6, [2, 3, 4]).module.seen == [16, 16, 8, 4, 4, 8]
    assert scales_of(host, bounded, 6, [2, 3], accumulate_grad_batches=2).module.seen == [8, 16, 16, 8, 8, 16]
    static = scales_of(host, dict(loss_scale=100, growth_interval=1), 4, [1])
    assert static.module.seen == [100] * 4
    static.assert_like(host.fit(None, data=batches(4, without=[1])))


def test_a_float16_loss_is_scaled_in_float32_and_a_nan_loss_keeps_the_scale(host):
    def training_step(self, batch, index):
        return (mse(self(batch[1]), batch[2]) * (math.nan if batch[0] == 2 else 1) + 100).half()

    run = host.fit("16-mixed", host.module(training_step=training_step))
    assert (run.plugin.skipped_steps, run.plugin.get_scale()) == (1, 1024)
    assert all(value.isfinite().all() for value in weights(run.module).values())


@pytest.mark.parametrize("where", ["instance", "instance, under a scheduler", "class"])
def test_a_wrapper_around_step_is_still_called(host, monkeypatch, where):
    calls = []

    def counted(step):
        @functools.wraps(step)
        def wrapper(*args, **kwargs):
            calls.append(step)
            return step(*args, **kwargs)

        return wrapper

    def make(params):
        optimizer = sgd(params)
        if where == "class":
            monkeypatch.setattr(torch.optim.SGD, "step", counted(torch.optim.SGD.step))
            return optimizer
        optimizer.step = types.MethodType(counted(torch.optim.SGD.step), optimizer)
        return ([optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 5)]) if "scheduler" in where else optimizer

    oracle = host.fit(None, data=3)
    host.fit("16-mixed", host.module(optimizer=make), 3).assert_like(oracle)
    assert len(calls) == 3


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_profiler_sees_each_step(host):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        host.fit("16-mixed", data=3)
    assert sum(event.name == "Optimizer.step#SGD.step" for event in profile.events()) == 3


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_an_overridden_backward_gets_a_float32_loss(host, precision):
    def backward(self, loss):
        self.seen.append(loss.dtype)
        loss.backward()

    run, oracle = host.compare(precision, backward=backward, loss=lambda self, batch: self(batch[1])[0, 0])
    assert run.module.seen == oracle.module.seen == [torch.float32] * 6


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("plugin", [EXACT, "16-true"], ids=["exact", "16-true"])
def test_weight_averaging_does_not_count_a_skipped_step(host, plugin, accumulate):
    def fit(plugin, module, data):
        averaging = host.pl.callbacks.WeightAveraging()
        run = host.fit(plugin, module, data, callbacks=[averaging], accumulate_grad_batches=accumulate)
        return run, int(averaging._average_model.n_averaged)

    run, count = fit(plugin, host.module(overflows=[0, 1, 4, 5]), 10)
    oracle, expected = fit(None, host.module(), batches(10, [0, 1, 4, 5]))
    assert count == expected
    run.assert_like(oracle)
