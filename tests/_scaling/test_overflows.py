"""No overflow reaches a weight or a buffer, and a scale that is far too low rises."""

import math

from support import loops
from support.devices import DEVICE
from support.harness import (
    HALF_PRECISIONS,
    assert_identical,
    assert_same_update,
    batches,
    half_ended_mlp,
    mlp,
    mse,
    overflow,
    sgd,
    weights,
)
from support.hooked import Clamp

import pytest
import torch
from torch import nn

from precision_plugin import amp

scaled = pytest.mark.parametrize("precision", ["16-mixed", "16-true"])


@pytest.mark.both
@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("place", ["training_step", "on_train_batch_end"])
def test_an_optimizer_that_the_trainer_was_never_given(host, precision, place):
    def configure_optimizers(self):
        self.other = torch.optim.RMSprop(self.net[2].parameters(), 0.01, eps=0.1)
        return torch.optim.SGD([*self.net[0].parameters(), *self.net[4].parameters()], 0.1)

    def step_other(self, *_):
        self.other.step()
        self.other.zero_grad()

    def training_step(self, batch, index):
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
        self.optimizers().zero_grad()
        step_other(self)

    methods = dict(manual=True, training_step=training_step) if place == "training_step" else {place: step_other}
    host.compare(precision, skipped=[2], configure_optimizers=configure_optimizers, **methods)


def test_one_over_a_tensor_that_is_no_part_of_the_module(host):
    def on_train_start(self):
        self.seen.append(torch.zeros(4, device=self.device, requires_grad=True))
        self.other = torch.optim.SGD(self.seen, 0.1)

    def on_train_batch_end(self, *_):
        self.other.step()
        self.other.zero_grad()

    loss = lambda self, b: overflow(mse(self(b[1]) + self.seen[0], b[2]), b[0] in self.overflows)  # noqa: E731
    methods = dict(loss=loss, on_train_start=on_train_start, on_train_batch_end=on_train_batch_end)
    run, oracle = host.compare("16-mixed", skipped=[2], **methods)
    torch.testing.assert_close(run.module.seen[0], oracle.module.seen[0], rtol=0.02, atol=1e-4)


def test_one_that_amp_was_never_given():
    known = torch.optim.SGD((model := loops.made())[4].parameters(), 0.1)
    amp.initialize(model, known, opt_level="O2", state_bits=8)
    other, before = torch.optim.RMSprop(model[2].parameters()), weights(model)
    _, x, y = loops.data(1)[0]
    with amp.scale_loss(overflow(mse(model(x), y)), known) as scaled_loss:
        scaled_loss.backward()
    other.step()
    assert_identical(weights(model), before)


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("then", ["step", "clip first", "step twice"])
def test_replacing_nan_does_not_mend_an_overflow(host, precision, then):
    value = 1 if precision == "bf16-mixed" else 0  # the next test is about zeros in bf16-mixed

    def training_step(self, batch, index):
        self.optimizers().zero_grad(set_to_none=False)
        self.manual_backward(self.loss(batch))
        if then == "clip first":
            nn.utils.clip_grad_norm_(self.parameters(), 10.0)
        for _ in range(1 + (then == "step twice")):
            for p in self.parameters():
                p.grad.nan_to_num_(value, value, value)
            self.optimizers().step()

    run, _ = host.compare(precision, skipped=[2], manual=True, training_step=training_step)
    assert run.plugin.skipped_steps == 1 + (then == "step twice")


def test_bf16_mixed_steps_on_gradients_that_were_replaced_by_zeros_as_float32_does(host):
    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch) * (math.nan if index == 2 else 1))
        for p in self.parameters():
            p.grad.nan_to_num_(0, 0, 0)
        self.optimizers().step()

    assert host.compare("bf16-mixed", manual=True, training_step=training_step)[0].plugin.skipped_steps == 0


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_branch_that_overflowed_and_then_rests_holds_up_no_step(host, precision):
    def training_step(self, batch, index):
        for p in self.parameters():
            p.grad = None if p.grad is None else p.grad.zero_()
        self.manual_backward(self.loss(batch) if batch[0] < 3 else self.net[:3](batch[1]).float().square().mean())
        self.optimizers().step()

    assert host.compare(precision, skipped=[2], manual=True, training_step=training_step)[0].plugin.skipped_steps == 1


class Codebook(nn.Module):
    def __init__(self, update, size):
        super().__init__()
        self.net, self.update = mlp(), update
        self.register_buffer("codes", torch.zeros(size, 4))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mask", torch.tensor([0.0, -math.inf]), persistent=False)

    def forward(self, x):
        y = self.net(x).float()
        with torch.no_grad():
            self.update(self, y.mean(0))
            self.count += 1
        return y + self.codes[0]


UPDATES = {
    "in place": lambda self, mean: self.codes.lerp_(mean, 0.1),
    "data": lambda self, mean: self.codes.data.mul_(0.9).add_(0.1 * mean),
    "replaced": lambda self, mean: setattr(self, "codes", 0.9 * self.codes + 0.1 * mean),
}


