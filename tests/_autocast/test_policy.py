"""16 bits are used where they pay: programs that lose their digits under torch's autocast are right under ours."""

import math

from support import loops
from support.devices import DEVICE
from support.harness import HALF_PRECISIONS, assert_same_update, batches, in_model, mse, stored_dtypes, weights

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torchmetrics.functional.image import structural_similarity_index_measure as similarity

pytestmark = pytest.mark.both
each_precision = pytest.mark.parametrize("precision", HALF_PRECISIONS)


def net():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16))


def noise(*shape, device):
    return (torch.arange(math.prod(shape), device=device).double().square() * 0.618).frac().float().view(shape)


# Each gets a half activation of 16 by 16, and returns a loss.


def many_edges_leave_one_node(h):
    return (h[torch.zeros(6000, dtype=torch.int64, device=h.device)] - 1).square().mean()


def messages_are_summed_in_place(h):
    index = torch.arange(6000, device=h.device)
    return (h.new_zeros(2, 16).index_add_(0, index % 2, h[index % 16] + 1) / 3000).square().mean()


def dice(h):
    scores = h.repeat(32, 32).sigmoid()
    target = (noise(512, 512, device=h.device) > 0.4).to(scores.dtype)
    return 1 - 2 * (scores * target).sum() / (scores.sum() + target.sum())


def squares_of_large_values(h):
    return (300 + 300 * h).pow(2).sum() / 2e7


def preference(h):
    """The difference of two long sums, as in DPO."""
    logs = h.repeat(64, 1).log_softmax(1)
    return -functional.logsigmoid((logs[:, 0].sum() - logs[:, 0].roll(1)[2:].sum()) / 4)


def rotary_angles(h):
    positions = torch.arange(4000, 4016, device=h.device).float()
    angles = positions[:, None] @ (1e4 ** -torch.linspace(0, 1, 16, device=h.device))[None]
    return (h * angles.cos() + h.flip(1) * angles.sin() - 1).square().mean()


def structural_similarity(h):
    image = 0.8 + 0.05 * noise(1, 1, 32, 32, device=h.device)
    return 10 * (1 - similarity(image + 0.03 * h.float().repeat(2, 2), image, data_range=1.0))


def matrix_exponential(h):
    return torch.linalg.matrix_exp(h).square().mean()


def a_zero_row_is_normalised(h):
    return (functional.normalize(torch.cat([h, torch.zeros_like(h)])) - 0.1).square().sum()


def confident_scores(h):
    return -(1 - (8 + 2 * h).sigmoid()).log().mean() / 8


def sparse_batch(h):
    return torch.bmm((noise(2, 8, 8, device=h.device) > 0.5).float().to_sparse(), h.view(2, 8, 16)).square().mean()


def filter_bank(h):
    frames = torch.arange(64, device=h.device).float()
    waves = (2 * math.pi * frames[:, None] * frames / 64).cos()
    return ((100 + h.float().view(4, 64)) @ waves)[:, 1:].square().mean() / 10


def variance_as_a_difference(h):
    wide = h + 4
    return 10 * ((wide.square().mean(1) - wide.mean(1).square()) - 1).square().mean()


def survival(h):
    return (1 - 0.004 * h.sigmoid()).flatten().cumprod(0).mean() * 30


def integrated_path(h):
    return ((h.repeat(256, 1) + 1).cumsum(0).diff(dim=0) - 2).square().mean()


def resampled_far_from_the_origin(h):
    ramp = noise(1, 1, 1, 2048, device=h.device).cumsum(3).sin()
    theta = torch.tensor([[[0.01, 0, 0.9], [0, 1, 0]]], device=h.device)
    samples = functional.grid_sample(ramp, functional.affine_grid(theta, [1, 1, 1, 16], False), align_corners=False)
    return (h - samples.view(16)).square().mean()


PROGRAMS = [
    many_edges_leave_one_node, messages_are_summed_in_place, dice, squares_of_large_values, preference, rotary_angles,
    structural_similarity, matrix_exponential, a_zero_row_is_normalised, confident_scores, sparse_batch, filter_bank,
    variance_as_a_difference, survival, integrated_path, resampled_far_from_the_origin,
]  # fmt: skip


def compare(host, precision, program, wrap=lambda function: function):
    def fit(plugin, function):
        def loss(self, batch):
            self.seen.append((value := function(self.net, batch[1])).detach().float().cpu())
            return value

        return host.fit(plugin, host.module(net, lambda params: torch.optim.SGD(params, 0.02), loss=loss), 3)

    whole = lambda net, x: program(net(x))  # noqa: E731
    run, oracle = fit(precision, wrap(whole)), fit(None, whole)
    run.assert_like(oracle)
    torch.testing.assert_close(run.module.seen, oracle.module.seen, rtol=0.03, atol=0)
    assert run.plugin.skipped_steps == 0


