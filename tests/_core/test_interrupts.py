"""After Ctrl-C, the module and its optimizer are those before the step, or those after it."""

import contextlib
import copy
import itertools
import signal
import sys
import time

from support.harness import adamw, assert_identical, mlp, sgd, weights
from support.manual_steps import simple

import pytest
import torch
from torch import nn

from precision_plugin.optim import Combined, FusedAdamW, FusedLion


def adamw_and_lion(params):
    params = list(params)
    return Combined(adamw(params[:2]), FusedLion(params[2:], 1e-2))


@contextlib.contextmanager
def ctrl_c_at(target):
    """At the first arrival at each line of the package in turn. The list is filled if that many were reached."""
    places, reached = {}, []

    def on_line(frame, event, _):
        place = places.setdefault((frame.f_code, frame.f_lineno), len(places)) if event == "line" else None
        if place == target and not reached:
            reached.append(frame.f_code.co_filename)
            signal.raise_signal(signal.SIGINT)
        return on_line

    sys.settrace(lambda frame, *_: on_line if "/precision_plugin/" in frame.f_code.co_filename else None)
    try:
        yield reached
    except KeyboardInterrupt:
        return
    finally:
        sys.settrace(None)
    assert not reached, "the signal was lost"


def interrupt_each_line(net, optimizer, backward, step, make):
    """Return the files in which a step was interrupted."""
    files, handler = set(), signal.getsignal(signal.SIGINT)
    for target in itertools.count():
        optimizer.zero_grad()
        backward()
        before, saved = weights(net), copy.deepcopy(optimizer.state_dict())
        grads = [p.grad.float().clone() for p in net.parameters()]
        with ctrl_c_at(target) as reached:
            step()
        if not reached:
            return files
        files.update(reached)
        twins = [nn.Parameter(value.to(grads[0].device, copy=True)) for value in before.values()]
        (twin := make(twins)).load_state_dict(saved)
        if not all(map(torch.equal, weights(net).values(), before.values())):
            for p, grad in zip(twins, grads, strict=True):
                p.grad = grad
            twin.step()
        found = [list(weights(net).values()), optimizer.state_dict()["state"]]
        torch.testing.assert_close(found, [twins, twin.state_dict()["state"]], check_device=False)
        assert [id(p) for group in optimizer.param_groups for p in group["params"]] == list(map(id, net.parameters()))
        assert signal.getsignal(signal.SIGINT) == handler


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A process that was started in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("plugin", "make", "how"),
    [
        ("16-mixed", adamw, "with a hook"),
        ("bf16-true", sgd, "wrapped"),
        ("16-true", torch.optim.RMSprop, "wrapped"),
        ("bf16-true", adamw_and_lion, "wrapped"),
    ],
)
def test_at_any_line_of_a_step(host, plugin, make, how):
    def training_step(self, batch, index):
        optimizer = self.optimizers()
        if how == "with a hook":
            optimizer.optimizer.register_step_post_hook(lambda *_: None)
        simple()(self, batch, index)
        backward = lambda: self.manual_backward(self.loss(batch))  # noqa: E731
        self.seen += interrupt_each_line(self, optimizer.optimizer, backward, optimizer.step, make)

    module = host.module(mlp, make, manual=True, training_step=training_step)
    files = " ".join(host.fit(dict(precision=plugin, max_consecutive_skips=None), module, 1).module.seen)
    assert all(folder in files for folder in ("/_core/step/", "/_core/gradients", "/optim/", "/_kernels/"))


@pytest.mark.parametrize("make", [FusedAdamW, adamw_and_lion])
def test_without_the_plugin(device, make):
    optimizer = make((net := mlp().to(device)).parameters())
    backward = lambda: net(torch.ones(8, device=device)).square().sum().backward()  # noqa: E731
    backward()
    optimizer.step()
    assert "/_kernels/" in " ".join(interrupt_each_line(net, optimizer, backward, optimizer.step, make))


def test_a_forward_within_a_step_ends_at_once(host):
    def loss(self, batch):
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.01)
        self.seen.append("went on")

    module = host.module(loss=loss)
    before = weights(module)
    with pytest.raises(SystemExit):
        host.fit("16-true", module)
    assert module.seen == []
    assert_identical(weights(module), before)


def test_a_second_ctrl_c_ends_a_step_that_hangs(host):
    class Hanging(torch.optim.SGD):
        def step(self, closure):
            closure()
            for count in (1, 2):
                signal.raise_signal(signal.SIGINT)
                module.seen.append(count)

    module = host.module(optimizer=Hanging)
    with pytest.raises(SystemExit):
        host.fit("16-mixed", module)
    assert module.seen == [1]
