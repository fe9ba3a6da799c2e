"""Several losses and optimizers under manual optimization, against float32 with SGD."""

import math

from support.devices import DEVICE
from support.harness import (
    EXACT,
    HALF_PRECISIONS,
    Wide,
    assert_identical,
    batches,
    mlp,
    mse,
    normed_mlp,
    overflow,
    sgd,
    stored_dtypes,
    tolerance,
)
from support.manual_steps import CLIPS, pair, simple, true_grad
from support.reference import Sam

import pytest
import torch
from torch import nn

PLUGINS = [*HALF_PRECISIONS, EXACT]


@pytest.mark.parametrize("plugin", PLUGINS, ids=str)
@pytest.mark.parametrize("clip", CLIPS)
def test_clipping_by_hand(host, plugin, clip):
    host.compare(plugin, skipped=[2], manual=True, training_step=simple(CLIPS[clip]))


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("clip", ["lightning value", "torch value"])
def test_clipping_by_value_does_not_hide_an_inf(host, precision, clip):
    module = host.module(manual=True, training_step=simple(CLIPS[clip]))
    module.net[2].bias.register_hook(lambda grad: torch.full_like(grad, math.inf))
    run = host.fit(precision, module, 2)
    assert run.plugin.skipped_steps == 2
    assert_identical(run.weights, run.start)


def both_then_step(ids):
    def training_step(self, batch, index):
        optimizers = self.optimizers()
        self.zero_grad()
        for loss, loss_id in zip(self.net.losses(batch), ids, strict=True):
            arguments = {} if self.trainer.scaler is None else {"loss_id": loss_id}
            self.manual_backward(overflow(loss, (index, loss_id) in self.overflows), retain_graph=True, **arguments)
        for optimizer in optimizers:
            optimizer.step()

    return training_step


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("share", [False, True], ids=["apart", "shared"])
@pytest.mark.parametrize("ids", [(0, 0), ("a", 1)])
def test_two_optimizers_while_the_scale_grows(host, precision, share, ids):
    plugin = dict(precision=precision, init_scale=8, growth_interval=1)
    run = host.fit(plugin, pair(host, both_then_step(ids), share=share), 3)
    run.assert_like(host.fit(None, pair(host, both_then_step(ids), share=share), 3))
    assert [run.plugin.get_scale(loss_id) for loss_id in ids] == [64, 64]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("culprit", ["a", "b"])
def test_an_overflow_lowers_its_own_scale_and_skips_what_it_reached(host, together, culprit):
    run = host.fit(dict(skip_together=together), pair(host, both_then_step("ab"), [(0, culprit)]), 1)
    assert {name: run.plugin.get_scale(name) for name in "ab"} == {"a": 1024, "b": 1024, culprit: 512}
    skipped = {culprit, "b"} if together else {culprit}
    assert {n for n in "ab" if torch.equal(run.weights[f"net.{n}.0.bias"], run.start[f"net.{n}.0.bias"])} == skipped
    assert [run.plugin.step_was_skipped(o) for o in run.trainer.optimizers] == [name in skipped for name in "ab"]


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("plugin", ["16-mixed", "bf16-true"])
def test_step_together(host, culprit, plugin):
    def training_step(self, batch, index):
        self.zero_grad()
        losses = self.net.losses(batch)
        self.manual_backward(sum(overflow(loss, (batch[0], i) in self.overflows) for i, loss in enumerate(losses)))
        self.seen.append(self.trainer.precision_plugin.step_together(*self.optimizers()))

    run = host.fit(plugin, pair(host, training_step, [(1, culprit)]), 3)
    assert run.module.seen == [True, False, True] and run.plugin.skipped_steps == 2
    run.assert_like(host.fit(None, pair(host, both_then_step((0, 0))), batches(3, without=[1])))


