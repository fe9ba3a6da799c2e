"""Checkpoints that are written straight to their file, and compact ones."""

import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

from support import TESTS
from support.devices import DEVICE
from support.harness import HALF_PRECISIONS, adamw, assert_identical, mse, sgd, weights, wide_mlp
from support.loops import data, made
from support.storage import BOTH, CODED, is_coded, stored_bytes

import fsspec
import pytest
import torch
from lightning_fabric import Fabric
from torch import nn

from precision_plugin import fabric
from precision_plugin._extras.cli import main
from precision_plugin.optim import Combined, FusedAdamW, FusedLion

COMPACT = dict(BOTH, compact_checkpoints=True)


def large():
    return nn.Sequential(nn.Linear(8, 768), nn.Tanh(), nn.Linear(768, 768), nn.Linear(768, 4))


def fit(host, plugin, epochs=1, net=wide_mlp, optimizer=adamw, save=None, **options):
    methods = {} if save is None else dict(on_train_end=lambda self: self.trainer.save_checkpoint(save))
    return host.fit(plugin, host.module(net, optimizer, **methods), 3, max_epochs=epochs, **options)


def load(path):
    return torch.load(path, map_location="cpu", weights_only=True)


def two_parts(params):
    params = list(params)
    return Combined(FusedAdamW(params[:3], 1e-2), sgd(params[3:]))


@pytest.mark.both
@pytest.mark.parametrize("after_the_fit", [False, True])
def test_the_file_is_small_and_its_weights_load_without_the_plugin(host, after_the_fit):
    run = fit(host, COMPACT, net=large, save=None if after_the_fit else "a.ckpt")
    if after_the_fit:
        run.trainer.save_checkpoint("a.ckpt")
    assert os.path.getsize("a.ckpt") < 4.3 * sum(p.numel() for p in run.module.parameters())
    (plain := host.module(large)).load_state_dict(load("a.ckpt")["state_dict"])
    assert_identical(weights(plain), run.weights)
    assert load("a.ckpt")["AmpPrecision"]["version"] == 2


@pytest.mark.both
@pytest.mark.parametrize("plugin", [BOTH, CODED, dict(precision="16-true", state_bits=8), dict(state_bits=8)], ids=str)
@pytest.mark.parametrize("optimizer", [adamw, sgd, FusedLion, two_parts])
def test_it_resumes_bit_for_bit(host, plugin, optimizer):
    options = dict(optimizer=optimizer, accumulate_grad_batches=2)
    fit(host, dict(plugin, compact_checkpoints=True), save="a.ckpt", **options)
    assert "compact_state" in load("a.ckpt")["optimizer_states"][0]
    whole, resumed = fit(host, plugin, 2, **options), fit(host, plugin, 2, ckpt_path="a.ckpt", **options)
    assert_identical(resumed.weights, whole.weights)
    assert_identical(resumed.optimizer_state, whole.optimizer_state)


@pytest.mark.parametrize("precision", [*HALF_PRECISIONS, "32-true"])
def test_it_resumes_in_any_precision_as_a_portable_one_does(host, precision):
    fit(host, COMPACT, save="compact.ckpt")
    fit(host, BOTH, save="portable.ckpt")
    found, expected = (fit(host, precision, 2, ckpt_path=f"{name}.ckpt") for name in ("compact", "portable"))
    assert_identical(found.weights, expected.weights)


def test_a_stored_file_of_version_2_goes_on(host):
    """tests/fixtures/version-2.ckpt is `fit(host, COMPACT, save=...)`."""
    path = TESTS / "fixtures/version-2.ckpt"
    loaded, fresh = fit(host, BOTH, ckpt_path=path), fit(host, BOTH)
    loaded.assert_like(fresh, 0.1)
    for name in ("exp_avg", "exp_avg_sq"):
        found, expected = (run.optimizer_state[0][2][name].cpu() for run in (loaded, fresh))
        assert (found - expected).norm() < 0.1 * expected.norm()


def test_it_resumes_into_another_memory_format(host):
    def net(layout):
        conv = nn.Conv2d(8, 64, 3, padding=1).to(memory_format=layout)
        return lambda: nn.Sequential(nn.Unflatten(1, (8, 1, 1)), conv, nn.Flatten(), nn.Linear(64, 4))

    first = fit(host, COMPACT, net=net(torch.contiguous_format), save="a.ckpt")
    second = fit(host, COMPACT, net=net(torch.channels_last), ckpt_path="a.ckpt")
    assert is_coded(second.trainer.optimizers[0])
    for name in ("exp_avg", "exp_avg_sq"):  # other values are neighbours now, so they are rounded anew
        found, expected = (run.optimizer_state[0][0][name] for run in (second, first))
        assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("optimizer", [adamw, sgd, FusedLion])
