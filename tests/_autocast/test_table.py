"""The table treats like operations alike, and `half_operators` turns its rules off."""

from support.devices import DEVICE
from support.harness import Wide, in_model

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning_fabric import Fabric
from torch import nn

from precision_plugin.fabric import AmpPrecision as FabricPlugin

pytestmark = pytest.mark.both
DTYPES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16, "16-true": torch.float16}


def result(host, plugin, program):
    """`program` gets a half activation of 16 by 16 and a weight of that shape."""

    def look(self, batch, index):
        self.seen.append(program(self.net(batch[1]), self.net.weight).detach())

    return host.fit(plugin, host.module(lambda: Wide(8, 16), training_step=in_model(look)), 1).module.seen[0]


def index(h):
    return torch.arange(16, device=h.device) % 12


EXTREMA = {
    "scatter_reduce": lambda h, start: start.scatter_reduce(0, index(h)[:, None].expand(-1, 16), h, "amax"),
    "index_reduce": lambda h, start: start.index_reduce(0, index(h), h, "amax"),
    "in place": lambda h, start: -(-start).scatter_reduce_(0, index(h)[:, None].expand(-1, 16), -h, "amin"),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("name", EXTREMA)
def test_a_sentinel_is_still_equal_to_itself_after_a_maximum(host, precision, name):
    def program(h, _):
        best = EXTREMA[name](h, h.new_full(h.shape, -1e9))
        return best.masked_fill(best == -1e9, 0)

    torch.testing.assert_close(result(host, precision, program).float(), result(host, None, program), rtol=0, atol=0.03)


# Each multiplies a matrix by a vector.
SPELLINGS = {
    "matmul": lambda m, v: m @ v,
    "from the left": lambda m, v: v @ m.T,
    "a column": lambda m, v: torch.mm(m, v[:, None])[:, 0],
    "a row": lambda m, v: (v[None] @ m.T)[0],
    "batched": lambda m, v: torch.bmm(m[None], v[None, :, None])[0, :, 0],
    "linalg": lambda m, v: torch.linalg.matmul(m, v),
    "linear": lambda m, v: torch.nn.functional.linear(m, v),
    "linear with a row": lambda m, v: torch.nn.functional.linear(m, v[None], v[:1])[:, 0],
    "addmm": lambda m, v: torch.addmm(v[:1], m, v[:, None])[:, 0],
    "inner": lambda m, v: torch.inner(m, v),
    "tensordot": lambda m, v: torch.tensordot(m, v, 1),
    "einsum": lambda m, v: torch.einsum("ld,d->l", m, v),
    "implicit einsum": lambda m, v: torch.einsum("d, ld", v, m),
    "batched einsum": lambda m, v: torch.einsum("...ld,...d->...l", m[None], v[None])[0],
    "rows by rows": lambda m, v: torch.einsum("ld,ld->l", m, v.expand(16, 16)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_product_with_a_vector_passes_65504(host, name):
    def program(h, _):
        return SPELLINGS[name](80 * (h + 2), 80 * (h + 2).amax(0))

    expected = result(host, None, program)
    assert expected.min() > 65504
    torch.testing.assert_close(result(host, "16-mixed", program), expected, rtol=0.01, atol=0)


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize(
    "program",
    [
        lambda h, w: h[:1] @ w.T,
        lambda h, w: torch.einsum("bd,de->be", h[:1], w),
        lambda h, w: torch.einsum("bld,bmd->blm", h[None], h[None]),
        lambda h, w: h[:, :1] @ h[:1],
        lambda h, w: h.clamp(min=1e-3),
    ],
    ids=["one sample", "one sample by einsum", "attention", "outer product", "a constant that fits"],
)
def test_what_stays_half(host, precision, program):
    assert result(host, precision, program).dtype is torch.float16


@pytest.mark.parametrize(
    "floor",
    [lambda p: p.clamp(min=1e-8), lambda p: p.clamp_min_(1e-8), lambda p: p.masked_fill(p == 0, 1e-12)],
    ids=["clamp", "in place", "masked_fill"],
)
def test_a_constant_below_float16_keeps_a_zero_row_from_nan(host, floor):
    def program(h, _):
        h = h * (index(h) > 0)[:, None]
        return h / floor(h.abs().amax(1, keepdim=True))

    torch.testing.assert_close(
        result(host, "16-mixed", program).float(), result(host, None, program), rtol=0, atol=0.01
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_positions_in_the_dtype_of_an_activation(host, precision, compiled):
    def program(h, _):
        options = dict(dtype=h.dtype, device=h.device)
        return torch.cat([torch.arange(3000, **options), torch.linspace(0, 1, 3000, **options)])

    torch.compiler.reset()
    found = result(host, precision, torch.compile(program, backend="aot_eager", fullgraph=True, disable=not compiled))
    torch.testing.assert_close(found, result(host, None, program))


@pytest.mark.cpu
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_range_is_half_only_if_that_rounds_no_value(precision):
    launcher, dtype = Fabric(accelerator=DEVICE, devices=1, plugins=FabricPlugin(precision)), DTYPES[precision]

    @given(st.integers(-3000, 3000), st.integers(1, 3000), st.sampled_from([0.1, 0.25, 1, 2, 3, 16]), st.booleans())
    def check(start, count, step, by_count):
        arguments = (start, start + count * step, count + 1 if by_count else step)
        function = torch.linspace if by_count else torch.arange
        with launcher.autocast():
            found = function(*arguments, dtype=dtype)
        torch.testing.assert_close(found.float(), function(*arguments, dtype=torch.float32), rtol=0, atol=0)
        assert function(*arguments, dtype=dtype).dtype is dtype  # outside the run

    check()
    with launcher.autocast():
        assert torch.arange(256, dtype=dtype).dtype is torch.linspace(-1, 1, 5, dtype=dtype).dtype is dtype


@pytest.mark.parametrize(
    ("name", "program"),
    [
        ("sigmoid", lambda h, w: h.sigmoid().sort().values),  # `sort` gets float32 from a result that is rounded late
        (" torch.mean", lambda h, w: h.mean(0).sort().values),
        ("aten::index_add_", lambda h, w: h.index_add(0, index(h), h)),
        ("matmul", lambda h, w: h @ h[0]),
        ("arange", lambda h, w: torch.arange(300, dtype=h.dtype)),
    ],
)
def test_half_operators_turns_a_rule_off(host, name, program):
    assert result(host, dict(precision="bf16-mixed", half_operators=[name]), program).dtype is torch.bfloat16
    assert result(host, dict(precision="bf16-mixed", half_operators=["sqrt"]), program).dtype is torch.float32


@pytest.mark.filterwarnings("ignore")
def test_a_graph_is_not_reused_under_other_rules(host):
    torch.compiler.reset()
    program = torch.compile(lambda h, w: h.sigmoid(), backend="aot_eager", fullgraph=True)
    found = [result(host, dict(precision="bf16-mixed", half_operators=names), program) for names in ([], "sigmoid", [])]
    assert [one.dtype for one in found] == [torch.float32, torch.bfloat16, torch.float32]


def test_a_checkpoint_repeats_under_the_same_rules(host):
    def loss(self, batch):
        gate = lambda x: self.net[:3](x).sigmoid().sin()  # noqa: E731
        return torch.utils.checkpoint.checkpoint(gate, batch[1], use_reentrant=False).square().mean()

    host.compare(dict(precision="16-mixed", half_operators=["sigmoid"]), 2, loss=loss)


def test_thin_layers_can_be_left_to_autocast(host):
    look = in_model(lambda self, batch, index: self.seen.append(self.net(batch[1]).dtype))
    module = host.module(lambda: nn.Linear(8, 4), training_step=look)
    assert host.fit(dict(precision="bf16-true", half_operators="thin_layers"), module, 1).module.seen == [
        torch.bfloat16
    ]


def test_a_name_without_a_rule_is_refused(host):
    with pytest.raises(ValueError, match=r"'sigmod', which has no rule\. Try 'sigmoid'"):
        host.AmpPrecision(half_operators=["sigmod"])
