"""`step_in_backward=True` gives the ordinary step's result, and never holds all gradients."""

import functools
import math

from support.devices import DEVICE
from support.harness import (
    HALF_PRECISIONS,
    Wide,
    adamw,
    assert_identical,
    batches,
    half_ended_mlp,
    mlp,
    mse,
    sgd,
    weights,
    wide_mlp,
)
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
def test_it_equals_the_ordinary_step_with_its_skips(host, plugin, clip):
    run, _ = assert_as_ordinary(host, plugin, CLIPS[clip], net=wide_mlp, optimizer=adamw, overflows=[0, 3])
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
def test_each_rule(host, optimizer, clip):
    assert_as_ordinary(host, "bf16-true", CLIPS[clip], net=wide_mlp, optimizer=optimizer)


def test_on_each_back_end(host, device):
    host.compare(on(CODED), skipped=[1], trainer=NORM, net=wide_mlp)


@pytest.mark.parametrize(
    ("plugin", "clip", "count"), [(BOTH, "none", 1), (BOTH, "value", 1), (BOTH, "norm", 2), ("16-true", "none", 2)]
)
def test_how_many_backwards_run_and_that_gradients_go_as_they_come(host, plugin, clip, count):
    def forward(self, x):
        (hidden := self.net[0](x)).register_hook(lambda _: self.seen.append([p.grad for p in self.parameters()]))
        return self.net[1:](hidden)

    run = host.fit(on(plugin), host.module(wide_mlp, forward=forward), 3, **CLIPS[clip])
    assert run.module.seen == [[None] * 6] * 3 * count


class Shared(nn.Module):
    """Tied tables, a block that is used three times, dropout and running statistics."""

    def __init__(self, reentrant):
        super().__init__()
        self.first, self.last, self.reentrant = Wide(8, 64), nn.Linear(16, 4), reentrant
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
def test_tied_weights_and_activation_checkpoints(host, plugin, reentrant, clip):
    assert_as_ordinary(host, plugin, CLIPS[clip], net=functools.partial(Shared, reentrant))


@pytest.mark.parametrize("plugin", ["32-true", "bf16-true"])
@pytest.mark.parametrize("way", [lambda w: w.detach(), lambda w: w.data])
def test_a_weight_that_the_backward_still_needs_without_its_gradient(host, plugin, way):
    def forward(self, x):
        hidden = nn.functional.linear(self.net[0](x), way(self.net[2].weight)).tanh()
        return self.net[4](self.net[2](hidden))

    assert_as_ordinary(host, plugin, {}, net=wide_mlp, forward=forward)


REREADS = {
    "detached weight": lambda layer, x: nn.functional.linear(x, layer.weight.detach()),
    "data": lambda layer, x: x @ layer.weight.data.T,
    "detached result": lambda layer, x: x * layer(x).detach(),
    "no_grad": lambda layer, x: x * torch.no_grad()(layer)(x),
}


@pytest.mark.parametrize("plugin", ["32-true", "bf16-true"])
@pytest.mark.parametrize("reread", REREADS)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("later_use_is_checkpointed", [False, True])
def test_a_checkpoint_repeats_its_forward_with_the_weights_that_it_had(
    host, plugin, reread, reentrant, later_use_is_checkpointed
):
    def forward(self, x):
        x = self.net[0](x)
        if self.global_step >= 2:  # so that the first steps cannot tell
            x = checkpoint(lambda x: REREADS[reread](self.net[2], x).tanh(), x, use_reentrant=reentrant)
        return checkpoint(self.net[2:], x, use_reentrant=reentrant) if later_use_is_checkpointed else self.net[2:](x)

    assert_as_ordinary(host, plugin, {}, net=wide_mlp, forward=forward)


@pytest.mark.parametrize("reentrant", [False, True])
def test_weights_that_one_checkpoint_uses_still_step_during_the_backward(host, reentrant):
    def forward(self, x):
        with torch.no_grad():
            self.net(x)  # as a teacher's pass does
        (hidden := self.net[:2](x)).register_hook(lambda _: self.seen.append(torch.equal(self.net[2].weight, before)))
        return checkpoint(self.net[2:], hidden, use_reentrant=reentrant)

    module = host.module(wide_mlp, forward=forward)
    before = module.net[2].weight.detach().clone().to(DEVICE)
    assert host.fit(on("32-true"), module, 1).module.seen == [True] * reentrant + [False]


def test_a_resume_is_bit_exact_with_a_block_in_many_reentrant_checkpoints(host):
    def forward(self, x):
        x = self.net[0](x)
        for _ in range(5):
            x = x + checkpoint(self.net[2], x, use_reentrant=True).tanh()
        return self.net[4](x)

    def fit(epochs, path=None):
        return host.fit(on("bf16-true"), host.module(wide_mlp, adamw, forward=forward), 3, path, max_epochs=epochs)

    fit(1).trainer.save_checkpoint("a.ckpt")
    assert_identical(fit(2, "a.ckpt").weights, fit(2).weights)


