"""Inside a model, gates and means are 16-bit tensors for a foreign kernel, and have float32's digits for all else."""

import copy
import pickle

from support.devices import DEVICE, SIMULATED
from support.harness import HALF_PRECISIONS, Wide, batches, in_model, mse

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from lightning_fabric import Fabric
from torch import nn
from torch.autograd import forward_ad
from torch.distributions import Bernoulli
from torch.utils.checkpoint import checkpoint

from precision_plugin.fabric import AmpPrecision as FabricPlugin

pytestmark = [pytest.mark.both, pytest.mark.filterwarnings("ignore")]
inductor = pytest.param("inductor", marks=[pytest.mark.slow, pytest.mark.skipif(SIMULATED, reason="needs Triton")])
some = pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    torch.compiler.reset()


@torch.library.custom_op("tests::half_only", mutates_args=())
def half_only(value: torch.Tensor) -> torch.Tensor:
    """A fused kernel, which checks its input only when it runs."""
    if value.dtype is torch.float32:
        raise RuntimeError("this kernel supports only fp16 and bf16")
    return 2 * value


half_only.register_fake(torch.empty_like)
half_only.register_autograd(lambda _, grad: 2 * grad)


class Attention(nn.Module):
    def __init__(self, prepare, kernel):
        super().__init__()
        self.qk, self.gate, self.prepare, self.kernel = nn.Linear(16, 32), nn.Linear(16, 4), prepare, kernel

    def forward(self, x):
        return self.kernel(self.prepare(*self.qk(x).chunk(2, -1), self.gate(x))) + 0.1 * self.gate(x).repeat(1, 4)


def attending(prepare, kernel, wrap=lambda block: block):
    return lambda: nn.Sequential(nn.Linear(8, 16), nn.Tanh(), wrap(Attention(prepare, kernel)), nn.Linear(16, 4))


# Each gets two half activations, and the float32 output of a thin layer.
COMBINED = {
    "a gate": lambda q, k, _: q + 2 * torch.sigmoid(q) * k,
    "a mixture": lambda q, k, _: (1 - (gate := k.sigmoid())) * q + gate * k,
    "lerp": lambda q, k, _: torch.lerp(q, k, F.sigmoid(q)),
    "a gate for each head": lambda q, k, thin: (thin.view(16, 4, 1).sigmoid() * k.view(16, 4, 4)).flatten(1),
    "centred keys": lambda q, k, _: k - k.mean(0, keepdim=True) + q,
    "a norm by hand": lambda q, k, _: (q + k) / (q.var(1)[:, None] + 1e-5).sqrt(),
    "a pooled token": lambda q, k, _: torch.cat([q.mean(0)[None], k[1:]]),
}
ALONE = {
    "a feature map": lambda q, k, _: (q + k).sigmoid(),
    "pooled queries": lambda q, k, _: (q + k).view(4, 4, 16).mean(1).repeat_interleave(4, 0).T.contiguous(),
    "a decay": lambda q, k, _: F.dropout(F.logsigmoid(q + k) / 4, 0.0).clamp(min=-1),
    "pooling": lambda q, k, _: F.adaptive_avg_pool2d((q + k).view(16, 4, 4), 1).view(1, 16).expand(16, -1),
}


def compare(host, precision, prepare, wrap=lambda block: block):
    oracle = host.fit(None, host.module(attending(prepare, lambda value: 2 * value)), 3)
    run = host.fit(precision, host.module(attending(prepare, half_only, wrap)), 3)
    run.assert_like(oracle)
    run.trainer.predict(
        host.module(attending(prepare, half_only, wrap), predict_step=lambda self, batch: self(batch[1])),
        torch.utils.data.DataLoader(batches(1), batch_size=None),
    )


@some
@pytest.mark.parametrize("name", COMBINED | ALONE)
def test_a_kernel_that_takes_only_16_bits_gets_them(host, precision, name):
    compare(host, precision, (COMBINED | ALONE)[name])


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "aot_eager") for name in COMBINED),
        ("a mixture", "eager"),
        pytest.param("a gate for each head", "inductor", marks=inductor.marks),
    ],
)
def test_also_in_a_whole_graph(host, name, backend):
    def compiled(block):
        block.compile(backend=backend, fullgraph=True)
        return block

    compare(host, "bf16-mixed", COMBINED[name], compiled)