def test_a_resume_without_the_plugin_fails_until_it_is_converted(host, optimizer, capsys):
    fit(host, COMPACT, optimizer=optimizer, save="compact.ckpt")
    fit(host, BOTH, optimizer=optimizer, save="portable.ckpt")
    with pytest.raises(KeyError, match="state"):
        fit(host, None, 2, optimizer=optimizer, ckpt_path="compact.ckpt")
    assert main(["inspect", "compact.ckpt"]) == 0 and "format: 2, compact" in capsys.readouterr().out
    assert main(["convert", "compact.ckpt", "new/converted.ckpt"]) == 0
    found, expected = load("new/converted.ckpt"), load("portable.ckpt")
    assert found["AmpPrecision"] == expected["AmpPrecision"] and found["loops"] == expected["loops"]
    assert_identical(found["state_dict"], expected["state_dict"])
    assert_identical(found["optimizer_states"][0]["state"], expected["optimizer_states"][0]["state"])
    fit(host, None, 2, optimizer=optimizer, ckpt_path="new/converted.ckpt")


@pytest.mark.parametrize("plugin", [BOTH, CODED, dict(precision="bf16-mixed", state_bits=8)], ids=str)
@pytest.mark.parametrize("source", ["compact.ckpt", "portable.ckpt"])
def test_convert_leaves_a_frozen_16_bit_base_as_it_is(host, plugin, source):
    def net():
        """The frozen layer has the shape of the trained one."""
        return wide_mlp().insert(3, nn.Linear(96, 96).bfloat16().requires_grad_(False))

    fit(host, dict(plugin, compact_checkpoints=True), net=net, save="compact.ckpt")
    fit(host, plugin, net=net, save="portable.ckpt")
    assert main(["convert", source, "converted.ckpt"]) == 0
    found = load("converted.ckpt")["state_dict"]
    assert (found["net.2.weight"].dtype, found["net.3.weight"].dtype) == (torch.float32, torch.bfloat16)
    assert_identical(found, load("portable.ckpt")["state_dict"])


def test_tied_weights_are_saved_once_and_a_hook_may_set_the_rate(host):
    def tied():
        net = nn.Sequential(nn.Linear(8, 96), nn.Linear(96, 96), nn.Linear(96, 96), nn.Linear(96, 4))
        net[2].weight = net[1].weight
        return net

    def on_load_checkpoint(self, saved):
        saved["optimizer_states"][0]["param_groups"][0]["lr"] = 0.0

    (run := fit(host, COMPACT, net=tied)).trainer.save_checkpoint("a.ckpt")
    main(["convert", "a.ckpt", "b.ckpt"])
    for saved in (load(name)["state_dict"] for name in ("a.ckpt", "b.ckpt")):
        assert saved["net.1.weight"].data_ptr() == saved["net.2.weight"].data_ptr()
    module = host.module(tied, adamw, on_load_checkpoint=on_load_checkpoint)
    assert_identical(host.fit(COMPACT, module, 3, "a.ckpt", max_epochs=2).weights, run.weights)


@pytest.mark.parametrize(
    "damage", [lambda own: own.pop("moments_8bit"), lambda own: own["moments_8bit"].resize_(3, 136)]
)
def test_damaged_codes_are_refused_before_anything_loads(host, damage, capsys):
    fit(host, COMPACT, save="a.ckpt")
    damage((saved := load("a.ckpt"))["optimizer_states"][0]["compact_state"][2])
    torch.save(saved, "a.ckpt")
    start = weights(module := host.module(wide_mlp, adamw))
    with pytest.raises(ValueError, match=r"damaged: compact_state\[2\]"):
        host.fit(BOTH, module, ckpt_path="a.ckpt", max_epochs=2)
    assert_identical(weights(module), start)
    assert main(["convert", "a.ckpt", "b.ckpt"]) == main(["inspect", "a.ckpt"]) == 1 and not Path("b.ckpt").exists()
    assert capsys.readouterr().err.count("damaged") == 2


