"""Whole graphs that use half weights in other ways than a layer does. The oracle is the same code in float32."""

from support.devices import DEVICE, SIMULATED
from support.harness import batches, mlp, mse, stored_dtypes

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")
each_precision = pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
inductor = pytest.param("inductor", marks=[pytest.mark.slow, pytest.mark.skipif(SIMULATED, reason="needs Triton")])


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    torch.compiler.reset()


def loader(count=2):
    return torch.utils.data.DataLoader(batches(count), batch_size=None)


def reads(w):
    rows = torch.arange(3, device=w.device)
    first, second = w.chunk(2)
    views = [w[1:3].expand(2, -1, -1), w.T[2:, 1], w.view(4, -1)[1], second[1:], first.detach(), w.data, w.diagonal()]
    copies = [
        w[rows],
        w[[0, 2], 1:],
        w.T.reshape(-1),
        w.T.contiguous(),
        w.float(),
        w.to(rows.device),
        torch.cat([w, w]),
    ]
    copies += [torch.cat((w[1:], w)), torch.stack((w, w)), *torch._foreach_add((w, w.T), 1.0)]
    made = [torch.ones_like(w), w.new_full((2,), 2049), rows.type_as(w) + 2049, rows.to(w.dtype) + 2049, w.sum(0)]
    return [one * 1 for one in views + copies + made]


@each_precision
@pytest.mark.parametrize("backend", ["eager", "aot_eager", inductor])
def test_reads_give_all_digits_in_training_and_in_evaluation(host, precision, backend):
    if backend == "inductor" and torch.__version__.startswith("2.16."):
        pytest.skip("this Inductor fails on `reads` without the plugin too")
    if backend == "inductor" and DEVICE == "cuda" and torch.__version__ < "2.12":
        pytest.skip("this Inductor fails on a foreach operation beside a reduction: pytorch/pytorch#176591")
    compiled = torch.compile(reads, backend=backend, fullgraph=True)

    def compare(self, *_):
        found = compiled(weight := self.net[2].weight)
        torch.testing.assert_close(found, reads(weight.detach().clone()), rtol=1e-5, atol=1e-7)
        self.seen.append(stored_dtypes(self)["net.2.weight"])
        return sum(one.sin().sum() for one in found) / 100

    def fit(plugin):
        module = host.module(training_step=compare, validation_step=compare)
        module.val_dataloader = loader
        run = host.fit(plugin, module, 4, accumulate_grad_batches=2, num_sanity_val_steps=0)
        run.trainer.validate(module, verbose=False)
        return run

    (run := fit(precision)).assert_like(fit(None))
    assert len(run.module.seen) == 8 and torch.float32 not in run.module.seen


def read_after_write(w):
    row = w[1]
    w.T.mul_(1 - 1e-4)
    w[2].add_(row, alpha=1e-4)


def masked(w):
    w.data *= 1 - 1e-4 * torch.eye(16, device=w.device)


WRITES = {
    "whole": lambda w: w.mul_(1 - 1e-4),
    "row": lambda w: w[1].mul_(1 - 1e-4),
    "flat": lambda w: w.view(-1)[5:].add_(1e-5),
    "data": lambda w: w.data.clamp_(-0.1, 0.1),
    "transposed": lambda w: w.permute(1, 0).detach()[1:].mul_(1 - 1e-4),
    "item": lambda w: w.__setitem__((slice(None), 0), 0.1234567),
    "out": lambda w: torch.mul(w, 1 - 1e-4, out=w),
    "inplace": lambda w: F.leaky_relu(w, 1 - 1e-4, inplace=True),
    "foreach": lambda w: torch._foreach_mul_(list(w.chunk(2)), 1 - 1e-4),
    "average": lambda w: torch._foreach_lerp_((w,), (torch.ones_like(w),), 1e-5),
    "init": lambda w: nn.init.constant_(w[1], 0.1234567),
    "max_norm": lambda w: F.embedding(torch.arange(4, device=w.device), w, max_norm=0.3),
    "read after write": read_after_write,
    "masked": masked,
}


def written(host, plugin, write):
    def training_step(self, batch, index):
        with torch.no_grad():
            write(self.net[2].weight)
        return 0 * mse(self(batch[1]), batch[2])

    return host.fit(plugin, host.module(training_step=training_step), 3).weights["net.2.weight"]


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize(("precision", "backend"), [("16-true", "eager"), ("bf16-true", "aot_eager")])
def test_writes_keep_all_digits(host, precision, backend, name):
    if name == "init" and torch.__version__ < "2.13":
        pytest.skip("this Dynamo cannot trace torch.nn.init on a subclass")
    found = written(host, precision, torch.compile(WRITES[name], backend=backend, fullgraph=True))
    torch.testing.assert_close(found, written(host, None, WRITES[name]), rtol=1e-6, atol=1e-9)


@each_precision
@pytest.mark.parametrize("backend", [inductor])
def test_all_writes_in_one_generated_kernel(host, precision, backend):
    def write(w):
        for one in writes:
            one(w)

    too_new = () if torch.__version__ >= "2.13" else ("init", "masked")  # docs/half-weights.md names these
    writes = [one for name, one in WRITES.items() if name not in too_new]
    found = written(host, precision, torch.compile(write, backend=backend, fullgraph=True))
    torch.testing.assert_close(found, written(host, None, write), rtol=2e-6, atol=1e-8)


def test_a_write_that_no_graph_can_hold_is_an_error_whose_fix_works(host):
    plugin = dict(precision="bf16-true", stochastic_rounding=True)
    with pytest.raises(Exception, match="drop fullgraph=True"):
        written(host, plugin, torch.compile(WRITES["data"], backend="aot_eager", fullgraph=True))
    found = written(host, plugin, torch.compile(WRITES["data"], backend="aot_eager"))
    torch.testing.assert_close(found, written(host, None, WRITES["data"]), rtol=0.01, atol=0)


