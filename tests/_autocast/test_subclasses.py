"""Tensor subclasses as batches, activations, losses and weights. The oracle is the same program in float32."""

from support.harness import HALF_PRECISIONS, mlp, mse
from support.hooked import Clamp

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

each_precision = pytest.mark.parametrize("precision", HALF_PRECISIONS)


class Tagged(torch.Tensor):
    """As medical images are. Each result is one too, and so is the loss."""


class Labelled(torch.Tensor):
    """As the points of a PDE solver are. Its casts are its own business."""

    def to(self, *_, **__):
        raise AssertionError("an override was called")

    float = half = bfloat16 = type = to


class Unchecked(torch.Tensor):
    """It takes any call, even one with a subclass that it does not know."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            return result.as_subclass(cls) if type(result) is torch.Tensor else result


def squared_error(output, target):
    return (output - target).square().mean()


@pytest.mark.both
@each_precision
@pytest.mark.parametrize("kind", [Tagged, Labelled, Unchecked])
@pytest.mark.parametrize("how", ["plain", "checkpoint", "reentrant"])
def test_a_batch_of_a_subclass(host, precision, kind, how):
    def loss(self, batch):
        def block(hidden):
            weight = self.net[2].weight
            return (self.net[2](hidden) + weight[torch.arange(16)]).softmax(-1) * weight[:16] * 20

        hidden = self.net[:2](batch[1].as_subclass(kind))
        hidden = block(hidden) if how == "plain" else checkpoint(block, hidden, use_reentrant=how == "reentrant")
        output = self.net[3:](hidden)
        assert type(output) is kind
        return squared_error(output, batch[2])

    host.compare(precision, 3, loss=loss)


@each_precision
def test_the_users_own_backward_of_such_a_loss_with_hooks_and_functions(host, precision):
    def training_step(self, batch, index):
        x = batch[1].as_subclass(Tagged).requires_grad_()
        hidden = checkpoint(lambda x: Clamp.apply(self.net[:3](x)) + self.net[2].weight, x, use_reentrant=False)
        hidden.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        loss = squared_error(self.net[3:](hidden), batch[2])
        (slope,) = torch.autograd.grad(self.net(x).sum(), x, create_graph=True)
        self.optimizers().zero_grad()
        (loss + slope.square().mean()).backward()
        self.optimizers().step()

    host.compare(precision, 3, manual=True, training_step=training_step)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_a_module_in_float32_gets_the_class_and_the_attributes(host, precision):
    class Reader(nn.Module):
        def forward(self, x):
            seen.append((type(x), x.labels, x.dtype))
            return x

    def loss(self, batch):
        (hidden := self.net[:3](batch[1]).as_subclass(Labelled)).labels = "xy"
        return squared_error(self.net[3:5](self.net[5](hidden)), batch[2])

    seen = []
    host.compare(dict(precision=precision, keep_float32=["Reader"]), 1, net=lambda: mlp().append(Reader()), loss=loss)
    assert seen == [(Labelled, "xy", torch.float32)] * 2


@each_precision
@pytest.mark.filterwarnings("ignore")
def test_a_batch_of_a_subclass_keeps_its_class_in_a_whole_graph(host, precision):
    def forward(self, x):
        return self.net[3:](self.net[:3](x) + self.net[2].weight[1])

    def loss(self, batch):
        output = compiled(self, batch[1].as_subclass(Tagged))
        assert type(output) is Tagged
        return mse(output, batch[2])

    torch.compiler.reset()
    compiled = torch.compile(forward, backend="eager", fullgraph=True)  # aot_eager refuses it in float32 too
    host.compare(precision, 2, loss=loss)


class OwnParameter(nn.Parameter):
    pass


@pytest.mark.cpu
@each_precision
@pytest.mark.parametrize("make", [OwnParameter, lambda data: nn.Parameter(data.as_subclass(Tagged))])
def test_a_weight_of_a_subclass_beside_a_half_one(host, precision, make):
    def net():
        model = mlp()
        model[2].bias = make(model[2].bias.data)
        return model

    run, oracle = host.compare(precision, net=net)
    assert type(run.module.net[2].bias) is type(oracle.module.net[2].bias) is not nn.Parameter


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.nested.nested_tensor([x[:5], x[5:]], layout=torch.jagged, requires_grad=True),
        lambda x: x.to_sparse_csr().requires_grad_(),
    ],
    ids=["jagged", "csr"],
)
def test_an_input_of_another_layout_gets_an_unscaled_gradient(host, make):
    def forward(self, x):
        self.seen.append(leaf := make(x))
        return self.net(leaf.values() if leaf.is_nested else leaf.to_dense())

    run, oracle = host.compare("16-mixed", 1, forward=forward)
    found, expected = (one.module.seen[0].grad.values() for one in (run, oracle))
    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.cpu
def test_the_gradient_of_a_wrapper_subclass_is_unscaled(host):
    two_tensors = pytest.importorskip("torch.testing._internal.two_tensor").TwoTensor

    def training_step(self, batch, index):
        self.seen.append(x := two_tensors(batch[1], batch[1].clone()).requires_grad_())
        return self.net(x).square().mean()

    def fit(plugin):
        net = lambda: nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16)).requires_grad_(False)  # noqa: E731
        return host.fit(plugin, host.module(net, training_step=training_step), 2).module.seen[-1].grad.a

    torch.testing.assert_close(fit("16-mixed"), fit(None), rtol=0, atol=1e-5)
