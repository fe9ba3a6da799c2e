"""What users stored with an earlier release still opens. support/released_*.py wrote these files."""

import copy
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

from support import harness, released_0_1, released_0_2, released_0_3
from support.devices import DEVICE
from support.harness import assert_identical, assert_same_update, batches, mse, tolerance, weights, wide_mlp
from support.huggingface import calling
from support.released_0_1 import FOLDER, PRECISIONS, Module
from support.storage import is_coded

import pytest
import torch
from safetensors.torch import load_file

from precision_plugin import AmpPrecision, PrecisionReport, optim
from precision_plugin.huggingface import attach

pytestmark = pytest.mark.filterwarnings("ignore:RNN module weights")


@pytest.fixture(autouse=True)
def _the_users_modules(monkeypatch):
    monkeypatch.setitem(sys.modules, "released", released_0_1)
    monkeypatch.setitem(sys.modules, "harness", harness)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_checkpoint_resumes(host, precision):
    run = host.fit(AmpPrecision(precision), Module(), 3, FOLDER / f"{precision}.ckpt", max_epochs=2)
    skipped = [] if precision == "32-true" else [1]
    assert (run.plugin.skipped_steps, run.plugin.get_scale()) == (len(skipped), 512 if precision[0] == "1" else 1)
    run.assert_like(host.fit(None, Module(), batches(3, skipped) + batches(3)), 3 * tolerance(precision))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_module_that_was_pickled_during_a_fit_opens_whole_and_trains(host, precision):
    module, twin = torch.load(FOLDER / f"{precision}.pt", weights_only=False), Module()
    twin.load_state_dict(torch.load(FOLDER / f"{precision}.ckpt", weights_only=True)["state_dict"])
    assert_identical(weights(module), weights(twin))
    x = batches(1)[0][1]
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        torch.testing.assert_close(module(x), twin(x), atol=0.05, rtol=0)
    module.overflows = ()
    host.fit(precision, module, 3).assert_like(host.fit(None, twin, 3), 3 * tolerance(precision))


def test_pickles_of_the_other_front_ends_open():
    others = pickle.loads((FOLDER / "others.pickle").read_bytes())
    assert (others["plugin"].precision, others["plugin"].get_scale(), others["plugin"].skipped_steps) == (
        "16-true",
        512,
        1,
    )
    assert isinstance(others["plugin"], AmpPrecision) and isinstance(others["report"], PrecisionReport)
    model, optimizer = others["amp"]
    mse(model(batches(1)[0][1]), 0).backward()
    optimizer.step()
    assert {int(own["step"]) for own in optimizer.state.values()} == {2}
    layer, wrapper = others["fp16"]
    before = weights(layer)
    wrapper.backward(layer(torch.ones(2)).sum())
    wrapper.step()
    assert wrapper.loss_scale == 4 and not torch.equal(weights(layer)["bias"], before["bias"])


def test_old_names_resolve_in_a_process_that_has_not_imported_the_package():
    code = "import pickle, sys; print(pickle.loads(b'cprecision_plugin._core.regions\\nRegion\\n.').__name__, "
    code += "'pytorch_lightning' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["Region", "False"]


def test_the_checkpoints_keys_are_pinned(host):
    host.fit("16-true", Module([1]), 3, accelerator=DEVICE).trainer.save_checkpoint("now.ckpt")
    now, then = (torch.load(path, weights_only=True) for path in ("now.ckpt", FOLDER / "16-true.ckpt"))
    scale = dict(id=0, scale=512.0, growth_tracker=1, overflows=0, found=True, recover_to=0.0, peak=0.0)
    assert (
        now["AmpPrecision"]
        == then["AmpPrecision"]
        == dict(version=1, precision="16-true", skipped_steps=1, scales=[scale])
    )
    assert now["MixedPrecision"] == then["MixedPrecision"]
    assert list(now["optimizer_states"][0]["state"][0]) == list(then["optimizer_states"][0]["state"][0])


