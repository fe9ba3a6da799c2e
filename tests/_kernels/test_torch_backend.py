"""What the torch back end asks of a device. test_kernels.py checks its results."""

import collections

from support.harness import HALF_PRECISIONS, Wide, adamw, assert_identical, normed_mlp, sgd
from support.storage import with_master

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from precision_plugin import _kernels
from precision_plugin._kernels import choice
from precision_plugin._store import unrounded_copy
from precision_plugin.optim import FusedAdamW, FusedLAMB, FusedSGD

OPTIMIZERS = {"adamw": adamw, "sgd": sgd, "lamb": FusedLAMB}


@pytest.fixture(autouse=True)
def _on_torch(monkeypatch, new_back_end):
    monkeypatch.setenv(choice.VARIABLE, "torch")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.overloadpacket.__name__] += 1
        return function(*args, **(kwargs or {}))


def operations_of_a_step(host, precision, layers, make, **options):
    """From the end of the last backward to the end of its step, with the parameters in two groups."""
    operations = Operations()

    class Counting(host.AmpPrecision):
        def post_backward(self, tensor, module):
            if module.global_step == 2:
                operations.__enter__()
            return super().post_backward(tensor, module)

        def optimizer_step(self, optimizer, model, **arguments):
            super().optimizer_step(optimizer, model=model, **arguments)
            if model.global_step == 2:
                operations.__exit__(None, None, None)

    def two_groups(params):
        first, *others = params
        return make([{"params": [first]}, {"params": others}])

    def net():
        return nn.Sequential(*(Wide(8, 8) for _ in range(layers)), nn.Linear(8, 4))

    run = host.fit(Counting(precision, init_scale=1024), host.module(net, two_groups), 3, **options)
    assert (run.plugin.backend, run.plugin.skipped_steps) == ("torch", 0)
    return operations.counts


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("clip", [None, "norm", "value"])
def test_operations_do_not_grow_with_the_tensors(host, precision, name, clip):
    if (name, clip) == ("lamb", "value"):
        pytest.skip("that clip is a step of its own")
    options = dict(gradient_clip_val=clip and 0.1, gradient_clip_algorithm=clip)
    few, many = (operations_of_a_step(host, precision, layers, OPTIMIZERS[name], **options) for layers in (2, 12))
    assert few == many and few["_foreach_norm"] > 0 and not few["_local_scalar_dense"]
    assert name == "lamb" or few[f"_fused_{name}_"] == 2


@pytest.mark.parametrize("make", [FusedAdamW, FusedLAMB, lambda params: FusedSGD(params, momentum=0.9)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_a_step_needs_no_value_on_the_host(make, dtype):
    """Meta tensors have none to give."""
    params = [torch.ones(shape, dtype=dtype, device="meta") for shape in ((3, 4), (), (5,))]
    optimizer = make(params)
    optimizer.param_groups[0]["max_grad_norm"] = 0  # the first step looks for a skip before it creates state
    for p in params:
        p.grad = torch.ones_like(p)
    optimizer.step()
    optimizer.param_groups[0]["max_grad_norm"] = 1.0
    optimizer.grad_scale, optimizer.found_inf = torch.ones(2, device="meta")
    versions = [p._version for p in params]
    optimizer.step()
    assert all(p._version > before for p, before in zip(params, versions, strict=True))


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("make", [sgd, adamw])
def test_it_trains_leaves_true_gradients_and_resumes_bit_for_bit(host, precision, make):
    def fit(path=None, **options):
        module = host.module(normed_mlp, make, [1], on_train_end=lambda self: self.trainer.save_checkpoint("a.ckpt"))
        return host.fit(precision, module, 3, path, gradient_clip_val=0.1, **options)

    run, oracle = host.compare(precision, 4, [1], net=normed_mlp, optimizer=make)
    for p, twin in zip(run.module.parameters(), oracle.module.parameters(), strict=True):
        assert (p.grad - twin.grad).norm() < 0.1 * twin.grad.norm()
    uninterrupted = fit(max_epochs=2)
    fit()
    assert_identical(fit("a.ckpt", max_epochs=2).weights, uninterrupted.weights)


@pytest.mark.parametrize("name", ["adamw", "lamb"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.cpu
def test_tensors_larger_than_a_bucket(monkeypatch, name, dtype):
    results = []
    for back_end in ("torch", ""):
        monkeypatch.setenv(choice.VARIABLE, back_end)
        choice.choice_for.cache_clear()
        torch.manual_seed(0)
        shapes = (7,), (1100, 1001), (300_000,), (300_000,), (9,)
        params = [with_master(torch.randn(shape), dtype) for shape in shapes]
        optimizer = (FusedAdamW if name == "adamw" else FusedLAMB)(params, lr=0.1)
        for _ in range(2):
            for p in params:
                p.grad = torch.randn_like(p)
            optimizer.step()
        results.append([[unrounded_copy(p) for p in params], optimizer.state_dict()["state"]])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_fused_optimizer_that_ignores_the_skip_is_not_used(monkeypatch):
    """A device may accept `found_inf` and pay no heed to it."""
    from precision_plugin._kernels.rules import Operands

    monkeypatch.setattr(Operands, "found_inf", None)
    p = torch.ones(3)
    p.grad, optimizer = torch.ones(3), FusedAdamW([p])
    optimizer.step()
    before, optimizer.found_inf = p.clone(), torch.ones(())
    optimizer.step()
    assert_identical(p, before)


def test_rocm_gets_torch_operations_and_no_advice_about_nvidias_tools(monkeypatch):
    monkeypatch.delenv(choice.VARIABLE)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert choice.Choice(torch.device("cuda:0")).reason == "there are no kernels for ROCm"


class RoundsScalars(TorchDispatchMode):
    """As on a GPU, where a factor without dimensions takes the dtype of the other operand."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._foreach_mul_.Tensor and args[1].is_cuda:
            return function(args[0], args[1].to(args[0][0].dtype))
        return function(*args, **(kwargs or {}))


@pytest.mark.cuda
def test_a_clip_of_bfloat16_gradients_does_not_round_its_factor():
    grads = [torch.randn(shape, device="cuda").bfloat16() for shape in [(64, 64), (100,), ()]]
    factor = torch.tensor(0.5019, device="cuda")  # bfloat16 has 0.5 and 0.5039
    expected = [(grad.float() * factor).bfloat16() for grad in grads]
    with RoundsScalars():
        _kernels.measure(grads, factor)
    assert_identical(grads, expected)
