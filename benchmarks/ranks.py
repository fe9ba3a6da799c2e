"""The bytes that each rank holds after a step, per parameter of the whole model.

    python benchmarks/ranks.py

The ranks are gloo processes on this machine's loopback. The model is 16 layers of 1,024 by 1,024, with AdamW. The
figure is the growth of the resident size, the largest over the ranks, so DDP's buckets count too.
"""

import ctypes
import gc
import os
import tempfile
from pathlib import Path

import measuring
import torch
import torch.distributed as dist
from lightning_fabric import Fabric
from lightning_fabric.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from precision_plugin.fabric import AmpPrecision

LAYERS, WIDTH = 16, 1024
SETTINGS = {
    "bf16-mixed": dict(precision="bf16-mixed"),
    "bf16-true": dict(precision="bf16-true"),
    "8 bits": dict(precision="bf16-true", state_bits=8),
    "8 bits, stochastic": dict(precision="bf16-true", state_bits=8, stochastic_rounding=True),
}
ENGINES = ["DDP", "ZeRO", "FSDP2"]


def shard(model: nn.Module, mesh: dist.DeviceMesh) -> nn.Module:
    for part in (*model.children(), model):
        fully_shard(part, mesh=mesh["data_parallel"])
    return model


def held(engine: str, setting: str, layers: int) -> float:
    size = dist.get_world_size()
    strategy = ModelParallelStrategy(shard, size, 1) if engine == "FSDP2" else DDPStrategy(gradient_as_bucket_view=True)
    fabric = Fabric(accelerator="cpu", devices=size, strategy=strategy, plugins=AmpPrecision(**SETTINGS[setting]))
    fabric.launch()
    gc.collect()
    base = measuring.resident()
    model = fabric.setup(nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers))))
    params = list(model.parameters())
    optimizer = fabric.setup_optimizers(
        ZeroRedundancyOptimizer(params, torch.optim.AdamW) if engine == "ZeRO" else torch.optim.AdamW(params)
    )
    for _ in range(3):
        optimizer.zero_grad()
        fabric.backward(model(torch.randn(1, WIDTH)).square().mean())
        optimizer.step()
    return float(fabric.all_reduce(torch.tensor(measuring.resident() - base), reduce_op="max")) / (layers * WIDTH**2)


def run(rank: int, size: int, store: Path) -> None:
    ctypes.CDLL(None).mallopt(-3, 2**17)  # M_MMAP_THRESHOLD: a freed tensor goes back to the system at once
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=size)
    for engine in ENGINES:
        found = [
            [held(engine, setting, layers) for layers in (4, LAYERS)][1] for setting in SETTINGS
        ]  # the first loads all code
        if rank == 0:
            measuring.print_row([engine, size, *(f"{value:.1f}" for value in found)])


def main() -> None:
    header = ["bytes per parameter", "ranks", *SETTINGS]
    for row in (header, ["---"] * len(header)):
        measuring.print_row(row)
    for size in (1, 2, 4):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(run, (size, Path(folder, "store")), size)


if __name__ == "__main__":
    main()
