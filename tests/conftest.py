import atexit
import logging
import os
import warnings

import pytest
import torch
from emulator.backend import EMULATED, emulator
from harness import Host
from hypothesis import HealthCheck, settings

from precision_plugin._kernels import choice

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
EMULATOR = os.environ.get("PRECISION_PLUGIN_TEST_EMULATOR")
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def _host(namespace):
    host = Host(namespace)
    logging.getLogger(namespace).setLevel(logging.WARNING)
    return host


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def host(request):
    return _host(request.param)


@pytest.fixture
def one_host():
    """For slow tests of code that the two namespaces share."""
    return _host("pytorch_lightning")


@pytest.fixture
def new_back_end():
    """The back end is chosen, and its failure told, once per process; let this test start afresh."""
    choice.choice_for.cache_clear()
    choice._warn_once.cache_clear()
    yield
    choice.choice_for.cache_clear()


@pytest.fixture
def gpu():
    return emulator(EMULATOR)


BACK_ENDS = ["avx512", "avx2", "portable", "torch", "torch unfused", "cuda", "torch on cuda"]


@pytest.fixture(params=EMULATED if EMULATOR else BACK_ENDS)
def device(request, monkeypatch, new_back_end):
    """Selects each back end in turn, and gives its device."""
    name = request.param.split()[0]
    device = torch.device("cuda:0" if "cuda" in request.param and not EMULATOR else "cpu")
    if device.type == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    monkeypatch.setenv(choice.VARIABLE, "" if name == "cuda" or EMULATOR else name)
    if EMULATOR:
        monkeypatch.setitem(choice.NATIVE, "cpu", lambda *_: emulator(EMULATOR).backend(name))
    elif name.startswith("avx") and name not in choice.extension().cpu_drivers():
        pytest.skip(f"this processor lacks {name}")
    if "unfused" in request.param:
        del choice.choice_for(device)._candidates[0]
    backend = choice.backend_for(device)
    assert EMULATOR or backend.name.removeprefix("native-") == name
    yield device
    assert "failure" in request.node.name or choice.backend_for(device).name == backend.name


def pytest_unconfigure():
    """Each plain loop with planted overflows would warn of them when the process ends."""
    atexit.register(warnings.filterwarnings, "ignore", r"precision-plugin skipped \d+ of")  # the last runs first
