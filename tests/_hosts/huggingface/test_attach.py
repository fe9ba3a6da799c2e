"""What `attach` refuses, what it imports, and two ranks."""

import subprocess
import sys

from support.harness import mlp, sgd, stored_dtypes
from support.huggingface import arguments, forget_accelerate, llama, run
from support.launching import launch

import pytest
import torch
import transformers
from accelerate import Accelerator, DistributedType

from precision_plugin.huggingface import attach

pytestmark = pytest.mark.cpu


@pytest.fixture
def accelerator():
    forget_accelerate()
    yield Accelerator(cpu=True)
    forget_accelerate()


@pytest.mark.parametrize(
    ("settings", "plugin", "message"),
    [
        (dict(bf16=True), dict(precision="16-true"), "disagree.*'16-true'.*bf16=False"),
        (dict(fp16=True), dict(precision="bf16-mixed"), "disagree.*fp16=False"),
        (dict(bf16=True), dict(precision="32-true"), "disagree"),
        (dict(bf16=True), dict(precision="auto"), "disagree.*'auto'"),
        (dict(bf16_full_eval=True), dict(precision="bf16-true"), "bf16_full_eval=True would round.*Drop it"),
        ({}, dict(precision="bf16-true", step_in_backward=True), "Drop step_in_backward"),
        ({}, dict(skip_together=True), "Drop skip_together"),
        ({}, dict(keep_float32=["head"]), "keep_float32 names 'head'"),
        ({}, dict(precision="fp8"), "is not supported"),
        ({}, dict(state_bit=8), "probably mean state_bits"),
    ],
)
def test_a_conflict_names_the_fix_and_changes_nothing(settings, plugin, message):
    trainer = run(llama(), None, arguments(**settings)).trainer
    before = dict(vars(trainer)), dict(vars(trainer.accelerator))
    with pytest.raises((ValueError, TypeError), match=message):
        attach(trainer, **plugin)
    assert (vars(trainer), vars(trainer.accelerator)) == before


@pytest.mark.parametrize(("kind", "message"), [("DEEPSPEED", "DeepSpeed.*plain DDP"), ("FSDP", "FSDP1.*plain DDP")])
def test_what_steps_or_casts_by_itself_is_refused(accelerator, kind, message):
    accelerator.state.distributed_type = DistributedType(kind)  # either needs GPUs to be set up in earnest
    with pytest.raises(ValueError, match=message):
        attach(accelerator, "bf16-true")


def test_twice():
    trainer = run(llama(), "bf16-true").trainer
    for target in (trainer, trainer.accelerator):
        with pytest.raises(ValueError, match="attached already"):
            attach(target, "bf16-true")


@pytest.mark.parametrize("build", [mlp, lambda: sgd(mlp().parameters())])
def test_after_prepare(accelerator, build):
    accelerator.prepare(build())
    with pytest.raises(ValueError, match=r"too late.*before prepare"):
        attach(accelerator, "bf16-true")


def test_during_and_after_train():
    class Late(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            with pytest.raises(ValueError, match=r"too late.*before train"):
                attach(trainer, "bf16-true")

    trainer = run(llama(), callbacks=[Late()]).trainer
    trainer.train()
    Late().on_train_begin()


def test_an_earlier_evaluation_is_not_too_late():
    oracle, ours = run(llama()).train(), run(llama(torch.bfloat16), None, arguments(bf16=True))
    ours.trainer.evaluate()
    attach(ours.trainer, "bf16-true")
    ours.train().assert_like(oracle, 0.05)


def test_a_refused_optimizer_leaves_the_model_alone(accelerator):
    attach(accelerator, "bf16-true", state_bits=8)
    model = mlp()
    with pytest.raises(ValueError, match="state_bits=8 does not work"):
        accelerator.prepare(model, torch.optim.NAdam(model.parameters()))
    assert set(stored_dtypes(model).values()) == {torch.float32}


def test_another_target():
    with pytest.raises(TypeError, match=r"not torch\.nn\..*\.Sequential"):
        attach(mlp(), "bf16-true")


@pytest.mark.parametrize(
    ("missing", "code", "last_line"),
    [
        (
            ["accelerate", "transformers"],
            "import precision_plugin.amp; print('fine'); p.huggingface",
            "plugin[huggingface]",
        ),
        (
            ["transformers", "pytorch_lightning"],
            "import accelerate; print('fine'); print(p.huggingface.attach(accelerate.Accelerator(), 16).precision)",
            "16-mixed",
        ),
    ],
)
def test_each_host_is_needed_only_by_its_users(missing, code, last_line):
    hide = f"import sys; sys.modules.update(dict.fromkeys({missing})); import precision_plugin as p; "
    output = subprocess.run(
        [sys.executable, "-uc", hide + code], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout
    assert "fine" in output.splitlines() and last_line in output.splitlines()[-1]


@pytest.mark.slow
def test_two_ranks(tmp_path):
    code, log = launch("huggingface_ranks.py", tmp_path)
    assert code == 0 and log.count("all scenarios passed") == 2, log
