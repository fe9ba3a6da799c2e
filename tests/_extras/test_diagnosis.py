"""Planted faults, each traced to its module and phase, and the way back from a bad stretch."""

import csv
import math
import warnings
from pathlib import Path

from support.faults import FAULTS, Apply, masked, planted, with_loss
from support.harness import EXACT, Wide, assert_identical, batches, mse, normed_mlp, overflow

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("manual", [False, True])
def test_faults_are_traced_warned_of_once_and_stop_the_run(host, fault, manual):
    methods, phase, place, advice = FAULTS[fault]

    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(self.loss(batch), loss_id="main")
        self.optimizers().step()

    module = host.module(manual=manual, **methods, **({"training_step": training_step} if manual else {}))
    start, plugin = (
        {k: v.clone() for k, v in module.state_dict().items()},
        host.AmpPrecision(init_scale=64, max_consecutive_skips=12, auto_float32=fault not in ("mask", "sum", "range")),
    )
    diagnosis = f"The {phase} pass .* first in {place}, .*loss_id={'.main.' if manual else 0}.*{advice}"
    if fault == "root":
        diagnosis = f"The backward pass is not finite at any loss scale, first in {place}, at `{advice}"
    with pytest.warns(RuntimeWarning, match=f"4 steps in a row. {diagnosis}") as caught:  # noqa: SIM117
        with pytest.raises(FloatingPointError, match=f"after 12 skipped.*{diagnosis}"):
            host.fit(plugin, module, 20)
    assert sum(warning.category is RuntimeWarning for warning in caught) == 1
    assert_identical(dict(module.state_dict()), start)
    assert plugin.get_scale("main" if manual else 0) == (64 if phase == "forward" else 64 / 2**12)


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("name", ["net.1.1", "net.1", "*.1.1", "Apply"])
def test_the_advice_takes_one_line_to_follow(host, precision, name):
    run, _ = host.compare(dict(precision=precision, keep_float32=[name]), net=planted(masked))
    assert run.plugin.skipped_steps == 0


def test_resuming_a_stopped_run_with_the_mask_mended(host):
    plugin = host.AmpPrecision(max_consecutive_skips=None, auto_float32=False)
    with pytest.warns(RuntimeWarning, match="net.1.1"):
        host.fit(plugin, host.module(planted(masked)), 120).trainer.save_checkpoint("a.ckpt")
    mended = planted(lambda x: masked(x, -1e4))
    run = host.fit("16-mixed", host.module(mended), 6, "a.ckpt", max_epochs=2)
    run.assert_like(host.fit(None, host.module(mended)))


@pytest.mark.parametrize("rule", ["dynamic", "adaptive"])
@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_a_scale_that_is_too_high_is_quiet(host, rule, precision):
    def loss(out, y):  # a backward that cannot be tried first, so that the scale is found by skips
        return checkpoint(mse, out, y, use_reentrant=True) * 1e4

    plugin = dict(precision=precision, loss_scale=rule, init_scale=2.0**24)
    run = host.fit(
        plugin,
        host.module(optimizer=lambda p: torch.optim.SGD(p, 1e-5), **with_loss(loss)),
        30,
    )
    assert run.plugin.skipped_steps >= (14 if rule == "dynamic" else 2) and not run.plugin.step_was_skipped(
        run.trainer.optimizers[0]
    )


def test_a_fixed_scale_that_is_too_high_is_named(host):
    with pytest.warns(RuntimeWarning, match="lower loss_scale"):
        host.fit(dict(loss_scale=2.0**24))


def test_without_diagnosis_the_run_still_stops(host):
    with pytest.raises(FloatingPointError, match="diagnose=True"):
        host.fit(dict(diagnose=False, max_consecutive_skips=5, auto_float32=False), host.module(planted(masked)))


def scales(host, plugin, count, bad):
    def on_train_batch_end(self, *_):
        self.seen.append(math.log2(self.trainer.scaler.get_scale()))

    module = host.module(overflows=bad, on_train_batch_end=on_train_batch_end)
    return host.fit({**EXACT, "diagnose": False, **plugin}, module, count).module.seen


