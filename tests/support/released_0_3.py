"""Wrote fixtures/0.3.0, with that version installed: what its users may have stored."""

import pickle
import shutil
from pathlib import Path

from support import FIXTURES
from support.harness import QUIET, overflow
from support.huggingface import Overflowing, arguments, forget_accelerate, rows

import pytorch_lightning as pl
import torch
import transformers
from accelerate import Accelerator
from torch import nn

import precision_plugin
from precision_plugin import AmpPrecision, amp, optim
from precision_plugin.huggingface import attach

FOLDER = FIXTURES / "0.3.0"
SETTINGS = dict(precision="16-true", init_scale=1024.0)
SAVED_AFTER = 3  # steps, the second of which overflows


def network(width=12):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))


def batch(number, device="cpu"):
    return torch.randn(16, 8, generator=torch.Generator().manual_seed(int(number))).to(device)


def loss_of(model, number):
    x = batch(number, next(model.parameters()).device)
    return (model(x).float() - x[:, :1]).square().mean()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-3)


class Penalised(pl.LightningModule):
    """Its gradient penalty is a backward of the user's own, which has a scale of its own in float16."""

    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, number, index):
        x = batch(number, self.device).requires_grad_()
        (slope,) = torch.autograd.grad(self.net(x).sum(), x, create_graph=True)
        return loss_of(self.net, number) + slope.square().mean()

    def configure_optimizers(self):
        return adamw(self)


def hugging_face_trainer(**changes):
    torch.manual_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=64)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=True))
    settings = dict(optim="adamw_torch", learning_rate=1e-3, adam_epsilon=1e-3, **changes)
    return Overflowing(model, arguments(**settings), train_dataset=rows())


def accelerated(attached, **options):
    forget_accelerate()
    accelerator, model = Accelerator(**options), network()
    attachment = attach(accelerator, **SETTINGS) if attached else None
    return accelerator, attachment, *accelerator.prepare(model, adamw(model))


def take_steps(model, optimizer, backward, numbers, overflows=()):
    for number in numbers:
        optimizer.zero_grad()
        backward(overflow(loss_of(model, number), number in overflows))
        optimizer.step()


def _write_hugging_face():
    trainer = hugging_face_trainer(save_strategy="steps", save_steps=SAVED_AFTER)
    trainer.overflows = [1]
    attach(trainer, **SETTINGS)
    trainer.train()
    Path(f"run/checkpoint-{SAVED_AFTER}/training_args.bin").unlink()  # transformers' own pickle, which no resume reads
    shutil.copytree(f"run/checkpoint-{SAVED_AFTER}", FOLDER / "trainer")

    accelerator, _, model, optimizer = accelerated(attached=True)
    take_steps(model, optimizer, accelerator.backward, range(SAVED_AFTER), overflows=[1])
    accelerator.save_state(FOLDER / "accelerator")
    accelerator.end_training()


def _with_weights(model, optimizer):
    """Beside the objects stand their values as plain tensors, for a later release to compare with."""
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    return dict(model=model, optimizer=optimizer, weights=weights, state=optimizer.state_dict()["state"])


def write():
    assert precision_plugin.__version__ == "0.3.0"
    _write_hugging_face()

    plugin = AmpPrecision("16-mixed", init_scale=1024.0, skip_spikes=6.0)
    trainer = pl.Trainer(plugins=[plugin], max_epochs=1, accelerator="cpu", **QUIET)
    trainer.fit(Penalised(), torch.utils.data.DataLoader(range(SAVED_AFTER), batch_size=None))
    trainer.save_checkpoint(FOLDER / "own-scales.ckpt")
    stored = dict(plugin=plugin)

    def scaled_backward(loss):
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()

    for level in ("O1", "O2"):
        model = network()
        model, optimizer = amp.initialize(model, adamw(model), opt_level=level, init_scale=1024.0)
        take_steps(model, optimizer, scaled_backward, range(SAVED_AFTER))
        stored[level] = _with_weights(model, optimizer)

    model = network(64)
    optimizer = optim.FusedAdamW(model.parameters(), 1e-3, eps=1e-3, state_bits=8)
    take_steps(model, optimizer, torch.Tensor.backward, range(SAVED_AFTER))
    stored["8 bits"] = _with_weights(model, optimizer)
    (FOLDER / "others.pickle").write_bytes(pickle.dumps(stored))
