"""`step_in_backward=True` gives the ordinary step's result, and never holds all gradients."""

import functools
import math

from support.devices import DEVICE
from support.harness import HALF_PRECISIONS, adamw, assert_identical, batches, mlp, mse, sgd, weights, wide_mlp
from support.hooked import CHANGERS, OBSERVERS, Hooked
from support.storage import BOTH, CODED

import pytest
import torch
from lightning_fabric import Fabric
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from precision_plugin import amp, fabric
from precision_plugin.optim import Combined, FusedAdamW, FusedLAMB, FusedLion, FusedNovoGrad

CLIPS = {
    "none": {},
    "norm": dict(gradient_clip_val=0.05),
    "value": dict(gradient_clip_val=0.01, gradient_clip_algorithm="value"),
}
NORM = CLIPS["norm"]


def on(plugin):
    return dict({"precision": plugin} if isinstance(plugin, str) else plugin, step_in_backward=True)


def assert_as_ordinary(host, plugin, trainer, data=5, **module):
    ordinary = dict(on(plugin), step_in_backward=False, fuse_optimizers=True)
    run, other = (host.fit(one, host.module(**module), data, **trainer) for one in (on(plugin), ordinary))
    assert any(not torch.equal(value, run.start[name]) for name, value in run.weights.items())
    assert_identical(run.weights, other.weights)
    assert_identical(run.optimizer_state, other.optimizer_state)
    assert run.plugin.state_dict() == other.plugin.state_dict()
    return run, other


@pytest.mark.both
@pytest.mark.parametrize("plugin", [*HALF_PRECISIONS, "32-true", CODED, BOTH, dict(loss_scale=256)], ids=str)
@pytest.mark.parametrize("clip", CLIPS)
def test_it_equals_the_ordinary_step_with_its_skips(one_host, plugin, clip):
    run, _ = assert_as_ordinary(one_host, plugin, CLIPS[clip], net=wide_mlp, optimizer=adamw, overflows=[0, 3])
    assert run.plugin.skipped_steps == 2
    assert all(p.grad is None for p in run.module.parameters())


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_it_trains_like_float32(host, precision):
    host.compare(on(precision), skipped=[2], trainer=NORM)


def two_parts(params):
    params = list(params)
    return Combined(FusedAdamW(params[:3], 1e-2), sgd(params[3:]))


@pytest.mark.parametrize("optimizer", [sgd, FusedLAMB, FusedLion, FusedNovoGrad, torch.optim.Adagrad, two_parts])
@pytest.mark.parametrize("clip", ["none", "norm"])
def test_each_rule(one_host, optimizer, clip):
    assert_as_ordinary(one_host, "bf16-true", CLIPS[clip], net=wide_mlp, optimizer=optimizer)


def test_on_each_back_end(one_host, device):
    one_host.compare(on(CODED), skipped=[1], trainer=NORM, net=wide_mlp)


@pytest.mark.parametrize(
    ("plugin", "clip", "count"), [(BOTH, "none", 1), (BOTH, "value", 1), (BOTH, "norm", 2), ("16-true", "none", 2)]
)
def test_how_many_backwards_run_and_that_gradients_go_as_they_come(one_host, plugin, clip, count):
    def forward(self, x):
        (hidden := self.net[0](x)).register_hook(lambda _: self.seen.append([p.grad for p in self.parameters()]))
        return self.net[1:](hidden)

    run = one_host.fit(on(plugin), one_host.module(wide_mlp, forward=forward), 3, **CLIPS[clip])
    assert run.module.seen == [[None] * 6] * 3 * count


class Shared(nn.Module):
    """Tied tables, a block that is used three times, dropout and running statistics."""

    def __init__(self, reentrant):
        super().__init__()
        self.first, self.last, self.reentrant = nn.Linear(8, 64), nn.Linear(8, 4), reentrant
        self.block = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(0.1), nn.Tanh())
        self.other = nn.Linear(64, 64)

    def forward(self, x):
        x = self.first(x)
        for layer in (self.block, self.block, self.other):
            x = layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
        return self.last(self.block(x) @ self.first.weight)


@pytest.mark.both
@pytest.mark.parametrize("plugin", ["16-mixed", BOTH], ids=str)
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("clip", ["none", "norm"])
def test_tied_weights_and_activation_checkpoints(one_host, plugin, reentrant, clip):
    assert_as_ordinary(one_host, plugin, CLIPS[clip], net=functools.partial(Shared, reentrant))


@pytest.mark.parametrize("plugin", ["32-true", "bf16-true"])
@pytest.mark.parametrize("way", [lambda w: w.detach(), lambda w: w.data])
def test_a_weight_that_the_backward_still_needs_without_its_gradient(one_host, plugin, way):
    def forward(self, x):
        hidden = nn.functional.linear(self.net[0](x), way(self.net[2].weight)).tanh()
        return self.net[4](self.net[2](hidden))

    assert_as_ordinary(one_host, plugin, {}, net=wide_mlp, forward=forward)


@pytest.mark.parametrize("name", ["parameter", "activation", "module", "function"])
@pytest.mark.parametrize("plugin", ["16-true", "bf16-mixed"])
def test_hooks_that_change_gradients(one_host, name, plugin):
    assert_as_ordinary(one_host, plugin, dict(gradient_clip_val=0.005), net=lambda: Hooked(CHANGERS[name]))


