"""`from_pretrained` gives back all that a model has learnt, whichever of its weights stayed in 16 bits."""

import copy
import pickle

from support.devices import DEVICE
from support.harness import assert_identical, weights
from support.huggingface import arguments, calling, forget_accelerate, llama, rows, run

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from lightning_fabric import Fabric

from precision_plugin import amp, fabric
from precision_plugin.huggingface import attach

BF16, TEXT = torch.bfloat16, rows(1)[0]["input_ids"][None].to(DEVICE)
precisions = pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])


def with_a_frozen_embedding():
    model = llama(BF16)
    model.model.embed_tokens.requires_grad_(False)
    return model


def slow(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-3)


def save_with_a_copy(model, folder):
    model.save_pretrained(folder)
    copy.deepcopy(model).save_pretrained(f"copy {folder}")


def assert_loads_whole(folder, model):
    expected = {name: value.float() for name, value in weights(model).items()}
    assert any(not torch.equal(value, value.bfloat16().float()) for value in expected.values())
    assert_identical(weights(transformers.AutoModelForCausalLM.from_pretrained(folder)), expected)


@precisions
def test_under_hugging_faces_trainer(precision):
    callbacks = calling(on_train_end=lambda model: model.save_pretrained("in a callback"))
    args = arguments(learning_rate=1e-3, save_strategy="steps", save_steps=6)
    trainer = run(with_a_frozen_embedding(), precision, args, callbacks=callbacks).train().trainer
    trainer.save_model("by the trainer")
    trainer.model.save_pretrained("by the model")
    for folder in ("run/checkpoint-6", "in a callback", "by the trainer", "by the model"):
        assert_loads_whole(folder, trainer.model)
    assert trainer.model.model.embed_tokens.weight.dtype is BF16


@precisions
def test_under_lightnings_trainer(host, precision):
    methods = dict(
        loss=lambda self, _: self.net(TEXT, labels=TEXT).loss,
        on_train_end=lambda self: save_with_a_copy(self.net, "during"),
    )
    net = host.fit(precision, host.module(with_a_frozen_embedding, configure_optimizers=slow, **methods), 2).module.net
    save_with_a_copy(net, "after")
    for folder in ("during", "copy during", "after", "copy after"):
        assert_loads_whole(folder, net)
    assert b"precision_plugin" not in pickle.dumps(copy.deepcopy(net))


@precisions
@pytest.mark.parametrize("front_end", ["fabric", "amp", "accelerate"])
def test_in_plain_loops(precision, front_end):
    net = with_a_frozen_embedding().to(DEVICE)
    if front_end == "fabric":
        model, optimizer = Fabric(accelerator=DEVICE, devices=1, plugins=fabric.AmpPrecision(precision)).setup(
            net, slow(net)
        )
    elif front_end == "amp":
        model, optimizer = amp.initialize(
            net, slow(net), opt_level="O2" if "true" in precision else "O1", half_dtype=BF16
        )
    else:
        forget_accelerate()
        attach(accelerator := Accelerator(cpu=DEVICE == "cpu"), precision)
        model, optimizer = accelerator.prepare(net, slow(net))
    model(TEXT, labels=TEXT).loss.backward()
    optimizer.step()
    net.save_pretrained("saved")
    assert_loads_whole("saved", net)


@precisions
def test_an_adapter_that_is_merged_into_a_16_bit_base_during_the_run(precision):
    forget_accelerate()
    attach(accelerator := Accelerator(cpu=DEVICE == "cpu"), precision)
    adapted = peft.get_peft_model(llama(BF16), peft.LoraConfig("CAUSAL_LM"))
    model, optimizer = accelerator.prepare(adapted, slow(adapted))
    accelerator.backward(model(TEXT, labels=TEXT).loss)
    optimizer.step()
    layer = adapted.base_model.model.model.layers[0].self_attn.v_proj
    expected = layer.weight.float() + layer.get_delta_weight("default")
    merged = adapted.merge_and_unload()
    merged.save_pretrained("merged")
    assert_loads_whole("merged", merged)
    torch.testing.assert_close(merged.model.layers[0].self_attn.v_proj.weight + 0, expected, rtol=0, atol=1e-7)


@precisions
def test_a_model_that_has_learnt_nothing_is_saved_as_it_was_loaded(precision):
    trainer = run(
        llama(BF16), precision, callbacks=calling(on_evaluate=lambda model: model.save_pretrained("saved"))
    ).trainer
    trainer.evaluate()
    assert transformers.AutoModelForCausalLM.from_pretrained("saved").dtype is BF16
    assert "save_pretrained" not in vars(trainer.model)
