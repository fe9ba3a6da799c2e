"""Moments in 8 bits and stochastic rounding, on every back end."""

import functools
import math

from support.harness import assert_identical
from support.reference import Lamb, Lion

import pytest
import torch
from torch.nn import Parameter

from precision_plugin import _kernels
from precision_plugin._kernels.backend import Control
from precision_plugin._kernels.formats import join, master_of
from precision_plugin._store import give_masters
from precision_plugin.optim import FusedAdamW, FusedLAMB, FusedLion, FusedSGD
from precision_plugin.optim._stepping import Update

TWINS = {
    "adamw": (FusedAdamW, torch.optim.AdamW),
    "sgd": (functools.partial(FusedSGD, momentum=0.9), functools.partial(torch.optim.SGD, momentum=0.9)),
    "lamb": (FusedLAMB, Lamb),
    "lion": (FusedLion, Lion),
}
SIZE = 4096
HARD_CASES = {
    "tiny gradients": lambda step, index: 1e-6,
    "one in 32 is a thousand times larger": lambda step, index: torch.where(index % 32 == 0, 1000.0, 1.0),
    "half drop tenfold": lambda step, index: torch.where((index % 2 == 0) & (step >= 100), 0.1, 1.0),
}


def held(optimizer):
    """The state as it is stored. Asking for a moment by name would give float32."""
    return [[value.clone() for value in dict.values(own)] for own in optimizer.state.values()]


@pytest.mark.parametrize("case", HARD_CASES)
def test_updates_keep_float32s_size_in_the_hard_cases(device, case):
    params = [Parameter(torch.zeros(SIZE, device=device)) for _ in range(2)]
    optimizers = (
        FusedAdamW(params[:1], 1.0, weight_decay=0, state_bits=8),
        torch.optim.AdamW(params[1:], 1.0, weight_decay=0),
    )
    index = torch.arange(SIZE, device=device)
    for step in range(1, 601):
        grad = (torch.randn(SIZE, device=device) + 0.2) * HARD_CASES[case](step, index)
        for p, optimizer in zip(params, optimizers, strict=True):
            p.grad = grad
            p.data.zero_()
            optimizer.step()
        for some in (index % 32 == 0, index % 32 == 2, index % 2 == 1) if step % 100 == 0 else ():
            ours, theirs = (p.detach()[some] for p in params)
            assert float(ours.norm() / theirs.norm()) == pytest.approx(1, abs=0.15)
            assert torch.cosine_similarity(ours, theirs, 0) > 0.95
    assert sum(value.nbytes for value in held(optimizers[0])[0]) < 2.2 * SIZE


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_each_rule_follows_its_float32_twin_whatever_the_shape(device, name, dtype):
    starts = [torch.randn(shape, device=device).to(dtype) for shape in ((5,), (4097,), (3, 5501), (70, 67))]
    starts[-1] = starts[-1].t()
    ours, theirs = [Parameter(s.clone()) for s in starts], [Parameter(s.float().clone()) for s in starts]
    optimizers = TWINS[name][0](ours, 1e-2, state_bits=8, master_weights=True), TWINS[name][1](theirs, 1e-2)
    for _ in range(8):
        for p, twin in zip(ours, theirs, strict=True):
            p.grad = torch.randn_like(p)
            twin.grad = p.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    for p, twin, start in zip(ours, theirs, starts, strict=True):
        assert (join(p, master_of(p)) - twin).norm() <= (0.15 if name == "lion" else 0.04) * (twin - start).norm()
    assert [any(value.dtype is torch.uint8 for value in own) for own in held(optimizers[0])] == [False] + 3 * [True]


