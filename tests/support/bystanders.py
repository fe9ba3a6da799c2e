"""Plain programs that are no part of any run, and runs for them to stand beside. Each gives a list of tensors."""

import functools
from concurrent.futures import ThreadPoolExecutor

from support.harness import Host, batches, mlp, mse, sgd
from support.huggingface import forget_accelerate

import torch
from accelerate import Accelerator
from lightning_fabric import Fabric
from torch import nn
from torch.utils.checkpoint import checkpoint

from precision_plugin import amp, fabric
from precision_plugin.huggingface import attach

X = torch.randn(64, 64, generator=torch.Generator().manual_seed(2))
host = Host()


class Scale(torch.autograd.Function):
    factor = 1.0

    @classmethod
    def forward(cls, ctx, x):
        ctx.save_for_backward(x)
        return x * 1

    @classmethod
    def backward(cls, ctx, grad):
        return (grad * cls.factor * ctx.saved_tensors[0].cos()).clamp(-0.01, 0.01)


class Reverse(Scale):
    factor = -1.0


class Clamp(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad.clamp(-0.002, 0.002) / 3)


def delicate(x):
    """Our rules would give each of these operations another dtype than autocast does."""
    turns = (torch.arange(len(x))[:, None] * 131.0 + 1001) @ torch.linspace(0, 1, x.shape[1])[None]
    return torch.cat([x.sigmoid(), x.tanh().exp().cumsum(1) / 99, x.softmax(1)]).view(3, *x.shape).mean(0) * turns.cos()


def _with_hook(x):
    (x := x * 2).register_hook(lambda grad: grad.clamp(-0.002, 0.002))
    return x


compiled = torch.compile(lambda x: Clamp.apply(delicate(x)), backend="aot_eager", fullgraph=True, dynamic=False)
compiled_slope = torch.compile(torch.func.grad(lambda x: x.sin().sum()), backend="aot_eager", fullgraph=True)


def _gradients(middle, dtype):
    weight = (X / 8).requires_grad_()
    with torch.autocast("cpu", dtype):
        output = middle(nn.functional.linear(X, weight)) @ weight
    output.float().square().mean().backward()
    return [output.detach(), weight.grad]


def _retained():
    (hidden := (leaf := X.half().requires_grad_()) * 2).retain_grad()
    hidden.sum().backward()
    return [hidden.grad, leaf.grad]


def _under_lightnings_plugin():
    module = host.module(forward=lambda self, x: self.net[4](delicate(self.net[:3](x))))
    return list(host.fit(None, module, 2, precision="bf16-mixed").weights.values())


def _stepped_on_nan():
    (weight := nn.Parameter(X.clone())).grad = X / 0
    torch.optim.SGD([weight], 0.1).step()
    return [weight.detach()]


PROGRAMS = {
    **{
        f"{name} in {dtype}": functools.partial(_gradients, middle, dtype)
        for dtype in (torch.float16, torch.bfloat16)
        for name, middle in {
            "autocast": delicate,
            "checkpointed": lambda x: checkpoint(delicate, x, use_reentrant=False),
            "reentrant": lambda x: checkpoint(delicate, x, use_reentrant=True),
            "compiled": compiled,
            "function": Reverse.apply,
            "hook": _with_hook,
        }.items()
    },
    "torch.func": lambda: [torch.func.grad(lambda x: 1e-7 * (x @ x).float().sum())(X.half()), compiled_slope(X)],
    "retain_grad": _retained,
    "an optimizer": _stepped_on_nan,
    "Lightning's plugin": _under_lightnings_plugin,
}


def all_programs():
    return {name: program() for name, program in PROGRAMS.items()}


def in_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


class Net(nn.Module):
    """Its compiled part is also one of the bystanders'."""

    def __init__(self, in_forward):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.in_forward = mlp(64), in_forward

    def forward(self, x):
        self.in_forward()
        return self.layers[4](compiled(self.layers[:3](x).repeat(4, 1))[:16])


def _under_a_trainer(precision, net, between_batches, **options):
    module = host.module(lambda: net, on_train_batch_end=lambda *_: between_batches())
    host.fit(dict(precision=precision, **options), module, 2)


def _loop(model, optimizer, backward, between_batches):
    for _, x, y in batches(2):
        optimizer.zero_grad()
        backward(mse(model(x), y))
        optimizer.step()
        between_batches()


def _under_fabric(precision, net, between_batches):
    launcher = Fabric(accelerator="cpu", devices=1, plugins=fabric.AmpPrecision(precision))
    _loop(*launcher.setup(net, sgd(net.parameters())), launcher.backward, between_batches)


def _under_amp(precision, net, between_batches):
    def backward(loss):
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()

    dtype, level = torch.bfloat16 if "bf" in precision else torch.float16, "O2" if "true" in precision else "O1"
    model, optimizer = amp.initialize(net, sgd(net.parameters()), opt_level=level, half_dtype=dtype, init_scale=1024)
    _loop(model, optimizer, backward, between_batches)


def _under_an_accelerator(precision, net, between_batches):
    forget_accelerate()
    attach(accelerator := Accelerator(cpu=True), precision, init_scale=1024)
    _loop(*accelerator.prepare(net, sgd(net.parameters())), accelerator.backward, between_batches)
    accelerator.end_training()


HOSTS = dict(trainer=_under_a_trainer, fabric=_under_fabric, amp=_under_amp, accelerator=_under_an_accelerator)


def train(host_name, precision, in_forward=lambda: None, between_batches=lambda: None):
    HOSTS[host_name](precision, net := Net(in_forward), between_batches)
    return [p.detach().float().clone() for p in net.parameters()]
