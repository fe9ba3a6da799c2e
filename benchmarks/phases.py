"""The peak memory of each phase of a run, in bytes per parameter, beside float32 with no plugin.

    python benchmarks/phases.py

The model is 64 layers of 1,024 by 1,024, and a batch is one row, so that activations do not count.
Each run has a process of its own. On a CPU the figure is that process's resident size, less its size at the start.
"""

import ctypes
import multiprocessing
import tempfile
from pathlib import Path

import measuring
import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from precision_plugin import AmpPrecision

LAYERS, WIDTH = 64, 1024
PLUGINS = {
    "float32": None,
    "bf16-true": {"precision": "bf16-true"},
    "16-true": {"precision": "16-true"},
    "bf16-true, 8 bits": {"precision": "bf16-true", "state_bits": 8},
    "bf16-true, 8 bits, stochastic": {"precision": "bf16-true", "state_bits": 8, "stochastic_rounding": True},
}


class Phases(pl.LightningModule):
    def __init__(self, optimizer: str, path: Path, layers: int = LAYERS) -> None:
        super().__init__()
        self.base, self.peaks = measuring.reset_peak(), {}
        self.net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)))
        for layer in self.net:
            nn.init.normal_(layer.weight, std=WIDTH**-0.5)
        self.optimizer_name, self.path = optimizer, path

    def note(self, phase: str) -> None:
        self.peaks[phase] = (measuring.peak() - self.base) / (LAYERS * WIDTH**2)
        measuring.reset_peak()

    def training_step(self, batch: Tensor, index: int) -> Tensor:
        return self.net(batch).float().square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return getattr(torch.optim, self.optimizer_name)(self.parameters(), 1e-6)

    def on_train_start(self) -> None:
        self.note("set-up")

    def on_train_end(self) -> None:
        self.note("steps")
        self.trainer.save_checkpoint(self.path)
        self.note("saving")


def run(name: str, optimizer: str, path: Path, resume: bool) -> dict[str, float]:
    ctypes.CDLL(None).mallopt(-3, 2**17)  # M_MMAP_THRESHOLD: a freed tensor goes back to the system at once
    for layers, file in ((1, path.with_name("warm-up.ckpt")), (LAYERS, path)):  # the first loads all code
        plugin = pl.plugins.Precision() if PLUGINS[name] is None else AmpPrecision(**PLUGINS[name])
        model = Phases(optimizer, file, layers)
        trainer = measuring.trainer(plugin, max_epochs=1 + resume)
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(3, WIDTH)), ckpt_path=file if resume else None)
        model.note("giving back")
    return model.peaks


def in_own_process(*arguments: object) -> dict[str, float]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(run, arguments)


def main() -> None:
    print(measuring.hardware(), end="\n\n")
    rows = []
    for name in PLUGINS:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "last.ckpt")
            first, resumed = (in_own_process(name, "AdamW", path, resume) for resume in (False, True))
            unfused = [] if "8 bits" in name else [in_own_process(name, "RAdam", path, False)["steps"]]
        peaks = [*first.values(), resumed["set-up"], *unfused]
        rows.append([name, *(f"{peak:.1f}" for peak in peaks)])
    measuring.print_table(["bytes per parameter", *first, "resuming", "RAdam's steps"], rows)


if __name__ == "__main__":
    main()
