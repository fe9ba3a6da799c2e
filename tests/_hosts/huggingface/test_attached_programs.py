"""Programs as users of Hugging Face write them, each against itself in float32 with nothing attached."""

import copy

from support.devices import DEVICE
from support.harness import assert_same_update, batches, mse, sgd, tolerance, weights, wide_mlp
from support.huggingface import arguments, calling, forget_accelerate, llama, rounded, rows, run

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from torch import nn

from precision_plugin.huggingface import attach
from precision_plugin.optim import Combined

SIZES = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2)


def classifier_with_metrics(dtype, plugin):
    config = transformers.BertConfig(**SIZES, vocab_size=64, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    data = [dict(row, labels=int(row["labels"][0] % 2)) for row in rows()]
    args = arguments(label_smoothing_factor=0.1, eval_strategy="steps", eval_steps=3, eval_on_start=True)
    model = rounded(transformers.BertForSequenceClassification(config), dtype)
    metrics = dict(compute_metrics=lambda found: dict(size=abs(found.predictions).mean()))
    return run(model, plugin, args, train_dataset=data, eval_dataset=dict(a=data, b=data[:4]), **metrics).train()


def images(dtype, plugin):
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16], depths=[1], layer_type="basic", hidden_act="silu"
    )
    data = [dict(pixel_values=torch.randn(3, 16, 16) + i % 2, labels=i % 2) for i in range(32)]
    return run(rounded(transformers.ResNetForImageClassification(config), dtype), plugin, train_dataset=data).train()


def distillation(dtype, plugin):
    class Distilling(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            with torch.no_grad():
                target = teacher(**inputs).logits.flip(-1)
            return 1e-6 * nn.functional.mse_loss(model(**inputs).logits, target)

    one = run(llama(dtype), plugin, arguments(learning_rate=1e5), Distilling)
    teacher = one.trainer.accelerator.prepare_model(llama(dtype), evaluation_mode=True)
    one.trainer.model_accepts_loss_kwargs = False
    return one.train()


def own_optimizer_and_scheduler(dtype, plugin):
    model = llama(dtype)
    optimizer = Combined(sgd(model.model.parameters()), torch.optim.Adagrad(model.lm_head.parameters(), 0.01, eps=0.01))
    return run(model, plugin, optimizers=(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2))).train()


def schedule_free(dtype, plugin):
    pytest.importorskip("schedulefree")
    args = arguments(optim="schedule_free_sgd", lr_scheduler_type="constant", eval_strategy="steps", eval_steps=2)
    return run(llama(dtype), plugin, args).train()


def thawing_and_sampling(dtype, plugin):
    def between_steps(model):
        model.requires_grad_(True)
        model.generate(rows()[0]["input_ids"][None].to(DEVICE), max_new_tokens=2)

    model = llama(dtype)
    optimizer = sgd(model.parameters())
    model.model.layers.requires_grad_(False)
    return run(model, plugin, optimizers=(optimizer, None), callbacks=calling(on_step_end=between_steps)).train()


def a_search_for_the_batch_size(dtype, plugin):
    class Large(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            loss = super().training_step(model, inputs, *args)
            if len(inputs["labels"]) > 3:
                raise RuntimeError("CUDA out of memory.")
            return loss

    return run(llama(dtype), plugin, arguments(auto_find_batch_size=True), Large).train()


def interrupted_and_begun_again(dtype, plugin):
    def interrupt(_):
        if one.trainer.state.global_step == 2 and not interrupts:
            interrupts.append(KeyboardInterrupt())
            raise interrupts[0]

    interrupts, one = [], run(llama(dtype), plugin, callbacks=calling(on_pre_optimizer_step=interrupt))
    with pytest.raises(KeyboardInterrupt):
        one.train()
    return one.train()


def prompt_tuning(dtype, plugin):
    model = peft.get_peft_model(llama(dtype), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=12))
    return run(model, plugin).train()


def new_words_and_noise(dtype, plugin):
    model = llama(tie_word_embeddings=True)
    model.resize_token_embeddings(72, mean_resizing=False)
    return run(rounded(model, dtype), plugin, arguments(neftune_noise_alpha=1e-3)).train()


