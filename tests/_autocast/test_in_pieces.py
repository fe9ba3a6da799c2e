"""Large losses and scatter-sums are right without a float32 copy of their largest tensor. The oracle is float32."""

import contextlib
import copy

from support.devices import DEVICE
from support.harness import HALF_PRECISIONS, Wide, batches, mse, sgd
from support.recomputing import allocated

import pytest
import torch
import torch.nn.functional as F
from lightning_fabric import Fabric
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from precision_plugin import amp
from precision_plugin._autocast import pieces
from precision_plugin.fabric import AmpPrecision as FabricPlugin

pytestmark = pytest.mark.both
ROWS, CLASSES, NODES, EDGES = 600, 1000, 10, 40_000


@pytest.fixture(autouse=True)
def _small_pieces_on_a_gpu_too(monkeypatch):
    monkeypatch.setattr(pieces, "bucket_size", lambda _: pieces.PIECE)


@pytest.fixture
def autocast():
    return Fabric(accelerator=DEVICE, devices=1, plugins=FabricPlugin("bf16-mixed")).autocast


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(DEVICE)


class Largest(TorchDispatchMode):
    """Finds the most values in any float32 tensor that is made."""

    values = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        made = [one for one in tree_leaves(result) if torch.is_tensor(one)]
        self.values = max([self.values, *(one.numel() for one in made if one.dtype is torch.float32)])
        return result


def beside_float32(autocast, program, half, **closeness):
    """Compare the result and the gradient, and return the size of the largest float32 tensor."""
    exact, half = half.float().requires_grad_(), half.clone().requires_grad_()
    (expected := program(exact)).backward(seed := random(*expected.shape).bfloat16().float())
    with Largest() as largest:
        with autocast():
            found = program(half * 1).float()
        found.backward(seed)
    torch.testing.assert_close(found, expected, equal_nan=True, **(closeness or dict(rtol=1e-5, atol=1e-6)))
    torch.testing.assert_close(half.grad.float(), exact.grad, rtol=0.01, atol=1e-4 * exact.grad.abs().max().item())
    return largest.values


def labels(ignored=-100):
    found = torch.arange(ROWS, device=DEVICE) * 7 % CLASSES
    return found.masked_fill(found % 5 == 0, ignored)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(("weighted", "ignored"), [(False, -100), (True, -100), (True, 7), (False, CLASSES)])
def test_cross_entropy_with_each_option(autocast, reduction, smoothing, weighted, ignored):
    weight = random(CLASSES).abs() if weighted else None
    loss = nn.CrossEntropyLoss(weight, ignore_index=ignored, reduction=reduction, label_smoothing=smoothing)
    largest = beside_float32(autocast, lambda x: loss(x, labels(ignored)), (3 * random(ROWS, CLASSES)).bfloat16())
    assert largest < ROWS * CLASSES / 2


def test_the_gradient_of_a_confident_model_keeps_its_digits(autocast):
    """The label's probability is so near 1 that 16 bits would round it to 1. Every seventh class has no weight."""
    logits = random(ROWS, CLASSES).scatter(1, labels(0)[:, None], 15.0).bfloat16()
    weight = (torch.arange(CLASSES, device=DEVICE) % 7).float()
    beside_float32(autocast, lambda x: F.cross_entropy(x, labels(), weight), logits)


def masked_after_the_loss(logits):
    loss = F.cross_entropy(logits := logits * 1, labels())
    logits[:, 0] = -torch.inf
    return loss


def changed_without_a_gradient(logits):
    logits = logits.float() * 1 if logits.dtype is torch.float32 else logits.float()
    with torch.no_grad():
        logits[:, ::2] += 0.001
    return F.cross_entropy(logits, labels(), reduction="none")


# Each has the dtype in which the logits are to be saved.
LOGITS = {
    "cast": (lambda x: F.cross_entropy(x.float(), labels()), torch.bfloat16),
    "shifted": (lambda x: F.cross_entropy(x.float()[None, :-1].contiguous()[0], labels()[1:]), torch.bfloat16),
    "transposed": (
        lambda x: F.cross_entropy(x.float().view(3, 200, -1).mT, labels().view(3, -1), reduction="none"),
        torch.bfloat16,
    ),
    "selected": (lambda x: F.cross_entropy(x.float()[labels() != 7], labels()[labels() != 7]), torch.bfloat16),
    "masked afterwards": (masked_after_the_loss, torch.bfloat16),
    "weighted in place": (lambda x: F.cross_entropy(x, labels(), reduction="none").mul_(2), torch.bfloat16),
    "with excluded classes": (
        lambda x: F.cross_entropy(x.index_fill(1, labels(0)[:1], -torch.inf), labels(), reduction="none"),
        torch.bfloat16,
    ),
    "all ignored": (lambda x: F.cross_entropy(x, torch.full_like(labels(), -100)), torch.bfloat16),
    "with a temperature": (lambda x: F.cross_entropy(x.float() / 0.07, labels(), reduction="none"), torch.float32),
    "changed without a gradient": (changed_without_a_gradient, torch.float32),
}


