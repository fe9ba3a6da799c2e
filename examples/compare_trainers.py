"""Fine-tune a bfloat16 checkpoint under transformers' Trainer, with and without `attach`.

python examples/compare_trainers.py my-text.txt
"""

import math
import multiprocessing
import random
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jsonargparse
import text_file
import torch
import transformers

from precision_plugin.huggingface import attach

HELD_OUT = 16  # sequences
# For each run: the dtype in which the model is loaded, and the arguments of attach.
RUNS: dict[str, tuple[torch.dtype, dict[str, Any] | None]] = {
    "plain, float32": (torch.float32, None),
    "plain, bfloat16": (torch.bfloat16, None),
    "bf16-true": (torch.bfloat16, dict(precision="bf16-true")),
    "with state_bits=8": (torch.bfloat16, dict(precision="bf16-true", state_bits=8)),
    "and stochastic_rounding": (torch.bfloat16, dict(precision="bf16-true", state_bits=8, stochastic_rounding=True)),
}


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@torch.no_grad()
def loss_in_float32(model: transformers.PreTrainedModel, rows: list[list[int]]) -> float:
    """What the weights have learnt. A forward in 16 bits sees an update only once it reaches their last digit."""
    model.float().eval()
    return sum(model(row, labels=row).loss.item() for row in torch.tensor(rows, device=model.device).split(1)) / len(
        rows
    )


def fine_tune(run: str, name: str, rows: list[list[int]], settings: dict[str, Any]) -> str:
    transformers.logging.disable_progress_bar()
    dtype, plugin = RUNS[run]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    data = [dict(input_ids=row, labels=row) for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            bf16=dtype is torch.bfloat16,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            disable_tqdm=True,
            **settings,
        )
        trainer = transformers.Trainer(model, args, train_dataset=data[HELD_OUT:], eval_dataset=data[:HELD_OUT])
        trainer.remove_callback(transformers.PrinterCallback)
        if plugin:
            attach(trainer, **plugin)  # the one line that you add
        before = trainer.evaluate()["eval_loss"]
        seconds = trainer.train().metrics["train_runtime"]
        after = trainer.evaluate()["eval_loss"]
    peak = peak_bytes() / 2**20
    exact = loss_in_float32(trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False), rows[:HELD_OUT])
    return f"| {run} | {before:.3f} | {after:.3f} | {exact:.3f} | {seconds:.0f} | {peak:,.0f} |"


def compare(
    text: str,
    name: str = "HuggingFaceTB/SmolLM2-135M",
    steps: int = 40,
    length: int = 64,
    batch_size: int = 1,
    lr: float = 1e-5,
) -> None:
    """Print each run's held-out loss, time and peak memory.

    Args:
        text: The path of a UTF-8 text file.
        name: A causal language model on the Hugging Face hub, or a folder that holds one.
        steps: Optimizer steps in each run.
        length: Tokens per sequence.
        batch_size: Sequences per batch.
        lr: The learning rate.
    """
    if min(steps, length - 1, batch_size) < 1 or not 0 < lr < math.inf:
        raise SystemExit("--steps, --batch_size and --lr must be positive, and --length at least 2.")
    content = text_file.read(text)
    rows = text_file.sequences(content, transformers.AutoTokenizer.from_pretrained(name), length, HELD_OUT + 1).tolist()
    random.Random(0).shuffle(rows)
    settings = dict(max_steps=steps, learning_rate=lr, lr_scheduler_type="constant")
    settings |= dict(per_device_train_batch_size=batch_size, per_device_eval_batch_size=batch_size)
    print("| | loss before | after | after, in float32 | seconds | peak, MiB |\n|---|---|---|---|---|---|", flush=True)
    for run in RUNS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # which has a peak of its own
            print(process.submit(fine_tune, run, name, rows, settings).result(), flush=True)


if __name__ == "__main__":
    jsonargparse.auto_cli(compare)
