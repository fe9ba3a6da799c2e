import copy

from support.devices import DEVICE
from support.harness import Wide, adamw, assert_identical, assert_same_update, mlp, mse, overflow, sgd, weights
from support.loops import data, made

import pytest
import torch
from torch import nn

from precision_plugin.fp16_utils import FP16_Optimizer, FP16Model, network_to_half


def dcgan():
    generator = nn.Sequential(
        nn.Unflatten(1, (8, 1, 1)),
        nn.ConvTranspose2d(8, 12, 3, bias=False),
        nn.BatchNorm2d(12),
        nn.Tanh(),
        nn.ConvTranspose2d(12, 1, 2),
    )
    critic = nn.Sequential(
        nn.Conv2d(1, 4, 2, bias=False), nn.InstanceNorm2d(4, affine=True), nn.Tanh(), nn.Conv2d(4, 1, 3), nn.Flatten()
    )
    return nn.ModuleList([generator, critic])


@pytest.mark.both
def test_a_dcgan_with_two_backwards_and_a_scheduler():
    def run(half):
        nets = made(dcgan)
        g, d = map(network_to_half, nets) if half else nets
        optimizers = [sgd(net.parameters()) for net in (g, d)]
        if half:
            optimizers = [
                FP16_Optimizer(o, dynamic_loss_scale=True, dynamic_loss_args={"init_scale": 256}) for o in optimizers
            ]
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]
        for_g, for_d = optimizers
        for _, x, y in data():
            for_d.zero_grad()
            for loss in (mse(d(y.repeat(1, 4).view(16, 1, 4, 4)), 1), mse(d(g(x).detach()), 0)):
                for_d.backward(loss / 4, update_master_grads=False) if half else (loss / 4).backward()
            if half:
                for_d.update_master_grads()
            for_d.step()
            for_g.zero_grad()
            for_g.backward(mse(d(g(x)), 1)) if half else mse(d(g(x)), 1).backward()
            for_g.step()
            for scheduler in schedulers:
                scheduler.step()
        assert (g[1].weight.dtype is torch.float16) == half and g[2].weight.dtype is d[1].weight.dtype is torch.float32
        return {name: value for name, value in weights(nets).items() if name != "0.4.bias"}

    assert_same_update(run(True), run(False), weights(made(dcgan)), 0.03)


def test_a_forward_with_two_inputs():
    class Two(Wide):
        def forward(self, a, b):
            assert a.dtype is b.dtype is torch.float16
            return super().forward(a + b)

    x = data()[0][1]
    torch.testing.assert_close(
        network_to_half(made(lambda: Two(8, 4)))(x, b=x).float(),
        made(lambda: Wide(8, 4))(2 * x),
        atol=0.01,
        rtol=0,
    )


def steps(model, optimizer, batches):
    norms = []
    for number, x, y in batches:
        optimizer.zero_grad()
        optimizer.backward(overflow(mse(model(x.half()), y), number == 1))
        norms.append(optimizer.clip_master_grads(0.1))
        optimizer.step()
        assert optimizer.overflow == (number == 1)
    return norms


def test_clipping_overflow_and_resume_with_a_plain_half_model():
    def set_up():
        model = made().half()
        return model, FP16_Optimizer(adamw(model.parameters()), dynamic_loss_scale=True)

    model, optimizer = set_up()
    norms = steps(model, optimizer, data()[:3])
    full = made()
    mse(full(data()[0][1]), data()[0][2]).backward()
    assert norms[:2] == pytest.approx([float(nn.utils.clip_grad_norm_(full.parameters(), 1)), -1], rel=0.01)
    assert optimizer.loss_scale == 32768
    resumed = set_up()
    resumed[1].load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for pair in ((model, optimizer), resumed):
        steps(*pair, data()[3:])
    assert_identical(resumed[1].state_dict()["fp32_from_fp16"], optimizer.state_dict()["fp32_from_fp16"])
    assert copy.deepcopy(optimizer).loss_scale == 32768


def test_bad_arguments_and_state():
    optimizer = FP16_Optimizer(sgd(mlp().to(DEVICE).half().parameters()), static_loss_scale=128.0)
    with pytest.raises(ValueError, match="fp32_from_fp16"):
        optimizer.load_state_dict({**optimizer.state_dict(), "fp32_from_fp16": [[]]})
    with pytest.raises(ValueError, match="scale_factor must stay 2"):
        FP16_Optimizer(sgd(mlp().parameters()), dynamic_loss_args={"scale_factor": 4})
    assert optimizer.loss_scale == 128


def test_fp16_model_takes_several_float32_inputs():
    network = nn.GRUCell(3, 3)
    inputs = torch.randn(2, 5, 3).unbind()
    expected, model = network(*inputs), FP16Model(network)
    assert model.network is network and network.weight_ih.dtype is torch.float16
    torch.testing.assert_close(model(*inputs).float(), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("keyword", ["set_to_none", "set_grads_to_None"])
def test_zero_grad_keeps_the_gradients_if_asked(keyword):
    model = network_to_half(made())
    optimizer = FP16_Optimizer(sgd(model.parameters()))
    optimizer.backward(mse(model(data(1)[0][1]), 0))
    optimizer.zero_grad(**{keyword: False})
    assert all(p.grad is not None and not p.grad.any() for p in model.parameters())