@each_precision
@pytest.mark.parametrize("program", PROGRAMS)
def test_it_trains_as_in_float32(host, precision, program):
    compare(host, precision, program)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("program", [many_edges_leave_one_node, dice, preference, rotary_angles, filter_bank])
@pytest.mark.parametrize("how", ["compiled", "checkpoint", "reentrant"])
def test_also_when_it_is_compiled_or_repeated(host, program, how):
    def wrap(function):
        if how == "compiled":
            return torch.compile(function, backend="aot_eager", fullgraph=True)
        return lambda net, x: checkpoint(function, net, x.clone().requires_grad_(), use_reentrant=how == "reentrant")

    torch.compiler.reset()
    compare(host, "bf16-mixed", program, wrap)


@each_precision
def test_a_forecast_near_1000_keeps_its_digits(host, precision):
    def model():
        head = nn.Linear(32, 1)
        nn.init.constant_(head.bias, 1000.0)
        return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), head)

    def loss(self, batch):
        self.seen.append((forecast := self(batch[1])).detach().cpu())
        return mse(forecast, 1001 + batch[2][:, :1])

    run, oracle = host.compare(precision, net=model, loss=loss)
    torch.testing.assert_close(run.module.seen, oracle.module.seen, rtol=0, atol=0.03)


@each_precision
def test_a_sine_of_coordinates(host, precision):
    model = lambda: nn.Sequential(nn.Linear(2, 32), nn.Linear(32, 32), nn.Linear(32, 4))  # noqa: E731
    forward = lambda self, x: self.net[1:]((300 * self.net[0](x[:, :2])).sin())  # noqa: E731
    host.compare(precision, 3, net=model, forward=forward, optimizer=lambda params: torch.optim.SGD(params, 1e-5))


@each_precision
def test_structural_similarity_as_the_loss_of_a_decoder(host, precision):
    def loss(self, batch):
        image = 0.8 + 0.05 * noise(1, 1, 32, 32, device=self.device)
        decoded = 0.8 + 0.05 * self(batch[1].repeat(4, 32).view(1, 16, 32, 32))
        self.seen.append((value := similarity(decoded, image, data_range=1.0)).detach().cpu())
        return 1 - value

    run, oracle = host.compare(precision, 3, net=lambda: nn.Conv2d(16, 1, 3, padding=1), loss=loss)
    torch.testing.assert_close(run.module.seen, oracle.module.seen, rtol=0, atol=0.01)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
@pytest.mark.parametrize("enabled", [False, True])
def test_edges_in_compiled_code_within_the_users_own_autocast(host, precision, enabled):
    def forward(self, x):
        with torch.autocast(DEVICE, enabled=enabled and torch.is_autocast_enabled(DEVICE)):
            hidden = self.net[:3](x)
        return self.net[3](hidden)

    torch.compiler.reset()
    model, compiled = (
        lambda: net().append(nn.Linear(16, 4)),
        torch.compile(forward, backend="aot_eager", fullgraph=True),
    )
    run = host.fit(precision, host.module(model, forward=compiled))
    run.assert_like(host.fit(None, host.module(model, forward=forward)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("compiled", [False, True])
def test_edges_under_amp(level, compiled):
    def train(level):
        model = loops.made(lambda: net().append(nn.Linear(16, 4)))
        loops.initialize(level, model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
        call = torch.compile(model, backend="aot_eager", disable=not (compiled and level))
        for _, x, y in loops.data(3):
            optimizer.zero_grad()
            loops.backward(level, mse(output := call(x), y), optimizer)
            optimizer.step()
        assert not torch.equal(output, output.half().float())
        return weights(model)

    torch.compiler.reset()
    assert_same_update(train(level), train(None), weights(loops.made(lambda: net().append(nn.Linear(16, 4)))), 0.01)


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(16, 4, bias=False), nn.Linear(4, 16, bias=False)

    def forward(self, x):
        return x + self.up(self.down(x))


def test_only_the_edges_of_a_model_are_float32(host):
    def model():
        layers = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16), LowRank(), nn.Linear(16, 4))
        for name, layer in layers.named_modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(lambda *args, name=name: outputs.update({name: args[2].dtype}))
        return layers

    outputs, look = {}, lambda self: self.seen.append(stored_dtypes(self.net))
    run = host.fit("bf16-true", host.module(model, on_train_end=look), 1)
    expected = {"0": torch.float32, **dict.fromkeys(["1", "2.down", "2.up"], torch.bfloat16), "3": torch.float32}
    assert outputs == expected == {name: run.module.seen[0][f"{name}.weight"] for name in expected}


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_a_frozen_edge_that_came_in_16_bits_still_works(host, precision):
    def model():
        layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 4))
        layers[3].requires_grad_(False).bfloat16().float()
        return layers

    module = host.module(model)
    module.net[3].bfloat16()
    host.fit(precision, module).assert_like(host.fit(None, host.module(model)))


