"""Programs whose kernels only a real GPU has: Triton's, Inductor's and fused attention. The oracle is eager float32."""

import contextlib

from support.harness import HALF_PRECISIONS, Wide, mse
from support.recomputing import large_batches, transformer

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]
each_precision = pytest.mark.parametrize("precision", HALF_PRECISIONS)
FAINT = 2.0**-16  # under this weight of the loss, float16 gradients underflow unless they are scaled


@pytest.fixture(autouse=True)
def _no_graphs():
    torch.compiler.reset()


def assert_like_float32(host, precision, net, compile_with=None, **arguments):
    def fit(plugin, options):
        module = host.module(
            net,
            lambda params: torch.optim.SGD(params, lr=0.1 / FAINT),
            training_step=lambda self, batch, _: FAINT * mse(self(batch[1]), batch[2]),
        )
        if options is not None:
            module.net.compile(**options)
        return host.fit(plugin, module, large_batches(4))

    plugin = host.AmpPrecision(precision, **arguments)
    (run := fit(plugin, compile_with)).assert_like(fit(None, None))
    assert run.plugin.skipped_steps == 0


@each_precision
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_with_and_without_cuda_graphs(host, precision, mode):
    assert_like_float32(host, precision, transformer, dict(mode=mode, fullgraph=True))


def triton_gate(in_place):
    """Return a Function for `a * b`. In place, its backward overwrites what it has saved, as Liger's kernels do."""
    triton = pytest.importorskip("triton")
    global tl
    import triton.language as tl

    @triton.jit
    def multiply(a, b, out, SIZE: tl.constexpr):
        places = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
        tl.store(out + places, tl.load(a + places) * tl.load(b + places))

    def product(a, b, out):
        multiply[(a.numel() // 64,)](a.contiguous(), b, out, 64)
        return out

    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return product(a, b, torch.empty_like(a))

        @staticmethod
        def backward(ctx, grad):
            return tuple(product(grad, x, x if in_place else torch.empty_like(x)) for x in reversed(ctx.saved_tensors))

    return Gate.apply


class Gated(nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.left, self.right, self.last, self.gate = Wide(64, 64), Wide(64, 64), Wide(64, 64), gate

    def forward(self, x):
        return self.last(self.gate(self.left(x), self.right(x)))


@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-mixed"])
@pytest.mark.parametrize("how", ["eager", "in place", "compiled", "recomputed"])
def test_a_function_whose_backward_is_a_triton_kernel(host, precision, how):
    gate, compile_with = triton_gate(how == "in place"), {} if how == "compiled" else None
    assert_like_float32(host, precision, lambda: Gated(gate), compile_with, recompute_activations=how == "recomputed")


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.inputs, self.last, self.attend = nn.Linear(64, 3 * 64, bias=False), nn.Linear(64, 64), attend

    def forward(self, x):
        query, key, value = self.inputs(x).view(2, 128, 3, 1, 64).permute(2, 0, 3, 1, 4)
        return x + self.last(self.attend(query, key, value * value.sigmoid()).reshape(x.shape))


@each_precision
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_fused_attention(host, precision, kernel):
    def attend(*parts):
        with sdpa_kernel(getattr(SDPBackend, kernel)) if torch.is_autocast_enabled() else contextlib.nullcontext():
            return F.scaled_dot_product_attention(*parts, is_causal=True)

    assert_like_float32(host, precision, lambda: Attention(attend))


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_flex_attention(host, precision):
    def attend(*parts):
        return flex_attention(*parts, score_mod=lambda score, _, __, row, column: score - (row - column).abs() / 16)

    assert_like_float32(host, precision, lambda: Attention(attend), {})
