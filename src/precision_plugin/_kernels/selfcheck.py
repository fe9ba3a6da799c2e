"""A quick comparison of a compiled back end with torch, made before its first use on a device."""

import itertools

import torch

from precision_plugin._kernels import torch_ops
from precision_plugin._kernels.interface import Control, Hyper, Row, Rule
from precision_plugin._kernels.masters import blank_master, join
from precision_plugin._kernels.native import Native

Cases = list[tuple[torch.dtype, int, int]]  # with size and offset

# A view that is not aligned, and two chunks with a tail. CUDA has other kernels once halves join them.
# The small one comes first: MKL's cos, sin and sqrt can be inexact if several threads make their first call.
# See https://github.com/pytorch/pytorch/issues/188792.
_FLOAT32: Cases = [(torch.float32, 37, 1), (torch.float32, 16_421, 0)]
_MIXED: Cases = [*_FLOAT32, (torch.float16, 45, 0), (torch.bfloat16, 45, 0)]


def _rows(rule: Rule, cases: Cases, device: torch.device) -> list[Row]:
    hyper = Hyper(0.1, 0.9, 0.5, 1e-3, 0.1, decoupled=True)
    rows: list[Row] = []
    for dtype, size, offset in cases:
        ramp = torch.arange(size + offset, dtype=torch.float32, device="cpu")
        weight, grad = (values.to(device, dtype)[offset:] for values in (ramp.cos(), ramp.sin() * 8))
        master = None if dtype is torch.float32 else blank_master(weight)
        first = torch.full_like(weight, 0.25, dtype=torch.float32)
        if rule is Rule.SGD:
            rows.append((hyper, weight, grad, master, None, first, None, None))
        else:
            rows.append((hyper, weight, grad, master, first.new_ones(()), first, first.clone(), None))
    return rows


@torch.inference_mode(False)
@torch.no_grad()
def check(backend: Native) -> None:
    """Raise if either pass of any rule differs from torch's result."""
    for rule, cases in itertools.product((Rule.ADAM, Rule.SGD, Rule.LAMB), (_FLOAT32, _MIXED)):
        ours, theirs = _rows(rule, cases, backend.device), _rows(rule, cases, torch.device("cpu"))
        measured = backend.measure(backend.plan(Rule.MEASURE, [row[2] for row in ours]), 1.0)
        expected = torch_ops.with_total(torch_ops.measure([row[2] for row in theirs], 1.0))
        if not torch.allclose(measured.cpu(), expected, rtol=1e-4):
            raise ArithmeticError("the gradient norm differs from torch's")
        plan = backend.plan(rule, ours)  # as in a step, one plan serves both passes
        backend.update(plan, Control(backend.total(plan), unscale=0.125, max_norm=50.0))
        torch_ops.update(rule, theirs, Control(expected[0], unscale=0.125, max_norm=50.0))
        for mine, other in zip(ours, theirs, strict=True):
            if not torch.allclose(join(mine[1], mine[3]).cpu(), join(other[1], other[3]), atol=1e-5):
                raise ArithmeticError(f"the {rule.name} update of {mine[1].dtype} differs from torch's")
