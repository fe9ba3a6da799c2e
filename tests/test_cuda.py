"""What can be known of the CUDA kernels without a GPU, and what only a GPU can show."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from emulator.backend import CSRC, build
from harness import assert_identical
from torch.nn import Parameter

from precision_plugin._kernels import backends
from precision_plugin.optim import FusedAdamW, FusedSGD

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc") and not os.environ.get("CI"), reason="no nvcc")


def nvcc(*arguments):
    command = ["nvcc", "-std=c++17", "-O3", *arguments, CSRC / "cuda.cu"]
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout


@needs_nvcc
@pytest.mark.build
@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 100, 120])
def test_kernels_compile_without_spills(architecture):
    log = nvcc(f"-arch=sm_{architecture}", "-cubin", "-Xptxas=-v", "-Werror=all-warnings", "-o", "kernels.cubin")
    uses = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log)
    assert len(uses) >= 16 and set(uses) == {("0", "0", "0")}, log


@needs_nvcc
@pytest.mark.build
def test_each_pass_uses_16_byte_accesses():
    nvcc("-arch=sm_80", "-ptx", "-o", "kernels.ptx")
    kernels = Path("kernels.ptx").read_text().split(".entry ")[1:]
    passes = [kernel for kernel in kernels if "Chunk" in kernel.split("(")[0]]
    assert len(passes) == 10
    for kernel in passes:
        assert re.search(r"ld(\.global)?\.v4\.[fbu]32", kernel) and re.search(r"st(\.global)?\.v4\.[fbu]32", kernel)
        assert not re.search(r"(ld|st)\.v(4\.[fbu]16|2\.[fbu]32)", kernel)  # the table's own fields are read as .global


@pytest.mark.build
@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer")
def test_kernels_pass_on_an_emulated_grid_under_address_sanitizer(tmp_path):
    """Where the processor stops at AVX2, the 16-lane path of AVX-512 is emulated too."""
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        **os.environ,
        "PRECISION_PLUGIN_TEST_EMULATOR": str(build(tmp_path)),
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qsx",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("test_kernels.py"),
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout[-4000:] + result.stderr[-4000:]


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
    assert backends.backend_name(torch.device("cuda:0")) == "native-cuda"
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
@pytest.mark.parametrize("count", [3, 40], ids=["table as arguments", "table copied"])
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
    for count in (30, 2000):
        _, optimizer = stepped_once(FusedAdamW, count)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            optimizer.step()
            torch.cuda.synchronize()
        counts.append(sum("launched" in event.name for event in profile.events()))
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