@pytest.mark.parametrize("plugin", ["16-true", "bf16-mixed", BOTH], ids=str)
def test_a_layer_that_is_frozen_and_thawed_in_the_middle_of_a_fit(host, plugin):
    freeze = lambda self, batch, index: self.net[2].requires_grad_(index not in (1, 2)) and None  # noqa: E731
    assert_as_ordinary(host, plugin, NORM, net=wide_mlp, optimizer=adamw, on_train_batch_start=freeze)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_it_adds_no_graph_break(host, precision):
    torch.compiler.reset()
    host.compare(on(precision), forward=torch.compile(lambda self, x: self.net(x), backend="aot_eager", fullgraph=True))


@pytest.mark.parametrize("name", ["parameter", "activation", "module", "function"])
@pytest.mark.parametrize("plugin", ["16-true", "bf16-mixed"])
def test_hooks_that_change_gradients(host, name, plugin):
    assert_as_ordinary(host, plugin, dict(gradient_clip_val=0.005), net=lambda: Hooked(CHANGERS[name]))


@pytest.mark.parametrize("name", ["retain_grad", "leaf"])
@pytest.mark.parametrize("plugin", ["16-mixed", "bf16-true"])
def test_other_gradients_count_once(host, name, plugin):
    methods = dict(net=lambda: Hooked(OBSERVERS[name]), on_train_batch_end=lambda self, *_: self.net.collect())
    run, other = assert_as_ordinary(host, plugin, NORM, **methods)
    assert len(run.module.net.seen) == 5
    assert_identical(run.module.net.seen, other.module.net.seen)


def test_a_hook_that_draws_noise_a_batch_without_a_loss_and_a_scheduler(host):
    def configure_optimizers(self):
        self.net[2].weight.register_hook(lambda grad: grad + 0.1 * torch.randn_like(grad))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer := sgd(self.parameters()), 0.7)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def training_step(self, batch, index):
        return None if index == 1 else self.loss(batch)

    methods = dict(configure_optimizers=configure_optimizers, training_step=training_step)
    assert_as_ordinary(host, "16-mixed", NORM, overflows=[3], **methods)


def test_a_spike_is_skipped_and_named(host, caplog):
    data = batches(25)
    data[22] = (22, data[22][1], 1e4 * data[22][2])
    run, _ = assert_as_ordinary(host, dict(BOTH, skip_spikes=6), {}, data)
    first, second = (line for line in caplog.messages if "spike" in line)
    assert run.plugin.skipped_steps == 1 and first == second


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_model(host):
    torch.compiler.reset()
    on_train_start = lambda self: self.net.compile(backend="aot_eager")  # noqa: E731
    host.compare(on("bf16-mixed"), trainer=NORM, on_train_start=on_train_start)


def test_it_resumes_bit_for_bit_also_without_it(host):
    def fit(plugin, epochs, **options):
        return host.fit(plugin, host.module(wide_mlp, adamw), 3, max_epochs=epochs, **NORM, **options)

    fit(on(dict(BOTH, compact_checkpoints=True)), 1).trainer.save_checkpoint("one.ckpt")
    for plugin in (on(BOTH), BOTH):
        assert_identical(fit(plugin, 2, ckpt_path="one.ckpt").weights, fit(on(BOTH), 2).weights)


@pytest.mark.both
def test_with_one_backward_an_overflow_stops_the_step_where_it_appears(host):
    def forward(self, x):
        (hidden := self.net[:2](x)).register_hook(lambda grad: grad * math.inf)
        return self.net[2:](hidden)

    run = host.fit(on("bf16-true"), host.module(wide_mlp, adamw, forward=forward), 1)
    moved = [name for name, value in run.weights.items() if not torch.equal(value, run.start[name])]
    assert "net.2.weight" in moved and not any(name.startswith("net.0") for name in moved)
    assert run.plugin.skipped_steps == 1 and all(value.isfinite().all() for value in run.weights.values())


def test_endless_skips_are_diagnosed(host):
    module = host.module(half_ended_mlp, forward=lambda self, x: self.net[2](x * 1e6))
    with pytest.warns(RuntimeWarning, match=r"net\.2"), pytest.raises(FloatingPointError, match=r"net\.2"):
        host.fit(on(dict(max_consecutive_skips=6)), module, 12)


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
def test_what_cannot_work_is_refused_before_any_weight_moves(host, reason):
    trainer, methods = REFUSED[reason]
    start = weights(module := host.module(**methods))
    with pytest.raises(ValueError, match=f"{reason}.*drop step_in_backward"):
        host.fit(on("bf16-true"), module, **trainer)
    assert_identical(weights(module), start)


def test_plain_loops_refuse_it():
    with pytest.raises(ValueError, match="use the Trainer"):
        Fabric(accelerator=DEVICE, devices=1, plugins=fabric.AmpPrecision(step_in_backward=True))
    with pytest.raises(ValueError, match="needs a Trainer"):
        amp.initialize(mlp(), step_in_backward=True)


def test_a_function_that_spoils_what_it_saved_is_found_out(host):
    class InPlace(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = torch.ones_like(x)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return ctx.slope.mul_(grad).clone()

    module = host.module(loss=lambda self, batch: mse(InPlace.apply(self(batch[1])), batch[2]))
    with pytest.raises(RuntimeError, match="does not bear running twice"):
        host.fit(on("bf16-true"), module, **NORM)
