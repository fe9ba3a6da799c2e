"""The CUDA back end's own code: streams, graphs, compiling, and giving way."""

import functools
import logging
import math
import threading
from unittest import mock

from support import counting, loops
from support.harness import adamw, assert_identical, mse, normed_mlp, weights

import pytest
import torch
from lightning_fabric import Fabric
from pytorch_lightning.utilities.memory import is_oom_error
from torch.nn import Parameter

from precision_plugin import fabric
from precision_plugin._kernels import choice, disk_cache
from precision_plugin.optim import FusedAdamW, FusedLAMB, FusedSGD

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.usefixtures("device"),
    pytest.mark.parametrize("device", ["cuda"], indirect=True),
]


def stepped_once(make=FusedAdamW, count=40):
    torch.manual_seed(0)
    params = [Parameter(torch.randn(10 + i, device="cuda")) for i in range(count)]
    for p in params:
        p.grad = torch.randn_like(p)
    optimizer = make(params)
    optimizer.step()
    return params, optimizer


@pytest.mark.parametrize("make", [FusedAdamW, FusedLAMB, lambda params, lr: FusedSGD(params, lr, momentum=0.9)])
def test_a_captured_step_replays_and_follows_its_rate(make):
    rate = torch.tensor(0.01, device="cuda")
    (captured, optimizer), (eager, twin) = (stepped_once(lambda params: make(params, lr=rate), 100) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    assert_identical(captured, eager)
    for _ in range(3):
        rate *= 2
        graph.replay()
        twin.step()
    assert_identical(captured, eager)


def guarded(front_end, precision="bf16-mixed", make=adamw, **options):
    """A model that has trained for a while, and has the gradients of one more backward."""
    model = loops.made(normed_mlp)
    if front_end == "fabric":
        launcher = Fabric(accelerator="cuda", devices=1, plugins=fabric.AmpPrecision(precision, **options))
        (model, optimizer), backward = launcher.setup(model, make(model.parameters())), launcher.backward
    else:
        half = torch.bfloat16 if "bf" in precision else torch.float16
        level = "O2" if "true" in precision else "O1"
        model, optimizer = loops.initialize(level, model, make(model.parameters()), half_dtype=half, **options)
        backward = functools.partial(loops.backward, level, optimizers=optimizer)
    for number, x, y in loops.data(4):
        optimizer.zero_grad()
        backward(mse(model(x), y))
        if number < 3:
            optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("front_end", ["amp", "fabric"])
@pytest.mark.parametrize("options", [{}, dict(precision="16-mixed", loss_scale=64.0)], ids=["bfloat16", "fixed scale"])
def test_a_step_that_a_plugin_guards_is_captured_and_skips_in_its_replays(front_end, options):
    (captured, optimizer), (eager, twin) = (guarded(front_end, **options) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with counting.waits() as waits, mock.patch.object(torch.cuda.Event, "record") as record, torch.cuda.graph(graph):
        waits_of_torch = len(waits)
        optimizer.step()
        assert (len(waits), record.call_count) == (waits_of_torch, 0)
    for _ in range(2):
        graph.replay()
        twin.step()
    assert_identical(weights(captured), weights(eager))
    next(captured.parameters()).grad[0] = math.inf
    graph.replay()
    assert_identical(weights(captured), weights(eager))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("options", "fix"),
    [
        (dict(precision="16-mixed"), "fixed loss_scale"),
        (dict(precision="bf16-true"), "Use a mixed precision"),
        (dict(skip_spikes=6), "Drop skip_spikes"),
        (dict(make=torch.optim.RMSprop), "Use Adam"),
    ],
)
def test_a_step_that_needs_the_host_is_refused_a_capture(options, fix):
    model, optimizer = guarded("amp", **options)
    before = weights(model)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match=f"capture this step.*{fix}"):
        optimizer.step()
    optimizer.step()
    assert not torch.equal(weights(model)["2.weight"], before["2.weight"])


@pytest.mark.parametrize("failures", [1, 2])
@pytest.mark.parametrize("loaded_before", [0, 1], ids=["pass one", "the rule"])
def test_running_out_of_memory_while_the_kernels_load_is_no_failed_self_check(monkeypatch, failures, loaded_before):
    from cuda.bindings import driver

    def cuModuleLoadData(image, load=driver.cuModuleLoadData):
        calls.append(image)
        is_full = 0 < len(calls) - loaded_before <= failures
        return (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None) if is_full else load(image)

    calls = []
    choice.choice_for.cache_clear()
    monkeypatch.setattr(driver, "cuModuleLoadData", cuModuleLoadData)
    if failures > 1:  # the first is answered by emptying torch's cache
        with pytest.raises(torch.OutOfMemoryError) as raised:
            stepped_once()
        assert is_oom_error(raised.value)  # so that the batch size finder goes on
    params, _ = stepped_once()
    assert choice.backend_for(params[0].device).name == "native-cuda"


@pytest.mark.parametrize("count", [3, 100], ids=["table as arguments", "table copied"])
def test_queued_steps_keep_their_order_on_the_current_stream(count):
    """On a GPU the host is far ahead here, so a table that it overwrote too soon would show as well."""
    results = []
    for stream, waits in ((torch.cuda.current_stream(), True), (torch.cuda.Stream(), False)):
        params, optimizer = stepped_once(count=count)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
            for step in range(5):
                optimizer.param_groups[0]["lr"] = 0.01 * step
                torch._foreach_neg_([p.grad for p in params])
                optimizer.step()
                if waits:
                    torch.cuda.synchronize()
        torch.cuda.synchronize()
        results.append(params)
    assert_identical(*results)


def test_a_thread_with_no_context_steps_and_is_left_with_none():
    from cuda.bindings import driver

    def step():
        before = int(driver.cuCtxGetCurrent()[1])
        choice.backend_for(params[0].device)._in_context(lambda: None)
        contexts.append((before, int(driver.cuCtxGetCurrent()[1])))
        optimizer.step()

    (params, optimizer), (expected, twin), contexts = stepped_once(), stepped_once(), []
    twin.step()
    thread = threading.Thread(target=step)
    thread.start()
    thread.join()
    assert_identical(params, expected)
    assert contexts == [(0, 0)]


def test_only_the_first_run_compiles_and_it_says_so(monkeypatch, tmp_path, caplog):
    from precision_plugin._kernels import nvrtc

    monkeypatch.setenv(disk_cache.VARIABLE, str(tmp_path / "cache"))
    for said in (1, 0):
        choice.choice_for.cache_clear()
        nvrtc._say_why_this_takes_time.cache_clear()
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            choice.backend_for(torch.device("cuda"))
            stepped_once(FusedSGD)
        assert caplog.text.count("compiling its CUDA kernels for ") == said
        assert len(list((tmp_path / "cache").iterdir())) == 2  # pass one, and this rule
