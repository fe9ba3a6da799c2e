"""DDP, ZeRO and FSDP2 on both back ends: over NCCL on up to two GPUs, or over gloo on the simulated device."""

import functools
import logging
import os
import warnings
from datetime import timedelta

from support import devices
from support.harness import Host, adamw, assert_same_update, batches, each_back_end, tolerance

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from precision_plugin._core.ranks import Ranks

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module=".*lightning")
host, TIMEOUT = Host(), timedelta(seconds=60)
SIZE, BACKEND = min(2, torch.cuda.device_count()), "gloo" if devices.SIMULATED else "nccl"
RANK = int(os.environ.get("LOCAL_RANK", 0))


def shard(self):
    if not hasattr(self.net[0].weight, "to_local"):
        for part in (self.net[0], self.net[2], self):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def zero(params):
    return ZeroRedundancyOptimizer(list(params), torch.optim.AdamW, lr=1e-2, eps=1e-3)


def fit(plugin, strategy, methods):
    """The plugin meets an overflow on the last rank, in a batch that float32 leaves out."""
    data = [(number, x + RANK, y) for number, x, y in batches(4, [] if plugin else [1])]
    module = host.module(overflows=[1] if RANK == SIZE - 1 else [], **{"optimizer": adamw, **methods})
    run = host.fit(
        plugin, module, data, strategy=strategy(), devices=SIZE, use_distributed_sampler=False, gradient_clip_val=0.1
    )
    if methods.get("configure_model"):
        module.cuda()  # the Trainer has moved the shards to the CPU, which NCCL cannot gather from
    return run, {name: getattr(v, "full_tensor", lambda v=v: v)().cpu() for name, v in module.state_dict().items()}


ddp = functools.partial(host.pl.strategies.DDPStrategy, timeout=TIMEOUT, process_group_backend=BACKEND)
fsdp = functools.partial(
    host.pl.strategies.ModelParallelStrategy, SIZE, 1, timeout=TIMEOUT, process_group_backend=BACKEND
)
for name, strategy, methods, precisions in (
    ("DDP", ddp, {}, ["16-mixed", "bf16-true"]),
    ("ZeRO", ddp, dict(optimizer=zero), ["16-mixed", "bf16-true"]),
    ("FSDP2", fsdp, dict(configure_model=shard), ["16-mixed", "bf16-mixed"]),
):
    oracle, expected = fit(None, strategy, methods)
    for wanted in each_back_end():
        for precision in precisions:
            run, found = fit(precision, strategy, methods)
            assert_same_update(found, expected, oracle.start, tolerance(precision))
            assert run.plugin.backend.startswith(wanted) and run.plugin.skipped_steps == 1
            if RANK == 0:
                print(f"{name}, {precision}, {run.plugin.backend}: passed over {dist.get_backend()} on {SIZE} rank(s)")

# A lone rank has no need of the plugin's own collectives, so try them here.
ranks, device = Ranks(), run.trainer.strategy.root_device
ranks.join(device)
assert ranks.largest(torch.tensor([RANK], dtype=torch.float64)).item() == SIZE - 1
sums = torch.tensor([[4.0, 1.0 + RANK, 0.0]] * 2, dtype=torch.float64, device=device)
assert ranks.over_shards([torch.ones(4)], sums).tolist() == [4.0, SIZE, 0.0]