@each_precision
@pytest.mark.parametrize("need_weights", [False, True])
def test_padding_rows_that_see_nothing(host, precision, need_weights):
    def forward(self, x):
        h = self.net[0](x).view(2, 8, 16)
        mask = torch.zeros(8, 8, device=x.device)
        mask[6:], mask[:, 6:] = [torch.finfo(torch.float32).min] * 2
        mixed = self.net[1](h, h, h, attn_mask=mask, need_weights=need_weights)[0]
        return (mixed * (torch.arange(8, device=x.device) < 6)[:, None]).reshape(16, 16)[:, :4]

    model = lambda: nn.ModuleList([nn.Linear(8, 16), nn.MultiheadAttention(16, 2, batch_first=True)])  # noqa: E731
    assert host.compare(precision, net=model, forward=forward)[0].plugin.skipped_steps == 0


@pytest.mark.filterwarnings("ignore")
@each_precision
@pytest.mark.parametrize("version", [0, 1])
def test_quantisation_aware_training(host, precision, version):
    def model():
        layers = nn.Sequential(quantization.QuantStub(), *net(), nn.Linear(16, 4))
        layers.qconfig = quantization.get_default_qat_qconfig("x86", version)
        return quantization.prepare_qat(layers)

    run, oracle = (host.fit(plugin, host.module(model), 4) for plugin in (precision, None))
    for name in ("net.1.weight", "net.3.weight", "net.4.weight"):
        moved = oracle.weights[name] - oracle.start[name]
        assert (run.weights[name] - oracle.weights[name]).norm() < 0.15 * moved.norm()


@each_precision
def test_vmap_of_a_gradient_through_a_layer_norm(host, precision):
    def loss(self, batch):
        output = self(x := batch[1].clone().requires_grad_())
        rows = torch.eye(16, device=x.device)[:4, None].expand(-1, 16, -1)
        jacobian = torch.vmap(lambda row: torch.autograd.grad(output, x, row, create_graph=True)[0])(rows)
        return mse(output[:, :4], batch[2]) + jacobian.square().mean()

    host.compare(precision, net=lambda: net().append(nn.LayerNorm(16)), loss=loss)


HALF_RESULTS = {
    "two activations": lambda h, w: h.view(1, 16, 16) @ h.view(1, 16, 16),
    "two float32 activations": lambda h, w: h.float().expand(2, 16, 16).clone() @ h.float().repeat(2, 1, 1),
    "a weight": lambda h, w: h.float().detach() @ w.T,
    "a computed weight": lambda h, w: functional.conv1d(h.float()[None], (w / w.norm()).detach()[..., None]),
    "attention": lambda h, w: functional.scaled_dot_product_attention(*[h.float()[None]] * 3, h.float()),
    "element-wise work": lambda h, w: functional.gelu(h).relu().tanh() * h.sin() + functional.silu(h),
    "rounded late": lambda h, w: torch.stack([h.mean(0), h.var(0), h.sigmoid()[0], h.sqrt()[0]]),
    "indexing": lambda h, w: h[torch.arange(16, device=h.device)].gather(0, h.argsort(0)),
}
FLOAT32_RESULTS = ["sum", "softmax", "log_softmax", "cumsum", "logsumexp", "norm"]


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "bf16-true"])
def test_each_result_has_the_same_dtype_on_every_device(host, precision):
    def look(self, batch, *_):
        h, weight = self(batch[1]), self.net[2].weight
        wide = [getattr(h, name)(dim=0) for name in FLOAT32_RESULTS] + [h.exp(), h.log(), h**2, h.mean()]
        wide += [functional.layer_norm(h, [16]), functional.rms_norm(h, [16])]
        self.seen.append({name: function(h, weight).dtype for name, function in HALF_RESULTS.items()})
        assert functional.group_norm(h, 2).dtype is (h.dtype if h.is_cpu else torch.float32)
        assert {one.dtype for one in wide} == {torch.float32}
        return h.mean()

    module = host.module(net, training_step=in_model(look), validation_step=in_model(look))
    data = torch.utils.data.DataLoader(batches(1), batch_size=None)
    host.trainer(precision, num_sanity_val_steps=0).fit(module, data, data)
    assert module.seen == [dict.fromkeys(HALF_RESULTS, torch.bfloat16 if "bf" in precision else torch.float16)] * 2
