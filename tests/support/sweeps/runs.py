"""Runs a program through a real Trainer."""

import traceback
from dataclasses import dataclass, field

from support.harness import QUIET, stored_dtypes

import pytorch_lightning as pl
import torch
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from precision_plugin import AmpPrecision
from precision_plugin._activations import tracer

ATTEMPTS = 20  # Under float16 the batch is repeated until the loss scale has come down far enough for one step.


@dataclass
class Outcome:
    """What a run gave, as NumPy arrays by name, or else why it failed."""

    outputs: dict = field(default_factory=dict)
    updates: dict = field(default_factory=dict)
    has_weights: bool = False
    has_half_weights: bool = False
    error: str | None = None
    traceback: str = ""


def our_plugin(precision):
    return AmpPrecision(precision)


def recomputing_plugin(precision):
    tracer.LARGE = 4  # the samples are tiny
    return AmpPrecision(precision, recompute_activations=True)


def lightnings_plugin(precision):
    if precision.endswith("true"):
        return pl.plugins.HalfPrecision(precision)
    # Under the default scale the only step would overflow, and be skipped.
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0) if precision == "16-mixed" else None
    return pl.plugins.MixedPrecision(precision, "cpu", scaler)


def _array(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach().to_dense().float().numpy().copy()


class _Module(pl.LightningModule):
    def __init__(self, program):
        super().__init__()
        self.net, self.program, self.outputs, self.dtypes = program.net, program, None, set()
        self.has_validated = False

    def run(self, batch):
        self.dtypes.update(stored_dtypes(self.program.under_test).values())
        torch.manual_seed(0)
        loss, self.outputs = self.program.step(self.net, batch)
        self.dtypes.update(stored_dtypes(self.program.under_test).values())  # A lazy module has weights only now.
        return loss

    def training_step(self, batch, index):
        if self.program.stage == "train":
            return self.run(batch)
        # A validation finds the weights and gradients as a step has left them. That step need not be compiled.
        with torch.compiler.set_stance("force_eager"):
            return self.run(batch)

    def on_train_batch_end(self, outputs, batch, index):
        self.trainer.should_stop = index >= getattr(self.trainer.precision_plugin, "skipped_steps", 0)

    def validation_step(self, batch, index):
        self.run(batch)
        self.has_validated = True

    def predict_step(self, batch, index):
        self.run(batch)

    def configure_optimizers(self):
        trained = [p for p in self.parameters() if p.requires_grad]
        return torch.optim.SGD(trained, lr=1.0 if self.program.stage == "train" else 0.0)


def _run(program, plugins, reads_gradients):
    module = _Module(program)
    trained = {name: p for name, p in program.net.named_parameters() if p.requires_grad}
    start = {name: _array(program.lazy_weights[name] if is_lazy(p) else p) for name, p in trained.items()}
    trainer = pl.Trainer(plugins=plugins, accelerator="cpu", devices=1, max_epochs=1, num_sanity_val_steps=0, **QUIET)
    once, often = (DataLoader(range(count), collate_fn=lambda _: program.batch) for count in (1, ATTEMPTS))
    if program.stage == "predict":
        trainer.predict(module, once)
    else:
        trainer.fit(module, often, once if program.stage == "no_grad" else None)
    assert program.stage != "no_grad" or module.has_validated

    floats = [one for one in tree_leaves(module.outputs) if torch.is_tensor(one) and one.is_floating_point()]
    outcome = Outcome({str(place): _array(one) for place, one in enumerate(floats)})
    outcome.has_weights = bool(module.dtypes)
    outcome.has_half_weights = not module.dtypes.isdisjoint({torch.float16, torch.bfloat16})
    for name, p in program.net.named_parameters():
        if program.stage == "train" and name in start:
            from_gradient = reads_gradients and p.grad is not None
            outcome.updates[name] = -_array(p.grad) if from_gradient else _array(p) - start[name]
    return outcome


def run(build, subject, precision=None):
    """Run the program that `build()` returns. The subject is "float32", "lightning", "ours" or "recomputing".

    Lightning's true precisions round an update into a half weight. That error would excuse almost any of ours, so
    Lightning is judged by its gradients, and we by our updates. At a learning rate of 1 they differ only in sign.
    """
    try:
        makers = dict(ours=our_plugin, recomputing=recomputing_plugin, lightning=lightnings_plugin)
        plugins = [] if subject == "float32" else [makers[subject](precision)]
        return _run(build(), plugins, reads_gradients=subject == "lightning")
    except Exception as error:
        return Outcome(
            error=f"{type(error).__name__}: {' '.join(str(error).split())}", traceback=traceback.format_exc()
        )
