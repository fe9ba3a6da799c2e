"""The adaptive scale beside the usual rule.

OMP_NUM_THREADS=1 python benchmarks/scales.py
"""

import measuring  # first: it puts the examples on the path
import pytorch_lightning as pl
from dcgan import Dcgan
from digits import Classifier
from gan_base import frechet_distance
from wgan_gp import WganGp

from precision_plugin import AmpPrecision

RULES = {"float32": dict(precision="32-true"), "dynamic": {}, "adaptive": dict(loss_scale="adaptive")}


def rules() -> None:
    rows = []
    for weight in (1e-11, 1e-6, 1.0, 1e4):
        rows.append([f"digits, loss times {weight:g}"])
        for options in RULES.values():
            pl.seed_everything(0, verbose=False)
            trainer = measuring.trainer(plugin := AmpPrecision(**options), max_steps=300)
            trainer.fit(model := Classifier("sgd", 0.1 / weight, weight))
            result = trainer.test(model, verbose=False)[0]
            rows[-1].append(f"{result['accuracy']:.1%}, loss {result['test_loss']:.3f}, {plugin.skipped_steps} skipped")
    for module in (Dcgan, WganGp):
        rows.append([f"{module.__name__}, 20 epochs"])
        for options in RULES.values():
            pl.seed_everything(0, verbose=False)
            measuring.trainer(plugin := AmpPrecision(**options), max_epochs=20).fit(gan := module())
            rows[-1].append(f"distance {frechet_distance(gan.samples(2000)):.2f}, {plugin.skipped_steps} skipped")
    measuring.print_table(["16-mixed", *RULES], rows)


if __name__ == "__main__":
    print(measuring.hardware(), end="\n\n")
    rules()
