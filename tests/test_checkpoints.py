"""Any checkpoint resumes in any precision."""

import math
import signal
import subprocess
import sys
from pathlib import Path

from support import FIXTURES, TESTS
from support.devices import DEVICE
from support.harness import HALF_PRECISIONS, adamw, assert_identical, assert_same_update, batches, normed_mlp
from support.launching import WORKERS

import pytest
import torch

PRECISIONS = [*HALF_PRECISIONS, "32-true"]
KINDS = [*PRECISIONS, "no plugin", "stock mixed", "stock half"]


def scheduled(params):
    made = adamw(params)
    return [made], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(made, 0.9), "interval": "step"}]


def plugin_of(host, kind):
    if kind == "stock mixed":
        return host.pl.plugins.MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, init_scale=1024.0))
    return {"no plugin": None, "stock half": host.pl.plugins.HalfPrecision("bf16-true")}.get(kind, kind)


def edit(path, change):
    checkpoint = torch.load(path, weights_only=True)
    change(checkpoint)
    torch.save(checkpoint, path)


def resume(host, plugin, path="a.ckpt", epochs=2):
    return host.fit(plugin, data=2, ckpt_path=path, max_epochs=epochs)


@pytest.fixture
def at_512(host):
    host.fit("16-mixed", host.module(overflows=[0]), 2).trainer.save_checkpoint("a.ckpt")


@pytest.mark.parametrize("first", KINDS)
@pytest.mark.both
def test_every_pair_resumes_with_moments_and_schedule(host, first):
    def on_train_start(self):
        self.seen = [{k: v.clone() for k, v in s.items()} for s in self.trainer.optimizers[0].state.values()]

    oracle = host.fit(None, host.module(optimizer=scheduled), 3, max_epochs=2)
    host.fit(plugin_of(host, first), host.module(optimizer=scheduled), 3).trainer.save_checkpoint("a.ckpt")
    saved = list(torch.load("a.ckpt", weights_only=True)["optimizer_states"][0]["state"].values())
    for second in KINDS:
        module = host.module(optimizer=scheduled, on_train_start=on_train_start)
        run = host.fit(plugin_of(host, second), module, 3, "a.ckpt", max_epochs=2)
        run.assert_like(oracle, 0.15 if "stock half" in (first, second) else 0.05)
        exactly = {} if second == "stock half" else dict(rtol=0, atol=0)
        torch.testing.assert_close(
            module.seen, saved, check_dtype=False, check_device=False, **{"rtol": 0.01, "atol": 0, **exactly}
        )
        assert run.trainer.lr_scheduler_configs[0].scheduler.last_epoch == 6


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("make", [scheduled, torch.optim.RMSprop])
@pytest.mark.parametrize("rule", ["dynamic", "adaptive"])
@pytest.mark.filterwarnings("error:Optimizer.load_state_dict currently casts")
def test_a_resume_is_bit_identical(host, precision, make, rule):
    def fit(epochs, path=None):
        plugin = dict(precision=precision, growth_interval=3, loss_scale=rule)
        return host.fit(plugin, host.module(normed_mlp, make, [2]), 5, path, max_epochs=epochs, gradient_clip_val=0.5)

    fit(1).trainer.save_checkpoint("a.ckpt")
    whole, resumed = fit(3), fit(3, "a.ckpt")
    assert_identical([resumed.weights, resumed.optimizer_state], [whole.weights, whole.optimizer_state])
    assert resumed.plugin.state_dict() == whole.plugin.state_dict()


