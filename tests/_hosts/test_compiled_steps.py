"""The user compiles the optimizer's step, or a loop's whole body. The oracle is the eager loop in float32."""

from support import loops
from support.devices import DEVICE
from support.harness import adamw, assert_same_update, mse, tolerance, weights

import pytest
import torch
from lightning_fabric import Fabric

from precision_plugin import amp
from precision_plugin.fabric import AmpPrecision as FabricPlugin
from precision_plugin.optim import FusedLAMB

pytestmark = pytest.mark.filterwarnings("ignore")
OPTIMIZERS = {
    "on the kernels": adamw,
    "own code": lambda params: torch.optim.RMSprop(params, lr=1e-5, eps=1e-2, foreach=True),
    "ours": lambda params: FusedLAMB(params, eps=1e-2),
}


def compiled(function, precision):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager") if precision else function


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_compiled_step_in_manual_optimization(host, precision, name):
    def fit(precision):
        def on_train_start(self):
            self.step = compiled(self.optimizers(use_pl_optimizer=False).step, precision)

        def training_step(self, batch, index):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            self.step()

        hooks = dict(on_train_start=on_train_start, training_step=training_step)
        return host.fit(precision, host.module(optimizer=OPTIMIZERS[name], manual=True, **hooks), 3)

    fit(precision).assert_like(fit(None))


def under_fabric(precision, model, optimizer):
    launcher = Fabric(accelerator=DEVICE, devices=1, plugins=precision and FabricPlugin(precision))
    model, optimizer = launcher.setup(model, optimizer)

    def backward(loss):
        launcher.backward(loss)
        launcher.clip_gradients(model, optimizer, max_norm=0.1)

    return model, optimizer, backward


def under_accelerate(precision, model, optimizer):
    accelerate = pytest.importorskip("accelerate")
    from precision_plugin.huggingface import attach

    accelerator = accelerate.Accelerator(cpu=DEVICE == "cpu")
    attach(accelerator, precision or "32-true")
    model, optimizer = accelerator.prepare(model, optimizer)

    def backward(loss):
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 0.1)

    return model, optimizer, backward


def under_amp(precision, model, optimizer):
    level = {None: "O0", "16-mixed": "O1", "16-true": "O2"}[precision]

    def backward(loss):
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()

    return *loops.initialize(level, model, optimizer), backward


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("set_up", [under_fabric, under_accelerate, under_amp])
def test_a_loop_whose_whole_body_is_compiled(set_up, precision):
    def train(precision):
        model, optimizer, backward = set_up(precision, net := loops.made(), adamw(net.parameters()))

        def body(x, y):
            backward(mse(model(x), y))
            optimizer.step()
            optimizer.zero_grad()

        body = compiled(body, precision)
        for _, x, y in loops.data(3):
            body(x, y)
        return weights(net)

    assert_same_update(train(precision), train(None), weights(loops.made()), 2 * tolerance(precision))
