"""Moments in 8 bits are only a way to store them."""

import copy
import operator

from support.devices import DEVICE
from support.harness import adamw, assert_identical, mse, wide_mlp
from support.storage import is_coded

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from precision_plugin.optim import FusedAdamW, FusedLion, FusedSGD

READS = {
    "items": lambda own: [value for _, value in own.items()],
    "values": lambda own: list(own.values()),
    "keys": lambda own: [own[key] for key in own],
    "dict": lambda own: list(dict(own).values()),
    "unpacked": lambda own: list({**own}.values()),
    "union": lambda own: list(operator.or_(own, {}).values()),
    "pytree": lambda own: tree_leaves(dict(own)),
    "get": lambda own: [own.get("exp_avg"), own.setdefault("exp_avg_sq", None)],
}


@pytest.mark.parametrize("read", READS)
def test_every_way_of_reading_gives_float32_moments_that_can_be_edited(read):
    p = nn.Parameter(torch.randn(64, 128, device=DEVICE))
    optimizer, mask = FusedAdamW([p], state_bits=8), torch.rand_like(p) < 0.5
    p.grad = torch.randn_like(p)
    optimizer.step()
    before = copy.deepcopy(optimizer.state_dict()["state"][0])
    assert is_coded(optimizer) and len(optimizer.state[p]) == 3
    for value in READS[read](optimizer.state[p]):
        value.mul_(mask) if value.ndim else None
    assert_identical(optimizer.state[p]["exp_avg_sq"], before["exp_avg_sq"].to(DEVICE) * mask)
    assert_identical(optimizer.state[p]["exp_avg"], before["exp_avg"].to(DEVICE) * mask)
    optimizer.step()
    assert is_coded(optimizer)


@pytest.mark.parametrize("state_bits", [8, 32])
@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq"])
def test_a_checkpoint_that_lacks_a_moment_is_refused(host, key, state_bits):
    host.fit(None, host.module(wide_mlp, adamw), 2).trainer.save_checkpoint("a.ckpt")
    saved = torch.load("a.ckpt", weights_only=True)
    del saved["optimizer_states"][0]["state"][2][key]
    torch.save(saved, "a.ckpt")
    module = host.module(wide_mlp, adamw)
    with pytest.raises(ValueError, match=rf"\(96, 96\) lacks '{key}'"):
        host.fit(dict(precision="bf16-true", state_bits=state_bits), module, 2, "a.ckpt", max_epochs=2)
    assert_identical(dict(module.state_dict()), dict(saved["state_dict"]))


@pytest.mark.parametrize("rows", [10, 2000])
@pytest.mark.parametrize("then", [dict(precision="32-true", state_bits=8), None], ids=["8 bits", "no plugin"])
def test_nesterov_momentum_on_a_sparse_embedding(host, rows, then):
    def module():
        return host.module(
            lambda: nn.Embedding(rows, 4, sparse=True),
            lambda params: torch.optim.SGD(params, 0.1, momentum=0.9, nesterov=True),
            loss=lambda self, batch: mse(self((batch[1][:, 0].abs() * 3).long().clamp(max=9)), batch[2]),
        )

    host.fit(dict(precision="32-true", state_bits=8), module()).trainer.save_checkpoint("a.ckpt")
    run = host.fit(then, module(), ckpt_path="a.ckpt", max_epochs=2)
    run.assert_like(host.fit(None, module(), max_epochs=2), 0.02)


@pytest.mark.parametrize("factor", [1, 30, 1000])
def test_lion_moves_the_neighbours_of_a_large_gradient_at_float32s_rate(device, factor):
    moved = []
    for state_bits in (8, 32):
        p, generator = nn.Parameter(torch.zeros(64, 64, device=device)), torch.Generator().manual_seed(0)
        optimizer = FusedLion([p], 1e-3, state_bits=state_bits)
        for _ in range(150):
            p.grad = (torch.randn(64, 64, generator=generator) + 0.2).to(device)
            p.grad[:, 0] *= factor
            optimizer.step()
        moved.append(p[:, 1:].mean().item())
    assert moved[0] == pytest.approx(moved[1], rel=0.05)


@pytest.mark.parametrize("make", [FusedLion, FusedAdamW, lambda *a, **k: FusedSGD(*a, momentum=0.9, **k)])
def test_a_copy_of_the_state_goes_on_with_the_same_bits(device, make):
    params = [nn.Parameter(torch.ones(70, 70, device=device)) for _ in range(2)]
    first, second = (make([p], state_bits=8) for p in params)
    for _ in range(4):
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        params[0].grad = params[1].grad = (
            torch.randn(70, 70, device=device) * 10 ** torch.randn(70, device=device) ** 3 % 9
        )
        first.step()
        second.step()
        assert_identical([params[0], first.state_dict()["state"]], [params[1], second.state_dict()["state"]])
