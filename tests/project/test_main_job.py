"""The README's promise on `cuda`: the digit classifier trains in float16, and resumes with bfloat16 weights."""

from support.harness import QUIET

import digits
import pytest
import pytorch_lightning as pl

from precision_plugin import AmpPrecision


@pytest.mark.cuda
def test_digits_train_on_the_cuda_kernels_and_resume_in_another_precision():
    def fit(epochs, precision, path=None):
        options = dict(devices=1, max_epochs=epochs, gradient_clip_val=1.0, **QUIET)
        trainer = pl.Trainer(accelerator="gpu", precision=precision, plugins=[plugin := AmpPrecision()], **options)
        trainer.fit(model := digits.Classifier(), ckpt_path=path)
        trainer.save_checkpoint("digits.ckpt")
        assert (plugin.backend, trainer.global_step) == ("native-cuda", 22 * epochs)
        return trainer.test(model, verbose=False)[0]

    first, resumed = fit(6, 16), fit(8, "bf16-true", "digits.ckpt")
    assert min(first["accuracy"], resumed["accuracy"]) > 0.9 and resumed["test_loss"] < first["test_loss"]