@pytest.mark.both
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
@pytest.mark.parametrize("size", [2, 2**15])
@pytest.mark.parametrize("update", UPDATES)
def test_a_buffer_that_an_overflow_made_non_finite_goes_back(host, precision, update, size):
    data = batches(7)
    data[4][1].fill_(math.inf)
    run = host.fit(precision, host.module(lambda: Codebook(UPDATES[update], size)), data)
    run.assert_like(host.fit(None, host.module(lambda: Codebook(UPDATES[update], size)), batches(7, [4])))
    assert run.plugin.skipped_steps == 1 and run.module.net.count == 6


@pytest.mark.both
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("first_write", [4, 8], ids=["before the overflow", "in the overflow"])
def test_a_large_buffer_that_is_first_written_late(host, precision, update, first_write):
    def fit(plugin, data):
        def late(self, mean):
            return UPDATES[update](self, mean) if self.is_due else None

        def on_train_batch_start(self, batch, index):
            self.net.is_due = first_write <= batch[0] <= 8

        return host.fit(
            plugin, host.module(lambda: Codebook(late, 2**15), on_train_batch_start=on_train_batch_start), data
        )

    data = batches(12)
    data[8][1].fill_(math.inf)
    found, expected = fit(precision, data).module.net.codes, fit(None, batches(12, [8])).module.net.codes
    torch.testing.assert_close(found, expected, rtol=0.05, atol=1e-3)


@pytest.mark.both
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("size", [9, 2**17])
def test_a_float8_buffer_at_a_skipped_step(host, dtype, size):
    def net():
        (model := Codebook(UPDATES["in place"], 2)).register_buffer("packed", torch.ones(size).to(dtype))
        return model

    data = batches(4)
    data[1][1].fill_(math.inf)
    run = host.fit("16-mixed", host.module(net), data)
    assert run.plugin.skipped_steps == 1 and run.module.net.count == 3 and run.module.net.packed.float().sum() == size


def test_a_buffer_that_changes_its_size_in_a_batch_that_overflows(host):
    grow = lambda self, mean: self.codes.resize_(len(self.codes) + 1, 4).zero_()  # noqa: E731
    run = host.fit("16-mixed", host.module(lambda: Codebook(grow, 2), overflows=[1]), 3)
    assert run.plugin.skipped_steps == 1 and run.module.net.codes.shape == (5, 4)


def test_a_buffer_that_stayed_finite_keeps_what_the_batch_wrote(host):
    run = host.fit("16-mixed", host.module(lambda: Codebook(UPDATES["in place"], 2), overflows=[1]), 3)
    assert run.plugin.skipped_steps == 1 and run.module.net.count == 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("forward", [lambda self, x: self.net(x), lambda self, x: Clamp.apply(self.net(x))])
def test_anomaly_detection_takes_an_overflow_for_none(host, forward):
    def loss(self, batch):
        return (self(batch[1]).float() - batch[2]).square().sum() * (1e3 if batch[0] == 2 else 1)

    module = host.module(half_ended_mlp, lambda params: torch.optim.SGD(params, 1e-3), loss=loss, forward=forward)
    run = host.fit(host.AmpPrecision(), module, 4, detect_anomaly=True)
    assert run.plugin.skipped_steps >= 1 and all(p.isfinite().all() for p in module.parameters())


@pytest.mark.filterwarnings("ignore")
def test_anomaly_detection_still_finds_a_real_nan(host):
    loss = lambda self, b: mse(self(b[1]), b[2]) + 0 * (self(b[1]).float().abs() * (b[0] != 2)).sqrt().sum()  # noqa: E731
    with pytest.raises(RuntimeError, match="SqrtBackward0"):
        host.fit("16-mixed", host.module(loss=loss), detect_anomaly=True)


def sized(size_at, repeatable=True):
    """A loss of this size at each batch, and a rate that makes up for it."""

    def loss(self, batch):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.05 / (size_at(batch[0]) or 1)
        output = self(batch[1])
        return size_at(batch[0]) * mse(output if repeatable else Same.apply(output), batch[2])

    return dict(loss=loss, optimizer=lambda params: torch.optim.SGD(params, 1.0))


class Same(Clamp):
    @staticmethod
    def backward(ctx, grad):
        return grad


@pytest.mark.both
@scaled
@pytest.mark.parametrize("size_at", [lambda _: 1e-11, lambda number: 0.7**number], ids=["tiny", "shrinking"])
def test_a_small_loss_learns_from_the_first_step(host, precision, size_at):
    run, _ = host.compare(host.AmpPrecision(precision), 70, **sized(size_at))
    assert run.plugin.skipped_steps == 0 and run.plugin.get_scale() > 2**36