@pytest.mark.parametrize("backend", ["aot_eager", inductor])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_a_gate_passes_from_eager_into_compiled_code(host, precision, backend):
    def fit(plugin, kernel, wrap):
        @wrap
        def use(gate, hidden, layer):
            hidden = kernel(gate) + kernel(gate.T * hidden) + layer(gate)
            return hidden, -(1 - gate).log().mean()

        def loss(self, batch):
            gate = (8 + (hidden := self.net[0](batch[1]))).sigmoid()
            hidden, penalty = use(Squared.apply(gate) if batch[0] == 2 else gate, hidden, self.net[1])
            return mse(hidden, 1) / 100 + penalty

        return host.fit(plugin, host.module(lambda: nn.Sequential(Wide(8, 16), Wide(16, 16)), loss=loss), 3)

    run = fit(precision, half_only, torch.compile(backend=backend, fullgraph=True))
    run.assert_like(fit(None, lambda value: 2 * value, lambda function: function), 0.05)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["a mixture", "a gate for each head", "pooled queries"])
def test_also_in_a_checkpoint(host, reentrant, name):
    def repeated(block):
        block.forward = lambda x: checkpoint(Attention.forward, block, x, use_reentrant=reentrant)
        return block

    compare(host, "16-mixed", (COMBINED | ALONE)[name], repeated)


def in_float32_region(p):
    with torch.autocast(DEVICE, enabled=False):
        return F.binary_cross_entropy(p.float(), torch.zeros_like(p.float()))


def sum_up(p):
    total = torch.zeros_like(p)
    for _ in range(20):
        total += p / 20
    return total


def written_in_place(p):
    p = p.clone()
    p[:, :8] *= -1
    p[:, :8].add_(1)
    p[:, 8:] = 1 - p[:, 8:]
    return -p.log().mean()


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, p):
        ctx.save_for_backward(p)
        return p * p

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


