"""`kill` dies in the third epoch. `finish` resumes from the last checkpoint, then trains uninterrupted."""

import os
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from support import devices  # noqa: F401
from support.harness import Host, adamw, normed_mlp

import torch

precision, task = sys.argv[1:]
host = Host()


def on_after_backward(self):
    if task == "kill" and self.global_step == 12:
        os.kill(os.getpid(), signal.SIGKILL)


def train(name, path=None):
    module = host.module(normed_mlp, adamw, [] if precision == "32-true" else [1], on_after_backward=on_after_backward)
    saving = dict(enable_checkpointing=True, callbacks=[host.pl.callbacks.ModelCheckpoint(name, save_last=True)])
    run = host.fit(dict(precision=precision, growth_interval=2), module, 5, path, max_epochs=4, **saving)
    torch.save([run.weights, run.optimizer_state, run.plugin.get_scale(), run.plugin.skipped_steps], f"{name}.pt")


train("resumed", "resumed/last.ckpt" if task == "finish" else None)
train("whole")