def test_a_step_without_gradients_does_nothing(each_host):
    def training_step(self, batch, index):
        self.optimizers().step()

    run = each_host.fit(dict(growth_interval=1), each_host.module(manual=True, training_step=training_step))
    assert (run.plugin.skipped_steps, run.plugin.get_scale(), run.optimizer_state) == (0, 1024, [{}])
    assert_identical(run.weights, run.start)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_the_optimizer_and_backward_run_outside_autocast(host, raw, precision):
    dtypes = []

    class Multiplying(torch.optim.SGD):
        def step(self, closure=None):
            result = super().step(closure)
            weight = self.param_groups[0]["params"][0]
            dtypes.append((weight @ weight.T).dtype)
            return result

    def after(self, _):
        assert torch.is_autocast_enabled(DEVICE)

    module = host.module(optimizer=Multiplying, manual=True, training_step=simple(after, raw))
    module.net[2].bias.register_hook(lambda g: dtypes.append((g.float()[None] @ g.float()[:, None]).dtype))
    host.fit(precision, module, 2)
    assert dtypes == [torch.float32] * 4


@pytest.mark.parametrize("plugin", PLUGINS, ids=str)
@pytest.mark.parametrize("make", [sgd, lambda params: torch.optim.RMSprop(params, eps=0.1)])
def test_the_bare_optimizer(host, plugin, make):
    run, _ = host.compare(plugin, skipped=[0, 3], optimizer=make, manual=True, training_step=simple(raw=True))
    assert run.plugin.skipped_steps == 2


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("manual", [True, False])
def test_a_penalty_on_small_inner_gradients(host, precision, manual):
    def loss(self, batch):
        x = batch[1].clone().requires_grad_()
        inner = true_grad(self, self(x).float().sum() * 1e-6, x)
        self.seen.append(inner.detach())
        return ((inner * 1e6).norm(dim=1) - 1).square().mean()

    methods = dict(loss=loss, manual=manual, **({"training_step": simple()} if manual else {}))
    oracle = host.fit(None, host.module(**methods), 3)
    run = host.fit(dict(precision=precision, init_scale=2.0**14), host.module(**methods), 3)
    for ours, theirs in zip(run.module.seen, oracle.module.seen, strict=True):
        assert (ours - theirs).norm() < 0.01 * theirs.norm() and (ours != 0).all()
    run.assert_like(oracle)


@pytest.mark.parametrize("manual", [True, False])
def test_an_overflow_inside_grad_lowers_that_scale_and_skips(host, manual):
    def loss(self, batch):
        x = batch[1].clone().requires_grad_()
        inner = true_grad(self, overflow(self(x).float().sum(), batch[0] in self.overflows), x)
        return mse(self(x), batch[2]) + inner.clamp(-0.1, 0.1).square().mean()

    methods = dict(loss=loss, manual=manual, **({"training_step": simple()} if manual else {}))
    run, _ = host.compare(EXACT, skipped=[2], **methods)
    assert (run.plugin.get_scale("grad"), run.plugin.get_scale(), run.plugin.skipped_steps) == (512, 1024, 1)


def test_grad_in_validation_finds_a_scale_by_itself(host):
    def validation_step(self, batch, index):
        with torch.enable_grad():
            x = batch[1].clone().requires_grad_()
            self.seen.append(true_grad(self, self(x).float().sum(), x))

    modules = [host.module(validation_step=validation_step) for _ in range(2)]
    for plugin, module in zip((host.AmpPrecision(), None), modules, strict=True):
        data = torch.utils.data.DataLoader(batches(1), batch_size=None)
        host.trainer(plugin, inference_mode=False).validate(module, data, verbose=False)
    torch.testing.assert_close(modules[0].seen, modules[1].seen, atol=2e-3, rtol=0)


@pytest.mark.parametrize("plugin", PLUGINS, ids=str)
@pytest.mark.parametrize("toggle", [True, False])
@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.both
def test_a_gan_with_five_critic_steps_and_stale_gradients(host, plugin, toggle, to_none):
    """Also, each forward after a step uses the new weights."""

    def net():
        return nn.ModuleDict(dict(g=mlp(), d=nn.Sequential(Wide(4, 16), nn.Tanh(), nn.Linear(16, 1))))

    def training_step(self, batch, index):
        number, noise, real = batch
        for optimizer, repeats in zip(self.optimizers(), (5, 1), strict=True):
            if toggle:
                self.toggle_optimizer(optimizer)
            for _ in range(repeats):
                optimizer.zero_grad(set_to_none=to_none)
                fake = self.net.g(noise)
                if repeats == 5:
                    self.manual_backward(mse(self.net.d(real + 1), 1) + mse(self.net.d(fake.detach()), 0))
                    optimizer.step()
                elif number != 1 or self.trainer.scaler is not None:
                    self.manual_backward(overflow(mse(self.net.d(fake), 1), number == 1))
                    optimizer.step()
            if toggle:
                self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[name].parameters(), lr=0.05) for name in "dg"]

    run, _ = host.compare(
        plugin, 3, net=net, manual=True, training_step=training_step, configure_optimizers=configure_optimizers
    )
    assert run.plugin.skipped_steps == 1


