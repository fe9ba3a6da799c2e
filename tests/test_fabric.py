import importlib

from support.devices import DEVICE
from support.harness import (
    HALF_PRECISIONS,
    adamw,
    assert_identical,
    assert_same_update,
    mse,
    normed_mlp,
    overflow,
    sgd,
    stored_dtypes,
    tolerance,
    weights,
)
from support.loops import data, made

import pytest
import torch

from precision_plugin.fabric import AmpPrecision

in_both_namespaces = pytest.mark.parametrize("set_up", ["lightning_fabric", "lightning.fabric"], indirect=True)


@pytest.fixture
def set_up(request):
    def set_up(precision, make=sgd):
        plugin = precision and AmpPrecision(init_scale=1024)
        fabric = importlib.import_module(getattr(request, "param", "lightning_fabric")).Fabric(
            accelerator=DEVICE, devices=1, precision=precision, plugins=plugin
        )
        model = made(normed_mlp)
        return fabric, plugin, *fabric.setup(model, make(model.parameters()))

    return set_up


def train(fabric, plugin, model, optimizer, batches, **clip):
    for number, x, y in batches:
        optimizer.zero_grad()
        fabric.backward(mse(model(x), y))
        fabric.backward(overflow(model(x).square().mean(), number == 1), **({"loss_id": "size"} if plugin else {}))
        for _ in range(2 if clip else 0):
            fabric.clip_gradients(model, optimizer, **clip)
        optimizer.step()
    return weights(model)


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("clip", [{}, dict(max_norm=0.1), dict(clip_val=0.01)], ids=str)
def test_scaling_clipping_and_loss_ids(set_up, precision, clip):
    parts = set_up(precision)
    expected = train(*set_up(None), data(without=[1]), **clip)
    assert_same_update(train(*parts, data(), **clip), expected, weights(made(normed_mlp)), tolerance(precision))
    plugin = parts[1]
    assert plugin.skipped_steps == 1
    assert (stored_dtypes(parts[2].module)["2.weight"] is torch.float32) == ("mixed" in precision)
    assert [plugin.get_scale(), plugin.get_scale("size")] == ([1024, 512] if precision[0] == "1" else [1, 1])


@in_both_namespaces
def test_float32_is_bit_identical(set_up):
    assert_identical(*(train(*set_up(p, adamw), data(without=[1]), max_norm=0.1) for p in ("32-true", None)))


def state_of(parts):
    return dict(zip(("amp", "model", "optimizer"), parts[1:], strict=True))


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("stepped_before", [False, True])
@pytest.mark.both
def test_a_resume_is_bit_identical(set_up, precision, stepped_before):
    whole, resumed = set_up(precision, adamw), set_up(precision, adamw)
    train(*whole, data()[:3])
    whole[0].save("a.ckpt", state_of(whole))
    train(*resumed, data()[:stepped_before])
    resumed[0].load("a.ckpt", state_of(resumed))
    resumed[0].save("b.ckpt", state_of(resumed))
    resumed[0].load("b.ckpt", state_of(resumed))
    assert_identical(train(*resumed, data()[3:]), train(*whole, data()[3:]))
    assert resumed[1].get_scale("size") == whole[1].get_scale("size")


@in_both_namespaces
def test_a_resume_without_the_plugins_state_keeps_the_moments_digits(set_up):
    first, second = set_up("16-mixed", adamw), set_up("16-true", adamw)
    train(*first, data(1))
    first[0].save("a.ckpt", state_of(first))
    second[0].load("a.ckpt", {"model": second[2], "optimizer": second[3]})
    assert_identical(second[3].state_dict()["state"], first[3].state_dict()["state"])


@pytest.mark.both
@in_both_namespaces
def test_grad_and_step_together(set_up):
    fabric, plugin, model, optimizer = set_up("16-mixed")
    for number, x, _ in data(3):
        optimizer.zero_grad()
        (slope,) = plugin.grad(overflow(model(x.requires_grad_())[:, 0].square().sum(), number == 1), x)
        fabric.backward(slope.square().mean())
        assert plugin.step_together(optimizer) == (number != 1)
    assert [plugin.get_scale("grad"), plugin.get_scale()] == [512, 1024]