@pytest.mark.parametrize("name", released_0_2.SETTINGS)
def test_a_checkpoint_of_0_2_resumes(host, name):
    path, data = released_0_2.FOLDER / f"{name}.ckpt", list(range(released_0_2.BATCHES))
    saved, resumed = torch.load(path, weights_only=True), []

    def fit(plugin, **options):
        return host.fit(plugin, released_0_2.Module(name), data, path, max_epochs=2, **options)

    def look(trainer, module):
        resumed.append(copy.deepcopy([weights(module), trainer.optimizers[0].state_dict()["state"]]))
        resumed.append(trainer.precision_plugin.state_dict())

    run = fit(released_0_2.SETTINGS[name], callbacks=[host.pl.callbacks.LambdaCallback(on_train_start=look)])
    assert_identical(resumed[0], [dict(saved["state_dict"]), saved["optimizer_states"][0]["state"]])
    for norms in resumed[1].get("log_norms", ()):
        del norms["calm"]
    assert {key: resumed[1][key] for key in saved["AmpPrecision"]} == saved["AmpPrecision"]
    start = saved["state_dict"]
    ours, oracle = (torch.cat([(one.weights[key] - start[key]).flatten() for key in start]) for one in (run, fit(None)))
    assert (ours @ oracle / oracle.square().sum()).item() == pytest.approx(
        1, abs=0.1
    )  # random rounding adds only noise


def test_what_0_2_pickled_during_a_fit_opens_whole():
    net, optimizer, plugin = torch.load(released_0_2.FOLDER / "during-a-fit.pt", weights_only=False)
    saved = torch.load(released_0_2.FOLDER / "8-bits.ckpt", weights_only=True)
    assert_identical({f"net.{name}": value for name, value in weights(net).items()}, dict(saved["state_dict"]))
    assert_identical(optimizer.state_dict()["state"], saved["optimizer_states"][0]["state"])
    assert plugin.state_dict() == saved["AmpPrecision"]


def test_the_other_pickles_of_0_2_open_and_go_on(host):
    others = pickle.loads((released_0_2.FOLDER / "others.pickle").read_bytes())
    layer, optimizer = others["8-bit optimizer"]
    assert_identical(optimizer.state_dict()["state"][0]["master_param"][:4], others["master"])
    for name in ("8-bit optimizer", "amp", "fp16_utils"):
        model, stepper = others[name]
        before = weights(model)
        released_0_2.step(model, stepper, getattr(stepper, "backward", torch.Tensor.backward))
        assert not all(map(torch.equal, before.values(), weights(model).values()))
    assert is_coded(optimizer) and int(optimizer.state[layer.weight]["step"]) == 2
    assert (others["fp16_utils"][1].loss_scale, others["fabric"].get_scale()) == (4, 8)
    assert others["io"].load_checkpoint(released_0_2.FOLDER / "spikes.ckpt", weights_only=True)["global_step"] == 24
    run = host.fit(others["plugin"], released_0_2.Module("spikes"), list(range(3)), callbacks=others["tools"])
    assert (run.plugin.skipped_steps, run.plugin.get_scale()) == (2, 8) and Path("report.html").exists()


def test_an_attached_trainers_checkpoint_of_0_3_resumes():
    folder, seen = released_0_3.FOLDER / "trainer", []
    look = calling(
        on_train_begin=lambda model: seen.extend([weights(model), copy.deepcopy(trainer.optimizer.state_dict())])
    )
    trainer, oracle = released_0_3.hugging_face_trainer(), released_0_3.hugging_face_trainer()
    trainer.add_callback(*look)
    attached = attach(trainer, **released_0_3.SETTINGS)
    for one in (trainer, oracle):
        one.train(resume_from_checkpoint=str(folder))
    saved, stored = torch.load(folder / "optimizer.pt", weights_only=True), load_file(folder / "model.safetensors")
    assert_identical([{name: seen[0][name] for name in stored}, seen[1]["state"]], [stored, saved["state"]])
    assert seen[1]["AmpPrecision"] == saved["AmpPrecision"]
    assert (attached.get_scale(), attached.skipped_steps) == (512, 1)
    assert_same_update(weights(trainer.model), weights(oracle.model), seen[0], 0.02)