@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-true"])
@pytest.mark.parametrize("after", [3, 4], ids=["mid-epoch", "mid-window"])
def test_a_save_in_the_middle_holds_the_last_step_and_disturbs_nothing(host, precision, after):
    def on_train_batch_end(self, outputs, batch, index):
        if index == after:
            self.trainer.save_checkpoint("a.ckpt")

    def fit(count, **methods):
        plugin = dict(precision=precision, growth_interval=1)
        return host.fit(plugin, host.module(optimizer=adamw, **methods), count, accumulate_grad_batches=2)

    assert_identical(fit(8, on_train_batch_end=on_train_batch_end).weights, fit(8).weights)
    saved, two_steps = torch.load("a.ckpt", weights_only=True), fit(4)
    assert_identical(dict(saved["state_dict"]), two_steps.weights)
    assert_identical([saved["optimizer_states"][0]["state"]], two_steps.optimizer_state)
    assert saved["AmpPrecision"] == two_steps.plugin.state_dict()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.slow
def test_a_killed_process_resumes_bit_for_bit(precision):
    def train(*arguments):
        return subprocess.run([sys.executable, WORKERS / "killed.py", precision, *arguments]).returncode

    assert train("kill") == -signal.SIGKILL and not Path("resumed.pt").exists()
    assert train("finish") == 0
    assert_identical(torch.load("resumed.pt"), torch.load("whole.pt"))


