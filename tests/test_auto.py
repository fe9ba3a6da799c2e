"""`AmpPrecision("auto")`."""

import logging
import pickle
import re
from pathlib import Path

from support import loops
from support.devices import DEVICE, SIMULATED
from support.harness import assert_identical, mse

import pytest
import torch
from lightning_fabric import Fabric

import precision_plugin
from precision_plugin import _hardware, fabric

F16, BF16 = torch.float16, torch.bfloat16


@pytest.fixture
def hardware(monkeypatch):
    """Gives this device those half dtypes."""
    return lambda *dtypes: monkeypatch.setattr(_hardware, "half_dtypes", lambda _: list(dtypes))


@pytest.mark.cpu
@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="the oracle is Linux's")
def test_on_this_cpu(host, monkeypatch):
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)
    has_bfloat16 = re.search(r"\b(avx512_)?bf16\b", Path("/proc/cpuinfo").read_text())
    assert host.fit("auto").trainer.precision == ("bf16-mixed" if has_bfloat16 else "32-true")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert host.fit(" Auto ").trainer.precision == "32-true"


@pytest.mark.cuda
@pytest.mark.skipif(not SIMULATED, reason="a real card has one generation")
@pytest.mark.parametrize(("version", "name"), [((6, 1), "32-true"), ((7, 5), "16-mixed"), ((8, 0), "bf16-mixed")])
def test_by_the_generation_of_a_gpu(monkeypatch, version, name):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: version)
    assert _hardware.fastest_precision(torch.device("cuda"))[0] == name


@pytest.mark.both
@pytest.mark.parametrize(("dtypes", "name"), [((F16, BF16), "bf16-mixed"), ((F16,), "16-mixed"), ((), "32-true")])
def test_it_is_that_precision_and_says_so_once(host, hardware, dtypes, name, caplog, monkeypatch):
    hardware(*dtypes)
    monkeypatch.setattr("lightning_utilities.core.rank_zero.log", logging.getLogger("here"))
    with caplog.at_level(logging.INFO, "here"):
        torch.empty(0, device=DEVICE)  # which initialises it
        assert host.trainer("auto").precision == name
        run = host.fit("auto")
        host.fit(run.plugin)
    assert_identical(run.weights, host.fit(name).weights)
    lines = [line for line in caplog.messages if "AmpPrecision" in line]
    assert len(lines) == 2 and re.fullmatch(rf'AmpPrecision\("auto"\) uses {name}, since this .* has .*', lines[0])


def test_its_checkpoint_and_its_pickle_go_on_on_other_hardware(host, hardware):
    hardware(F16)
    (first := host.fit("auto")).trainer.save_checkpoint("a.ckpt")
    for dtypes, name in (((BF16,), "bf16-mixed"), ((), "32-true")):
        hardware(*dtypes)
        run = host.fit(pickle.loads(pickle.dumps(first.plugin)), ckpt_path="a.ckpt", max_epochs=2)
        assert run.plugin.precision == name
        run.assert_like(host.fit(None, max_epochs=2), 0.05)


def test_under_fabric(hardware):
    hardware(F16)
    host = Fabric(accelerator=DEVICE, devices=1, precision="auto", plugins=(plugin := fabric.AmpPrecision()))
    model = loops.made()
    model, optimizer = host.setup(model, torch.optim.SGD(model.parameters()))
    _, x, y = loops.data(1)[0]
    host.backward(mse(model(x), y))
    optimizer.step()
    assert plugin.precision == "16-mixed" and plugin.get_scale() > 1


def test_what_contradicts_it_is_refused(host):
    with pytest.raises(ValueError, match="disagree"):
        host.trainer("auto", precision=16)
    with pytest.raises(ValueError, match="the precision is 'auto'"):
        host.AmpPrecision("auto", stochastic_rounding=True)
    with pytest.raises(ValueError, match="Name a precision"):
        precision_plugin.audit(loops.made(), [lambda: None], "auto")


@pytest.mark.cuda
def test_reading_it_before_a_run_does_not_initialise_cuda(host, monkeypatch):
    """Lightning could then fork no workers, as it does in a notebook."""
    plugin = host.AmpPrecision("auto")
    trainer = host.trainer(plugin)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: False)
        patch.setattr(torch.cuda, "get_device_capability", lambda *_: pytest.fail("this initialises CUDA"))
        assert trainer.precision == host.AmpPrecision("auto").precision == "auto"
    assert host.fit(plugin).trainer.precision in ("bf16-mixed", "16-mixed")
