"""transformers' Trainer, against the same run in float32 with nothing attached."""

import math
import pickle

from support import loops
from support.devices import DEVICE
from support.harness import EXACT, HALF_PRECISIONS, assert_identical, mlp, mse, stored_dtypes, tolerance, weights
from support.huggingface import SMALLEST, arguments, calling, forget_accelerate, llama, rows, run, t5

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from torch import nn

from precision_plugin.huggingface import attach

BF16 = torch.bfloat16
ADAM = dict(optim="adamw_torch_fused", learning_rate=1e-3)


@pytest.mark.both
@pytest.mark.parametrize("loaded", [torch.float32, BF16, torch.float16])
@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_it_trains_and_logs_as_float32_does_however_the_model_was_loaded(precision, loaded):
    settings = dict(gradient_accumulation_steps=2, max_grad_norm=0.5, learning_rate=0.01)
    oracle = run(llama(), None, arguments(**settings)).train()
    ours = run(llama(loaded), precision, arguments(**settings)).train()
    ours.assert_like(oracle, tolerance(precision))
    assert min(oracle.logged("grad_norm")) > 0.5
    for name in ("grad_norm", "loss"):
        assert ours.logged(name) == pytest.approx(oracle.logged(name), rel=tolerance(precision))
    assert ours.logged("amp/loss_scale")[-1] == ours.attached.get_scale() and ours.attached.backend.startswith("native")
    assert (ours.attached.get_scale() > 1) == precision.startswith("16") and ours.logged("amp/skipped_steps") == [0] * 6


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "16-true", "32-true", "auto"])
def test_a_half_checkpoint_learns_at_a_small_rate(precision):
    settings = dict(optim="adamw_torch_fused", learning_rate=1e-5)
    oracle, plain = (run(llama(dtype), None, arguments(**settings)).train() for dtype in (torch.float32, BF16))
    name = "model.layers.0.mlp.up_proj.weight"
    assert (plain.weights[name] == plain.start[name]).float().mean() > 0.8
    run(llama(BF16), precision, arguments(**settings)).train().assert_like(oracle, 0.15)


def test_plain_float32_changes_no_bit():
    oracle, ours = (run(llama(), plugin, arguments(**ADAM)).train() for plugin in (None, "32-true"))
    assert_identical(ours.weights, oracle.weights)
    assert ours.trainer.state.log_history[:6] == oracle.trainer.state.log_history[:6]


@pytest.mark.parametrize("max_grad_norm", [0.0, 0.5, 100.0])
@pytest.mark.parametrize("optim", ["sgd", "adamw_torch", "adafactor", "rmsprop"])
def test_the_scale_and_the_clip_are_exact_with_any_optimizer(optim, max_grad_norm):
    settings = dict(optim=optim, max_grad_norm=max_grad_norm, learning_rate=1e-3, gradient_accumulation_steps=3)
    oracle, ours = (run(llama(), plugin, arguments(**settings, max_steps=4)).train() for plugin in (None, EXACT))
    ours.assert_like(oracle, 2e-3)
    assert ours.logged("grad_norm") == pytest.approx(oracle.logged("grad_norm"), rel=1e-4)


@pytest.mark.both
def test_float16_gradients_stay_so_from_the_backward_through_the_clip_to_the_update():
    seen = []

    def look(model):
        with torch._C.DisableTorchFunctionSubclass():
            seen.append(model.lm_head.weight.grad.dtype)

    hooks = calling(on_pre_optimizer_step=look, on_optimizer_step=look)
    run(llama(), "16-true", arguments(max_grad_norm=0.01), callbacks=hooks).train()
    assert seen == [torch.float16] * 12


@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-mixed"])
def test_a_spike_is_judged_by_its_norm_before_the_clip(precision):
    forget_accelerate()
    attachment = attach(accelerator := Accelerator(cpu=DEVICE == "cpu"), precision, skip_spikes=6.0, loss_scale=16)
    model, optimizer = accelerator.prepare(net := mlp(), torch.optim.SGD(net.parameters(), 1e-3))
    for number, x, y in loops.data(25):
        optimizer.zero_grad()
        accelerator.backward(mse(model(x), y) * (100 if number == 23 else 1))
        accelerator.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        assert attachment.skipped_steps == (number >= 23)
    accelerator.end_training()


@pytest.mark.parametrize("hook", ["on_substep_end", "on_pre_optimizer_step", "on_optimizer_step"])
@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
def test_callbacks_see_true_gradients_and_weights(precision, hook):
    def seen_and_run(plugin):
        seen = []
        look = calling(**{hook: lambda model: seen.append((model.lm_head.weight.grad.norm().item(), model.dtype))})
        args = arguments(gradient_accumulation_steps=2, max_grad_norm=0.5)
        return seen, run(llama(), plugin, args, callbacks=look).train()

    (expected, oracle), (seen, ours) = seen_and_run(None), seen_and_run(precision)
    assert [norm for norm, _ in seen] == pytest.approx([norm for norm, _ in expected], rel=tolerance(precision))
    assert {dtype for _, dtype in seen} == {torch.float32}
    ours.assert_like(oracle, tolerance(precision))


