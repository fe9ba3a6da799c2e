"""Wrote fixtures/0.1.4, with that version installed. Its pickles name this module `released`, and `harness`."""

import pickle

from support import FIXTURES
from support.harness import HALF_PRECISIONS, Host, Toy, adamw, batches, mse

import pytorch_lightning as pl
import torch
from torch import nn

FOLDER = FIXTURES / "0.1.4"
PRECISIONS = [*HALF_PRECISIONS, "32-true"]


class Net(nn.Module):
    """With a layer of each kind that gets hooks."""

    def __init__(self):
        super().__init__()
        self.first, self.recurrent, self.norm, self.kept = (
            nn.Linear(8, 2),
            nn.LSTM(2, 2),
            nn.RMSNorm(2),
            nn.Linear(2, 4),
        )

    def forward(self, x):
        return self.kept(self.norm(self.recurrent(self.first(x))[0]))


class Module(Toy, pl.LightningModule):
    def __init__(self, overflows=()):
        super().__init__(Net, adamw, overflows)


def write():
    import precision_plugin
    from precision_plugin import amp, fp16_utils, optim

    assert precision_plugin.__version__ == "0.1.4"
    FOLDER.mkdir(exist_ok=True)
    host = Host()
    for precision in PRECISIONS:

        def save(trainer, module, precision=precision):
            trainer.save_checkpoint(FOLDER / f"{precision}.ckpt")
            torch.save(module, FOLDER / f"{precision}.pt")

        module = Module([] if precision == "32-true" else [1])
        callback = pl.callbacks.LambdaCallback(on_train_end=save)
        run = host.fit(dict(precision=precision, keep_float32=["net.kept"]), module, 3, callbacks=[callback])

    torch.manual_seed(0)
    model = Net()
    model, optimizer = amp.initialize(model, optim.FusedAdam(model.parameters()), opt_level="O2", loss_scale=8.0)
    with amp.scale_loss(mse(model(batches(1)[0][1]), 0), optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    halved = fp16_utils.network_to_half(nn.Linear(2, 2))
    wrapper = fp16_utils.FP16_Optimizer(optim.LARC(optim.FusedSGD(halved.parameters())), static_loss_scale=4.0)
    plugin = host.fit("16-true", Module([1]), 3).plugin
    others = dict(amp=(model, optimizer), fp16=(halved, wrapper), plugin=plugin, report=host.PrecisionReport())
    (FOLDER / "others.pickle").write_bytes(pickle.dumps({**others, "io": run.trainer.strategy.checkpoint_io}))