# Each gets probabilities that 16 bits would round to 1.
LOSSES = {
    "BCELoss": lambda p: nn.BCELoss()(p.view(-1), torch.zeros(256, dtype=p.dtype, device=p.device)),
    "by hand": lambda p: -(1 - p.T[1:].clamp(max=1 - 1e-6)).log().mean(),
    "in a float32 region": in_float32_region,
    "a distribution": lambda p: -Bernoulli(probs=p).log_prob(torch.zeros(16, device=p.device)).mean(),
    "sorted": lambda p: -(1 - p.sort().values).log().mean(),
    "a slow average": lambda p: -(1 - sum_up(p)).log().mean(),
    "written in place": written_in_place,
    "joined": lambda p: -(1 - torch.cat([part * 1 for part in p.chunk(2)])).log().mean(),
    "through a Function": lambda p: -(1 - Squared.apply(p)).log().mean(),
    "into a checkpoint": lambda p: checkpoint(lambda p: -(1 - p).log().mean(), p, use_reentrant=False),
    "into a reentrant one": lambda p: checkpoint(lambda p: -(1 - p).log().mean(), p, use_reentrant=True),
    "out of a reentrant one": lambda p: -(1 - checkpoint(lambda p: p * 1, p, use_reentrant=True)).log().mean(),
    "into a compiled function": torch.compile(lambda p: -(1 - p).log().mean(), backend="aot_eager"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_confident_probability_keeps_its_digits(host, name):
    loss = lambda self, batch: LOSSES[name]((8 + self.net(batch[1])).sigmoid())  # noqa: E731
    host.compare("bf16-mixed", 3, net=lambda: Wide(8, 16), loss=loss)


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_a_last_sigmoid_before_a_loss_in_the_step(host, precision, how):
    def net():
        nn.init.constant_((last := Wide(8, 16)).bias, 8.0)
        return torch.compile(nn.Sequential(last, nn.Sigmoid()), backend="aot_eager", disable=how == "eager")

    def training_step(self, batch, index):
        p = self.net(batch[1])
        assert type(p) is torch.Tensor and p.dtype is torch.float32
        return nn.BCELoss()(p, torch.zeros_like(p))

    assert host.compare(precision, 3, net=net, training_step=training_step)[0].plugin.skipped_steps == 0


def test_a_gate_in_the_step_is_float32(host):
    def training_step(self, batch, index):
        self.seen.append(self.net(batch[1]).sigmoid().dtype)

    assert host.fit("bf16-mixed", host.module(training_step=training_step), 1).module.seen == [torch.float32]


VIEWS = {
    "whole": lambda p: p,
    "reshaped": lambda p: p.view(16, 4, 4),
    "a slice of a transpose": lambda p: p.T[1:],
    "a chunk": lambda p: p.chunk(2, -1)[1],
    "expanded": lambda p: p[None].expand(3, -1, -1),
    "of a Function's result": lambda p: Squared.apply(p)[1:],
    "written": lambda p: p.clone()[1:].mul_(2),
    "of what was written": lambda p: p.clone().mul_(2)[1:],
}


@some
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("kernel", [half_only, lambda p: Squared.apply(p)], ids=["operator", "Function"])
def test_hooks_and_backwards_of_the_users_own_see_all_of_the_gradient(host, precision, view, kernel):
    def fit(plugin, kernel):
        def loss(self, batch):
            (gate := VIEWS[view](self.net(batch[1]).sigmoid())).retain_grad()
            gate.register_hook(lambda grad: self.seen.append(grad.clone()))
            total = mse(kernel(gate), 3) + gate.log().mean()
            self.seen += torch.autograd.grad(total, gate, retain_graph=True)
            self.gate = gate
            return total

        after = lambda self: self.seen.append(self.gate.grad)  # noqa: E731
        return host.fit(plugin, host.module(lambda: Wide(8, 16), loss=loss, on_after_backward=after), 1).module.seen

    found, expected = fit(precision, kernel), fit(None, (lambda p: 2 * p) if kernel is half_only else kernel)
    assert len(found) == len(expected) == 4
    for one, exact in zip(found, expected, strict=True):
        assert (one - exact).norm() < 0.02 * exact.norm()


@some
@pytest.mark.parametrize("view", VIEWS)
def test_a_hook_changes_the_gradient_that_only_a_function_gives(host, precision, view):
    def loss(self, batch):
        total = mse(Squared.apply(gate := VIEWS[view](self.net(batch[1]).sigmoid())), 3)
        gate.register_hook(lambda grad: -grad.clamp(min=-0.01))
        return total

    host.compare(precision, 2, net=lambda: Wide(8, 16), loss=loss)


def with_tangent(net, x):
    with forward_ad.dual_level():
        return sum(forward_ad.unpack_dual(net(forward_ad.make_dual(x, x)).sigmoid()[1:]))


def viewed_in_a_transform(net, x):
    gate = net(x).sigmoid()
    return torch.vmap(lambda factor: gate[1:] * factor)(x[0])


@pytest.mark.parametrize("program", [with_tangent, viewed_in_a_transform])
def test_a_view_of_a_gate_in_forward_mode_and_in_a_transform(host, program):
    host.compare("bf16-mixed", 2, net=lambda: Wide(8, 16), loss=lambda self, batch: mse(program(self.net, batch[1]), 1))


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, p):
        ctx.mark_dirty(p)
        return p.mul_(3)

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


@some
@pytest.mark.parametrize("write", [Tripled.apply, lambda p: p.mul_(3)])
@pytest.mark.parametrize("target", ["view", "base"])
def test_a_write_reaches_the_gradients_of_a_view_and_its_base(host, precision, write, target):
    def loss(self, batch):
        view = (base := self.net(batch[1]).sigmoid().clone())[1:]
        write(view if target == "view" else base)
        return mse(Squared.apply(view), 3) / 10 + mse(Squared.apply(base), 1) / 10 + view.mean() - base.square().mean()

    host.compare(precision, 2, net=lambda: Wide(8, 16), loss=loss)


@torch.library.custom_op("tests::halve_", mutates_args=["value"])
def halve_(value: torch.Tensor) -> None:
    value.mul_(0.5)


def halve_by_address(value):
    """As Triton does, this takes the address, and writes without telling autograd."""
    value.data_ptr()
    with torch._C.DisableTorchFunctionSubclass():
        value.data.mul_(0.5)


def halve_in_torchscript(value):
    torch.jit.CompilationUnit("def f(value: Tensor):\n    value.mul_(0.5)\n").f(value)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("halve", [halve_, halve_by_address, halve_in_torchscript])
def test_what_a_kernel_writes_into_the_16_bits_arrives(mode, halve):
    launcher = Fabric(accelerator=DEVICE, devices=1, plugins=FabricPlugin("bf16-mixed"))
    with mode(), launcher.autocast():
        gate = torch.zeros(4, dtype=torch.bfloat16, device=DEVICE).sigmoid()
        halve(gate[2:])
        gate[0] += 1
        assert gate.tolist() == [1.5, 0.5, 0.25, 0.25] and half_only(gate).tolist() == [3, 1, 0.5, 0.5]


class Extension(torch.autograd.Function):
    """Its kernels fill tensors that it has made, without a sign to torch, as those of a C++ extension do."""

    @staticmethod
    def forward(ctx, p):
        ctx.save_for_backward(p)
        first, second = p.clone(), torch.zeros_like(p)
        with torch._C.DisableTorchFunctionSubclass():
            first.data.mul_(2), second.data.copy_(p)
        return first, first + second

    @staticmethod
    def backward(ctx, first, both):
        first.data_ptr()  # in float16, this shows that the backward calls a kernel
        grad = ctx.saved_tensors[0].clone()
        with torch._C.DisableTorchFunctionSubclass():
            grad.data.copy_(2 * first + 3 * both)
        return grad * 1


@some
def test_an_extension_fills_its_buffers(host, precision):
    loss = lambda self, batch: mse(torch.mul(*Extension.apply(self.net(batch[1]).sigmoid())), 1)  # noqa: E731
    host.compare(precision, 3, net=lambda: Wide(8, 16), loss=loss)


def test_one_that_the_model_keeps_is_read_and_saved_as_float32(host):
    def look(self, batch, index):
        self.seen += [(hidden := self.net(batch[1])).sigmoid().detach(), hidden.detach().float().sigmoid()]

    kept, exact = host.fit("bf16-mixed", host.module(lambda: Wide(8, 16), training_step=in_model(look)), 1).module.seen
    assert b"precision_plugin" not in pickle.dumps(kept)
    ways = [torch.from_numpy(kept.cpu().numpy()), pickle.loads(pickle.dumps(kept)), copy.deepcopy(kept)]
    for found in ways:
        torch.testing.assert_close(found, exact, rtol=0, atol=0, check_device=False)
    assert type(nn.Parameter(kept)) is nn.Parameter


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("how", ["nested", "offloaded"])
def test_a_gate_is_an_input_of_a_checkpoint_whose_inputs_are_packed(host, precision, how):
    def block(gate, hidden):
        return checkpoint(torch.mul, gate, hidden, use_reentrant=False)

    def loss(self, batch):
        hidden = self.net(batch[1])
        if how == "nested":
            return mse(checkpoint(lambda h: block(h.sigmoid(), h).sin(), hidden, use_reentrant=False), 1)
        with torch.autograd.graph.save_on_cpu():
            return mse(block(hidden.sigmoid(), hidden), 1)

    host.compare(precision, 2, net=lambda: Wide(8, 16), loss=loss)


STEPS = [
    lambda p: 1 - p,
    lambda p: p.T,
    lambda p: p.flip(0) * p,
    lambda p: p.clone().mul_(3),
    lambda p: torch.cat(p.chunk(2)[::-1]),
    lambda p: p.view(-1)[None].reshape(4, 4) if p.is_contiguous() else p.contiguous(),
    lambda p: p.mean(0).expand(4, 4) + p.detach(),
    lambda p: p.to(p.dtype).to(p.device),
    lambda p: torch.where(p > 0.5, p, -p),
    lambda p: (q := p.clone(), q[1].sub_(p[0]), q)[2],
    lambda p: Squared.apply(p),
]


@pytest.mark.cpu
def test_drawn_programs_give_float32s_values_and_show_their_rounding():
    launcher = Fabric(accelerator=DEVICE, devices=1, plugins=FabricPlugin("bf16-mixed"))

    @given(st.lists(st.sampled_from(STEPS), max_size=6))
    def check(steps):
        half = torch.linspace(-4, 4, 16).view(4, 4).bfloat16().requires_grad_()
        exact = half.detach().float().requires_grad_()
        with launcher.autocast():
            found, expected = half.sigmoid(), exact.sigmoid()
            for step in steps:
                found, expected = step(found), step(expected)
            assert torch.equal(found.float(), expected) and torch.equal(half_only(found), 2 * expected.bfloat16())
            (half_only(found).sum() + found.exp().sum()).backward()
        (2 * expected.sum() + expected.exp().sum()).backward()
        torch.testing.assert_close(half.grad.float(), exact.grad, rtol=0, atol=0.02 * exact.grad.abs().max() + 1e-3)

    check()
