"""`skip_spikes`. The oracle is float32 with the spiking batches left out."""

import csv
import math
from pathlib import Path

from support.harness import HALF_PRECISIONS, adamw, assert_identical, batches, mse, overflow, sgd
from support.optimizers import sgd_and_rmsprop

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore:precision-plugin skipped")


def guarded(precision="bf16-mixed", **more):
    return dict(precision=precision, skip_spikes=6.0, init_scale=16, **more)


def spiking(host, factor, **module):
    """`factor(number)` multiplies the gradient of the last layer's bias."""

    def loss(self, batch):
        number, x, y = batch
        bias = self.net[4].bias
        return overflow(mse(self(x) + (bias - bias.detach()) * (factor(number) - 1), y), number in self.overflows)

    return host.module(loss=loss, **module)


def at(*numbers):
    return lambda number: 300 if number in numbers else 1


@pytest.mark.parametrize("precision", [*HALF_PRECISIONS, "32-true"])
@pytest.mark.parametrize("optimizer", [sgd, torch.optim.Adadelta, sgd_and_rmsprop])
def test_a_spike_is_skipped_and_the_scale_stays(host, precision, optimizer):
    run = host.fit(guarded(precision), spiking(host, at(22, 25), optimizer=optimizer), 28)
    run.assert_like(host.fit(None, host.module(optimizer=optimizer), batches(28, [22, 25])))
    assert (run.plugin.skipped_steps, run.plugin.get_scale()) == (2, 16 if precision.startswith("16") else 1)


def test_nothing_is_skipped_during_the_warm_up_or_in_a_healthy_run(host):
    assert host.fit(guarded(), spiking(host, at(10), optimizer=adamw), 20).plugin.skipped_steps == 0
    run, plain = (host.fit(plugin, host.module(optimizer=adamw), 400) for plugin in (guarded(), "bf16-mixed"))
    assert_identical(run.weights, plain.weights)


def test_a_lasting_rise_is_accepted_and_does_not_stop_the_run(host):
    module = spiking(host, lambda number: 300 if number >= 25 else 1, optimizer=adamw)
    assert host.fit(guarded(max_consecutive_skips=3), module, 70).plugin.skipped_steps == 8


def test_an_overflow_beside_a_spike_lowers_the_scale_once_and_leaves_the_norms_sound(host):
    module = spiking(host, at(23), overflows=[21])
    run = host.fit(guarded("16-mixed"), module, 26)
    assert (run.plugin.skipped_steps, run.plugin.get_scale()) == (2, 8)


@pytest.mark.parametrize(("together", "skips"), [(False, 1), (True, 2)])
def test_each_optimizer_has_its_own_norms(host, together, skips):
    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        self.net[2].weight.grad *= 1e4
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return adamw(self.net[4].parameters()), adamw(self.net[:4].parameters())

    module = spiking(host, at(22), manual=True, training_step=training_step, configure_optimizers=configure_optimizers)
    run = host.fit(guarded(skip_together=together), module, 24)
    steps = [int(state[0]["step"]) for state in run.optimizer_state]
    assert (run.plugin.skipped_steps, steps) == (skips, [23, 25 - skips])


def test_a_resume_is_bit_exact_and_needs_no_new_warm_up(host):
    def fit(plugin, path=None, **options):
        module = spiking(host, lambda _: 300 if module.global_step in (21, 22) else 1)
        return host.fit(plugin, module, 22, path, **options)

    fit(guarded()).trainer.save_checkpoint("a.ckpt")
    resumed, whole = fit(guarded(), "a.ckpt", max_epochs=2), fit(guarded(), max_epochs=2)
    assert_identical(resumed.weights, whole.weights)
    assert resumed.plugin.state_dict() == whole.plugin.state_dict() and whole.plugin.skipped_steps == 2
    assert "log_norms" not in fit("16-true", "a.ckpt").plugin.state_dict()


def test_the_log_the_metrics_and_the_report_name_the_module(host, caplog):
    options = dict(logger=host.pl.loggers.CSVLogger(".", "", ""), log_every_n_steps=20)
    host.fit(guarded(), spiking(host, at(22)), 25, callbacks=[host.PrecisionReport("report.html")], **options)
    assert caplog.text.count("skipped a spike") == 1 and "module 'net.4'" in caplog.text
    rows = csv.DictReader(Path("metrics.csv").read_text().splitlines())
    assert [row["step"] for row in rows if row["amp/spike/net.4"]] == ["22"]
    assert "<td>net.4</td><td>23</td>" in Path("report.html").read_text()


@pytest.mark.parametrize("value", [0, -1, math.nan, True, "often"])
def test_a_bad_threshold_fails_at_construction(host, value):
    with pytest.raises((ValueError, TypeError), match=r"skip_spikes.*above 0"):
        host.AmpPrecision(skip_spikes=value)


@pytest.mark.parametrize("every", [2, 16])
def test_what_recurs_is_accepted_after_a_few_skips_and_a_larger_spike_still_is_not(host, every):
    def factor(number):
        return 1e5 if number == 245 else 300 if number >= 30 and number % every == 0 else 1

    def note(self, outputs, batch, index):
        self.seen += [index] * self.trainer.precision_plugin.step_was_skipped(self.trainer.optimizers[0])

    slow = lambda params: torch.optim.AdamW(params, 1e-4)  # noqa: E731
    skipped = host.fit(guarded(), spiking(host, factor, optimizer=slow, on_train_batch_end=note), 250).module.seen
    assert skipped[:8] == [number for number in range(30, 250) if number % every == 0][:8]
    assert len(skipped) <= 11 and skipped[-1] == 245


def test_rare_spikes_never_become_usual(host):
    module = spiking(
        host, lambda number: 300 if number % 270 == 30 else 1, optimizer=lambda p: torch.optim.SGD(p, 1e-5)
    )
    assert host.fit(guarded(), module, 2500).plugin.skipped_steps == 10
