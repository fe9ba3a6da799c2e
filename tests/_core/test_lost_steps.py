"""Programs that lost steps or got wrong gradients, each against float32 without the plugin."""

import contextlib
import math
import subprocess
import sys
import time
import warnings

from support.devices import DEVICE
from support.harness import EXACT, HALF_PRECISIONS, assert_identical, batches, mse, sgd
from support.manual_steps import CLIPS, simple
from support.optimizers import Early, norm

import pytest
import torch
from torch import nn

from precision_plugin.optim import FusedSGD

PLUGINS = ["16-mixed", "16-true", "bf16-true", EXACT]


def broken(module):
    return not all(p.grad.isfinite().all() for p in module.parameters() if p.grad is not None)


ERASERS = {
    "zero_grad": lambda self, *_: broken(self) and self.zero_grad(),
    "zero in place": lambda self, *_: broken(self) and self.zero_grad(set_to_none=False),
    "nan_to_num": lambda self, *_: [p.grad.nan_to_num_(0, 0, 0) for p in self.parameters()],
    "through data": lambda self, *_: [p.grad.data.nan_to_num_(0, 0, 0) for p in self.parameters()],
    "replaced": lambda self, *_: [setattr(p, "grad", p.grad.nan_to_num(0, 0, 0)) for p in self.parameters()],
}


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping"])
@pytest.mark.parametrize("eraser", ERASERS)
@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_hook_cannot_erase_an_overflow(host, hook, eraser, precision, accumulate):
    methods, options = {hook: lambda self, *_, **__: ERASERS[eraser](self)}, dict(accumulate_grad_batches=accumulate)
    run = host.fit(precision, host.module(overflows=[2], **methods), **options)
    run.assert_like(host.fit(None, host.module(**methods), batches(6, [2, 3][:accumulate]), **options))
    assert (run.plugin.skipped_steps, run.plugin.get_scale()) == (1, 512)


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step"])
@pytest.mark.parametrize("eraser", ["zero in place", "nan_to_num", "replaced"])
@pytest.mark.parametrize(("precision", "scale"), [("16-mixed", 512), ("bf16-true", 1)])
@pytest.mark.both
def test_nor_in_manual_optimization(host, hook, eraser, precision, scale):
    run, _ = host.compare(precision, skipped=[2], manual=True, training_step=simple(), **{hook: ERASERS[eraser]})
    assert (run.plugin.skipped_steps, run.plugin.get_scale()) == (1, scale)


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step"])
def test_a_hook_that_erases_the_overflows_of_a_large_loss(host, hook):
    methods = {hook: ERASERS["zero_grad" if "backward" in hook else "nan_to_num"]}
    large = dict(
        loss=lambda self, batch: mse(self(batch[1]), batch[2]) * 1e4, optimizer=lambda p: torch.optim.SGD(p, 1e-5)
    )
    host.compare(host.AmpPrecision(), **large, **methods)


@pytest.mark.parametrize("plugin", PLUGINS, ids=str)
@pytest.mark.parametrize("habit", ["zero_grad", "ahead", "ahead through data", "late ahead", "decay first", "none"])
def test_an_optimizer_that_acts_before_its_closure(host, plugin, habit):
    clip = dict(gradient_clip_val=0.3)
    run, _ = host.compare(plugin, 9, [1, 7], trainer=clip, optimizer=lambda params: Early(params, habit))
    assert (run.plugin.skipped_steps, run.trainer.optimizers[0].count) == (2, 7)