def test_an_accelerators_state_of_0_3_loads():
    def train(attached, numbers, folder=None):
        accelerator, attachment, model, optimizer = released_0_3.accelerated(attached, cpu=DEVICE == "cpu")
        if folder:
            accelerator.load_state(folder)
            assert_identical(weights(model), load_file(folder / "model.safetensors"))
        released_0_3.take_steps(model, optimizer, accelerator.backward, numbers)
        return weights(model), attachment

    found, attached = train(True, [3, 4], released_0_3.FOLDER / "accelerator")
    assert (attached.get_scale(), attached.skipped_steps) == (512, 1)
    assert_same_update(found, train(False, [0, 2, 3, 4])[0], weights(released_0_3.network()), 0.01)


def test_a_checkpoint_of_0_3_with_scales_of_own_backwards_resumes(host):
    path, seen = released_0_3.FOLDER / "own-scales.ckpt", []
    look = host.pl.callbacks.LambdaCallback(
        on_train_start=lambda trainer, _: seen.append(trainer.precision_plugin.state_dict())
    )
    plugin, data = dict(precision="16-mixed", skip_spikes=6.0), list(range(released_0_3.SAVED_AFTER))
    run = host.fit(plugin, released_0_3.Penalised(), data, path, max_epochs=2, callbacks=[look])
    assert seen == [torch.load(path, weights_only=True)["AmpPrecision"]] and seen[0]["own_scales"]
    assert [entry["id"] for entry in run.plugin.state_dict()["own_scales"]] == ["training_step+2"]
    run.assert_like(host.fit(None, released_0_3.Penalised(), data, max_epochs=2))


@pytest.mark.parametrize("name", ["O1", "O2", "8 bits"])
def test_models_and_optimizers_that_0_3_pickled_open_whole_and_go_on(name):
    stored = pickle.loads((released_0_3.FOLDER / "others.pickle").read_bytes())[name]
    model, optimizer = stored["model"], stored["optimizer"]
    assert_identical([weights(model), optimizer.state_dict()["state"]], [stored["weights"], stored["state"]])
    released_0_3.take_steps(model, optimizer, torch.Tensor.backward, [3, 4])
    oracle = released_0_3.network(model[2].in_features)
    start = weights(oracle)
    released_0_3.take_steps(oracle, released_0_3.adamw(oracle), torch.Tensor.backward, range(5))
    assert_same_update(weights(model), weights(oracle), start, 0.05)


def test_a_plugin_that_0_3_pickled_goes_on(host):
    plugin = pickle.loads((released_0_3.FOLDER / "others.pickle").read_bytes())["plugin"]
    assert plugin.state_dict() == torch.load(released_0_3.FOLDER / "own-scales.ckpt", weights_only=True)["AmpPrecision"]
    host.fit(plugin, released_0_3.Penalised(), [0, 1])
    assert plugin.state_dict()["scales"][0]["growth_tracker"] == released_0_3.SAVED_AFTER + 2


def test_new_pickles_name_only_public_classes(host):
    def on_train_end(self):
        self.seen.append(pickle.dumps([self.net, self.trainer.optimizers, self.trainer.precision_plugin], 2))

    def make(params):
        params = list(params)
        return optim.Combined(optim.FusedLion(params[:3], state_bits=8), optim.LARC(optim.FusedSGD(params[3:])))

    (stored,) = host.fit(
        dict(precision="bf16-true", skip_spikes=6), host.module(wide_mlp, make, on_train_end=on_train_end)
    ).module.seen
    named = {
        argument.split()[1]
        for code, argument, _ in pickletools.genops(stored)
        if code.name == "GLOBAL" and "precision_plugin" in argument
    }
    assert named == {"AmpPrecision", "Combined", "FusedLion", "LARC", "FusedSGD"}
