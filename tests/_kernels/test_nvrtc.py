"""What NVRTC makes of the CUDA kernels."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

from support import TESTS, devices, simulated_cuda
from support.harness import all_kernels
from support.launching import WORKERS

import pytest

from precision_plugin._kernels import choice

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="loads NVRTC")


def environment_for(major):
    """torch's CUDA 12 builds come with cuda-bindings 12, which scripts/setup keeps in a folder of its own."""
    bindings = Path(sys.prefix, "cuda-12") if major == 12 else ""
    assert major != 12 or bindings.exists(), "run scripts/setup"
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, filter(None, [bindings, TESTS])))}


@needs_linux
@pytest.mark.build
@pytest.mark.parametrize(("major", "oldest", "whole"), [(12, 70, "70 100"), (13, 75, "80 90 120")])
def test_every_kernel_compiles_without_spills(major, oldest, whole):
    command = [sys.executable, WORKERS / "compile_kernels.py", str(major), *whole.split()]
    result = subprocess.run(command, env=environment_for(major), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert {f"sm_{a}" for a in (oldest, 80, 86, 89, 90, 100, 120)} <= set(result.stdout.split())


@needs_linux
def test_each_pass_uses_16_byte_accesses():
    """With a CUDA build of torch, this takes the NVRTC that came with it."""
    from precision_plugin._kernels import nvrtc

    uncoded = [kernel for kernel in all_kernels() if "Coded" not in kernel]
    ptx, _ = nvrtc.build(choice.extension(), uncoded, "compute_80")
    kernels = ptx.decode().split(".entry ")
    passes = [one for one in kernels if re.match(r"\w+_(Measure|Update|Convert|Survey|Decode)_", one)]
    assert len(passes) == 53
    for kernel in passes:
        assert re.search(r"ld(\.global)?\.v4\.[fbu]32", kernel)
        assert re.search(r"st(\.global)?\.v4\.[fbu]32", kernel) or "NovoGrad_0" in kernel  # which only reads
        assert not re.search(r"(ld|st)\.v4\.[fbu]16|st\.v2\.[fbu]32", kernel)


@needs_linux
@pytest.mark.build
@pytest.mark.skipif(not simulated_cuda.can_start(), reason="needs the simulated device")
def test_the_bindings_and_the_ptx_of_cuda_12_train_on_the_simulated_device():
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", TESTS / "project/test_main_job.py"]
    environment = environment_for(12) | {devices.VARIABLE: "cuda"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]


@pytest.mark.cpu
def test_the_bindings_come_with_the_package_and_are_imported_only_on_cuda():
    assert any(need.startswith("cuda-bindings") for need in importlib.metadata.requires("precision-plugin"))
    code = """import sys, torch
before = set(sys.modules)
from precision_plugin.optim import FusedAdam
p = torch.ones(3); p.grad = torch.ones(3); FusedAdam([p]).step()
print([name for name in set(sys.modules) - before if name.startswith(("cuda", "precision_plugin._kernels.nvrtc"))])"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
