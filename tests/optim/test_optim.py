"""The fused optimizers as users hold them, without the plugin."""

import copy
import functools
import io
import math
import pickle
import subprocess
import sys

from support.devices import DEVICE
from support.harness import assert_identical, batches, half_ended_mlp
from support.reference import Lamb, Larc, Lion, NovoGrad

import pytest
import torch
from torch.nn import Parameter

from precision_plugin import optim
from precision_plugin._kernels import choice
from precision_plugin._kernels.compiled import CompiledPlan
from precision_plugin.optim import LARC, FusedAdam, FusedAdamW, FusedLAMB, FusedSGD

PAIRS = {
    "adam": (
        lambda p: FusedAdam(p, 0.01, weight_decay=0.1, adam_w_mode=False),
        lambda p: torch.optim.Adam(p, 0.01, weight_decay=0.1),
    ),
    "apex adam": (
        lambda p: FusedAdam(p, 0.01, weight_decay=0.1),
        lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.1),
    ),
    "adamw": (lambda p: FusedAdamW(p, amsgrad=True), lambda p: torch.optim.AdamW(p, amsgrad=True)),
    "sgd": (lambda p: FusedSGD(p, 0.1, 0.9, 0.2), lambda p: torch.optim.SGD(p, 0.1, 0.9, 0.2)),
    "lamb": (lambda p: FusedLAMB(p, 0.01), lambda p: Lamb(p, 0.01)),
    "larc": (
        lambda p: LARC(FusedSGD(p, 0.1, 0.9, weight_decay=0.1)),
        lambda p: Larc(torch.optim.SGD(p, 0.1, 0.9, weight_decay=0.1)),
    ),
    "lars": (lambda p: LARC(torch.optim.SGD(p, 0.1), clip=False), lambda p: Larc(torch.optim.SGD(p, 0.1), clip=False)),
}
WITH_TWINS = ["adam", "apex adam", "adamw", "sgd"]


def fresh(dtype=torch.float32):
    torch.manual_seed(0)
    return [Parameter(torch.randn(shape, dtype=dtype).to(DEVICE)) for shape in ((5, 7), (33,))]


def loss_of(params, step):
    return sum((p - step).abs().square().mean() for p in params)


def train(optimizer, steps):
    params = optimizer.param_groups[0]["params"]
    for step in steps:
        optimizer.zero_grad()
        loss_of(params, step).backward()
        optimizer.step()
    return params


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("name", PAIRS)
def test_alone_and_under_grad_scaler(name):
    ours, theirs = PAIRS[name]
    expected = train(theirs(fresh()), [1, 2, 4])
    torch.testing.assert_close(train(ours(fresh()), [1, 2, 4]), expected)

    params, scaler = fresh(), torch.amp.GradScaler(DEVICE)
    optimizer = ours(params)
    assert isinstance(optimizer, torch.optim.Optimizer)
    for step in range(5):
        optimizer.zero_grad()
        scaler.scale(loss_of(params, step) * (math.inf if step in (0, 3) else 1)).backward()
        if step == 2:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert step or not optimizer.state
    torch.testing.assert_close(params, expected)


@pytest.mark.parametrize("name", WITH_TWINS)
@pytest.mark.parametrize("order", [1, -1])
def test_state_goes_to_torchs_twin_and_back(name, order):
    first, second = PAIRS[name][::order]
    params = fresh()
    optimizer = first(params)
    for steps, make in (([0, 1], second), ([2, 3], first)):
        train(optimizer, steps)
        state, optimizer = through_a_file(optimizer.state_dict()), make(params)
        optimizer.load_state_dict(state)
    torch.testing.assert_close(train(optimizer, [4]), train(PAIRS[name][1](fresh()), range(5)))


