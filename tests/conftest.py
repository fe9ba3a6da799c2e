import atexit
import gc
import logging
import os
import warnings

from support import devices, simulated_cuda
from support.harness import Host
from support.sanitized import extension as sanitized

import pytest
import torch
from hypothesis import HealthCheck, settings

from precision_plugin._core import runs
from precision_plugin._kernels import choice

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
# The default workspaces would count among a small model's bytes. Both are 128 KiB: torch warns if cuBLASLt's is larger.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":16:8")
os.environ.setdefault("CUBLASLT_WORKSPACE_SIZE", "128")
if devices.DEVICE == "cuda" and not devices.has_cuda():
    raise pytest.UsageError("There is no GPU here, and the simulated device needs a CPU build of torch on Linux.")

SANITIZED = os.environ.get(sanitized.VARIABLE)
KERNELS = {"cpu": ["avx512", "avx2", "portable"], "cuda": ["cuda"]}
BACK_ENDS = ["sanitized"] if SANITIZED else [*KERNELS[devices.DEVICE], "torch", "torch unfused"]


def pytest_report_header():
    return f"device: {torch.cuda.get_device_name() if devices.DEVICE == 'cuda' else 'cpu'}"


def pytest_collection_modifyitems(config, items):
    """pyproject.toml describes the marks that tie a test to a device."""
    foreign = {"cuda", "gpu", "simulated"} if devices.DEVICE == "cpu" else {"cpu", "build"}
    foreign |= {"gpu" if devices.SIMULATED else "simulated"}
    fits = {item: foreign.isdisjoint(mark.name for mark in item.iter_markers()) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not fits[item]])
    items[:] = [item for item in items if fits[item]]


def pytest_collection_finish():
    """Accelerate and the tuner collect garbage often. Without this, each time would visit all that was imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=devices.SIMULATED)
def races():
    """How often work on one stream did not wait for another's. A test that wants some sets the count back."""
    count = simulated_cuda.variable("races")
    count.value = 0
    yield count
    assert count.value == 0, "the streams raced; the captured stderr says where"


def _host(namespace):
    host = Host(namespace)
    logging.getLogger(namespace).setLevel(logging.WARNING)
    return host


@pytest.fixture
def host():
    return _host("pytorch_lightning")


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def each_host(request):
    """For the few tests of code that differs between Lightning's two namespaces."""
    return _host(request.param)


@pytest.fixture
def no_other_run():
    """Plain loops of other tests may live on, and with them patches that would not be checked again."""
    for run in runs._latest_first():
        runs.remove(run)
    gc.collect()


@pytest.fixture
def new_back_end():
    """The back end is chosen, and its failure told, once per process; let this test start afresh."""
    choice.choice_for.cache_clear()
    choice._warn_once.cache_clear()
    yield
    choice.choice_for.cache_clear()


@pytest.fixture(params=BACK_ENDS)
def device(request, monkeypatch, new_back_end):
    """Selects each of the device's back ends in turn, and gives the device."""
    name, device = request.param.split()[0], torch.empty(0, device=devices.DEVICE).device
    monkeypatch.setenv(choice.VARIABLE, "" if name in ("cuda", "sanitized") else name)
    if SANITIZED:
        monkeypatch.setitem(choice.NATIVE, "cpu", lambda *_: sanitized.back_end(SANITIZED))
    elif name.startswith("avx") and name not in choice.extension().cpu_drivers():
        pytest.skip(f"this processor lacks {name}")
    if "unfused" in request.param:
        del choice.choice_for(device)._candidates[0]
    backend = choice.backend_for(device)
    assert backend is sanitized.back_end(SANITIZED) if SANITIZED else backend.name.removeprefix("native-") == name
    yield device
    assert choice.backend_for(device).name == backend.name


def pytest_unconfigure():
    """Each plain loop with planted overflows would warn of them when the process ends."""
    atexit.register(warnings.filterwarnings, "ignore", r"precision-plugin skipped \d+ of")  # the last runs first