def test_under_fabric():
    def train(steps, saved=None):
        plugin = fabric.AmpPrecision(**COMPACT)
        host, model = Fabric(accelerator=DEVICE, devices=1, plugins=plugin), made(wide_mlp)
        model, optimizer = host.setup(model, adamw(model.parameters()))
        state = dict(model=model, optimizer=optimizer, plugin=plugin)
        if saved:
            host.load(saved, state)
        for _, x, y in steps:
            optimizer.zero_grad()
            host.backward(mse(model(x), y))
            optimizer.step()
        host.save("a.ckpt", state)
        return weights(model)

    whole, _ = train(data(6)), train(data(6)[:3])
    assert (
        load("a.ckpt")["model"]["2.weight"].dtype is torch.bfloat16 and "compact_state" in load("a.ckpt")["optimizer"]
    )
    assert main(["convert", "a.ckpt", "b.ckpt"]) == 0 and load("b.ckpt")["plugin"]["version"] == 1
    for name in ("a.ckpt", "b.ckpt"):
        assert_identical(train(data(6)[3:], name), whole)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_checkpoint_io_of_the_users_own(host, wrapped):
    class Own(host.pl.plugins.TorchCheckpointIO):
        def save_checkpoint(self, saved, path, storage_options=None):
            super().save_checkpoint(saved, f"{path}.own")

    io = host.pl.plugins.AsyncCheckpointIO(Own()) if wrapped else Own()
    fit(host, COMPACT, save="a.ckpt", others=[io])
    assert_identical(fit(host, BOTH, 2, ckpt_path="a.ckpt.own", others=[io]).weights, fit(host, BOTH, 2).weights)


def test_a_path_of_another_file_system(each_host):
    fit(each_host, COMPACT, save="memory://runs/a.ckpt")
    assert_identical(fit(each_host, BOTH, 2, ckpt_path="memory://runs/a.ckpt").weights, fit(each_host, BOTH, 2).weights)
    fsspec.filesystem("memory").rm("/runs", recursive=True)


@pytest.mark.parametrize("plugin", [BOTH, CODED, "bf16-true", "16-true"], ids=str)
def test_nothing_stays_behind_after_a_save(host, plugin):
    def on_train_end(self):
        self.seen.append(stored_bytes())
        self.trainer.save_checkpoint("a.ckpt")
        self.seen.append(stored_bytes())

    before, after = host.fit(plugin, host.module(large, adamw, on_train_end=on_train_end), 2).module.seen
    assert after <= before


def python_bytes_at_peak(save):
    """They count a file that is built in memory, and no tensor."""
    tracemalloc.start()
    try:
        save()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_file_is_not_built_in_memory(each_host):
    ours, lightnings = (fit(each_host, plugin, net=large).trainer for plugin in ("bf16-true", None))
    peaks = [python_bytes_at_peak(lambda one=one: one.save_checkpoint("a.ckpt")) for one in (ours, lightnings)]
    assert 4 * peaks[0] < os.path.getsize("a.ckpt") < peaks[1]


def test_nor_is_it_under_fabric():
    host = Fabric(accelerator=DEVICE, devices=1, plugins=fabric.AmpPrecision("bf16-true"))
    state = dict(model=host.setup(made(large)))
    assert 4 * python_bytes_at_peak(lambda: host.save("a.ckpt", state)) < os.path.getsize("a.ckpt")


def test_a_save_that_fails_leaves_the_last_good_file_and_no_other(host):
    run = fit(host, "bf16-true", save="runs/a.ckpt")
    good = Path("runs/a.ckpt").read_bytes()
    run.module.on_save_checkpoint = lambda saved: saved.update(own=lambda: None)
    with pytest.raises(Exception, match="local object"):
        run.trainer.save_checkpoint("runs/a.ckpt")
    assert os.listdir("runs") == ["a.ckpt"] and Path("runs/a.ckpt").read_bytes() == good


@pytest.mark.cpu
def test_a_kill_during_a_save_leaves_the_last_good_file():
    program = """if True:
        import resource, signal, torch
        from precision_plugin import _files
        _files.save({"w": torch.ones(10)}, "a.ckpt")
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))  # the process dies at the file's millionth byte
        _files.save({"w": torch.zeros(10**6)}, "a.ckpt")"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGXFSZ
    assert load("a.ckpt")["w"].tolist() == [1] * 10
