"""`enable` under transformers' Trainer and Accelerate. The oracle is `attach`."""

import pickle

from support.harness import assert_identical, batches, mlp, mse, sgd, weights
from support.huggingface import arguments, forget_accelerate, llama, rows, run

import pytest
import torch
import transformers
from accelerate import Accelerator

from precision_plugin import enable
from precision_plugin.huggingface import attach

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def _forget():
    yield
    forget_accelerate()


@pytest.mark.parametrize("programs", [{}, dict(bf16=True), dict(fp16=True)], ids=str)
@pytest.mark.parametrize("precision", ["16-true", "bf16-mixed"])
def test_a_trainer_trains_as_if_it_were_attached(programs, precision):
    with enable(precision, init_scale=256.0):
        ours = run(llama(torch.bfloat16), None, arguments(**programs), overflows=[2])
    ours.train().trainer.evaluate()
    wanted = run(llama(torch.bfloat16), dict(precision=precision, init_scale=256.0), overflows=[2]).train()
    assert_identical(ours.weights, wanted.weights)
    assert ours.logged("amp/skipped_steps")[-1] == 1


def loop(accelerator):
    torch.manual_seed(0)
    model, optimizer = accelerator.prepare(model := mlp(), sgd(model.parameters()))
    for _, x, y in batches(3):
        accelerator.backward(mse(model(x), y))
        optimizer.step(), optimizer.zero_grad()
    accelerator.end_training()
    forget_accelerate()
    return weights(model)


@pytest.mark.parametrize("programs", ["no", "bf16"])
def test_an_accelerator_trains_as_if_it_were_attached_and_a_later_one_does_not(programs):
    forget_accelerate()
    before = loop(Accelerator(cpu=True, mixed_precision=programs))
    with enable("16-true"):
        ours = loop(Accelerator(cpu=True, mixed_precision=programs))
    attach(accelerator := Accelerator(cpu=True), "16-true")
    assert_identical(ours, loop(accelerator))
    assert_identical(loop(Accelerator(cpu=True, mixed_precision=programs)), before)
    assert not torch.equal(ours["2.weight"], before["2.weight"])


def test_the_programs_own_attach_stands():
    with enable("16-true"), pytest.warns(UserWarning, match="called attach itself"):
        ours = run(llama(), "bf16-mixed").train()
    assert_identical(ours.weights, run(llama(), "bf16-mixed").train().weights)


def test_a_trainer_that_attach_would_refuse_is_left_alone():
    with enable("16-true"), pytest.warns(UserWarning, match="leaves this Trainer.*bf16_full_eval"):
        ours = run(llama(), None, arguments(bf16_full_eval=True)).train()
    assert_identical(ours.weights, run(llama(), None, arguments(bf16_full_eval=True)).train().weights)


def test_a_bad_name_is_refused_at_each_try():
    with enable("16-true", keep_float32=["haed"]):
        ours = run(llama())
    for _ in range(2):
        with pytest.raises(ValueError, match="haed"):
            ours.train()


def test_a_trainer_that_is_shipped_and_then_builds_another_accelerator_keeps_the_plugin():
    """A search over hyperparameters does both."""
    with enable("bf16-true"):
        trainer = pickle.loads(pickle.dumps(transformers.Trainer(llama(), arguments(), train_dataset=rows())))
        trainer.create_accelerator_and_postprocess()
        trainer.train()
    assert_identical(weights(trainer.model), run(llama(), "bf16-true").train().weights)
