"""What can be known of the CUDA kernels without a GPU, and what only a GPU can show."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from emulator.backend import all_kernels, build
from harness import assert_identical
from launching import WORKERS
from torch.nn import Parameter

from precision_plugin._kernels import choice, disk_cache
from precision_plugin.optim import FusedAdamW, FusedSGD

TESTS = Path(__file__).parent
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="loads NVRTC, or preloads GCC's sanitizer")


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

    uncoded = [kernel for kernel in all_kernels(choice.extension()) if "Coded" not in kernel]
    ptx, _ = nvrtc.build(choice.extension(), uncoded, "compute_80")
    passes = [kernel for kernel in ptx.decode().split(".entry ") if re.match(r"\w+_(Measure|Update)_", kernel)]
    assert len(passes) == 43
    for kernel in passes:
        assert re.search(r"ld(\.global)?\.v4\.[fbu]32", kernel)
        assert re.search(r"st(\.global)?\.v4\.[fbu]32", kernel) or "NovoGrad_0" in kernel  # which only reads
        assert not re.search(r"(ld|st)\.v4\.[fbu]16|st\.v2\.[fbu]32", kernel)


@pytest.fixture(scope="module")
def emulator_folder(tmp_path_factory):
    return build(tmp_path_factory.mktemp("emulator"))


@needs_linux
@pytest.mark.build
@pytest.mark.xdist_group("emulator")
@pytest.mark.parametrize(
    ("major", "tests"),
    [
        (13, ["test_kernels.py", "test_coded_kernels.py", "emulator/launches.py"]),
        (12, ["emulator/launches.py::test_a_fit"]),
    ],
)
def test_the_real_launch_code_passes_on_an_emulated_grid_under_address_sanitizer(emulator_folder, major, tests):
    """Where the processor stops at AVX2, the 16-lane path of AVX-512 is emulated too."""
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        **environment_for(major),
        "PRECISION_PLUGIN_TEST_EMULATOR": str(emulator_folder),
        disk_cache.VARIABLE: str(emulator_folder / "cache"),
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "pytest", "-qsx", "-p", "no:cacheprovider", *(TESTS / name for name in tests)]
    command += ["-k", "not hard_cases"]  # of the encoding, whose kernels the other tests cover
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout[-4000:] + result.stderr[:4000]


def test_the_bindings_come_with_the_package_and_are_imported_only_on_cuda():
    assert any(need.startswith("cuda-bindings") for need in importlib.metadata.requires("precision-plugin"))
    code = """import sys, torch
before = set(sys.modules)
from precision_plugin.optim import FusedAdam
p = torch.ones(3); p.grad = torch.ones(3); FusedAdam([p]).step()
print([name for name in set(sys.modules) - before if name.startswith(("cuda", "precision_plugin._kernels.nvrtc"))])"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def stepped_once(make, count=40):
    torch.manual_seed(0)
    params = [Parameter(torch.randn(1000 + i, device="cuda")) for i in range(count)]
    for p in params:
        p.grad = torch.randn_like(p)
    optimizer = make(params)
    optimizer.step()
    return params, optimizer


@needs_gpu
@pytest.mark.parametrize("make", [FusedAdamW, lambda params, **options: FusedSGD(params, momentum=0.9, **options)])
def test_a_captured_step_replays_and_follows_its_rate(make):
    assert choice.backend_for(torch.device("cuda:0")).name == "native-cuda"
    rate = torch.tensor(0.01, device="cuda")
    (captured, optimizer), (eager, twin) = (stepped_once(lambda params: make(params, lr=rate)) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    for _ in range(3):
        rate *= 2
        graph.replay()
        twin.step()
    assert_identical(captured, eager)


@needs_gpu
@pytest.mark.parametrize("count", [3, 100], ids=["table as arguments", "table copied"])
def test_queued_steps_keep_their_order_on_the_current_stream(count):
    """The host is far ahead here, so a table that it overwrote too soon would show as well."""
    results = []
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        params, optimizer = stepped_once(FusedAdamW, count)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            if results:
                torch.cuda._sleep(200_000_000)
            for step in range(5):
                optimizer.param_groups[0]["lr"] = 0.01 * step
                torch._foreach_neg_([p.grad for p in params])
                optimizer.step()
                if not results:
                    torch.cuda.synchronize()
        torch.cuda.synchronize()
        results.append(params)
    assert_identical(*results)


@needs_gpu
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_launches_do_not_grow_with_the_tensors():
    counts = []
    for count in (100, 2000):
        _, optimizer = stepped_once(FusedAdamW, count)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            optimizer.step()
            torch.cuda.synchronize()
        counts.append(sum("precision_plugin_" in event.name for event in profile.events()))
    assert counts == [2, 2]


@needs_gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_plugins_step_does_not_wait(one_host):
    class Strict(one_host.AmpPrecision):
        def post_backward(self, tensor, module):
            torch.cuda.set_sync_debug_mode("error" if module.global_step > 0 else "default")
            return super().post_backward(tensor, module)

        def optimizer_step(self, *args, **kwargs):
            try:
                return super().optimizer_step(*args, **kwargs)
            finally:
                torch.cuda.set_sync_debug_mode("default")

    run = one_host.fit(Strict(init_scale=8.0), accelerator="cuda", gradient_clip_val=1.0)
    assert (run.plugin.backend, run.plugin.skipped_steps) == ("native-cuda", 0)
