"""Stacks of linear layers, whose programs read and write their weights, and a single layer."""

import torch
from torch import Tensor, nn
from torch.optim import swa_utils

from workloads.program import Program, mlp, regression, sized

SIZES = dict(toy=(8, 16, 3), small=(32, 128, 8), large=(256, 768, 8), gpu=(4096, 4096, 8))


def stack(rows: int, width: int, layers: int) -> Program:
    return Program([mlp(*[width] * (layers + 1))], [torch.randn(rows, width), torch.randn(rows, width)], [regression])


@sized(**SIZES)
def weight_average(rows: int, width: int, layers: int) -> Program:
    program = stack(rows, width, layers)
    (model,) = program.networks
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999))
    return program._replace(after_batch=lambda: average.update_parameters(model), copies=[average])


def penalised(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return regression(model, inputs, targets) + 1e-4 * sum(p.square().sum() for p in model.parameters())


@sized(**SIZES)
def weight_penalty(rows: int, width: int, layers: int) -> Program:
    return stack(rows, width, layers)._replace(losses=[penalised])


@sized(**SIZES)
def own_optimizer(rows: int, width: int, layers: int) -> Program:
    """Neither torch nor the plugin has a fused RMSprop, so it runs its own code for everyone."""
    return stack(rows, width, layers)._replace(optimizer=torch.optim.RMSprop)


@sized(toy=(16, 16), small=(16, 16), large=(2048, 1024), gpu=(32_768, 8192))
def one_layer(rows: int, width: int) -> Program:
    program = stack(rows, width, 1)
    return program._replace(networks=[program.networks[0][0]])