@pytest.mark.parametrize("name", LOGITS)
def test_logits_are_saved_in_16_bits_if_that_loses_nothing(autocast, name):
    def program(logits):
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
            return LOGITS[name][0](logits)

    saved = []
    beside_float32(autocast, program, random(ROWS, CLASSES).bfloat16(), rtol=1e-5, atol=1e-5)
    assert [one.dtype for one in saved if one.numel() > 500_000] == [LOGITS[name][1]]


@pytest.mark.cpu  # on a GPU it fails an assertion in the kernel, as without the plugin, which ends the CUDA context
def test_a_label_that_is_no_class_raises(autocast):
    with autocast(), pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        F.cross_entropy(random(ROWS, CLASSES).bfloat16(), labels(CLASSES))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["plain", "penalty", "checkpoint", "compiled"])
@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_a_language_models_loss_in_the_step(host, precision, how):
    def loss(self, x):
        return F.cross_entropy(self.net(x), labels())

    def training_step(self, batch, index):
        x = (batch[1].repeat(40, 1)[:ROWS] + random(ROWS, 8)).requires_grad_()
        if how == "checkpoint":
            return checkpoint(loss, self, x, use_reentrant=False)
        value = torch.compile(loss, backend="aot_eager", fullgraph=True, disable=how != "compiled")(self, x)
        return value + (
            1e3 * torch.autograd.grad(value, x, create_graph=True)[0].square().sum() if how == "penalty" else 0
        )

    torch.compiler.reset()
    options = dict(precision=precision, init_scale=2.0 ** (16 if how == "compiled" else 30))
    run, _ = host.compare(options, 2, net=lambda: Wide(8, CLASSES), training_step=training_step)
    assert run.plugin.skipped_steps == 0  # in float16, a search has found the scale


def targets():
    return torch.arange(EDGES, device=DEVICE) % NODES


def spread():
    return targets()[:, None].expand(-1, 16)


# Each sums 4,000 terms into one place, in its forward or its backward.
SUMS = {
    "index_add_": lambda x: x.new_ones(NODES, 16).index_add_(0, targets(), x),
    "index_add": lambda x: x.new_ones(NODES, 16).index_add(0, targets(), x),
    "with 32-bit indices": lambda x: x.new_ones(NODES, 16).index_add_(0, targets().int(), x),
    "in the middle": lambda x: x.new_ones(2, NODES, 8).index_add_(1, targets(), x.view(2, EDGES, 8)),
    "into float32": lambda x: x.new_ones(NODES, 16, dtype=torch.float32).index_add_(0, targets(), x),
    "scatter_add_": lambda x: x.new_ones(NODES, 16).scatter_add_(0, spread(), x),
    "scatter_add": lambda x: x.new_ones(16, NODES).scatter_add(-1, spread().T, x.T),
}
READS = {
    "index_select": lambda x: x.index_select(0, targets()),
    "of columns": lambda x: x.view(2, NODES, 8).index_select(-2, targets()),
    "gather": lambda x: x.gather(0, spread()),
    "index": lambda x: x[targets().view(4, -1) - 3],
}


@pytest.mark.parametrize("name", SUMS)
def test_a_scatter_sum_is_rounded_once(autocast, name):
    largest = beside_float32(autocast, SUMS[name], (1 + random(EDGES, 16)).bfloat16(), rtol=2**-8, atol=0)
    assert largest < EDGES * 16 / 2


@pytest.mark.parametrize("name", READS)
def test_so_is_the_backward_of_indexing(autocast, name):
    found, expected = (random(NODES, 16).to(dtype).requires_grad_() for dtype in (torch.bfloat16, torch.float32))
    for x, context in ((expected, contextlib.nullcontext), (found, autocast)):
        with Largest() as largest:
            with context():
                rows = READS[name](x)
            rows.backward(torch.ones_like(rows))
    assert torch.equal(rows, READS[name](found)) and largest.values < EDGES * 16 / 2
    torch.testing.assert_close(found.grad.float(), expected.grad, rtol=2**-8, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(NODES, 64), (NODES, 4, 16), (3 * NODES, 80)], ids=str)