@pytest.mark.parametrize("repeatable", [False, True])
@pytest.mark.parametrize("drops_at", [0, 5])
def test_a_loss_that_drops_is_followed_within_a_few_batches(host, repeatable, drops_at):
    def on_train_batch_end(self, *_):
        self.seen.append(self.net[2].weight.grad.clone())

    methods = sized(lambda number: 1e-11 if number >= drops_at else 1.0, repeatable)
    methods |= dict(on_train_batch_end=on_train_batch_end, optimizer_step=lambda self, *args: args[2].step(args[3]))
    methods["on_before_optimizer_step"] = lambda self, optimizer: optimizer.param_groups[0].update(lr=0.0)
    run, oracle = (host.fit(plugin, host.module(**methods), 12) for plugin in (host.AmpPrecision(), None))
    for found, expected in zip(run.module.seen[drops_at + 3 :], oracle.module.seen[drops_at + 3 :], strict=True):
        assert (found - expected).norm() < 0.01 * expected.norm()
    assert run.plugin.skipped_steps == 0


@pytest.mark.parametrize(("repeatable", "skips"), [(True, 0), (False, 1)])
def test_gradients_that_are_really_zero_leave_the_scale_where_it_was(host, repeatable, skips):
    module = host.module(**sized(lambda number: float(not 2 <= number < 16), repeatable))
    run = host.fit("16-mixed", module, 20)
    assert (run.plugin.skipped_steps, run.plugin.get_scale()) == (skips, 1024)


def test_stretches_of_faint_batches_cost_few_steps(host):
    run = host.fit("16-mixed", host.module(**sized(lambda number: 1e-9 if number % 8 else 1.0)), 80)
    assert run.plugin.skipped_steps <= 2


def test_a_fixed_scale_stays_fixed(host):
    run = host.fit(dict(loss_scale=128), host.module(**sized(lambda _: 1e-11)), 8)
    assert run.plugin.get_scale() == 128


def test_a_resume_in_the_middle_of_a_rise_keeps_the_bits(host):
    def fit(data, state=None):
        module = host.module(**sized(lambda number: 0.3**number, repeatable=False))
        plugin = host.plugin("16-mixed")
        for part, saved in zip((module, plugin), state or (), strict=False):
            part.load_state_dict(saved)
        return [host.fit(plugin, module, data).weights, plugin.state_dict()]

    whole = fit(batches(16))
    for cut in (7, 8, 9, 10):
        resumed = fit(batches(16)[cut:], fit(batches(cut)))
        assert_identical(resumed[0], whole[0])
        assert resumed[1] == whole[1]


def test_a_small_loss_under_amp():
    def train(level):
        optimizer = torch.optim.SGD((model := loops.made()).parameters(), 1e10)
        if level:
            amp.initialize(model, optimizer, opt_level=level)
        for _, x, y in loops.data(4):
            optimizer.zero_grad()
            loops.backward(level, 1e-11 * mse(model(x), y), optimizer)
            optimizer.step()
        return weights(model.to(DEVICE))

    assert_same_update(train("O2"), train(None), weights(loops.made()), 0.01)


@pytest.mark.both
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("has_hook", [False, True])
def test_zeroing_in_place_ends_the_overflow_of_a_gradient_that_no_later_backward_reaches(host, precision, has_hook):
    def training_step(self, batch, index):
        optimizer = self.optimizers()
        self.manual_backward(overflow(self.loss(batch), index == 1 and self.trainer.scaler is not None))
        optimizer.zero_grad(set_to_none=False)
        self.manual_backward(self.net[:3](batch[1]).float().square().mean())
        optimizer.step()

    hooks = dict(on_before_optimizer_step=lambda *_: None) if has_hook else {}
    assert host.compare(precision, 3, manual=True, training_step=training_step, **hooks)[0].plugin.skipped_steps == 0


@pytest.mark.both
@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_discarding_a_bad_batch_in_a_window_costs_no_step(host, precision):
    def training_step(self, batch, index):
        return self.loss(batch) * (math.nan if index == 3 else 1)

    def on_train_batch_end(self, output, *_):
        if not output["loss"].isfinite():
            self.zero_grad()

    methods = dict(training_step=training_step, on_train_batch_end=on_train_batch_end)
    assert host.compare(precision, trainer=dict(accumulate_grad_batches=3), **methods)[0].plugin.skipped_steps == 0


@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-mixed"])
@pytest.mark.parametrize("hooks", [{}, dict(on_before_optimizer_step=lambda *_: None)], ids=["plain", "hooked"])
def test_a_group_that_the_training_step_adds_is_unscaled_and_clipped_at_once(host, precision, hooks):
    def training_step(self, batch, index):
        if index == 1:
            self.trainer.optimizers[0].add_param_group(dict(params=self.net[:3].parameters()))
        self.net[:3].requires_grad_(index >= 1)
        return self.loss(batch)

    methods = dict(training_step=training_step, configure_optimizers=lambda self: sgd(self.net[4].parameters()))
    host.compare(precision, 2, trainer=dict(gradient_clip_val=0.05), **methods, **hooks)