@pytest.mark.both
@pytest.mark.parametrize("hides", [False, True])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_an_overflow_skips_the_step_and_the_scheduler_waits(precision, hides):
    history = []
    hooks = dict(on_step_end=lambda model: history.append(weights(model)))
    if hides:
        hooks["on_pre_optimizer_step"] = lambda model: [p.grad.nan_to_num_(1.0, 1.0, 1.0) for p in model.parameters()]
    ours = run(llama(BF16), precision, arguments(**ADAM), overflows=[2], callbacks=calling(**hooks)).train()
    assert_identical(history[2], history[1])
    assert not torch.equal(history[3]["lm_head.weight"], history[2]["lm_head.weight"])
    assert ours.logged("amp/skipped_steps") == [0, 0, 1, 1, 1, 1] and ours.logged("grad_norm")[2] == math.inf
    assert ours.logged("learning_rate") == pytest.approx([1e-3 * left / 6 for left in (6, 5, 4, 4, 3, 2)])
    assert ours.logged("amp/loss_scale")[2] == ours.logged("amp/loss_scale")[1] / (2 if precision == "16-mixed" else 1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_run_that_keeps_overflowing_says_where_and_gives_the_model_back():
    model = llama()
    model.model.layers[0].mlp.up_proj.weight.data *= 1e6
    with pytest.raises(FloatingPointError, match=r"model\.layers\.0\.mlp"):
        run(model, dict(precision="16-true", max_consecutive_skips=5, auto_float32=False)).train()
    assert {type(p) for p in model.parameters()} == {nn.Parameter} and "forward" not in vars(model)


def test_weights_are_half_for_the_run_and_ordinary_afterwards():
    stored = []
    ours = run(
        llama(), SMALLEST, arguments(**ADAM), callbacks=calling(on_step_end=lambda m: stored.append(stored_dtypes(m)))
    )
    model = ours.train().trainer.model
    assert stored[-1]["lm_head.weight"] is BF16 and set(stored_dtypes(model).values()) == {torch.float32}
    assert not any(one._forward_hooks or {"forward", "generate"} & vars(one).keys() for one in model.modules())
    assert b"precision_plugin" not in pickle.dumps(model)


# Later releases of transformers have renamed this argument.
CHECKPOINTING = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if hasattr(transformers.TrainingArguments, name)
)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("precision", ["16-true", "bf16-mixed"])
@pytest.mark.parametrize("adapters", [False, True])
def test_gradient_checkpointing_with_and_without_adapters(adapters, precision, reentrant):
    def trained(dtype, plugin):
        model = llama(dtype)
        if adapters:
            model = peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", init_lora_weights=False))
            for p in model.parameters():
                p.data = p.data.bfloat16().to(p.dtype)
        args = arguments(**{CHECKPOINTING: True, f"{CHECKPOINTING}_kwargs": dict(use_reentrant=reentrant)})
        return run(model, plugin, args).train()

    ours = trained(BF16, precision)
    ours.assert_like(trained(torch.float32, None), tolerance(precision))
    assert ours.trainer.model.get_input_embeddings().weight.dtype is (BF16 if adapters else torch.float32)


def with_a_trained_head(dtype):
    model = llama(dtype, transformers.LlamaForSequenceClassification)
    return peft.get_peft_model(model, peft.LoraConfig("SEQ_CLS"))


def with_a_frozen_start(dtype):
    model = llama(dtype)
    model.model.embed_tokens.requires_grad_(False), model.model.layers[0].self_attn.requires_grad_(False)
    return model


@pytest.mark.parametrize("precision", ["bf16-true", "16-mixed"])
@pytest.mark.parametrize("build", [with_a_trained_head, with_a_frozen_start])
def test_a_half_model_of_which_a_part_has_trained_still_runs_afterwards(build, precision):
    data = rows() if build is with_a_frozen_start else [row | dict(labels=row["labels"][0] % 2) for row in rows()]
    runs = [
        run(build(dtype), plugin, train_dataset=data, eval_dataset=data)
        for dtype, plugin in [(torch.float32, None), (BF16, precision)]
    ]
    inputs = rows()[0]["input_ids"][None].to(DEVICE)
    for _ in range(2):
        expected, found = (one.train().trainer.model.eval()(inputs).logits for one in runs)
        assert (found - expected).norm() < 0.05 * expected.norm()
    assert runs[1].trainer.model.get_input_embeddings().weight.dtype is BF16
    if build is with_a_frozen_start:
        assert_identical(*(one.trainer.model.generate(inputs, max_new_tokens=2) for one in runs))


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
def test_seq2seq_evaluates_and_generates_before_during_and_after_training(precision):
    def results(dtype, plugin):
        settings = dict(predict_with_generate=True, generation_max_length=4, eval_strategy="steps", eval_steps=3)
        one = run(
            t5(dtype), plugin, arguments(transformers.Seq2SeqTrainingArguments, **settings), transformers.Seq2SeqTrainer
        )
        dtypes = set()
        one.trainer.model.encoder.block[0].layer[0].SelfAttention.q.register_forward_hook(
            lambda *io: dtypes.add(io[2].dtype)
        )
        before = one.trainer.evaluate()["eval_loss"]
        return one.train(), [before, *one.logged("eval_loss")], one.trainer.predict(rows(8)).predictions, dtypes

    (oracle, expected, words, _), (ours, losses, our_words, dtypes) = (
        results(torch.float32, None),
        results(BF16, precision),
    )
    assert len(losses) == 3 and losses == pytest.approx(expected, rel=0.01) and (our_words == words).mean() > 0.9
    assert dtypes == {BF16 if precision == "bf16-true" else torch.float16}
    ours.assert_like(oracle, 2 * tolerance(precision))


def test_a_compiled_model():
    args = arguments(torch_compile_backend="aot_eager", max_steps=3)
    ours = run(llama(BF16), "16-true", args).train()
    ours.assert_like(run(llama(), None, arguments(max_steps=3)).train(), tolerance("16-true"))


def test_the_precision_may_come_from_the_arguments():
    assert run(llama(), {}, arguments(bf16=True)).attached.precision == "bf16-mixed"
    ours = run(llama(torch.float16), {}, arguments(fp16=True)).train()
    ours.assert_like(run(llama()).train(), tolerance("16-mixed"))
