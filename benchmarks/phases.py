"""The peak memory of each phase of a run, in bytes per parameter, beside float32 and Lightning's bf16-true.

    python benchmarks/phases.py [--width 1024]

The model is 64 square layers, and a batch is one row, so that activations do not count. It trains with AdamW and
clipping. On a CPU the figure is the resident size of a process of its own, less its size at the start. On a GPU it is
what the device holds.
"""

import argparse
import ctypes
import gc
import tempfile
from pathlib import Path

import measuring
import pytorch_lightning as pl
import torch
from settings import SETTINGS
from torch import Tensor, nn

LAYERS = 64


class Phases(pl.LightningModule):
    def __init__(self, path: Path, layers: int, width: int) -> None:
        super().__init__()
        self.base, self.peaks = measuring.reset_peak(), {}
        self.net = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
        for layer in self.net:
            nn.init.normal_(layer.weight, std=width**-0.5)
        self.path, self.count = path, layers * width**2

    def note(self, phase: str) -> None:
        self.peaks[phase] = (measuring.peak() - self.base) / self.count
        measuring.reset_peak()

    def training_step(self, batch: Tensor, index: int) -> Tensor:
        return self.net(batch).float().square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-6)

    def on_train_start(self) -> None:
        self.note("set-up")

    def on_train_end(self) -> None:
        self.note("steps")
        self.trainer.save_checkpoint(self.path)
        self.note("saving")
        self.note("after saving")


def run(name: str, width: int, path: Path, resume: bool) -> dict[str, float]:
    """The resumed run accumulates, where its setting allows that."""
    ctypes.CDLL(None).mallopt(-3, 2**17)  # M_MMAP_THRESHOLD: a freed tensor goes back to the system at once
    for layers, file in ((1, path.with_name("warm-up.ckpt")), (LAYERS, path)):  # the first loads all code
        gc.collect()
        model, accumulation = Phases(file, layers, width), 2 if resume and "backward" not in name else 1
        options = dict(max_epochs=1 + resume, gradient_clip_val=1.0, accumulate_grad_batches=accumulation)
        trainer = measuring.trainer(SETTINGS[name](), **options)
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(4, width)), ckpt_path=file if resume else None)
        model.note("end of the fit")
        peaks = model.peaks | {"file": file.stat().st_size / model.count}
        del model, trainer
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--width", type=int, default=1024)
    width = parser.parse_args().width
    print(measuring.hardware(), end="\n\n")
    rows = []
    for name in SETTINGS:
        with tempfile.TemporaryDirectory() as folder:
            first, later = (
                measuring.apart(run, name, width, Path(folder, "a.ckpt"), resume) for resume in (False, True)
            )
        peaks = {
            "set-up": first["set-up"],
            "steps": first["steps"],
            "accumulating": None if "backward" in name else later["steps"],
            **{phase: max(first[phase], later[phase]) for phase in ("saving", "after saving", "end of the fit")},
            "resuming": later["set-up"],
            "file": first["file"],
        }
        rows.append([name, *("refused" if peak is None else f"{peak:.1f}" for peak in peaks.values())])
    measuring.print_table(["bytes per parameter", *peaks], rows)


if __name__ == "__main__":
    main()
