"""The CUDA back end's own code: streams, graphs, compiling, and giving way."""

import logging
import threading

from support.harness import assert_identical

import pytest
import torch
from torch.nn import Parameter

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
