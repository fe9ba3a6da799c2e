"""The quality of the example GANs, over three seeds.

OMP_NUM_THREADS=1 python benchmarks/gans.py
"""

import measuring  # first: it puts the examples on the path
import pytorch_lightning as pl
from dcgan import Dcgan
from gan_base import frechet_distance
from wgan_gp import WganGp

from precision_plugin import AmpPrecision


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
    quality()