class Summed(nn.Module):
    """Autograd hands `a` and `b` views of one gradient."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return x @ (self.a.view(8, 1) + self.b.view(8, 1))


@pytest.mark.parametrize("plugin", ["16-mixed", EXACT, {**EXACT, "fuse_optimizers": False}], ids=str)
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_after_backward", "on_fit_start"])
@pytest.mark.parametrize("back_end", ["", "torch"])
def test_gradients_that_share_memory(host, monkeypatch, new_back_end, plugin, hook, back_end):
    monkeypatch.setenv("PRECISION_PLUGIN_BACKEND", back_end)
    run, oracle = host.compare(plugin, 3, net=Summed, **{hook: lambda *_: None})
    assert oracle.module.net.a.grad.data_ptr() == oracle.module.net.b.grad.data_ptr() or DEVICE != "cpu"
    assert norm(run.module.parameters()) == pytest.approx(norm(oracle.module.parameters()), rel=0.01)


@pytest.mark.parametrize("plugin", ["16-mixed", "16-true", {**EXACT, "fuse_optimizers": False}], ids=str)
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end"])
@pytest.mark.parametrize(
    "options", [dict(accumulate_grad_batches=4), dict(max_steps=3), dict(max_time=dict(seconds=0.25))], ids=str
)
def test_gradients_are_true_inside_a_window_and_after_max_steps(host, plugin, hook, options):
    look = {hook: lambda self, *_: self.seen.append(norm(self.parameters()))}
    if "max_time" in options:  # the time runs out in the first batch

        def loss(self, batch):
            time.sleep(0.3)
            return mse(self(batch[1]), batch[2])

        look["loss"] = loss
    run, oracle = host.compare(plugin, trainer={**options, "gradient_clip_val": 0.2}, **look)
    assert run.module.seen == pytest.approx(oracle.module.seen, rel=0.01) and oracle.module.seen


@pytest.mark.parametrize("plugin", ["16-mixed", "16-true", {**EXACT, "fuse_optimizers": False}], ids=str)
@pytest.mark.parametrize("back_end", ["", "torch"])
def test_gradients_are_true_after_a_skip(host, monkeypatch, new_back_end, plugin, back_end):
    monkeypatch.setenv("PRECISION_PLUGIN_BACKEND", back_end)

    def fit(plugin):
        module = host.module(on_train_batch_end=lambda self, *_: self.seen.append(norm(self.net[2].parameters())))
        module.net[0].bias.register_hook(lambda grad: grad * math.inf)
        return host.fit(plugin, module, 1).module.seen

    assert fit(plugin) == pytest.approx(fit(None), rel=0.01)


@pytest.mark.parametrize("size", [1, 40])
def test_a_gradient_that_is_a_negated_view(device, size):
    results = []
    for make in (FusedSGD, torch.optim.SGD):
        p = torch.ones(size, device=device)
        p.grad = torch.full((1,), 2j, device=device).conj().imag if size == 1 else torch._neg_view(p + 1)
        make([p], lr=0.25, foreach=False).step()
        results.append(p)
    assert_identical(*results)


@pytest.mark.parametrize("raw", [False, True])
def test_many_steps_in_one_batch_bring_the_scale_down(host, raw):
    def training_step(self, batch, index):
        optimizer = self.optimizers(use_pl_optimizer=not raw)
        for _ in range(320 * index or 1):
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch) * (1e4 if index else 1))
            optimizer.step()

    module = host.module(optimizer=lambda p: torch.optim.SGD(p, 1e-7), manual=True, training_step=training_step)
    run = host.fit(host.AmpPrecision(), module, 2)
    assert 8 <= run.plugin.skipped_steps <= 16
    assert 8 <= run.plugin.get_scale() <= 128 and not run.plugin.step_was_skipped(run.trainer.optimizers[0])


@pytest.mark.parametrize(("period", "warns"), [(3, True), (30, False)])
def test_many_skips_get_one_warning_at_the_end(host, period, warns):
    def loss(self, batch):
        return mse(self(batch[1]), batch[2]) * (math.nan if batch[0] % period < 2 else 1)

    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "precision-plugin")
        run = host.fit("16-mixed", host.module(loss=loss), 30)
        run.trainer.strategy.teardown()
    assert [str(warning.message).split(" optimizer")[0] for warning in caught] == [
        "precision-plugin skipped 20 of 30"
    ] * warns


def test_a_plain_loop_warns_of_many_skips_when_the_program_ends():
    code = """import torch
from precision_plugin import amp
model = torch.nn.Linear(2, 1)
model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters()), init_scale=8)
for value in [1.0, torch.nan, 1.0] * 3:
    optimizer.zero_grad()
    with amp.scale_loss(model(torch.full([2], value)).sum(), optimizer) as scaled:
        scaled.backward()
    optimizer.step()"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stderr.count("precision-plugin skipped 3 of 9") == 1


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_an_adaptive_scale_with_two_backwards(host, precision):
    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        self.manual_backward(mse(self.net[:3](batch[1]), 0))
        self.optimizers().step()

    host.compare(dict(precision=precision, loss_scale="adaptive"), manual=True, training_step=training_step)


