"""Programs that copy, pickle or trace a module, a Trainer or a Fabric, before, during and after a run."""

import copy

from support.copies import COPIERS, leftovers
from support.devices import DEVICE
from support.harness import Toy, assert_identical, batches, mlp, mse, sgd, weights

import pytest
import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric
from torch.func import functional_call, stack_module_state

from precision_plugin.fabric import AmpPrecision as FabricPlugin

SETTINGS = dict(precision="16-true", keep_float32=["net.3"], init_scale=512.0)
X = batches(1)[0][1].to(DEVICE)


class Module(Toy, pl.LightningModule):
    pass


def loader(count=3):
    return torch.utils.data.DataLoader(batches(count), batch_size=None)


class Copies(pl.Callback):
    made = []  # noqa: RUF012  # a copy of the callback must not hold the earlier copies

    def __init__(self, how):
        self.how = how

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if self.how and index == 1:
            Copies.made[:] = COPIERS[self.how]((trainer, module)), weights(module), copy.copy(module)


@pytest.mark.parametrize("how", ["pickle", "cloudpickle", "deepcopy"])
def test_a_trainer_and_its_module_are_copied_at_any_time(host, how):
    wanted = host.fit(SETTINGS, Module(), 3).weights
    trainer, module = COPIERS[how]((host.trainer(SETTINGS, callbacks=[Copies(how)]), Module()))
    trainer.fit(module, loader())
    assert_identical(weights(module), wanted)
    (other_trainer, other), then, shallow = Copies.made
    assert_identical(weights(other), then)
    assert leftovers(other) == leftovers(shallow) == []
    assert other_trainer.precision_plugin.get_scale() == 512
    pairs = [(trainer, module), COPIERS[how]((trainer, module))]
    for trainer, module in pairs[::-1]:
        trainer.fit_loop.max_epochs, trainer.callbacks[0].how = 2, None
        trainer.fit(module, loader())
    assert_identical(weights(pairs[1][1]), weights(pairs[0][1]))
    other_trainer.fit_loop.max_epochs, other_trainer.callbacks[0].how = 2, None
    other_trainer.fit(other, loader())
    assert leftovers(other) == [] and not torch.equal(other.net[2].weight.cpu(), then["net.2.weight"])


def take_steps(fabric, model, optimizer, data):
    for _, x, y in data:
        fabric.backward(mse(model(x.to(DEVICE)), y.to(DEVICE)))
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step(), optimizer.zero_grad()
    return weights(model)


def set_up(fabric):
    return fabric, *fabric.setup(model := Module(), sgd(model.parameters()))


def new_fabric():
    return Fabric(accelerator=DEVICE, devices=1, plugins=FabricPlugin(**SETTINGS))


@pytest.mark.parametrize("how", ["cloudpickle", "deepcopy"])
def test_a_fabric_is_copied_before_and_after_it_has_trained(how):
    whole, fabric = take_steps(*set_up(new_fabric()), batches(3)), new_fabric()
    assert_identical(take_steps(*set_up(COPIERS[how](fabric)), batches(3)), whole)
    assert_identical(take_steps(*set_up(fabric), batches(3)), whole)
    assert_identical(take_steps(*set_up(COPIERS[how](fabric)), batches(3)), whole)


@pytest.mark.parametrize("how", ["cloudpickle", "deepcopy"])
def test_the_copy_of_a_module_that_fabric_has_set_up_runs(how):
    take_steps(*(loop := set_up(new_fabric())), batches(2))
    twin = COPIERS[how](loop[1])
    assert_identical(weights(twin), weights(loop[1]))
    torch.testing.assert_close(twin(X), loop[1](X), rtol=0, atol=0.01)


def adapted(net, x, y):
    params = dict(net.named_parameters())
    grads = torch.autograd.grad(mse(functional_call(net, params, x), y), list(params.values()), create_graph=True)
    return functional_call(net, {name: p - 0.1 * g for (name, p), g in zip(params.items(), grads, strict=True)}, x)


def ensemble(net, x, y):
    params, buffers = stack_module_state([net, copy.deepcopy(net)])
    base = copy.deepcopy(net).to("meta")
    both = [torch.vmap(lambda *state, one=one: functional_call(one, state, x))(params, buffers) for one in (base, net)]
    return net(x) + torch.cat(both).mean(0).detach()


def traced(net, x, y):
    return torch.fx.symbolic_trace(net)(x)


def shallow(net, x, y):
    return copy.copy(net)(x)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-true"])
@pytest.mark.parametrize("program", [adapted, ensemble, traced, shallow])
def test_a_step_that_runs_a_stand_in_for_the_model(host, program, precision):
    def loss(self, batch):
        return mse(program(self.net, *batch[1:]), batch[2])

    ours, _ = host.compare(dict(precision=precision, keep_float32=["net.3"]), 3, loss=loss)
    assert leftovers(ours.module) == []


class Own(torch.nn.Linear):
    """The tracer goes into a class of the user's, and so through our hooks and wrappers on it."""


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-true"])
def test_a_graph_that_is_traced_during_the_run_holds_nothing_of_ours(host, precision):
    def net():
        return mlp().insert(1, Own(16, 16)).insert(1, Own(16, 16)).append(Own(4, 4))

    def on_train_end(self):
        self.seen.append(torch.fx.symbolic_trace(self.net))

    module = host.module(net, on_train_end=on_train_end)
    host.fit(dict(precision=precision, keep_float32=["net.1"]), module, 2)
    graph, x = module.seen[0], X.cpu()
    assert leftovers(graph) == []
    assert_identical(graph(x), module(x))


def test_a_copy_of_a_modules_attributes_is_an_error_with_the_fix(host):
    with pytest.raises(TypeError, match=r"copy\.deepcopy\(module\)"):
        host.fit("bf16-mixed", host.module(on_train_end=lambda self: copy.deepcopy(vars(self.net))), 1)