def test_new_data_in_a_whole_graph_is_an_error_whose_fixes_work(host):
    def assigns(w):
        w.data = w.data * (1 - 1e-4)

    with pytest.raises(Exception, match=r"Write weight\.data\.copy_\(value\), or drop fullgraph=True"):
        written(host, "bf16-true", torch.compile(assigns, backend="aot_eager", fullgraph=True))
    copies = torch.compile(lambda w: w.data.copy_(w.data * (1 - 1e-4)), backend="aot_eager", fullgraph=True)
    for fixed in (copies, torch.compile(assigns, backend="aot_eager")):
        torch.testing.assert_close(written(host, "bf16-true", fixed), written(host, None, assigns), rtol=1e-6, atol=0)


@each_precision
def test_views_pass_into_and_out_of_a_graph(host, precision):
    take = torch.compile(lambda w: w[2:].chunk(2), backend="aot_eager", fullgraph=True)
    use = torch.compile(lambda view: view[1:] * 1, backend="aot_eager", fullgraph=True)

    def training_step(self, batch, index):
        weight = self.net[2].weight
        found = [use(view) for view in (*take(weight), weight[:7], weight[3:10])]
        exact = weight.detach().clone()
        torch.testing.assert_close(found, [exact[3:9], exact[10:], exact[1:7], exact[4:10]], rtol=0, atol=0)
        return sum(one.square().sum() for one in found)

    host.compare(precision, 2, training_step=training_step)


@each_precision
@pytest.mark.parametrize("trains", [False, True])
def test_a_product_with_a_transposed_weight_gets_its_16_bits(host, precision, trains):
    def forward(self, x):
        return self.net[3:](checkpoint(lambda h: h @ self.net[2].weight.T, self.net[:2](x), use_reentrant=False))

    def net():
        (model := mlp())[2].requires_grad_(trains)
        return model

    def backend(graph, inputs):
        dtypes.extend(one.dtype for one in inputs)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    dtypes, compiled = [], torch.compile(forward, backend=backend, fullgraph=True)
    run = host.fit(precision, host.module(net, forward=compiled))
    run.assert_like(host.fit(None, host.module(net, forward=forward)))
    assert dtypes and torch.int16 not in dtypes  # which is the master of a bfloat16 weight


class Block(nn.Linear):
    def forward(self, x):
        return super().forward(x).float() + self.weight[:1].expand(len(x), -1)


@pytest.mark.both
@each_precision
@pytest.mark.parametrize("frozen", [False, True])
def test_blocks_share_one_graph_whose_inputs_are_on_the_device(host, precision, frozen):
    def backend(graph, inputs):
        devices.update(one.device.type for one in inputs)
        return counter(graph, inputs)

    def net(compiles):
        blocks = [Block(16, 16).requires_grad_(not frozen) for _ in range(10)]
        for block in blocks if compiles else ():
            block.compile(backend=backend, fullgraph=True)
        return nn.Sequential(nn.Linear(8, 16), *blocks, nn.Linear(16, 4))

    counter, devices = CompileCounter(), set()
    run = host.fit(precision, host.module(lambda: net(True)), 2)
    run.assert_like(host.fit(None, host.module(lambda: net(False)), 2), 0.1)
    assert counter.frame_count == 1 and devices == {DEVICE}


@each_precision
@pytest.mark.cpu
@pytest.mark.parametrize("backend", [None, inductor])
def test_flex_attention_with_a_learnt_bias(host, precision, backend):
    from torch.nn.attention.flex_attention import flex_attention

    attend = torch.compile(flex_attention, fullgraph=True) if backend else flex_attention

    def validation_step(self, batch, index):
        q, bias = self.net[0](batch[1]).view(1, 1, 16, 16).repeat(1, 2, 1, 1), self.net[2].weight
        expected = F.scaled_dot_product_attention(q, q, q, 20 * bias.detach().clone())
        parts = [q.to(expected.dtype, copy=True) for _ in range(3)]
        found = attend(*parts, score_mod=lambda score, b, h, i, j: score + 20 * bias[i, j])
        self.seen.append((found.float() - expected).norm() / expected.norm())

    host.trainer(precision).validate(module := host.module(validation_step=validation_step), loader(), verbose=False)
    assert len(module.seen) == 2 and max(module.seen) < 0.02


@pytest.mark.cpu
def test_a_compiled_mixture_of_experts_runs_grouped_products_in_16_bits(host):
    moe = pytest.importorskip("transformers.integrations.moe")

    def net():
        (model := mlp()).experts = nn.Parameter(torch.randn(2, 16, 16) / 4)
        return model

    def forward(self, x):
        ends = torch.tensor([6, 16], dtype=torch.int32)
        return self.net[3:](moe._grouped_mm(self.net[:2](x), self.net.experts.transpose(-2, -1), ends))

    def backend(graph, inputs):
        results.extend(node.meta["example_value"].dtype for node in graph.graph.nodes if "grouped" in str(node.target))
        assert "fallback" not in graph.code
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    results, compiled = [], torch.compile(forward, backend=backend, fullgraph=True)
    run = host.fit("bf16-true", host.module(net, forward=compiled), 3)
    run.assert_like(host.fit(None, host.module(net, forward=forward), 3))
    assert results == [torch.bfloat16]


@each_precision
def test_a_weight_is_read_under_vmap(host, precision):
    def forward(self, x):
        return torch.vmap(lambda row: self.net(row) * self.net[2].weight[2, :4] * 8)(x)

    host.compare(precision, 2, forward=torch.compile(forward, backend="aot_eager", fullgraph=True))
