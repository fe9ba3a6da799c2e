"""Tests of the CUDA back end's own code against the stand-in driver. test_cuda.py runs them where that is loaded."""

import contextlib
import ctypes
import logging
import threading

import pytest
import torch
from harness import adamw, assert_identical, normed_mlp
from torch.nn import Parameter

from precision_plugin._kernels import choice, disk_cache, nvrtc
from precision_plugin.optim import FusedAdamW, FusedLAMB, FusedSGD

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.parametrize("device", ["cuda"], indirect=True)]


def stepped_once(make=FusedAdamW, count=40):
    torch.manual_seed(0)
    params = [Parameter(torch.randn(10 + i)) for i in range(count)]
    for p in params:
        p.grad = torch.randn_like(p)
    optimizer = make(params)
    optimizer.step()
    return params, optimizer


@contextlib.contextmanager
def setting(gpu, name):
    gpu.variable(name).value = 1
    try:
        yield
    finally:
        gpu.variable(name).value = 0


@pytest.mark.parametrize(("count", "launches"), [(3, 3), (100, 2), (600, 2)])
def test_launches_do_not_grow_with_the_tensors(gpu, count, launches):
    _, optimizer = stepped_once(count=count)
    before = gpu.variable("launches").value
    optimizer.step()
    assert gpu.variable("launches").value - before == launches  # a short table takes one of its own


@pytest.mark.parametrize("make", [FusedAdamW, FusedLAMB, lambda params, lr: FusedSGD(params, lr, momentum=0.9)])
def test_a_captured_step_replays_and_follows_its_rate(gpu, make):
    rate = torch.tensor(0.01, requires_grad=True)  # on a CPU, this is what has a rate read by the kernels
    (captured, optimizer), (eager, twin) = (stepped_once(lambda params: make(params, lr=rate), 100) for _ in range(2))
    gpu.driver.forget_graph()
    with setting(gpu, "capturing"):
        optimizer.step()
    assert_identical(captured, eager)
    for _ in range(3):
        rate.data *= 2
        gpu.driver.replay()
        twin.step()
    assert_identical(captured, eager)


def test_any_thread_launches_on_the_current_stream_and_leaves_its_context_alone(gpu, monkeypatch):
    (params, optimizer), (expected, twin) = stepped_once(), stepped_once()
    twin.step()
    monkeypatch.setattr(gpu, "current_stream", 0x7F12_3456_7890)
    thread = threading.Thread(target=optimizer.step)
    thread.start()
    thread.join()
    assert_identical(params, expected)
    assert gpu.variable("last_stream", ctypes.c_void_p).value == 0x7F12_3456_7890
    assert gpu.driver.contexts_pushed() == 0


@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-true"])
def test_a_fit(one_host, precision):
    run, _ = one_host.compare(precision, 4, [1], net=normed_mlp, optimizer=adamw, trainer=dict(gradient_clip_val=0.1))
    assert (run.plugin.backend, run.plugin.skipped_steps) == ("native-cuda", 1)


def test_only_the_first_run_compiles_and_it_says_so(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv(disk_cache.VARIABLE, str(tmp_path / "cache"))
    for said in (1, 0):
        choice.choice_for.cache_clear()
        nvrtc._say_why_this_takes_time.cache_clear()
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            stepped_once(FusedSGD)
        assert caplog.text.count("compiling its CUDA kernels for sm_90") == said
        assert len(list((tmp_path / "cache").iterdir())) == 2  # pass one, and this rule


def test_a_gpu_newer_than_nvrtc_gets_ptx(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "architecture", 990)
    choice.choice_for.cache_clear()
    assert choice.backend_for(torch.device("cpu")).name == "native-cuda"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (dict(architecture=61), "this GPU is sm_61"),
        (dict(cuda_version="11.8"), r"NVRTC 1\d\.\d+ is newer than torch's CUDA 11.8"),
        ({}, "cuModuleLoadData failed with CUDA_ERROR_INVALID_IMAGE"),
    ],
)
def test_a_failure_warns_once_with_its_cause_and_falls_back(gpu, monkeypatch, fault, cause):
    for name, value in fault.items():
        monkeypatch.setattr(gpu, name, value)
    if fault:
        choice.choice_for.cache_clear()  # else the shared kernels are loaded, and it is the rule's that fail
    with setting(gpu, "refuses_images"), pytest.warns(UserWarning, match=cause) as caught:
        params, _ = stepped_once()
        stepped_once(FusedSGD)
    assert len(caught) == 1 and choice.backend_for(torch.device("cpu")).name == "torch"
    torch.testing.assert_close(params, stepped_once(torch.optim.AdamW)[0])
    assert gpu.driver.contexts_pushed() == 0
