"""Other threads change no bit of a fit."""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from support.devices import DEVICE
from support.harness import adamw, assert_identical, mse, wide_mlp
from support.storage import BOTH

import pytest
import torch

PLUGINS = pytest.mark.parametrize("plugin", ["16-true", "bf16-true", BOTH], ids=str)
READS = {
    "norm": lambda net: [p.norm().item() for p in net.parameters()],
    "state_dict": lambda net: [value.clone() for value in net.state_dict().values()],
    "deepcopy": lambda net: copy.deepcopy(net[2].weight),
    "forward": lambda net: net(torch.ones(8, device=net[0].weight.device)),
}


@pytest.fixture(autouse=True)
def _threads_take_turns_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(before)


@PLUGINS
@pytest.mark.parametrize("read", READS)
def test_a_thread_that_reads_the_weights(host, plugin, read):
    stop, reader = threading.Event(), []

    def watch(net):
        count = 0
        while not stop.wait(2e-4):
            READS[read](net)
            count += 1
        return count

    with ThreadPoolExecutor(1) as pool:
        start = lambda self: reader.append(pool.submit(watch, self.net))  # noqa: E731
        hooks = dict(on_train_start=start)
        if DEVICE != "cpu":  # Lightning then moves the module to the host, which no reader bears in float32 either
            hooks["on_train_end"] = lambda _: stop.set() or reader[0].result()
        try:
            run = host.fit(plugin, host.module(wide_mlp, adamw, **hooks), 40)
        finally:
            stop.set()
    assert reader[0].result() > 1
    assert_identical(run.weights, host.fit(plugin, host.module(wide_mlp, adamw), 40).weights)


@PLUGINS
@pytest.mark.parametrize("optimizer", [adamw, torch.optim.RMSprop])
def test_two_trainers_in_two_threads(host, plugin, optimizer):
    def loss(self, batch):
        return mse(self(batch[1]), batch[2]) + self.net[2].weight.square().mean()

    setting_up, both_ready = threading.Lock(), threading.Barrier(2)

    def fit(make=adamw if plugin is BOTH else optimizer, **hooks):
        return host.fit(plugin, host.module(wide_mlp, make, loss=loss, **hooks), 30).weights

    def in_turn():
        """Lightning patches DataLoader while it sets up, so only the training itself may overlap."""
        assert setting_up.acquire(timeout=60)
        return fit(on_train_start=lambda _: setting_up.release() or both_ready.wait(60))

    with ThreadPoolExecutor(2) as pool:
        fits = [pool.submit(in_turn) for _ in range(2)]
    assert_identical([one.result() for one in fits], [fit()] * 2)