@pytest.mark.parametrize("index", [torch.int32, torch.int64])
def test_so_is_that_of_many_wide_rows(autocast, dtype, shape, index):
    x, terms = random(*shape).to(dtype).requires_grad_(), (1 + random(EDGES, *shape[1:])).to(dtype)
    with autocast():
        rows = x.index_select(-len(shape), targets().to(index))
    rows.backward(terms)
    expected = torch.zeros_like(x, dtype=torch.float64).index_add_(0, targets(), terms.double())
    torch.testing.assert_close(x.grad.double(), expected, rtol=0.51 * torch.finfo(dtype).eps, atol=0)


def batched_by_autograd(output, x, seeds):
    return torch.autograd.grad(output, x, seeds, is_grads_batched=True)[0]


def batched_by_vmap(output, x, seeds):
    return torch.vmap(lambda seed: torch.autograd.grad(output, x, seed)[0])(seeds)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    ("name", "gradients"),
    [
        ("loss", batched_by_autograd),
        ("loss", batched_by_vmap),
        ("rows", batched_by_autograd),
        # On a CPU this is still wrong: the rule trusts a kernel that rounds once, and vmap calls another.
        pytest.param("rows", batched_by_vmap, marks=pytest.mark.cuda),
    ],
)
def test_several_gradients_in_one_backward(autocast, name, gradients):
    shape, program = {
        "loss": ((ROWS, CLASSES), lambda x: F.cross_entropy(x, labels(), reduction="none")),
        "rows": ((NODES, 64), READS["index_select"]),
    }[name]
    half = random(*shape).bfloat16().requires_grad_()
    expected = program(exact := half.detach().float().requires_grad_())
    with autocast():
        found = program(half)
    seeds = (1 + random(2, *found.shape).abs()).to(found.dtype)
    found, expected = gradients(found, half, seeds), gradients(expected, exact, seeds.float())
    torch.testing.assert_close(found.float(), expected, rtol=0.01, atol=1e-6)


@pytest.mark.parametrize("name", ["index_add", "in the middle"])
def test_a_second_derivative_through_messages(autocast, name):
    def program(x):
        total = SUMS[name](READS["of columns"](x).view(EDGES, 16) / 4096).float().square().sum()
        return torch.autograd.grad(total, x, create_graph=True)[0].float().square().sum()

    found, expected = (random(NODES, 16).abs().to(dtype).requires_grad_() for dtype in (torch.bfloat16, torch.float32))
    with autocast():
        penalty = program(found)
    penalty.backward(), program(expected).backward()
    torch.testing.assert_close(found.grad.float(), expected.grad, rtol=0.03, atol=0)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
@pytest.mark.parametrize("head", ["thin", "norm", "power"])
def test_a_float32_operator_saves_its_half_input(host, precision, head):
    def net():
        return nn.ModuleDict(dict(body=Wide(8, 64), thin=nn.Linear(64, 2), norm=nn.LayerNorm(64)))

    def loss(self, batch):
        hidden = self.net.body(batch[1].repeat(128, 1).view(2, -1, 8))
        with allocated() as held:
            value = (hidden**2 if head == "power" else self.net[head](hidden))[..., 0].sum() / 2048
        self.seen.append(held.bytes / hidden.numel())
        return value

    run, _ = host.compare(precision, 2, net=net, loss=loss)
    assert run.module.seen[-1] < 1 or (DEVICE == "cuda" and head != "thin")  # CUDA's autocast saves the copy too


@pytest.mark.cpu
def test_a_gelu_by_hand_holds_no_more_than_under_the_cpus_autocast(host):
    def loss(self, batch):
        x = self.net(batch[1].repeat(128, 1))
        with allocated() as held:
            value = (0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * torch.pow(x, 3.0))))).mean()
        self.seen.append(held.bytes)
        return value

    run, _ = host.compare("bf16-mixed", 2, net=lambda: Wide(8, 64), loss=loss)
    peer = host.fit(host.pl.plugins.MixedPrecision("bf16-mixed", "cpu"), host.module(lambda: Wide(8, 64), loss=loss), 2)
    assert run.module.seen[-1] <= 1.01 * peer.module.seen[-1]


def field(bias=True, frozen=None):
    net = nn.Sequential(Wide(8, 64), nn.Tanh(), nn.Linear(64, 3, bias=bias))
    if frozen is not None:
        net[frozen].requires_grad_(False)
    return net


def points(batch):
    return batch[1].to(DEVICE).repeat(600, 1).view(3, -1, 8) * torch.linspace(0, 2, 3200, device=DEVICE)[:, None]


def with_slopes(net, x):
    (slopes,) = torch.autograd.grad((output := net(x.requires_grad_())).sum(), x, create_graph=True)
    return output + slopes.square().sum(-1, keepdim=True)


