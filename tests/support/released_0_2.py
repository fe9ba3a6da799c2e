"""Wrote fixtures/0.2.0, with that version installed: what its users may have stored."""

import pickle
from pathlib import Path

from support import FIXTURES

import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric
from torch import nn

import precision_plugin
from precision_plugin import AmpPrecision, PrecisionAudit, PrecisionReport, amp, fabric, fp16_utils, optim

FOLDER = FIXTURES / "0.2.0"
SETTINGS = {
    **{name: dict(precision=name) for name in ("16-mixed", "bf16-mixed", "16-true", "bf16-true", "32-true")},
    "8-bits": dict(precision="bf16-true", state_bits=8),
    "6-bytes": dict(precision="bf16-true", state_bits=8, stochastic_rounding=True),
    "spikes": dict(precision="16-mixed", skip_spikes=6.0),
}
BATCHES = 24


def network(name):
    """A layer must have 4,096 weights for its moments to take 8 bits."""
    torch.manual_seed(0)
    width = 512 if name in ("8-bits", "6-bytes") else 4
    return nn.Sequential(nn.Linear(8, width), nn.LayerNorm(width), nn.Linear(width, 1))


def batch(number):
    return torch.randn(16, 8, generator=torch.Generator().manual_seed(number))


class Module(pl.LightningModule):
    """With `faulty`, batch 1 overflows, and batch 22 is a spike if spikes are watched for."""

    def __init__(self, name, faulty=False):
        super().__init__()
        self.net, self.factors = network(name), {}
        if faulty and name != "32-true":
            self.factors = {1: torch.inf, 22: 30.0 if name == "spikes" else 1.0}

    def training_step(self, number, index):
        x = batch(int(number)).to(self.device)
        loss = (self.net(x).float() - x[:, :1]).square().mean()
        loss.register_hook(lambda grad: grad * self.factors.get(int(number), 1.0))
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3, eps=1e-3)


def fit(name, *callbacks):
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    plugin = AmpPrecision(**SETTINGS[name], init_scale=16)
    trainer = pl.Trainer(plugins=[plugin], max_epochs=1, accelerator="cpu", callbacks=list(callbacks), **quiet)
    trainer.fit(Module(name, faulty=True), torch.utils.data.DataLoader(range(BATCHES), batch_size=None))
    return trainer


def step(model, optimizer, backward=torch.Tensor.backward):
    backward(model(batch(0).to(next(model.parameters()).dtype)).float().square().mean())
    optimizer.step()
    return model, optimizer


def write():
    assert precision_plugin.__version__ == "0.2.0"
    stored = {}
    for name in SETTINGS:

        def save(trainer, module, name=name):
            trainer.save_checkpoint(FOLDER / f"{name}.ckpt")
            if name == "8-bits":
                torch.save((module.net, trainer.optimizers[0], trainer.precision_plugin), FOLDER / "during-a-fit.pt")

        tools = [PrecisionReport("report.html"), PrecisionAudit()] if name == "spikes" else []
        trainer = fit(name, pl.callbacks.LambdaCallback(on_train_end=save), *tools)
        Path("report.html").unlink(missing_ok=True)
        for tool in tools:  # Lightning has given it the methods of the module
            del tool.log, tool.log_dict

    stored.update(plugin=trainer.precision_plugin, tools=tools, io=trainer.strategy.checkpoint_io)

    layer = nn.Linear(8, 512).bfloat16()
    stored["8-bit optimizer"] = step(layer, optim.FusedAdamW(layer.parameters(), state_bits=8, master_weights=True))
    stored["master"] = stored["8-bit optimizer"][1].state_dict()["state"][0]["master_param"][:4].clone()

    model = network("")
    parts = optim.FusedLion(model[0].parameters()), optim.FusedSGD(model[1:].parameters(), momentum=0.9)
    model, combined = amp.initialize(model, optim.Combined(*parts), opt_level="O2", loss_scale=1.0)
    stored["amp"] = step(model, combined)

    model = fp16_utils.network_to_half(network(""))
    wrapper = fp16_utils.FP16_Optimizer(optim.FusedAdam(model.parameters()), static_loss_scale=4.0)
    stored["fp16_utils"] = step(model, wrapper, wrapper.backward)

    launcher = Fabric(accelerator="cpu", plugins=(plugin := fabric.AmpPrecision("16-true", init_scale=8)))
    model = network("")
    step(*launcher.setup(model, torch.optim.SGD(model.parameters())), launcher.backward)
    stored["fabric"] = plugin
    (FOLDER / "others.pickle").write_bytes(pickle.dumps(stored))
