"""Copies and pickles of an attached Trainer or Accelerator, and searches over hyperparameters."""

import copy
import functools
import pickle
import re
from types import SimpleNamespace

from support.copies import COPIERS, leftovers
from support.devices import DEVICE
from support.harness import assert_identical, batches, mse, overflow, sgd, stored_dtypes, weights, wide_mlp
from support.huggingface import arguments, forget_accelerate, llama, run

import pytest
import torch
import transformers
from accelerate import Accelerator
from torch import nn

from precision_plugin import _store
from precision_plugin.huggingface import attach

SETTINGS = dict(precision="16-true", init_scale=512.0, keep_float32=["lm_head"])


def new_llama():
    """The seed is left as the Trainer has set it, since it decides the order of the data."""
    seed, model = torch.initial_seed(), llama()
    torch.manual_seed(seed)
    return model


def searching():
    return run(None, SETTINGS, arguments(max_steps=3), overflows=[1], model_init=new_llama)


@pytest.fixture(autouse=True)
def _trials_without_optuna(monkeypatch):
    monkeypatch.setattr(transformers.integrations, "hp_params", lambda trial: trial.params)


def try_rate(trainer, rate):
    """One trial, as a search runs it. The Trainer builds a new Accelerator for each."""
    trainer.hp_search_backend = transformers.trainer_utils.HPSearchBackend.OPTUNA
    trainer.hp_space = lambda trial: trial.params
    trainer.train(trial=SimpleNamespace(number=0, params=dict(learning_rate=rate)))
    return weights(trainer.model), [entry.get("amp/loss_scale") for entry in trainer.state.log_history]


@functools.cache
def without_a_search(rate):
    alone = run(llama(), SETTINGS, arguments(max_steps=3, learning_rate=rate), overflows=[1]).train()
    return alone.weights, [512, 256, 256, None]


def assert_same_trial(actual, expected):
    assert_identical(actual[0], expected[0])
    assert actual[1] == expected[1]


def test_each_trial_of_a_search_runs_under_the_plugin():
    ours = searching()
    for rate in (0.1, 0.03):
        assert_same_trial(try_rate(ours.trainer, rate), without_a_search(rate))
        assert ours.attached.skipped_steps == 1


@pytest.mark.parametrize("how", COPIERS)
def test_a_trainer_that_a_search_has_shipped_trains_with_the_same_settings(how):
    trainer = searching().trainer
    trainer.callback_handler.callbacks[0].trainer = trainer  # as callbacks often do
    trainer.model = None
    shipped = COPIERS[how](trainer)
    assert_same_trial(try_rate(shipped, 0.1), without_a_search(0.1))
    assert trainer.model is None and shipped.callback_handler.callbacks[0].trainer is shipped
    with pytest.raises(ValueError, match="attached already"):
        attach(shipped, "16-true")


@pytest.mark.parametrize("copier", [copy.deepcopy, copy.copy])
def test_a_trainer_is_copied_during_and_after_its_run(copier):
    """Even without the plugin, a Trainer that has begun to train cannot be pickled."""
    ours, copies = run(llama(), SETTINGS, arguments(max_steps=3), overflows=[1]), []

    class Copies(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ours.trainer.remove_callback(self)
            copies.append(copier(ours.trainer))
            assert copier is copy.copy or leftovers(copies[0].model) == []

    ours.trainer.add_callback(Copies())
    assert_identical(ours.train().weights, without_a_search(0.1)[0])
    assert copier(ours.trainer).evaluate()["eval_loss"] == ours.trainer.evaluate()["eval_loss"]


def test_the_pickle_names_one_public_class_and_keeps_the_attachment():
    ours = run(llama(), SETTINGS, arguments(max_steps=3), overflows=[1])
    saved = pickle.dumps((ours.trainer, ours.attached), protocol=2)
    assert re.findall(rb"precision_plugin\S*\s\w+", saved) == [b"precision_plugin.huggingface\nAttachment"]
    trainer, attached = pickle.loads(saved)
    trainer.train()
    assert (attached.get_scale(), attached.skipped_steps, ours.attached.skipped_steps) == (256, 1, 0)
    assert_identical(weights(trainer.model), without_a_search(0.1)[0])


def take_steps(accelerator, model, optimizer, data):
    for number, x, y in data:
        accelerator.backward(overflow(mse(model(x.to(DEVICE)), y.to(DEVICE)), number == 1))
        optimizer.step(), optimizer.zero_grad()
    return weights(model)


def attached_accelerator():
    forget_accelerate()
    attach(accelerator := Accelerator(cpu=DEVICE == "cpu"), "16-true", init_scale=512.0)
    return accelerator


def prepare(accelerator):
    torch.manual_seed(0)
    return accelerator, *accelerator.prepare(model := wide_mlp(), sgd(model.parameters()))


@pytest.mark.parametrize("how", ["pickle", "cloudpickle"])
def test_an_accelerator_that_is_pickled_before_or_during_its_run_goes_on_with_the_same_bits(how):
    whole = take_steps(*prepare(attached_accelerator()), batches(4))
    take_steps(*(loop := prepare(COPIERS[how](attached_accelerator()))), batches(2))
    assert_identical(take_steps(*(loaded := COPIERS[how](loop)), batches(4)[2:]), whole)
    assert loaded[0].scaler.get_scale() == 256
    assert_identical(take_steps(*loop, batches(4)[2:]), whole)


@pytest.mark.parametrize("how", ["pickle", "deepcopy"])
def test_a_model_that_holds_its_accelerator_is_copied_as_an_ordinary_module(how):
    accelerator, model, _ = prepare(attached_accelerator())
    model.accelerator = accelerator
    twin = COPIERS[how](model)
    assert set(stored_dtypes(twin).values()) == {torch.float32} and not twin._forward_hooks
    assert_identical(weights(twin), weights(model))


def test_a_wrapper_that_is_also_named_trainer_is_refused_by_its_full_name():
    with pytest.raises(TypeError, match=r"not test_copied_hosts\.Trainer\."):
        attach(type("Trainer", (), {"__module__": "test_copied_hosts"})(), "bf16-mixed")


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:PyTorch is not compiled with NCCL")
def test_data_parallel_leaves_the_weights_packed(monkeypatch):
    def broadcast(tensors, devices, _):
        with torch._C.DisableTorchFunctionSubclass():
            return [list(tensors), [tensor.detach().clone() for tensor in tensors]]

    def on_one_device(self, **inputs):
        replicas = self.replicate(self.module, [0, 0])
        packed.append(all(_store.materialized_value(p) is None for p in self.parameters()))
        return self.parallel_apply(replicas[:1], [()], [inputs])[0]

    # There is one device, so it stands for both.
    monkeypatch.setattr(torch._C, "_broadcast_coalesced", broadcast, raising=False)
    monkeypatch.setattr(nn.DataParallel, "forward", on_one_device)
    runs, packed = [run(llama(), plugin, arguments(max_steps=2)) for plugin in (None, "bf16-true")], []
    for one in runs:
        one.trainer.args._n_gpu = 2
        one.train()
    assert packed == [True] * 4
    runs[1].assert_like(runs[0], 0.05)