@pytest.mark.parametrize("name", TWINS)
def test_a_skipped_step_leaves_the_codes_and_a_saved_state_loses_no_bit(device, name):
    params = [Parameter(torch.ones(SIZE + 77, device=device)) for _ in range(2)]
    first, second = (TWINS[name][0]([p], 1e-2, state_bits=8) for p in params)
    for step in range(6):
        grad = torch.randn_like(params[0]) * torch.logspace(-25, 10, SIZE + 77, device=device) * (step != 3)
        for p, optimizer in zip(params, (first, second), strict=True):
            p.grad = grad.clone()
            optimizer.step()
        second.load_state_dict(second.state_dict())
        before = held(first)
        params[0].grad[7] = math.inf
        Update(first, first._rule).run(Control(_kernels.measure([params[0].grad])[0]))
        assert_identical(held(first), before)
    assert_identical(*params)
    assert_identical(first.state_dict()["state"], second.state_dict()["state"])


def test_weights_that_never_get_a_gradient_stay_beside_ones_that_do(device):
    """As the rows of an embedding do."""
    p = Parameter(torch.ones(SIZE, device=device))
    optimizer = FusedAdamW([p], 0.1, weight_decay=0, state_bits=8)
    for _ in range(20):
        p.grad = torch.randn_like(p) * (torch.arange(SIZE, device=device) % 100 < 30)
        optimizer.step()
    assert_identical(p == 1, p.grad == 0)


def rounded_at_random(params, grads, steps=1):
    optimizer = FusedSGD(params, lr=1.0)
    for _ in range(steps):
        for p, grad in zip(params, grads, strict=True):
            p.grad_dtype = None
            p.grad = grad
        Update(optimizer, optimizer._rule, rounded_steps=0).run(Control())
    return [p.detach().double() for p in params]


@pytest.mark.parametrize("start", [1.0, -1.5, 2.0**-100])
@pytest.mark.parametrize("share", [0.0, 0.01, 0.25, 0.5, 0.9])
def test_rounding_is_unbiased_and_leaves_torchs_generator_alone(device, start, share):
    count, gap = 40_000, math.copysign(2.0 ** (math.floor(math.log2(abs(start))) - 7), start)
    params = [Parameter(torch.full((count,), start, dtype=torch.bfloat16, device=device)) for _ in range(2)]
    before = torch.get_rng_state()
    results = rounded_at_random(params, 2 * [torch.full((count,), -share * gap, device=device)])
    first, second = ((result - start) / gap for result in results)
    assert set(first.tolist()) <= {0, 1}
    assert float(first.mean()) == pytest.approx(share, abs=4 * math.sqrt(share * (1 - share) / count))
    for together in (first * second, first * first.roll(1)):  # tensors and neighbours draw apart
        assert float(together.mean()) == pytest.approx(share**2, abs=0.01)
    assert_identical(torch.get_rng_state(), before)


def test_updates_too_small_for_bfloat16_add_up(device):
    p = Parameter(torch.ones(2000, dtype=torch.bfloat16, device=device))
    (result,) = rounded_at_random([p], [torch.full((2000,), -(2.0**-11), device=device)], steps=320)
    moves = (result - 1) * 2**7  # 320 independent draws of one in 16 each
    assert float(moves.mean()) == pytest.approx(20, abs=0.4)
    assert float(moves.var()) == pytest.approx(320 / 16 * 15 / 16, rel=0.15)


def test_a_weight_with_a_master_is_not_rounded_at_random(device):
    p = Parameter(torch.ones(100, dtype=torch.bfloat16, device=device))
    give_masters([p])
    rounded_at_random([p], [torch.full((100,), -(2.0**-11), device=device)])
    assert (join(p, master_of(p)) == 1 + 2.0**-11).all()


def test_the_draws_do_not_depend_on_the_thread_count(device):
    results, before = [], torch.get_num_threads()
    for threads in (1, 3):
        torch.manual_seed(0)
        params = [Parameter(torch.randn(size, device=device).bfloat16()) for size in (100_003, 7)]
        optimizer = FusedAdamW(params, state_bits=8)
        torch.set_num_threads(threads)
        try:
            for _ in range(2):
                for p in params:
                    p.grad = torch.randn_like(p)
                Update(optimizer, optimizer._rule, rounded_steps=0).run(Control())
        finally:
            torch.set_num_threads(before)
        results.append([params, held(optimizer)])
    assert_identical(*results)
