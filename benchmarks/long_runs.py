"""Whether the memory settings learn like float32 over a long run, and with accumulation.

    OMP_NUM_THREADS=1 python benchmarks/long_runs.py scratch
    OMP_NUM_THREADS=1 python benchmarks/long_runs.py distilgpt2

A seed sets the first weights, the order of the batches and the dropout, alike for all settings. So a cell is the mean
gap to float32's held-out loss under the same seed, and the range of the gaps. Losses are measured in float32. The text
is that of Python's own `pydoc_data.topics`.
"""

import argparse
import functools
from collections.abc import Callable
from pydoc_data.topics import topics

import measuring
import pytorch_lightning as pl
import torch
import transformers
from pytorch_lightning.plugins import HalfPrecision, Precision
from torch import Tensor, nn

from precision_plugin import AmpPrecision

SEEDS = range(3)
TEXT = " ".join(" ".join(topics.values()).split())
half = functools.partial(functools.partial, AmpPrecision, "bf16-true")
Setting = Callable[[], Precision]
SETTINGS: dict[str, Setting] = {
    "float32": Precision,
    "bf16-true": half(),
    "8 bits": half(state_bits=8),
    "stochastic": half(stochastic_rounding=True),
    "both": half(state_bits=8, stochastic_rounding=True),
    "Lightning's bf16-true": functools.partial(HalfPrecision, "bf16-true"),
}


class Module(pl.LightningModule):
    def __init__(self, model: nn.Module, lr: float, steps: int, decays: bool) -> None:
        super().__init__()
        self.model, self.lr, self.steps, self.decays = model.train(), lr, steps, decays

    def training_step(self, batch: Tensor, index: int) -> Tensor:
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self) -> object:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        if not self.decays:
            return optimizer
        schedule = transformers.get_cosine_schedule_with_warmup(optimizer, self.steps // 20, self.steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def from_scratch(steps: int) -> tuple[Module, Tensor, int]:
    """A GPT-2 of two blocks of width 64 over bytes. Also its sequences, and how many make a batch."""
    sizes = dict(n_layer=2, n_embd=64, n_head=2, vocab_size=256, n_positions=64)
    config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, activation_function="gelu")
    sequences = torch.tensor(list(TEXT.encode())).unfold(0, 64, 64)
    return Module(transformers.GPT2LMHeadModel(config), 3e-3, steps, decays=True), sequences, 4


def fine_tune(steps: int, lr: float) -> tuple[Module, Tensor, int]:
    """Without dropout, which draws other numbers in bfloat16, and would hide a small gap."""
    name = "distilbert/distilgpt2"
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(TEXT[:150_000], verbose=False).input_ids)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return Module(model, lr, steps, decays=False), tokens.unfold(0, 32, 32), 2


def last_loss(task: Callable[[], tuple[Module, Tensor, int]], accumulation: int, setting: Setting, seed: int) -> float:
    pl.seed_everything(seed, verbose=False)
    module, sequences, rows = task()
    is_held_out = torch.arange(len(sequences)) % 32 == 0
    places = torch.randint(int((~is_held_out).sum()), (module.steps * accumulation, rows))
    options = dict(max_epochs=1, gradient_clip_val=1.0, accumulate_grad_batches=accumulation)
    with measuring.fast_half_products():
        measuring.trainer(setting(), **options).fit(module, iter(sequences[~is_held_out][places]))
    with torch.no_grad():
        return float(module.float().eval().training_step(sequences[is_held_out], 0))


def compare(
    title: str, task: Callable[[], tuple[Module, Tensor, int]], accumulation: int, settings: list[Setting]
) -> None:
    base, *others = (torch.tensor([last_loss(task, accumulation, one, seed) for seed in SEEDS]) for one in settings)
    gaps = ["{:+.3f} ({:+.3f} to {:+.3f})".format((one - base).mean(), *(one - base).aminmax()) for one in others]
    measuring.print_row([title, "{:.3f} ({:.3f} to {:.3f})".format(base.mean(), *base.aminmax()), *gaps])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["scratch", "distilgpt2"])
    part = parser.parse_args().part
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(measuring.hardware(), end="\n\n")
    names = list(SETTINGS) if part == "scratch" else ["float32", "8 bits", "both"]
    settings = [SETTINGS[name] for name in names]
    measuring.print_header(["", *names])
    for accumulation, steps in ((1, 2000), (8, 400), (64, 80)) if part == "scratch" else ():
        compare(f"{steps:,} steps of {accumulation}", functools.partial(from_scratch, steps), accumulation, settings)
    for lr, steps in ((1e-4, 40), (1e-4, 120)) if part == "distilgpt2" else ():
        compare(f"{steps} steps at {lr:g}", functools.partial(fine_tune, steps, lr), 1, settings)


if __name__ == "__main__":
    main()