@pytest.mark.parametrize("plugin", PLUGINS, ids=str)
def test_accumulating_by_hand_with_inputs_and_gradients_of_data(host, plugin):
    def training_step(self, batch, index):
        x = batch[1].clone().requires_grad_()
        self.manual_backward(mse(self(x), batch[2]), inputs=[x, *self.net[2].parameters()])
        y = (x + 10 * x.grad).detach().requires_grad_()
        self.manual_backward(mse(self(y), batch[2]))
        self.seen.append(float(y.grad.norm()))
        if index % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    plugin = {**(plugin if isinstance(plugin, dict) else {"precision": plugin}), "growth_interval": 1, "init_scale": 32}
    run, oracle = host.compare(plugin, manual=True, training_step=training_step)
    assert run.module.seen == pytest.approx(oracle.module.seen, rel=tolerance(run.plugin.precision))


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("plugin", ["16-true", EXACT], ids=str)
@pytest.mark.parametrize("make", [sgd, Sam, lambda params: torch.optim.LBFGS(params, lr=0.1, max_iter=2)])
def test_closures(host, raw, plugin, make):
    def training_step(self, batch, index):
        optimizer = self.optimizers(use_pl_optimizer=not raw)

        def closure(healthy=False):
            optimizer.zero_grad()
            loss = mse(self(batch[1]), batch[2]) if healthy else self.loss(batch)
            assert torch.is_autocast_enabled(DEVICE) == (self.trainer.precision != "32-true")
            self.manual_backward(loss)
            return loss

        closure(healthy=True)
        optimizer.step(closure=closure)

    run, _ = host.compare(
        plugin,
        3,
        [1],
        optimizer=make,
        manual=True,
        training_step=training_step,
        within=1e-4 if plugin is EXACT else 0.05,
    )
    assert run.plugin.skipped_steps == 1


def test_a_backward_that_builds_a_graph_and_one_that_bypasses_the_plugin(host):
    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(self.loss(batch), create_graph=True)
        self.manual_backward(sum(p.grad.square().sum() for p in self.parameters()))
        self.loss(batch).backward()
        self.optimizers().step()

    with pytest.warns(UserWarning, match="create_graph"), torch.autograd.set_multithreading_enabled(False):
        torch.set_warn_always(True)
        try:
            host.compare(EXACT, 3, manual=True, training_step=training_step)
        finally:
            torch.set_warn_always(False)


def test_a_per_step_scheduler_stepped_by_hand_waits(each_host):
    def optimizer(params):
        made = sgd(params)
        return [made], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(made, 0.5), "interval": "step"}]

    def training_step(self, batch, index):
        simple()(self, batch, index)
        self.lr_schedulers().step()
        self.trainer.save_checkpoint("a.ckpt")

    run, _ = each_host.compare(EXACT, skipped=[0, 2], optimizer=optimizer, manual=True, training_step=training_step)
    assert run.module.lr_schedulers().last_epoch == 4 and "step" not in run.module.lr_schedulers().state_dict()


def growing(host, replace):
    """Grows before the second epoch. A resumed run grows before it loads, as docs/gans.md shows."""

    def grow(self):
        torch.manual_seed(5)
        self.net.append(Wide(4, 4).to(self.device))

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.grow()
            if replace:
                self.trainer.strategy.setup_optimizers(self.trainer)
            else:
                self.trainer.optimizers[0].add_param_group({"params": self.net[5].parameters()})

    def on_load_checkpoint(self, checkpoint):
        if "net.5.weight" in checkpoint["state_dict"]:
            self.grow()

    def configure_optimizers(self):
        return sgd([{"params": part.parameters()} for part in (self.net[:5], self.net[5:]) if len(part)])

    methods = [grow, on_train_epoch_start, on_load_checkpoint, configure_optimizers]
    return host.module(manual=True, training_step=simple(raw=replace), **{m.__name__: m for m in methods})


