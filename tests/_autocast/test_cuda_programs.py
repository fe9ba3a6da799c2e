"""Programs that meet what is particular to CUDA: backward in a thread of its own, and its autocast's rules."""

from support.devices import DEVICE
from support.harness import HALF_PRECISIONS, half_ended_mlp, mlp, mse

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.both

USES = {
    "layer": lambda layer, x: layer(x),
    "transposed": lambda layer, x: x @ layer.weight.T,
    "by hand": lambda layer, x: (x[:, None] * layer.weight).sum(2),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("segments", "reentrant"), [(1, True), (1, False), (600, True), (30, True), (30, False), ("nested", True)]
)
def test_a_weight_that_is_used_600_times_inside_checkpoints(host, use, segments, reentrant):
    def loss(self, batch):
        def segment(x, count):
            return torch.stack([USES[use](self.net, x) for _ in range(count)])

        x = batch[1][:1].repeat(1, 2).requires_grad_()
        if segments == "nested":
            return mse(checkpoint(lambda x: checkpoint(segment, x, 600, use_reentrant=True), x, use_reentrant=True), 3)
        parts = [checkpoint(segment, x, 600 // segments, use_reentrant=reentrant) for _ in range(segments)]
        return mse(torch.cat(parts), 3.0)

    host.compare("bf16-true", 1, within=0.02, net=lambda: nn.Linear(16, 16, bias=False), loss=loss)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_float32_region_that_is_first_compiled_during_backward_stays_float32(host, reentrant):
    def region(net, x):
        with torch.autocast(DEVICE, enabled=False):
            return net(x)

    def fit(plugin, function):
        def forward(self, x):
            return checkpoint(function, self.net, x.requires_grad_(), use_reentrant=reentrant)

        return host.fit(plugin, host.module(forward=forward), 2)

    torch.compiler.reset()
    fit("bf16-mixed", torch.compile(region, backend="aot_eager")).assert_like(fit(None, region), 1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_kept_modules_and_cached_casts_in_a_forward_that_backward_repeats(host, precision, reentrant):
    def forward(self, x):
        return checkpoint(self.net, x.requires_grad_(), use_reentrant=reentrant)

    host.compare(
        dict(precision=precision, keep_float32=["net.2"], cache_casts=True),
        4,
        net=lambda: mlp().insert(4, nn.Linear(16, 16)),
        forward=forward,
    )


def grid(x):
    return x[:, :8].tanh().view(1, 16, 4, 2)


# `y` is a layer's output, so half; `x` is the batch, so float32.
OPERATORS = {
    "nuclear norm": lambda y, x: y * torch.linalg.matrix_norm(y, "nuc") / 4,
    "spectral norm": lambda y, x: y * torch.linalg.matrix_norm(y, 2),
    "norm": lambda y, x: y * torch.linalg.norm(y, "nuc") / 4,
    "addmv": lambda y, x: y * torch.addmv(x[:, 0] * 1e-9, y, x[0, :4], beta=1e9)[:, None],
    "addmv in float32": lambda y, x: y * torch.addmv(x[:, 0] * 1e-9, x, x[0], beta=1e9)[:, None],
    "addr": lambda y, x: torch.addr(y, x[:, 0] * 1e-6, x[0, :4], alpha=1e6),
    "grid_sampler_2d": lambda y, x: torch.grid_sampler_2d(y[None, None], grid(x), 0, 0, False)[0, 0],
    "grid_sample": lambda y, x: functional.grid_sample(y[None, None], grid(x), align_corners=False)[0, 0],
}


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_operators_whose_rule_differs_by_device(host, precision, name):
    host.compare(precision, 2, net=half_ended_mlp, forward=lambda self, x: OPERATORS[name](self.net(x), x))


class Experts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.norm = nn.Linear(8, width), nn.LayerNorm(width)
        self.weight = nn.Parameter(torch.randn(2, 8, width) / 4)

    def forward(self, x):
        ends = torch.tensor([8, 16], dtype=torch.int32, device=x.device)
        return functional.grouped_mm(self.norm(self.first(x)), self.weight.transpose(1, 2), offs=ends)[:, :4]


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("width", [16, 12], ids=["aligned", "aligned in float32 only"])
def test_a_grouped_product_after_a_layer_norm(host, precision, width):
    host.compare(precision, 2, net=lambda: Experts(width))