@pytest.mark.parametrize("make", [FusedAdam, FusedLAMB])
def test_apexs_step_per_group_loads(make):
    optimizer = make(fresh())
    params = train(optimizer, range(3))
    moments = {i: {k: s[k] for k in ("exp_avg", "exp_avg_sq")} for i, s in optimizer.state_dict()["state"].items()}
    group = {k: optimizer.defaults[k] for k in ("lr", "bias_correction", "betas", "eps", "weight_decay")}
    resumed = make(params)
    resumed.load_state_dict({"state": moments, "param_groups": [{**group, "step": 3, "params": [0, 1]}]})
    assert_identical(train(resumed, [3]), train(make(fresh()), range(4)))


@pytest.mark.parametrize("name", WITH_TWINS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_dtypes_that_no_kernel_takes(name, dtype):
    ours, theirs = PAIRS[name]
    torch.testing.assert_close(*(train(make(fresh(dtype) + fresh()), range(3)) for make in (ours, theirs)))


def test_tensor_settings_and_differentiable_steps():
    options = dict(lr=torch.tensor(0.01), betas=(torch.tensor(0.8), torch.tensor(0.9)), foreach=False)
    torch.testing.assert_close(*(train(make(fresh(), **options), range(3)) for make in (FusedAdamW, torch.optim.AdamW)))
    results = []
    for make in (FusedAdamW, torch.optim.AdamW):
        grad = torch.tensor([0.5, -2.0], requires_grad=True)
        p = torch.ones(2, requires_grad=True).clone()
        p.retain_grad()
        p.grad = grad
        make([p], lr=0.1, eps=0.5, differentiable=True).step()
        results.append(torch.autograd.grad(p.sum(), grad))
    torch.testing.assert_close(*results)


def test_apexs_own_options(device):
    p = Parameter(torch.full((9,), 2.0, device=device))
    p.grad = torch.ones_like(p)
    optimizer = FusedSGD([p], 0.1, 0.5, weight_decay=0.5, wd_after_momentum=True, set_grad_none=False)
    optimizer.step()  # 2 - 0.1 * (1 + 0.5 * 2)
    optimizer.step()  # 1.8 - 0.1 * (1.5 + 0.5 * 1.8)
    assert p.tolist() == pytest.approx([1.56] * 9)
    FusedAdam([p], lr=0.1, betas=(0.5, 0.99), bias_correction=False).step()  # 1.56 - 0.1 * 0.5 / sqrt(0.01)
    assert p.tolist() == pytest.approx([1.06] * 9)
    optimizer.zero_grad()
    assert p.grad is not None and not p.grad.any()


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_sparse_gradients(momentum):
    tables = [torch.nn.Embedding.from_pretrained(torch.ones(6, 3), freeze=False, sparse=True) for _ in range(2)]
    for table, make in zip(tables, (FusedSGD, torch.optim.SGD), strict=True):
        optimizer = make(table.parameters(), 0.1, momentum)
        for rows in ([1, 1, 2], [2, 5]):
            optimizer.zero_grad()
            table(torch.tensor(rows)).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(tables[0].weight, tables[1].weight)
    optimizer = FusedAdam(tables[0].parameters())
    with pytest.raises(RuntimeError, match="SparseAdam"):
        optimizer.step()
    assert not optimizer.state


@pytest.mark.parametrize("name", ["adamw", "sgd", "lamb", "larc"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_copies_and_reloads_continue_bit_for_bit(name, dtype):
    make = PAIRS[name][0]
    optimizer = make(fresh(dtype))
    params = train(optimizer, range(2))
    copies = [copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer)), make(copy.deepcopy(params))]
    for twin in copies[1:]:
        twin.load_state_dict(through_a_file(optimizer.state_dict()))
    train(optimizer, [2])
    for twin in copies:
        assert_identical(train(twin, [2]), params)
        assert_identical(twin.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("name", ["adamw", "larc"])
def test_hooks_schedulers_and_autograd_see_the_step(name):
    params, calls = fresh(), []
    optimizer = PAIRS[name][0](params)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    scheduler, rate = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), optimizer.param_groups[0]["lr"]
    stale = params[0].square().sum()
    train(optimizer, [0])
    scheduler.step()
    assert calls == [1] and optimizer.param_groups[0]["lr"] == rate / 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_replaced_storage_is_followed_and_a_wrong_shape_is_refused():
    runs = []
    for make in (FusedAdamW, torch.optim.AdamW):
        optimizer = make(fresh())
        params = train(optimizer, [0])
        params[0].data = params[0].data.t().contiguous().t()
        runs.append(train(optimizer, [1]))
    torch.testing.assert_close(*runs)
    optimizer = FusedAdamW(fresh())
    params = train(optimizer, [0])
    before, params[1].data = params[0].clone(), torch.ones(99, device=DEVICE)
    with pytest.raises(ValueError, match=r"shape \(33,\).*\(99,\)"):
        train(optimizer, [1])
    assert_identical(params[0], before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: FusedAdam(p, lr=-1), "lr=-1"),
        (lambda p: FusedAdam(p, eps=math.nan), "eps=nan"),
        (lambda p: FusedAdamW(p, betas=(0.9, 1.0)), "below 1"),
        (lambda p: FusedAdam(p, 1e-3, True), "by keyword"),
        (lambda p: FusedAdam(p, adam_w_mode=True, decoupled_weight_decay=False), "only one"),
        (lambda p: FusedSGD(p, 0.1, nesterov=True), "momentum above 0"),
        (lambda p: FusedLAMB(p, amsgrad=True), "FusedAdamW"),
        (lambda p: LARC(p), "wraps an optimizer"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(fresh())


@pytest.mark.parametrize("broken_for_halves", [False, True])
def test_a_failed_self_check_warns_once_and_falls_back(monkeypatch, new_back_end, broken_for_halves):
    def update(plan, control, real=CompiledPlan.update):
        spared = [(p, p.clone()) for p in plan._table.weights if (p.dtype is not torch.float32) == broken_for_halves]
        real(plan, control)
        for p, before in spared:
            p.copy_(before)

    monkeypatch.setattr(CompiledPlan, "update", update)
    with pytest.warns(UserWarning, match="failed their self-check") as caught:
        params = train(FusedAdamW(fresh()), range(3))
    assert len(caught) == 1
    torch.testing.assert_close(params, train(torch.optim.AdamW(fresh()), range(3)))


def test_an_unknown_back_end_is_refused(monkeypatch, new_back_end):
    monkeypatch.setenv(choice.VARIABLE, "sse")
    with pytest.raises(ValueError, match="one of: avx512"):
        train(FusedSGD(fresh()), [0])


def test_plain_loops_do_not_import_lightning():
    code = "import sys; from precision_plugin import amp, fp16_utils, optim; "
    code += "print([m for m in sys.modules if 'lightning' in m])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("disorder", ["state", "parameters", "tuple", "gaps"])
def test_each_parameter_finds_its_own_state_in_any_order(device, disorder):
    results = []
    for make in (FusedAdamW, torch.optim.AdamW):
        torch.manual_seed(0)
        params = [Parameter(torch.randn(5, device=device)) for _ in range(40)]
        optimizer = make([{"params": params[:25]}, {"params": params[25:], "lr": 0.1}], lr=0.3)
        for step in range(5):
            for index, p in enumerate(params):
                p.grad = None if disorder == "gaps" and (index + step) % 3 == 0 else torch.randn_like(p)
            optimizer.step()
            if disorder == "state":
                for p in params[step::4]:
                    optimizer.state[p] = optimizer.state.pop(p)
            for group in optimizer.param_groups if disorder in ("parameters", "tuple") else ():
                group["params"] = (tuple if disorder == "tuple" else list)(reversed(group["params"]))
        results.append(params)
    torch.testing.assert_close(*results)


def test_state_that_the_user_deletes_or_replaces_is_followed(device):
    results = []
    for make in (FusedSGD, torch.optim.SGD):
        torch.manual_seed(0)
        params = [Parameter(torch.randn(5, device=device)) for _ in range(3)]
        optimizer = make(params, lr=0.1, momentum=0.9, dampening=0.5, foreach=False)
        for step in range(4):
            for p in params:
                p.grad = torch.randn_like(p)
            optimizer.step()
            if step == 0:
                del optimizer.state[params[0]]
            if step == 1:
                optimizer.state[params[1]]["momentum_buffer"] = None
            optimizer.state[params[2]]["momentum_buffer"] = torch.ones(5, device=device)
        results.append(params)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (functools.partial(optim.FusedAdam, master_weights=True), torch.optim.Adam),
        (functools.partial(optim.FusedMixedPrecisionLamb, reduced_precision_dtype=torch.float16), Lamb),
    ],
    ids=["adam", "lamb"],
)
def test_an_optimizer_with_masters_keeps_small_updates_across_a_resume(dtype, ours, theirs):
    p = torch.nn.Parameter(torch.randn(100).to(dtype))
    start, twin = p.detach().float(), torch.nn.Parameter(p.detach().float())
    optimizer, oracle = ours([p], lr=1e-4), theirs([twin], lr=1e-4)
    for step in range(100):
        p.grad, twin.grad = torch.ones_like(p), torch.ones_like(twin)
        optimizer.step()
        oracle.step()
        if step % 10 == 3:
            saved, p = copy.deepcopy(optimizer.state_dict()), torch.nn.Parameter(p.detach().clone())
            (optimizer := ours([p], lr=1e-4)).load_state_dict(saved)
    assert (start - twin).min() > 0.005
    torch.testing.assert_close(optimizer.state_dict()["state"][0]["master_param"], twin.detach())


