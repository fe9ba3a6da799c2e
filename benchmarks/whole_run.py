"""The peak memory of a whole fine-tune of distilgpt2, with a save and a resume.

    python benchmarks/whole_run.py [SETTING ...]

A batch is two rows of 256 tokens, and two batches make a step, with AdamW and clipping. One process loads the model,
takes two steps and saves. Another resumes, takes one more and saves. The peak is all of the larger one's resident size,
with Python and its libraries, or on a GPU what the device holds.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import measuring
import pytorch_lightning as pl
import torch
import transformers
from settings import SETTINGS
from torch import Tensor

NAME = "distilbert/distilgpt2"


class FineTune(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(NAME).train()

    def training_step(self, batch: Tensor, index: int) -> Tensor:
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4)


def run(name: str, folder: Path, resume: bool) -> int:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(" ".join(topics.values())[:30_000]).input_ids
    rows = torch.tensor(tokens[: 256 * (4 if resume else 8)]).view(-1, 256)
    saver = pl.callbacks.ModelCheckpoint(folder, "last", enable_version_counter=False)
    options = dict(gradient_clip_val=1.0, accumulate_grad_batches=1 if "backward" in name else 2)
    options |= dict(max_epochs=1 + resume, callbacks=[saver], enable_checkpointing=True)
    with measuring.fast_half_products() if "Lightning" in name else contextlib.nullcontext():
        trainer = measuring.trainer(SETTINGS[name](), **options)
        trainer.fit(
            FineTune(), torch.utils.data.DataLoader(rows, 2), ckpt_path=folder / "last.ckpt" if resume else None
        )
    return measuring.peak()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help="parts of: " + "; ".join(SETTINGS))
    words = parser.parse_args().words or [""]
    print(measuring.hardware(), end="\n\n")
    rows = []
    for name in [name for name in SETTINGS if any(word in name for word in words)]:
        with tempfile.TemporaryDirectory() as folder:
            sizes = [measuring.apart(run, name, Path(folder), resume) for resume in (False, True)]
            sizes.append(Path(folder, "last.ckpt").stat().st_size)
        rows.append([name, *(f"{size / 2**20:,.0f}" for size in sizes)])
    measuring.print_table(["distilgpt2", "peak, MiB", "resumed", "file"], rows)


if __name__ == "__main__":
    main()
