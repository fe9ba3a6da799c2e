"""Three gloo ranks evaluate a model in which two of them talk. The forward overflows on the first alone."""

from datetime import timedelta

from support.overflowing import calm_energy, loud_at

import pytest
import torch
import torch.distributed as dist
from lightning_fabric import Fabric

from precision_plugin.fabric import AmpPrecision

fabric = Fabric(accelerator="cpu", devices=3, strategy="ddp", plugins=AmpPrecision("16-mixed"))
fabric.launch()
pair, calls = dist.new_group([0, 1], timeout=timedelta(seconds=30)), torch.ones(())
torch.manual_seed(0)
net = calm_energy()
if fabric.global_rank < 2:
    net[0].register_forward_pre_hook(lambda *_: dist.all_reduce(calls, group=pair))
model = fabric.setup_module(net).eval()
((_, x, _),) = loud_at(1, [0] if fabric.global_rank == 0 else [])

with torch.no_grad():
    if fabric.global_rank == 0:
        with pytest.raises(FloatingPointError, match="only some of the ranks"):
            model(x)
    else:
        assert model(x).isfinite().all()
assert calls == (2 if fabric.global_rank < 2 else 1)
fabric.barrier()
