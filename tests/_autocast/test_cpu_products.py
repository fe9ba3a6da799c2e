"""Half products on a CPU without instructions for them are float32's, rounded once."""

import pytest
import torch
from torch.nn import functional as F

from precision_plugin._autocast import cpu_products, registration
from precision_plugin._compat import scope
from precision_plugin._hardware import cpu_multiplies

pytestmark = pytest.mark.cpu


@pytest.fixture
def widened(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "avx2")
    monkeypatch.setattr(cpu_products, "_PIECE", 2**9)
    monkeypatch.setattr(cpu_products, "_LEAST", 0)
    for dtype in (torch.float16, torch.bfloat16):
        registration.register("cpu", dtype)
    with scope.entered(scope.Settings(has_rules=False, is_scaled=False)):
        yield


CASES = {
    "mm": (torch.mm, [(9, 20), (20, 7)]),
    "long rows": (torch.mm, [(700, 8), (8, 5)]),
    "long sums": (lambda a, b: a.t() @ b, [(700, 8), (700, 5)]),
    "long columns": (F.linear, [(5, 8), (700, 8), (700,)]),
    "long sums with factors": (lambda *x: torch.addmm(*x, beta=0.5, alpha=2), [(8, 1), (8, 700), (700, 5)]),
    "long rows with factors": (lambda *x: torch.addmm(*x, beta=0.5, alpha=2), [(5,), (700, 8), (8, 5)]),
    "bmm": (torch.bmm, [(3, 9, 20), (3, 20, 7)]),
    "baddbmm": (torch.baddbmm, [(7,), (3, 9, 20), (3, 20, 7)]),
    "convolution": (lambda *x: F.conv2d(*x, padding=1, groups=2), [(2, 4, 6, 6), (6, 2, 3, 3), (6,)]),
    "transposed": (F.conv_transpose1d, [(2, 4, 6), (4, 3, 2)]),
    "attention": (lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), [(2, 2, 9, 8)] * 3),
    "masked": (lambda q, k, m: F.scaled_dot_product_attention(q, k, k, m.detach()), [(2, 2, 9, 8)] * 2 + [(9, 9)]),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_as_near_as_the_dtype_allows(widened, name, dtype):
    function, shapes = CASES[name]
    given = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    exact = [one.detach().double().requires_grad_() for one in given]
    seed = torch.randn_like(result := function(*given))
    found = [result, *torch.autograd.grad(result, given, seed, materialize_grads=True)]
    expected = [true := function(*exact), *torch.autograd.grad(true, exact, seed.double(), materialize_grads=True)]
    for one, other in zip(found, expected, strict=True):
        assert one.dtype is dtype and (one - other).norm() <= torch.finfo(dtype).eps * other.norm()


def test_out_ignored_nans_and_mistakes_are_as_in_torch(widened):
    a, b, out = torch.ones(700, 8).half(), torch.ones(8, 5).half(), torch.empty(0).half()
    assert torch.mm(a, b, out=out) is out and out.eq(8).all() and out.shape == (700, 5)
    assert torch.addmm(torch.full((5,), torch.nan).half(), a, b, beta=0).eq(8).all()
    for other in (b.float(), b.t()):
        with pytest.raises(RuntimeError, match=r"dtype|shapes"):
            a @ other


def test_the_limit_of_onednn_is_obeyed(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX512_CORE")
    assert not cpu_multiplies(torch.bfloat16) and not cpu_multiplies(torch.float16)
