"""One rank of DDP on the simulated device. Lightning builds DDP on a stream of its own, and orders it with no other."""

from support import devices, simulated_cuda
from support.harness import Host, adamw, batches, mse
from support.loops import data, made

import torch
from lightning_fabric import Fabric, strategies

from precision_plugin.fabric import AmpPrecision

assert devices.SIMULATED
host, races = Host(), simulated_cuda.variable("races")
for precision in ("16-true", "bf16-true"):
    for place in ("cuda", "cpu"):
        module, strategy = host.module(optimizer=adamw), host.pl.strategies.DDPStrategy(process_group_backend="gloo")
        trainer = host.trainer(precision, strategy=strategy, use_distributed_sampler=False)
        trainer.fit(module.to(place), torch.utils.data.DataLoader(batches(3), batch_size=None))
        assert races.value == 0, (precision, place)

    strategy = strategies.DDPStrategy(process_group_backend="gloo")
    fabric = Fabric(accelerator="cuda", strategy=strategy, devices=1, plugins=AmpPrecision(precision))
    fabric.launch()
    model = made()
    model, optimizer = fabric.setup(model, adamw(model.parameters()))
    for _, x, y in data(2):
        fabric.backward(mse(model(x), y))
        optimizer.step()
    assert races.value == 0, (precision, "Fabric")