@pytest.mark.cpu
def test_files_hold_unrounded_weights_and_open_without_this_package(host):
    def on_train_epoch_end(self):
        self.trainer.save_checkpoint("full.ckpt")
        self.trainer.save_checkpoint("weights.ckpt", weights_only=True)

    run = host.fit("bf16-true", host.module(optimizer=adamw, on_train_epoch_end=on_train_epoch_end))
    assert not torch.equal(run.weights["net.2.weight"], run.weights["net.2.weight"].bfloat16().float())
    code = f"""
import sys; sys.modules["precision_plugin"] = None; sys.path.insert(0, {str(TESTS)!r})
from support import harness
import pytorch_lightning as pl, torch
class Plain(harness.Toy, pl.LightningModule): pass
read = [Plain.load_from_checkpoint(f, weights_only=True).state_dict() for f in ("full.ckpt", "weights.ckpt")]
torch.save(read, "read.pt")
data = torch.utils.data.DataLoader(harness.batches(6), batch_size=None)
trainer = pl.Trainer(max_epochs=2, devices=1, **harness.QUIET)
trainer.fit(Plain(optimizer=harness.adamw), data, ckpt_path="full.ckpt", weights_only=True)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert_identical([dict(read) for read in torch.load("read.pt")], [run.weights] * 2)


@pytest.mark.parametrize("between", ["32-true", "bf16-true", "static", "stock mixed", "subclass"])
def test_the_scale_survives_a_stretch_elsewhere(host, at_512, between):
    others = {"static": dict(loss_scale=4), "subclass": type("Mine", (host.AmpPrecision,), {})()}
    stretch = resume(host, others.get(between) or plugin_of(host, between))
    assert stretch.trainer.scaler.get_scale() == {"32-true": 1, "bf16-true": 1, "static": 4}.get(between, 512)
    stretch.trainer.save_checkpoint("b.ckpt")
    assert resume(host, host.AmpPrecision(), "b.ckpt", 3).plugin.get_scale() == 512


def test_arguments_beat_the_checkpoint(host, at_512):
    assert resume(host, dict(growth_interval=1)).plugin.get_scale() == 2048
    assert resume(host, dict(max_scale=64)).plugin.get_scale() == 64


GRAD_SCALER = dict(scale=32.0, growth_factor=2.0, backoff_factor=0.5, growth_interval=2000, _growth_tracker=5)


@pytest.mark.parametrize(
    ("key", "state"),
    [
        *[
            (key, GRAD_SCALER)
            for key in (
                "native_amp_scaling_state",
                "NativeMixedPrecisionPlugin",
                "MixedPrecisionPlugin",
                "MixedPrecision",
            )
        ],
        ("ApexMixedPrecisionPlugin", {"loss_scaler0": {"loss_scale": 32.0, "unskipped": 5}}),
        ("native_amp_scaling_state", {}),
    ],
)
def test_older_keys(host, key, state):
    host.fit(None, data=2).trainer.save_checkpoint("a.ckpt")
    edit("a.ckpt", lambda checkpoint: checkpoint.update({key: state}))
    scaler = resume(host, "16-mixed").trainer.scaler.state_dict()
    assert (scaler["scale"], scaler["_growth_tracker"]) == ((32, 7) if state else (1024, 2))


@pytest.mark.parametrize("scale", [0.0, math.inf, math.nan])
@pytest.mark.parametrize("key", ["AmpPrecision", "MixedPrecision"])
def test_a_runaway_scale_is_reset(host, scale, key):
    def damage(checkpoint):
        if key == "MixedPrecision":
            del checkpoint["AmpPrecision"]
        checkpoint[key].get("scales", [checkpoint[key]])[0]["scale"] = scale

    host.fit("16-mixed", data=2).trainer.save_checkpoint("a.ckpt")
    edit("a.ckpt", damage)
    with pytest.warns(UserWarning, match="reset to 1024") as caught:
        run = resume(host, "16-mixed")
    assert sum("reset to" in str(warning.message) for warning in caught) == 1
    run.assert_like(host.fit(None, data=2, max_epochs=2))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.update(version=3), r"AmpPrecision\['version'\] is 3.*Upgrade"),
        (lambda state: state.pop("version"), r"\['version'\] is missing"),
        (lambda state: state.update(scales=None), r"\['scales'\] should be of type list"),
        (lambda state: state["scales"].append(3), r"\['scales'\]\[1\] should be a dict"),
        (lambda state: state["scales"][0].update(scale="big"), r"\[0\]\['scale'\] should be of type float"),
        (lambda state: state["scales"][0].update(peak=math.nan), r"\['peak'\] should be finite"),
        (lambda state: state.update(skipped_steps=-1), r"\['skipped_steps'\]"),
    ],
)
def test_damaged_state_is_named_and_changes_nothing(host, at_512, damage, message):
    edit("a.ckpt", lambda checkpoint: damage(checkpoint["AmpPrecision"]))
    plugin, module = host.AmpPrecision(), host.module()
    before, start = plugin.state_dict(), {k: v.clone() for k, v in module.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        host.fit(plugin, module, 2, "a.ckpt", max_epochs=2)
    assert plugin.state_dict() == before
    assert_identical(dict(module.state_dict()), start)


def stored_net():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))


def test_the_version_1_fixture_opens(each_host):
    """Written by `16-true` with `scheduled`, after three batches of which the second overflowed."""
    run = each_host.fit(
        each_host.AmpPrecision("16-true"),
        each_host.module(stored_net, scheduled),
        3,
        FIXTURES / "version-1.ckpt",
        max_epochs=2,
    )
    assert (run.plugin.get_scale(), run.plugin.skipped_steps) == (512, 1)
    oracle = each_host.fit(None, each_host.module(stored_net, scheduled), batches(3, without=[1]) + batches(3))
    assert_same_update(run.weights, oracle.weights, oracle.start, 0.01)


@pytest.mark.both
@pytest.mark.parametrize("plugin", [*HALF_PRECISIONS, dict(precision="bf16-true", stochastic_rounding=True)], ids=str)
@pytest.mark.parametrize("frozen_from", [2, 3], ids=["before the save", "after the resume"])
def test_a_frozen_weight_whose_gradient_is_zeroed_in_place_resumes_bit_for_bit(host, plugin, frozen_from):
    """Its momentum goes on moving it, as long as it has a gradient."""
    methods = dict(
        on_train_batch_start=lambda self, *_: self.net[2].requires_grad_(self.global_step < frozen_from) and None,
        optimizer_zero_grad=lambda self, epoch, index, optimizer: optimizer.zero_grad(set_to_none=False),
    )

    def fit(epochs, path=None):
        return host.fit(plugin, host.module(optimizer=adamw, **methods), 3, path, max_epochs=epochs)

    fit(1).trainer.save_checkpoint("a.ckpt")
    assert_identical(fit(2, "a.ckpt").weights, fit(2).weights)