@pytest.mark.parametrize("name", ["retain_grad", "leaf"])
@pytest.mark.parametrize("plugin", ["16-mixed", "bf16-true"])
def test_other_gradients_count_once(one_host, name, plugin):
    methods = dict(net=lambda: Hooked(OBSERVERS[name]), on_train_batch_end=lambda self, *_: self.net.collect())
    run, other = assert_as_ordinary(one_host, plugin, NORM, **methods)
    assert len(run.module.net.seen) == 5
    assert_identical(run.module.net.seen, other.module.net.seen)


def test_a_hook_that_draws_noise_a_batch_without_a_loss_and_a_scheduler(one_host):
    def configure_optimizers(self):
        self.net[0].weight.register_hook(lambda grad: grad + 0.1 * torch.randn_like(grad))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer := sgd(self.parameters()), 0.7)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def training_step(self, batch, index):
        return None if index == 1 else self.loss(batch)

    methods = dict(configure_optimizers=configure_optimizers, training_step=training_step)
    assert_as_ordinary(one_host, "16-mixed", NORM, overflows=[3], **methods)


def test_a_spike_is_skipped_and_named(one_host, caplog):
    data = batches(25)
    data[22] = (22, data[22][1], 1e4 * data[22][2])
    run, _ = assert_as_ordinary(one_host, dict(BOTH, skip_spikes=6), {}, data)
    first, second = (line for line in caplog.messages if "spike" in line)
    assert run.plugin.skipped_steps == 1 and first == second


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_model(one_host):
    torch.compiler.reset()
    on_train_start = lambda self: self.net.compile(backend="aot_eager")  # noqa: E731
    one_host.compare(on("bf16-mixed"), trainer=NORM, on_train_start=on_train_start)


def test_it_resumes_bit_for_bit_also_without_it(one_host):
    def fit(plugin, epochs, **options):
        return one_host.fit(plugin, one_host.module(wide_mlp, adamw), 3, max_epochs=epochs, **NORM, **options)

    fit(on(dict(BOTH, compact_checkpoints=True)), 1).trainer.save_checkpoint("one.ckpt")
    for plugin in (on(BOTH), BOTH):
        assert_identical(fit(plugin, 2, ckpt_path="one.ckpt").weights, fit(on(BOTH), 2).weights)


@pytest.mark.both
def test_with_one_backward_an_overflow_stops_the_step_where_it_appears(one_host):
    def forward(self, x):
        (hidden := self.net[:2](x)).register_hook(lambda grad: grad * math.inf)
        return self.net[2:](hidden)

    run = one_host.fit(on("bf16-true"), one_host.module(wide_mlp, adamw, forward=forward), 1)
    moved = [name for name, value in run.weights.items() if not torch.equal(value, run.start[name])]
    assert "net.2.weight" in moved and not any(name.startswith("net.0") for name in moved)
    assert run.plugin.skipped_steps == 1 and all(value.isfinite().all() for value in run.weights.values())


def test_endless_skips_are_diagnosed(one_host):
    module = one_host.module(forward=lambda self, x: self.net(x * 1e6))
    with pytest.warns(RuntimeWarning, match=r"net\.0"), pytest.raises(FloatingPointError, match=r"net\.0"):
        one_host.fit(on(dict(max_consecutive_skips=6)), module, 12)


def with_step_hook(params):
    (optimizer := sgd(params)).register_step_pre_hook(lambda *_: None)
    return optimizer


def steps_by_hand(self, epoch, index, optimizer, closure):
    closure()
    optimizer.step()


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
REFUSED = {
    "accumulation": (dict(accumulate_grad_batches=2), {}),
    "manual optimization": ({}, dict(manual=True)),
    "Toy.on_after_backward": ({}, dict(on_after_backward=lambda self: None)),
    "Toy.on_before_optimizer_step": ({}, dict(on_before_optimizer_step=lambda self, _: None)),
    "RMSprop": ({}, dict(optimizer=torch.optim.RMSprop)),
    "step hook": ({}, dict(optimizer=with_step_hook)),
    "after accumulation": ({}, dict(net=lambda: Hooked(CHANGERS["after accumulation"]))),
    "outside the optimizer's step": ({}, dict(optimizer_step=steps_by_hand)),
    "selective": (
        NORM,
        dict(forward=lambda self, x: checkpoint(self.net, x, use_reentrant=False, context_fn=SELECTIVE)),
    ),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_work_is_refused_before_any_weight_moves(one_host, reason):
    trainer, methods = REFUSED[reason]
    start = weights(module := one_host.module(**methods))
    with pytest.raises(ValueError, match=f"{reason}.*drop step_in_backward"):
        one_host.fit(on("bf16-true"), module, **trainer)
    assert_identical(weights(module), start)


def test_plain_loops_refuse_it():
    with pytest.raises(ValueError, match="use the Trainer"):
        Fabric(accelerator=DEVICE, devices=1, plugins=fabric.AmpPrecision(step_in_backward=True))
    with pytest.raises(ValueError, match="needs a Trainer"):
        amp.initialize(mlp(), step_in_backward=True)


def test_a_function_that_spoils_what_it_saved_is_found_out(one_host):
    class InPlace(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = torch.ones_like(x)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return ctx.slope.mul_(grad).clone()

    module = one_host.module(loss=lambda self, batch: mse(InPlace.apply(self(batch[1])), batch[2]))
    with pytest.raises(RuntimeError, match="does not bear running twice"):
        one_host.fit(on("bf16-true"), module, **NORM)
