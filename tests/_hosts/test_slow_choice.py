"""The line in the log of a run whose precision has no hardware."""

from support import loops
from support.devices import DEVICE, SIMULATED
from support.harness import mse, sgd

import pytest
import torch
from lightning_fabric import Fabric

from precision_plugin import _hardware, amp, fabric

F16, BF16 = torch.float16, torch.bfloat16


@pytest.fixture
def hardware(monkeypatch):
    """Gives this device those half dtypes."""

    def give(*dtypes):
        monkeypatch.setattr(_hardware, "cpu_multiplies", lambda dtype: dtype in dtypes)
        if DEVICE != "cpu":
            monkeypatch.setattr(_hardware, "half_dtypes", lambda _: list(dtypes))

    return give


@pytest.fixture
def lines(caplog):
    return lambda: [line for line in caplog.messages if "hardware, so" in line]


def run_loop(models, optimizer, backward):
    for _, x, y in loops.data(2):
        backward(sum(mse(model(x), y) for model in models))
        optimizer.step()


def two_models():
    models = [loops.made(), loops.made()]
    return models, sgd([p for model in models for p in model.parameters()])


def under_trainer(host, precision):
    host.fit(precision)


def under_fabric(_, precision):
    host = Fabric(accelerator=DEVICE, devices=1, plugins=fabric.AmpPrecision(precision))
    models, optimizer = two_models()
    run_loop([host.setup_module(model) for model in models], host.setup_optimizers(optimizer), host.backward)


def under_accelerate(_, precision):
    accelerate = pytest.importorskip("accelerate")
    from support.huggingface import attach, forget_accelerate

    forget_accelerate()
    host, (models, optimizer) = accelerate.Accelerator(), two_models()
    attach(host, precision)
    *models, optimizer = host.prepare(*models, optimizer)
    run_loop(models, optimizer, host.backward)
    host.end_training()


HOSTS = pytest.mark.parametrize("run", [under_trainer, under_fabric, under_accelerate])


@pytest.mark.both
@HOSTS
def test_each_run_says_it_once_and_names_auto(host, run, hardware, lines):
    hardware(BF16)
    run(host, "16-mixed")
    assert lines() == [
        f"precision-plugin runs 16-mixed on a {DEVICE} device that has no float16 hardware, so expect no more than "
        'float32\'s speed. The precision "auto" takes the fastest, which is bf16-mixed here.'
    ]
    hardware()
    run(host, "bf16-true")
    _, second = lines()
    assert "no bfloat16 hardware" in second and "32-true here" in second


@HOSTS
@pytest.mark.parametrize(
    ("dtypes", "precision"), [((BF16,), "bf16-mixed"), ((F16, BF16), "16-true"), ((), "32-true"), ((), "auto")]
)
def test_other_runs_say_nothing(host, run, hardware, lines, dtypes, precision):
    hardware(*dtypes)
    run(host, precision)
    assert lines() == []


@pytest.mark.parametrize("dtypes", [(BF16,), ()])
def test_a_user_of_amp_can_follow_the_advice(hardware, lines, dtypes):
    hardware(*dtypes)
    models, optimizer = amp.initialize(*two_models())
    run_loop(models, optimizer, lambda loss: loops.backward("O1", loss, optimizer))
    (line,) = lines()
    assert '"auto"' in line
    arguments = eval(f"dict({line.partition('give amp.initialize ')[2].removesuffix('.')})")
    amp.initialize(*two_models(), **arguments)
    assert lines() == [line] and ("half_dtype" in arguments) == bool(dtypes)


def test_only_the_first_rank_says_it(hardware, lines, monkeypatch):
    hardware()
    monkeypatch.setenv("RANK", "1")
    amp.initialize(*two_models())
    monkeypatch.setenv("RANK", "0")
    with monkeypatch.context() as patch:  # once there is a process group, it decides
        patch.setattr(torch.distributed, "is_initialized", lambda: True)
        patch.setattr(torch.distributed, "get_rank", lambda *_: 1)
        amp.initialize(*two_models())
    assert lines() == []
    amp.initialize(*two_models())
    assert len(lines()) == 1


@pytest.mark.cuda
@pytest.mark.skipif(not SIMULATED, reason="a real card has one generation")
def test_a_gpu_is_judged_by_its_generation(host, lines, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 5))
    host.fit("16-mixed")
    host.fit("bf16-mixed")
    (line,) = lines()
    assert "no bfloat16 hardware" in line and "16-mixed here" in line


def test_a_device_that_torch_cannot_ask_is_not_called_slow():
    assert not _hardware.is_emulated(torch.device("mps"), BF16)
