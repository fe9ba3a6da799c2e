"""What users stored with an earlier release still opens. released.py wrote these files."""

import pickle
import subprocess
import sys

import pytest
import torch
from devices import DEVICE
from harness import assert_identical, batches, mse, tolerance, weights
from released import FOLDER, PRECISIONS, Module

from precision_plugin import AmpPrecision, PrecisionReport

pytestmark = pytest.mark.filterwarnings("ignore:RNN module weights")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_checkpoint_resumes(one_host, precision):
    run = one_host.fit(AmpPrecision(precision), Module(), 3, FOLDER / f"{precision}.ckpt", max_epochs=2)
    skipped = [] if precision == "32-true" else [1]
    assert (run.plugin.skipped_steps, run.plugin.get_scale()) == (len(skipped), 512 if precision[0] == "1" else 1)
    run.assert_like(one_host.fit(None, Module(), batches(3, skipped) + batches(3)), 3 * tolerance(precision))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_module_that_was_pickled_during_a_fit_opens_whole_and_trains(one_host, precision):
    module, twin = torch.load(FOLDER / f"{precision}.pt", weights_only=False), Module()
    twin.load_state_dict(torch.load(FOLDER / f"{precision}.ckpt", weights_only=True)["state_dict"])
    assert_identical(weights(module), weights(twin))
    x = batches(1)[0][1]
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        torch.testing.assert_close(module(x), twin(x), atol=0.05, rtol=0)
    module.overflows = ()
    one_host.fit(precision, module, 3).assert_like(one_host.fit(None, twin, 3), 3 * tolerance(precision))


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


def test_the_checkpoints_keys_are_pinned(one_host):
    one_host.fit("16-true", Module([1]), 3, accelerator=DEVICE).trainer.save_checkpoint("now.ckpt")
    now, then = (torch.load(path, weights_only=True) for path in ("now.ckpt", FOLDER / "16-true.ckpt"))
    scale = dict(id=0, scale=512.0, growth_tracker=1, overflows=0, found=True, recover_to=0.0, peak=0.0)
    assert (
        now["AmpPrecision"]
        == then["AmpPrecision"]
        == dict(version=1, precision="16-true", skipped_steps=1, scales=[scale])
    )
    assert now["MixedPrecision"] == then["MixedPrecision"]
    assert list(now["optimizer_states"][0]["state"][0]) == list(then["optimizer_states"][0]["state"][0])
