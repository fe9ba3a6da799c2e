"""Notes and warnings name the real cause, and an audit that cannot run lets the fit go on."""

import math
import threading

from support.harness import assert_identical, batches, half_ended_mlp, mse

import pytest
import torch


@pytest.mark.parametrize(
    ("message", "wants_half"),
    [
        ("FlashAttention only support fp16 and bf16 data type", True),
        ("Expected mat_a to be BFloat16 matrix got Float", True),
        ("expected scalar type Half but found Float", True),
        ("x must be torch.float16 or torch.bfloat16, not torch.float32", True),
        ("expected scalar type Float but found BFloat16", False),
        ("expected m1 and m2 to have the same dtype, but got: c10::BFloat16 != float", False),
        ("this kernel only supports float16 and float32, got bfloat16", False),
        ("Low precision dtypes not supported. Got BFloat16", False),
    ],
)
def test_the_note_on_a_dtype_error_gives_the_direction(host, message, wants_half):
    class Kernel(torch.nn.Module):
        def forward(self, x):
            raise RuntimeError(message)

    with pytest.raises(RuntimeError, match=r"precision-plugin: in module 'net\.3'") as caught:
        host.fit("bf16-mixed", host.module(lambda: half_ended_mlp().append(Kernel())), 1)
    note = str(caught.value)
    assert ("tensor.to(torch.bfloat16)" in note, "tensor.float()" in note) == (wants_half, not wants_half)


@pytest.mark.parametrize(
    ("plugin", "bad", "cause"),
    [
        (dict(growth_interval=1, init_scale=2.0**16), (), r"\d+ of them had a finite loss.* raise growth_interval\."),
        (
            dict(loss_scale=2.0**24, diagnose=False),
            (),
            r"12 of them overflowed under the fixed loss_scale[^.]*\.[^.]*\.",
        ),
        (dict(), (2, 5, 8), r"3 of them were not finite.* Look for bad batches\."),
        (dict(precision="bf16-mixed"), (2, 5, 8), r"3 of them were not finite.* Look for bad batches\."),
    ],
)
def test_the_warning_about_many_skips_names_their_cause(host, plugin, bad, cause):
    def loss(self, batch):
        return mse(self(batch[1]), batch[2]) * (math.nan if batch[0] in bad else 8)

    with pytest.warns(RuntimeWarning, match=rf"of 12 optimizer steps in this run\. {cause} PrecisionReport") as caught:
        host.fit({"precision": "16-mixed", **plugin}, host.module(loss=loss), 12)
    assert ("bad batches" in str(caught.pop(RuntimeWarning).message)) == bool(bad)


def steps_by_itself(self, batch, index):
    """As Pyro's SVI does, this runs its own backward, and returns only a number."""
    (optimizer := self.optimizers()).zero_grad()
    (loss := self.loss(batch)).backward()
    optimizer.step()
    return loss.detach()


def takes_each_batch_once(self, batch, index):
    if index != self.trainer.fit_loop.batch_idx:
        raise KeyError("this batch is used up")
    return self.loss(batch[:3])


@pytest.mark.parametrize(
    ("step", "extra", "reason"),
    [
        (steps_by_itself, (), "neither returns a loss"),
        (takes_each_batch_once, (), "used up"),
        (takes_each_batch_once, (threading.Lock(),), "cannot pickle"),
    ],
)
def test_the_audit_stands_aside_where_it_cannot_repeat_a_step(host, step, extra, reason):
    def fit(*callbacks):
        module = host.module(training_step=step, manual=step is steps_by_itself)
        return host.fit("bf16-true", module, [(*batch, *extra) for batch in batches(5)], callbacks=list(callbacks))

    with pytest.warns(RuntimeWarning, match=f"PrecisionAudit did not run.*{reason}") as caught:
        audited = fit(audit := host.ours.PrecisionAudit(every_n_steps=1))
    (message,) = [str(one.message) for one in caught if one.category is RuntimeWarning]
    assert audit.result is None and "loss_fn" not in message
    assert_identical(audited.weights, fit().weights)