@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-true"])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optim.FusedLion, Lion),
        (optim.FusedNovoGrad, NovoGrad),
        (optim.FusedMixedPrecisionLamb, Lamb),
        *((functools.partial(one, eps=0.01), functools.partial(torch.optim.Adagrad, eps=0.01))
          for one in (optim.FusedAdagrad, torch.optim.Adagrad)),
    ],
    ids=["lion", "novograd", "lamb", "adagrad", "torch's adagrad"],
)  # fmt: skip
def test_each_rule_trains_skips_and_resumes_under_the_plugin(host, precision, ours, theirs):
    def fit(plugin, make, data, path=None, **options):
        module = host.module(half_ended_mlp, functools.partial(make, lr=0.01), overflows=[0, 2])
        return host.fit(plugin, module, data, path, gradient_clip_val=0.1, **options)

    whole = fit(precision, ours, 5, max_epochs=2)
    whole.assert_like(fit(None, theirs, batches(5, [0, 2]), max_epochs=2), 0.25 if ours is optim.FusedLion else None)
    fit(precision, ours, 5).trainer.save_checkpoint("a.ckpt")
    assert_identical(fit(precision, ours, 5, "a.ckpt", max_epochs=2).weights, whole.weights)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (optim.FusedLion, dict(betas=(0.9, 1)), "betas.*at least 0 and below 1"),
        (optim.FusedLion, dict(state_bits=4), "state_bits=4.*8 or 32"),
        (optim.FusedAdagrad, dict(lr_decay=-1), "lr_decay.*0 or more"),
        (optim.FusedNovoGrad, dict(norm_type=1), "norm_type=1.*Pass 2, or 0"),
        (optim.FusedNovoGrad, dict(amsgrad=True), "Drop amsgrad"),
        (optim.FusedMixedPrecisionLamb, dict(reduced_precision_dtype="half"), "reduced_precision_dtype.*torch.float16"),
    ],
)
def test_a_bad_setting_is_refused_with_its_range(make, options, message):
    with pytest.raises(ValueError, match=message):
        make([torch.nn.Parameter(torch.ones(3))], **options)
