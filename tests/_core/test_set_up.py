"""A set-up that is refused changes nothing."""

from support import loops
from support.devices import DEVICE
from support.harness import adamw, assert_identical, normed_mlp, weights

import pytest
import torch
from lightning_fabric import Fabric
from torch import nn

from precision_plugin import amp
from precision_plugin.fabric import AmpPrecision as FabricPlugin

REFUSED = [dict(state_bits=8), dict(stochastic_rounding=True), dict(keep_float32=["no_such_module"])]


def looks(model):
    params = [(type(p), p.dtype, sorted(vars(p))) for p in model.parameters()]
    return params, [
        (sorted(vars(one)), len(one._forward_hooks), len(one._forward_pre_hooks)) for one in model.modules()
    ]


@pytest.mark.parametrize("options", REFUSED, ids=str)
@pytest.mark.parametrize("front_end", ["amp", "fabric"])
def test_the_model_and_the_good_optimizer_stay_as_they_were(front_end, options):
    model = loops.made(normed_mlp)
    optimizers = [adamw(model[0].parameters()), torch.optim.RMSprop(model[1:].parameters())]
    before, values = looks(model), weights(model)
    with pytest.raises(ValueError, match=r"RMSprop|no_such_module"):
        if front_end == "amp":
            amp.initialize(model, optimizers, opt_level="O2", half_dtype=torch.bfloat16, **options)
        else:
            Fabric(accelerator=DEVICE, devices=1, plugins=FabricPlugin("bf16-true", **options)).setup(
                model, *optimizers
            )
    assert looks(model) == before and not optimizers[0]._optimizer_step_pre_hooks
    assert_identical(weights(model), values)


@pytest.mark.parametrize("options", REFUSED[:2], ids=str)
def test_under_a_trainer(host, options):
    module = host.module(normed_mlp, torch.optim.RMSprop)
    before = weights(module)
    with pytest.raises(ValueError, match="RMSprop"):
        host.fit(dict(precision="bf16-true", **options), module)
    assert {type(p) for p in module.parameters()} == {nn.Parameter}
    assert_identical(weights(module), before)