@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-true"])
@pytest.mark.parametrize("replace", [False, True])
def test_progressive_growing_and_its_resume(host, precision, replace):
    whole = host.fit(precision, growing(host, replace), 3, max_epochs=3)
    whole.assert_like(host.fit(None, growing(host, replace), 3, max_epochs=3))
    host.fit(precision, growing(host, replace), 3, max_epochs=2).trainer.save_checkpoint("grown.ckpt")
    assert_identical(host.fit(precision, growing(host, replace), 3, "grown.ckpt", max_epochs=3).weights, whole.weights)


@pytest.mark.parametrize(("precision", "dtype"), [("16-true", torch.float16), ("bf16-true", torch.bfloat16)])
def test_a_layer_added_mid_run_gets_half_weights(host, precision, dtype):
    module = growing(host, replace=False)
    module.on_train_batch_end = lambda *_: module.seen.append(list(stored_dtypes(module.net[2::3]).values())[::2])
    host.fit(precision, module, 1, max_epochs=2)
    assert module.seen == [[dtype], [dtype, dtype]]


def test_no_clamp_hides_an_overflow_inside_grad(host):
    def training_step(self, batch, index):
        self.zero_grad()
        x = batch[1].clone().requires_grad_()
        slope = true_grad(self, self(x).float().sum() + overflow(x[0, 0], batch[0] in self.overflows), x)
        self.manual_backward(slope.clamp(-1, 1).square().sum() + mse(self(x), batch[2]))
        self.optimizers().step()

    run, _ = host.compare(EXACT, 3, [1], manual=True, training_step=training_step)
    assert run.plugin.skipped_steps == 1


def test_scales_are_saved_by_id_and_other_ids_load(host):
    host.fit("16-mixed", pair(host, both_then_step((1, "1")), [(0, "1")]), 2).trainer.save_checkpoint("ids.ckpt")
    plugin = host.fit(dict(init_scale=8), pair(host, both_then_step(("new", "1"))), 2, "ids.ckpt", max_epochs=2).plugin
    assert [plugin.get_scale(loss_id) for loss_id in (1, "1", "new")] == [1024, 512, 8]


@pytest.mark.parametrize(
    ("loss_id", "error", "message"),
    [(lambda i: i, ValueError, "limit is 64.*batch index"), (lambda _: 0.5, TypeError, "string or an int")],
)
def test_bad_loss_ids(host, loss_id, error, message):
    def training_step(self, batch, index):
        self.manual_backward(self.loss(batch), loss_id=loss_id(index))

    with pytest.raises(error, match=message):
        host.fit("16-mixed", host.module(manual=True, training_step=training_step), 65)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_stale_overflow_costs_the_next_batch_no_statistics(host, precision):
    """The second model's gradients stay non-finite until after the next batch's first backward."""

    def training_step(self, batch, index):
        for net, optimizer in zip(self.net, self.optimizers(), strict=True):
            optimizer.zero_grad()
            self.manual_backward(overflow(mse(net(batch[1]), batch[2]), batch[0] in self.overflows))
            optimizer.step()

    host.compare(
        precision,
        count=3,
        skipped=[1],
        net=lambda: nn.ModuleList([normed_mlp(), normed_mlp()]),
        manual=True,
        training_step=training_step,
        configure_optimizers=lambda self: [sgd(net.parameters()) for net in self.net],
    )


def test_an_adaptive_scale_follows_its_own_loss_alone(host):
    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
        large, small = self.net.losses(batch)
        self.manual_backward(large, loss_id="large", retain_graph=True)
        # `inputs` keeps this backward from the gradients of the first loss, though its graph leads to some.
        self.manual_backward(small * 2.0**-12, loss_id="small", inputs=list(self.net.b.parameters()))
        for optimizer in self.optimizers():
            optimizer.step()

    plugin = host.fit(dict(precision="16-mixed", loss_scale="adaptive"), pair(host, training_step), 3).plugin
    assert 2**10 <= plugin.get_scale("small") / plugin.get_scale("large") <= 2**14