@pytest.mark.parametrize("peak", [1e-300, 5e-324])
def test_an_adaptive_scale_after_70000_batches_of_zero_gradients(host, peak):
    """The peak fades by 1% a batch, so this is the state that they lead to."""
    plugin = host.AmpPrecision(loss_scale="adaptive")
    scale = dict(
        id=0, scale=2.0**24, growth_tracker=0, overflows=0, found=True, recover_to=0.0, peak=peak * 1e-7 or peak
    )
    plugin.load_state_dict(dict(version=1, precision="16-mixed", skipped_steps=0, scales=[scale]))
    run = host.fit(plugin, host.module(loss=lambda self, batch: mse(self(batch[1]), 0) * (batch[0] > 2)), 12)
    assert run.plugin.skipped_steps < 6 and not torch.equal(run.weights["net.2.bias"], run.start["net.2.bias"])


@pytest.mark.parametrize("plugin", PLUGINS, ids=str)
@pytest.mark.parametrize("make", [sgd, lambda params: torch.optim.RMSprop(params, eps=0.1)])
@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("replace", [False, True])
def test_a_pre_hook_that_masks_a_gradient(host, plugin, make, raw, replace):
    def on_train_start(self):
        def mask(*_):
            weight = self.net[2].weight
            weight.grad = weight.grad * 0 if replace else weight.grad.zero_()

        self.trainer.optimizers[0].register_step_pre_hook(mask)

    module = dict(optimizer=make, manual=True, training_step=simple(raw=raw), on_train_start=on_train_start)
    run, _ = host.compare(plugin, skipped=[2], **module)
    assert_identical(run.weights["net.2.weight"], run.start["net.2.weight"])


@pytest.mark.parametrize("plugin", ["16-true", EXACT], ids=str)
@pytest.mark.parametrize("make", [sgd, torch.optim.RMSprop, lambda params: Early(params, "none")])
@pytest.mark.parametrize("manual", [False, True])
def test_hooks_run_in_float32s_order(host, plugin, make, manual):
    def fit(plugin):
        def optimizer(params):
            made = make(params)
            made.register_step_pre_hook(lambda *_: order.append("pre"))
            made.register_step_post_hook(lambda *_: order.append("post"))
            return made

        order, names = [], ["on_after_backward", "on_before_optimizer_step"]
        methods = {name: lambda *_, name=name: order.append(name) for name in names}
        methods |= dict(manual=True, training_step=simple()) if manual else {}
        host.fit(plugin, host.module(optimizer=optimizer, **methods), 2)
        return order

    assert fit(plugin) == fit(None)


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("clip", ["torch norm", "lightning norm"])
def test_gradients_that_are_zeroed_in_place_resume_bit_for_bit(host, precision, clip):
    def training_step(self, batch, index):
        self.optimizers().zero_grad(set_to_none=False)
        self.manual_backward(self.loss(batch))
        CLIPS[clip](self, self.optimizers())
        self.optimizers().step()

    def fit(epochs, path=None):
        return host.fit(precision, host.module(manual=True, training_step=training_step), 3, path, max_epochs=epochs)

    fit(1).trainer.save_checkpoint("a.ckpt")
    assert_identical(fit(2, "a.ckpt").weights, fit(2).weights)


@pytest.mark.parametrize(("precision", "scale"), [("16-mixed", 1024), ("bf16-mixed", 1)])
def test_the_scaler_scales(host, precision, scale):
    scaler = host.trainer(precision).scaler
    loss = torch.tensor(100.0, dtype=torch.float16, requires_grad=True)
    assert scaler.scale(loss).item() == 100 * scale and scaler.scale((loss, [loss]))[1][0].item() == 100 * scale
    with pytest.raises(RuntimeError, match="manual_backward") if scale > 1 else contextlib.nullcontext():
        scaler.scale(loss).backward()


@pytest.mark.parametrize("key", ["scale", "growth_tracker", "peak", "recover_to", "skipped_steps", "version"])
@pytest.mark.parametrize("value", [10**400, -(10**400), 10**5000], ids=["large", "negative", "unprintable"])
def test_a_saved_number_that_no_float_holds(host, key, value):
    plugin = host.fit("16-mixed", data=1).plugin
    state, before = plugin.state_dict(), plugin.state_dict()
    (state if key in state else state["scales"][0])[key] = value
    with pytest.raises(ValueError, match=rf"\['{key}'\] is too large"):
        plugin.load_state_dict(state)
    assert plugin.state_dict() == before