@pytest.mark.parametrize("rule", ["dynamic", "adaptive"])
@pytest.mark.parametrize("first", [0, 5])
def test_learning_resumes_after_40_bad_batches(host, rule, first):
    def on_train_batch_end(self, *_):
        self.seen.append(self.net[0].weight.detach().clone())

    tiny = dict(optimizer=lambda params: torch.optim.SGD(params, 100.0), on_train_batch_end=on_train_batch_end)
    loss = lambda self, batch: overflow(mse(self(batch[1]), batch[2]) * 1e-4, batch[0] in self.overflows)  # noqa: E731
    plugin = host.AmpPrecision(loss_scale=rule, diagnose=False)
    run = host.fit(plugin, host.module(overflows=range(first, first + 40), loss=loss, **tiny), first + 80)
    oracle = host.fit(None, host.module(loss=loss, **tiny), batches(first + 80, without=range(first, first + 40)))
    ours, theirs = (one.module.seen[-1] - one.module.seen[-2] for one in (run, oracle))
    assert plugin.get_scale() >= 65536 and plugin.skipped_steps == 40
    assert torch.cosine_similarity(ours.flatten(), theirs.flatten(), dim=0) > 0.9


def test_recovery_is_for_long_runs_after_the_first_search_and_gives_up_at_an_overflow(host):
    assert scales(host, {}, 22, range(1, 11))[10:] == [*range(11), 10]
    assert scales(host, {}, 14, range(10))[9:] == [0] * 5
    assert scales(host, {}, 8, range(1, 4))[3:] == [7] * 5
    assert scales(host, {}, 18, [*range(1, 11), 14])[10:] == [0, 1, 2, 3, 2, 2, 2, 2]


def test_hysteresis(host):
    assert scales(host, dict(hysteresis=2), 9, [0, 2, 4, 5, 6]) == [9, 9, 9, 9, 9, 8, 7, 7, 7]


def test_the_adaptive_scale_yields_to_gradients_inside_the_network(host):
    net = lambda: nn.Sequential(Wide(8, 4), Apply(lambda x: x * 2e-4), Apply(lambda x: x * 5000))  # noqa: E731
    run = host.fit(dict(loss_scale="adaptive"), host.module(net), 100)
    assert run.plugin.skipped_steps <= 5


def norm_first():
    """No tanh tames the batch before it reaches 16 bits and the statistics."""
    return nn.Sequential(nn.Linear(8, 16, bias=False), *normed_mlp()[2:])


@pytest.mark.parametrize("size", [1e6, 1e30, math.nan])
@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-mixed"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_huge_batch_leaves_batch_norm_usable(host, size, precision, accumulate):
    data = batches(6)
    data[2] = (2, data[2][1] * size, data[2][2])
    run = host.fit(precision, host.module(norm_first), data, accumulate_grad_batches=accumulate)
    assert all(value.isfinite().all() for value in run.weights.values())
    if run.plugin.skipped_steps:
        good = batches(6, without=[2, 3][:accumulate])
        run.assert_like(host.fit(None, host.module(norm_first), good, accumulate_grad_batches=accumulate))
    else:
        assert precision == "bf16-mixed"


def test_metrics_reach_the_logger_at_its_interval(host):
    def on_after_backward(self):
        self.seen.append(float(torch.stack([p.grad.norm() for p in self.parameters()]).norm()))

    logger = host.pl.loggers.CSVLogger("logs")
    host.fit("16-mixed", host.module(overflows=[2]), logger=logger, log_every_n_steps=2, gradient_clip_val=0.1)
    norms = host.fit(
        None, host.module(on_after_backward=on_after_backward), batches(6, without=[2]), gradient_clip_val=0.1
    ).module.seen
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    assert [(r["step"], float(r["amp/loss_scale"]), float(r["amp/skipped_steps"])) for r in rows] == [
        ("1", 1024, 0),
        ("3", 512, 1),
        ("5", 512, 1),
    ]
    assert [float(row["amp/grad_norm"]) for row in rows] == pytest.approx([norms[1], norms[2], norms[4]], rel=0.01)


def test_callbacks_can_ask_about_the_last_step(host):
    def ask(trainer, module, *_):
        module.seen.append(trainer.precision_plugin.step_was_skipped(module.optimizers()))

    with warnings.catch_warnings(record=True) as caught:
        run = host.fit(
            "16-mixed",
            host.module(overflows=[1]),
            3,
            callbacks=[host.pl.callbacks.LambdaCallback(on_train_batch_end=ask)],
        )
    assert run.module.seen == [False, True, False] and not caught
