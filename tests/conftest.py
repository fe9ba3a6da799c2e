import logging
import os

import pytest
import torch
from emulator.backend import EMULATED, emulated_backend
from harness import Host
from hypothesis import HealthCheck, settings

from precision_plugin._kernels import backends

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
    """The back end is chosen once per process; let this test choose again."""
    backends.backend_for.cache_clear()
    yield
    backends.backend_for.cache_clear()


@pytest.fixture(params=EMULATED if EMULATOR else ["avx512", "avx2", "portable", "torch", "cuda"])
def device(request, monkeypatch):
    """Selects each back end in turn, and gives its device."""
    name = request.param
    if EMULATOR:
        backend = emulated_backend(EMULATOR, name)
        monkeypatch.setattr(backends, "backend_for", lambda _: backend)
        return torch.device("cpu")
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if name.startswith("avx") and name not in backends.extension().drivers():
        pytest.skip(f"this processor lacks {name}")
    request.getfixturevalue("new_back_end")
    monkeypatch.setenv(backends.VARIABLE, "" if name == "cuda" else name)
    device = torch.device("cuda:0" if name == "cuda" else "cpu")
    assert backends.backend_name(device).removeprefix("native-") == name
    return device