def with_batched_slopes(net, x):
    output = net(x.requires_grad_())
    seeds = torch.stack([torch.ones_like(output), output.detach()])
    return output * torch.autograd.grad(output, x, seeds, retain_graph=True, is_grads_batched=True)[0].std()


USES_OF_A_HEAD = {
    "plain": (field, nn.Module.__call__),
    "no bias": (lambda: field(bias=False), nn.Module.__call__),
    "frozen head": (lambda: field(frozen=2), nn.Module.__call__),
    "frozen body": (lambda: field(frozen=0), nn.Module.__call__),
    "written": (field, lambda net, x: net(x).mul_(2)),
    "checkpoint": (field, lambda net, x: checkpoint(net, x, use_reentrant=False)),
    "penalty": (field, with_slopes),
    "batched": (field, with_batched_slopes),
}


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
@pytest.mark.parametrize("name", USES_OF_A_HEAD)
def test_a_thin_head_on_many_rows(host, precision, name):
    net, use = USES_OF_A_HEAD[name]
    host.compare(precision, 2, net=net, loss=lambda self, batch: (use(self.net, points(batch)) - 1).square().mean())


def test_that_head_with_the_half_weights_of_amp():
    oracle, x = field().to(DEVICE), points(batches(1)[0])
    model = copy.deepcopy(oracle)
    model, optimizer = amp.initialize(model, sgd(model.parameters()), opt_level="O2", half_dtype=torch.bfloat16)
    with Largest() as largest, amp.scale_loss(mse(model(x), 1), optimizer) as scaled:
        scaled.backward()
    mse(oracle(x), 1).backward()
    assert largest.values <= 9600 * 64 / 2
    for found, expected in zip(model.parameters(), oracle.parameters(), strict=True):
        assert (found.grad - expected.grad).norm() < 0.02 * expected.grad.norm()


def test_that_head_has_float32s_digits_without_a_copy_of_its_input():
    launcher = Fabric(accelerator=DEVICE, devices=1, plugins=FabricPlugin("bf16-mixed"))
    head, half = nn.Linear(64, 3), random(20_000, 64).bfloat16().requires_grad_()
    model, seed = launcher.setup(nn.Sequential(head)), random(20_000, 3)
    with Largest() as largest:
        launcher.backward(((found := model(half)) * seed).sum())
    assert largest.values < half.numel() / 4
    weight, bias, rows = head.weight.double(), head.bias.double(), half.double()
    torch.testing.assert_close(found, (rows @ weight.T + bias).float())
    torch.testing.assert_close(head.weight.grad, (seed.double().T @ rows).float(), rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(half.grad, (seed.double() @ weight).bfloat16())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [0.0, 1e-12, 1e12])
def test_that_head_takes_weights_and_gradients_outside_float16s_range(dtype, size):
    launcher = Fabric(accelerator=DEVICE, devices=1, plugins=FabricPlugin("bf16-mixed"))
    head, half = nn.Linear(64, 3, bias=False), random(20_000, 64).to(dtype)
    head.weight.data[0] *= size
    model, seed = launcher.setup(nn.Sequential(head)), random(20_000, 3)
    seed[:, 1] *= size
    launcher.backward(((found := model(half)) * seed).sum())
    outputs, of_weight = head.weight.double() @ half.double().T, seed.double().T @ half.double()
    for one, expected in ((found.T, outputs), (head.weight.grad, of_weight)):
        assert ((one - expected).norm(dim=1) <= 1e-5 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("copies", [128, 600])
def test_a_write_into_that_input_raises_as_in_float32(host, copies):
    def loss(self, batch):
        value = self.net[1](hidden := self.net[0](batch[1].repeat(copies, 1))).sum()
        hidden += 1
        return value

    for plugin in (None, "bf16-mixed"):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            host.fit(plugin, host.module(lambda: nn.Sequential(Wide(8, 64), nn.Linear(64, 2)), loss=loss), 1)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("name", ["layer", "group", "upsampling"])
def test_a_sum_over_many_rows_in_a_backward_keeps_its_small_terms(host, precision, name):
    def net():
        last = dict(layer=nn.LayerNorm(16), group=nn.GroupNorm(2, 16), upsampling=nn.Upsample(scale_factor=2000))
        return nn.Sequential(
            Wide(8, 16), nn.Unflatten(1, (16, 1)) if name == "upsampling" else nn.Identity(), last[name]
        )

    rows = 1 if name == "upsampling" else 1000
    host.compare(precision, 1, net=net, loss=lambda self, batch: (self.net(batch[1].repeat(rows, 1)) - 1).pow(4).mean())
