"""`.grad` is a plain tensor with unscaled values, so readers that torch shows to no subclass are right too."""

import gc
import sys
from collections import Counter

from support import ROOT
from support.harness import Wide, adamw, mse
from support.hooked import Clamp, clamp

import pytest
import torch
from torch import nn

READERS = {
    "asarray": lambda grad: torch.asarray(grad, copy=True),
    "Variable": lambda grad: torch.autograd.Variable(grad).clone(),
    "new_tensor": lambda grad: torch.zeros(1, device=grad.device).new_tensor(grad),
    "DLPack": lambda grad: torch.from_dlpack(torch.utils.dlpack.to_dlpack(grad.cpu())).clone(),
}


@pytest.mark.both
@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-mixed"])
@pytest.mark.parametrize("place", ["in a window", "after the step", "in a hook"])
@pytest.mark.parametrize("reader", READERS)
def test_a_reader_gets_the_values_of_float32(host, reader, place, precision):
    def look(self, *_):
        self.seen += [READERS[reader](self.net[layer].weight.grad).cpu() for layer in (2, 4)]

    def register(self):
        self.net[0].weight.register_hook(lambda _: look(self))

    methods = dict(on_train_start=register) if place == "in a hook" else dict(on_train_batch_end=look)
    trainer = dict(gradient_clip_val=0.05, accumulate_grad_batches=1 if place == "after the step" else 2)
    run, oracle = host.compare(precision, 4, trainer=trainer, **methods)
    assert len(run.module.seen) == len(oracle.module.seen) == 8
    for found, expected in zip(run.module.seen, oracle.module.seen, strict=True):
        assert (found - expected).norm() < 0.03 * expected.norm()


def test_a_callback_of_a_package_whose_name_begins_like_lightnings(host):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.seen.append(module.net[2].weight.grad.clone())

    on_before_optimizer_step.__module__ = "pytorch_lightning_extras.callbacks"
    callback = type("Looks", (host.pl.Callback,), dict(on_before_optimizer_step=on_before_optimizer_step))()
    run, oracle = host.compare("16-mixed", 2, trainer=dict(callbacks=[callback]))
    torch.testing.assert_close(run.module.seen, oracle.module.seen, rtol=0.02, atol=1e-4)


def work_of_one_batch(host, precision, module):
    """How often each function of the package has been called, and how many of its lines have run."""
    calls, source = Counter(), str(ROOT / "src")

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(source) and "/precision_plugin/" not in frame.f_code.co_filename:
            return None
        calls[frame.f_code if event == "call" else event] += 1
        return trace

    module.on_train_batch_start = lambda batch, index: sys.settrace(trace if index == 4 else None)
    gc.collect()  # earlier runs are not to end within this batch, nor to leave tensors that retain their gradients
    try:
        host.fit(precision, module, 6)
    finally:
        sys.settrace(None)
    return calls


def _step_in_hooks(self):
    for p in self.net.parameters():
        optimizer = torch.optim.SGD([p], 1e-3)
        p.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step() or own.zero_grad())


def _retained_and_hooked(x):
    x.retain_grad()
    x.register_hook(clamp)
    return x


MANY = {
    "hooks": dict(on_train_start=lambda self: [p.register_hook(clamp) for p in self.parameters()]),
    "functions": dict(tap=Clamp.apply),
    "retained": dict(tap=_retained_and_hooked),
    "optimizers in hooks": dict(on_train_start=_step_in_hooks),
    "optimizers": dict(manual=True),
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", MANY)
def test_the_work_grows_linearly(host, name):
    methods = dict(MANY[name])
    tap = methods.pop("tap", lambda x: x)

    def loss(self, batch):
        x, self.kept = batch[1].repeat(1, 2), []
        for layer in self.net:
            self.kept.append(tap(layer(x)))
            x = x + 0.01 * self.kept[-1]
        return mse(x, 0)

    def step_each(self, batch, index):
        self.manual_backward(loss(self, batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    if name == "optimizers":
        each = lambda self: [torch.optim.SGD(layer.parameters(), 1e-3) for layer in self.net]  # noqa: E731
        methods.update(training_step=step_each, configure_optimizers=each)

    def lines(count):
        module = host.module(lambda: nn.ModuleList(Wide(16, 16) for _ in range(count)), loss=loss, **methods)
        return work_of_one_batch(host, "16-mixed", module)["line"]

    few, more, many = map(lines, (10, 20, 40))
    assert 0 < many - more <= 2.02 * (more - few)


@pytest.mark.cpu
def test_a_batch_of_one_layer_goes_through_at_most_100_functions(host, no_other_run):
    """The CPU's half products do not count, since they stand in for hardware that only some processors lack."""
    x = torch.ones(4, 16)
    loss = lambda self, batch: mse(self(x), 0)  # noqa: E731
    calls = work_of_one_batch(host, "bf16-mixed", host.module(lambda: nn.Linear(16, 16), adamw, loss=loss))
    codes = [code for code in calls if not isinstance(code, str) and not code.co_name.endswith(("comp>", "genexpr>"))]
    codes = [code for code in codes if not code.co_filename.endswith("cpu_products.py")]
    assert 50 < len(codes) <= 100, [code.co_name for code in codes]
    assert not [code for code in codes if "/_extras/" in code.co_filename or "/_scaling/" in code.co_filename]
