"""A GAN batch beside Lightning's plugin, and the examples' quality over three seeds.

python benchmarks/gans.py [speed] [quality]
"""

import sys
from collections import defaultdict
from statistics import median

import measuring  # first: it puts the examples on the path
import pytorch_lightning as pl
from dcgan import Dcgan
from gan_base import frechet_distance
from wgan_gp import WganGp

from precision_plugin import AmpPrecision


def speed() -> None:
    rows = []
    for precision, width in (("16-mixed", 8), ("16-mixed", 64), ("bf16-mixed", 8)):
        times = defaultdict(list)
        for _ in range(7):
            for name, plugin in (
                ("ours", AmpPrecision(precision)),
                ("lightning", pl.plugins.MixedPrecision(precision, measuring.DEVICE)),
            ):
                pl.seed_everything(0, verbose=False)
                clock = measuring.BatchClock()
                measuring.trainer(plugin, max_epochs=1, callbacks=[clock]).fit(Dcgan(width))
                times[name] += clock.times(warm_up=12)
        rows.append([f"{precision}, width {width}", *(f"{1e3 * median(t):.2f}" for t in times.values())])
    measuring.print_table(["DCGAN batch", "ours ms", "Lightning's plugin ms"], rows)


def quality() -> None:
    rows = []
    for module, epochs in ((Dcgan, 60), (WganGp, 80)):
        for precision in ("32-true", "16-mixed", "bf16-mixed"):
            distances = []
            for seed in range(3):
                pl.seed_everything(seed, verbose=False)
                measuring.trainer(AmpPrecision(precision), max_epochs=epochs).fit(gan := module())
                distances.append(frechet_distance(gan.samples(2000)))
            rows.append([module.__name__, precision, *(f"{d:.3f}" for d in (*distances, sum(distances) / 3))])
    measuring.print_table(["Frechet distance", "precision", "seed 0", "seed 1", "seed 2", "mean"], rows)


if __name__ == "__main__":
    print(measuring.hardware(), end="\n\n")
    for part in (speed, quality):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
