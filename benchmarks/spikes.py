"""What skipping spikes saves, when one batch of the digit classifier has wrong labels on inputs far too large.

OMP_NUM_THREADS=1 python benchmarks/spikes.py
"""

import measuring  # first: it puts the examples on the path
import pytorch_lightning as pl
import torch
from digits import Classifier

from precision_plugin import AmpPrecision

STEPS, BAD = 280, 270
RUNS = {  # whether a batch is bad, the clip, and skip_spikes
    "no bad batch": (False, 1.0, 6.0),
    "no guard": (True, None, None),
    "clipping": (True, 1.0, None),
    "clipping and skip_spikes": (True, 1.0, 6.0),
}


def run(seed: int, is_bad: bool, clip: float | None, limit: float | None) -> tuple[float, int]:
    """The held-out loss in float32, and the skips."""
    pl.seed_everything(seed, verbose=False)
    model, plugin = Classifier(lr=3e-3), AmpPrecision("bf16-mixed", skip_spikes=limit)
    batches = [batch for _ in range(STEPS // len(model.train_dataloader()) + 1) for batch in model.train_dataloader()]
    if is_bad:
        batches[BAD] = [batches[BAD][0] * 1000, batches[BAD][1].roll(1)]
    measuring.trainer(plugin, max_epochs=1, gradient_clip_val=clip).fit(model, iter(batches[:STEPS]))
    x, y = (torch.cat(parts) for parts in zip(*model.test_dataloader(), strict=True))
    return torch.nn.functional.cross_entropy(model.eval().net(x), y).item(), plugin.skipped_steps


def main() -> None:
    print(measuring.hardware(), end="\n\n")
    rows = []
    for name, options in RUNS.items():
        losses, skips = zip(*(run(seed, *options) for seed in range(3)), strict=True)
        rows.append([name, f"{sum(losses) / 3:.3f} ({min(losses):.3f} to {max(losses):.3f})", skips])
    measuring.print_table(["digits", "loss 10 steps later: mean (range)", "skipped"], rows)


if __name__ == "__main__":
    main()
