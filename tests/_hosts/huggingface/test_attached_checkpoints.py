"""What an attached Trainer saves, and what it resumes from."""

import os
import shutil

from support.harness import assert_identical, tolerance, weights
from support.huggingface import SMALLEST, Overflowing, arguments, llama, run

import peft
import pytest
import torch
import transformers

from precision_plugin._extras import cli

BF16, MIDDLE = torch.bfloat16, "run/checkpoint-3"
PLUGINS = {
    "16-mixed": dict(precision="16-mixed", growth_interval=2),
    "16-true": dict(precision="16-true", loss_scale="adaptive"),
    "bf16-true": dict(precision="bf16-true"),
    "8 bits": dict(precision="bf16-true", state_bits=8),
    "smallest": SMALLEST,
    "compact": dict(SMALLEST, compact_checkpoints=True),
}


def saving(**changes):
    settings = dict(optim="adamw_torch_fused", learning_rate=1e-3, adam_epsilon=1e-3, gradient_accumulation_steps=2)
    return arguments(**settings | dict(save_strategy="steps", save_steps=3) | changes)


def tied(dtype=BF16):
    return llama(dtype, tie_word_embeddings=True, attention_dropout=0.1)


def adapted():
    return peft.get_peft_model(tied(), peft.LoraConfig("CAUSAL_LM", r=64, modules_to_save=["down_proj"]))


@pytest.mark.both
@pytest.mark.parametrize("build", [tied, adapted])
@pytest.mark.parametrize("name", PLUGINS)
def test_a_resume_is_bit_exact(name, build):
    whole = run(build(), PLUGINS[name], saving(), overflows=[1]).train()
    resumed = run(build(), PLUGINS[name], saving()).train(resume_from_checkpoint=MIDDLE)
    assert_identical((resumed.weights, resumed.optimizer_state), (whole.weights, whole.optimizer_state))
    assert (resumed.attached.get_scale(), resumed.attached.skipped_steps) == (whole.attached.get_scale(), 1)


def test_saving_and_evaluating_change_no_bit():
    quiet = run(tied(), SMALLEST, saving(save_strategy="no")).train()
    assert_identical(run(tied(), SMALLEST, saving(save_steps=1)).train().weights, quiet.weights)
    quiet = run(llama(BF16), SMALLEST, saving(save_strategy="no")).train()
    assert_identical(run(llama(BF16), SMALLEST, saving(eval_strategy="steps")).train().weights, quiet.weights)


def test_a_model_that_the_trainer_builds_resumes_too():
    def without_dropout(plugin, dtype):
        """A GPU draws other masks in another dtype, so float32 is an oracle only without dropout."""
        return run(None, plugin, saving(), model_init=lambda: llama(dtype, tie_word_embeddings=True)).train()

    whole = run(None, "bf16-true", saving(), model_init=lambda: tied()).train()
    resumed = run(None, "bf16-true", saving(), model_init=lambda: tied()).train(resume_from_checkpoint=MIDDLE)
    assert_identical(resumed.weights, whole.weights)
    without_dropout("bf16-true", BF16).assert_like(without_dropout(None, torch.float32), 0.05)


@pytest.mark.parametrize(
    ("first", "second"), [(None, "16-true"), ("16-true", None), ("8 bits", None), ("bf16-true", "16-mixed")]
)
def test_any_mix_of_attached_and_not_resumes(first, second):
    def built(name):
        return run(llama(torch.float32 if name is None else BF16), PLUGINS.get(name), saving())

    oracle = built(None).train()
    built(first).train()
    built(second).train(resume_from_checkpoint=MIDDLE).assert_like(oracle, 2 * tolerance("bf16-true"))


@pytest.mark.parametrize(("first", "second"), [(None, "bf16-true"), ("bf16-true", None)])
def test_a_plain_bfloat16_run_and_ours_resume_each_other(first, second):
    whole = run(llama(BF16), first, saving(bf16=True, learning_rate=1e-2)).train()
    resumed = run(llama(BF16), second, saving(bf16=True, learning_rate=1e-2)).train(resume_from_checkpoint=MIDDLE)
    assert resumed.logged("loss") == pytest.approx(whole.logged("loss"), rel=0.01)
    assert resumed.optimizer_state[0]["step"] == 6


def test_the_scale_of_a_plain_float16_run_is_taken_over():
    run(llama(), None, saving(max_steps=3)).train()
    torch.save(torch.amp.GradScaler("cpu", init_scale=512.0).state_dict(), f"{MIDDLE}/scaler.pt")
    assert run(llama(), "16-mixed", saving()).train(resume_from_checkpoint=MIDDLE).attached.get_scale() == 512.0


def test_a_smaller_batch_is_tried_on_the_checkpoint_of_a_plain_float16_run():
    class TooLarge(Overflowing):
        def compute_loss(self, model, inputs, *args, **kwargs):
            if len(inputs["labels"]) > 3:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().compute_loss(model, inputs, *args, **kwargs)

    run(llama(), None, saving(max_steps=3)).train()
    torch.save(torch.amp.GradScaler("cpu", init_scale=512.0).state_dict(), f"{MIDDLE}/scaler.pt")
    resumed = run(llama(), "16-mixed", saving(auto_find_batch_size=True), TooLarge).train(resume_from_checkpoint=MIDDLE)
    assert (resumed.trainer.state.global_step, resumed.attached.get_scale()) == (6, 512.0)
    assert not os.path.exists("run/checkpoint-6/scaler.pt")


def test_a_compact_checkpoint_is_small_and_converts():
    run(tied(), SMALLEST, saving(output_dir="portable")).train()
    run(tied(), PLUGINS["compact"], saving()).train()
    for name, share in (("model.safetensors", 0.55), ("optimizer.pt", 0.35)):
        assert os.path.getsize(f"{MIDDLE}/{name}") < share * os.path.getsize(f"portable/checkpoint-3/{name}")
    cli.main(["convert", f"{MIDDLE}/optimizer.pt", "optimizer.pt"])
    shutil.move("optimizer.pt", f"{MIDDLE}/optimizer.pt")
    resumed = [
        run(tied(torch.float32), None, saving(save_strategy="no")).train(resume_from_checkpoint=folder)
        for folder in (MIDDLE, "portable/checkpoint-3")
    ]
    assert_identical(resumed[0].weights, resumed[1].weights)


@pytest.mark.parametrize("name", ["16-true", "bf16-true", "compact"])
def test_the_saved_model_loads_whole_and_the_best_one_is_kept(name):
    settings = dict(eval_strategy="steps", eval_steps=3, load_best_model_at_end=True, metric_for_best_model="loss")
    ours = run(tied(), PLUGINS[name], saving(**settings, greater_is_better=True)).train()
    assert ours.trainer.state.best_global_step == 3
    ours.trainer.save_model("saved")
    ours.trainer.model.save_pretrained("pretrained")
    for folder in (MIDDLE, "saved", "pretrained"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert_identical(weights(model), ours.weights)
        assert model.lm_head.weight is model.model.embed_tokens.weight