@pytest.mark.parametrize("precision", ["16-true", "bf16-mixed"])
@pytest.mark.parametrize(
    "program",
    [
        classifier_with_metrics, images, distillation, own_optimizer_and_scheduler, schedule_free, thawing_and_sampling,
        a_search_for_the_batch_size, interrupted_and_begun_again, prompt_tuning, new_words_and_noise,
    ],
)  # fmt: skip
def test_under_a_trainer(program, precision):
    def seeded(*arguments):
        torch.manual_seed(0)
        return program(*arguments)

    oracle, ours = seeded(torch.float32, None), seeded(torch.bfloat16, precision)
    flat = [
        {"all": torch.cat([value.flatten().float() for name, value in one.items() if "running" not in name])}
        for one in (ours.weights, oracle.weights, oracle.start)
    ]
    assert_same_update(*flat, 2 * tolerance(precision))
    assert ours.attached.skipped_steps == 0


def gan_with_a_penalty(accelerator, model):
    critic = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    model, critic, first, second = accelerator.prepare(model, critic, sgd(model.parameters()), sgd(critic.parameters()))
    for _, x, y in batches(4):
        fake, real = model(x.to(DEVICE)), y.to(DEVICE).requires_grad_()
        (slope,) = torch.autograd.grad((score := critic(real)).sum(), real, create_graph=True)
        second.zero_grad()
        accelerator.backward(critic(fake.detach()).mean() - score.mean() + slope.square().mean())
        accelerator.clip_grad_norm_(critic.parameters(), 0.1), second.step()
        first.zero_grad()
        accelerator.backward(-critic(fake).mean())
        accelerator.clip_grad_norm_(model.parameters(), 0.1), first.step()
    return model


def plain_backward_and_an_average(accelerator, model):
    model, optimizer = accelerator.prepare(model, sgd(model.parameters()))
    average = copy.deepcopy(accelerator.unwrap_model(model, keep_fp32_wrapper=False))
    for _, x, y in batches(4):
        (1e-7 * mse(model(x.to(DEVICE)), y.to(DEVICE))).backward()
        accelerator.unscale_gradients()
        for p in model.parameters():
            p.grad *= 1e7
        optimizer.step(), optimizer.zero_grad(set_to_none=False)
        for mean, p in zip(average.parameters(), model.parameters(), strict=True):
            mean.data.lerp_(p.data, 0.1)
    return average


def closure(accelerator, model):
    model, optimizer = accelerator.prepare(model, torch.optim.LBFGS(model.parameters(), 0.1, max_iter=1))
    for _, x, y in batches(1):

        def evaluate(x=x, y=y):
            optimizer.zero_grad()
            accelerator.backward(loss := mse(model(x.to(DEVICE)), y.to(DEVICE)))
            accelerator.clip_grad_norm_(model.parameters(), 0.01)
            return loss

        optimizer.step(evaluate)
    return model


def a_loss_with_a_weight_of_its_own(accelerator, model):
    temperature = nn.Parameter(torch.ones((), device=DEVICE))
    optimizer = accelerator.prepare(sgd([*model.parameters(), temperature]))
    model = accelerator.prepare(model)
    for _, x, y in batches(4):
        with accelerator.autocast():
            loss = mse(model(x.to(DEVICE)) * temperature, y.to(DEVICE))
        accelerator.backward(loss, retain_graph=True), accelerator.backward(loss / 2)
        accelerator.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step(), optimizer.zero_grad(), accelerator.free_memory()
    return model


def a_clip_in_every_batch_of_a_window(accelerator, model):
    accelerator.gradient_accumulation_steps = 2
    model, optimizer = accelerator.prepare(model, sgd(model.parameters()))
    for _, x, y in batches(4):
        with accelerator.accumulate(model):
            accelerator.backward(mse(model(x.to(DEVICE)), y.to(DEVICE)))
            accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step(), optimizer.zero_grad()
    accelerator.save_model(model, "saved")
    return model


@pytest.mark.parametrize("precision", ["16-true", "16-mixed", "bf16-true"])
@pytest.mark.parametrize(
    "program",
    [
        gan_with_a_penalty,
        plain_backward_and_an_average,
        closure,
        a_loss_with_a_weight_of_its_own,
        a_clip_in_every_batch_of_a_window,
    ],
)
def test_under_an_accelerator(program, precision):
    def trained(precision):
        forget_accelerate()
        torch.manual_seed(0)
        accelerator, model = Accelerator(cpu=DEVICE == "cpu"), wide_mlp()
        if precision:
            attach(accelerator, precision)
        start = weights(model)
        return weights(program(accelerator, model)), start

    assert_same_update(trained(precision)[0], *trained(None), tolerance(precision))
