"""The host's share of a step, which a GPU has to wait for: whole steps over tensors too small to count.

python benchmarks/host.py
"""

import os
import time
from statistics import median

import measuring
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from step import Case, Module, timed
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from precision_plugin import AmpPrecision

TENSORS, NORMS = 148, 53  # as in GPT-2, and in ResNet-50


class Tiny(Module):
    def __init__(self, kind: str) -> None:
        super().__init__(Case([(8,)] * TENSORS), torch.optim.AdamW, torch.float32)
        if kind == "one of them float64":
            self.weights[5] = nn.Parameter(self.weights[5].double())
        if kind == "as DTensors":
            mesh = init_device_mesh(measuring.DEVICE, (1,))
            self.weights = nn.ParameterList(distribute_tensor(p.detach(), mesh, [Shard(0)]) for p in self.weights)
        if "BatchNorm" in kind:
            self.norms = nn.ModuleList(nn.BatchNorm1d(8, affine=False) for _ in range(NORMS))
        self.starts: list[float] = []

    def on_train_batch_start(self, *_: object) -> None:
        self.batch_started = time.perf_counter()

    def training_step(self, batch: object, index: int) -> torch.Tensor:
        self.starts.append(time.perf_counter() - self.batch_started)
        return torch.zeros((), device=measuring.DEVICE, requires_grad=True)

    def backward(self, loss: torch.Tensor) -> None:
        for p in self.weights:
            p.grad = p.detach().clone()
        super().backward(loss)


def milliseconds(kind: str) -> list[str]:
    module: pl.LightningModule = Tiny(kind)
    plugin = timed(AmpPrecision("bf16-mixed"))
    measuring.trainer(plugin, max_epochs=1, gradient_clip_val=1.0).fit(module, range(200))
    return [f"{1e3 * median(times):.2f}" for times in (module.starts, [t for busy, t in module.times if not busy])]


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group("nccl" if measuring.GPU else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    print(measuring.hardware(), end="\n\n")
    kinds = ("plain", "one of them float64", "as DTensors", f"with {NORMS} BatchNorms")
    rows = [[kind, *milliseconds(kind)] for kind in kinds]
    measuring.print_table([f"{TENSORS} tensors, ms", "before the forward", "after the backward"], rows)
    dist.destroy_process_group()
