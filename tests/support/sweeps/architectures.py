"""The architectures of transformers, as toys with random weights."""

import contextlib
import copy
import functools
import importlib

from support.sweeps.programs import Case, Program, as_variant, round_weights, shuffled
from support.sweeps.toy_configs import IMAGE, VOCABULARY, toy_config

import torch
import transformers
from transformers.models.auto import modeling_auto

VARIANTS = [
    "plain", "checkpointed", "lora", "generate", "subclass", "subclass-checkpointed", "compiled", "compiled-no_grad",
]  # fmt: skip
PRECISIONS = ["bf16-true"]
LARGEST = 6_000_000  # A model that has more parameters than this has not become a toy.

# An architecture that serves several tasks is tested on the first of them.
_TASKS = ["SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION"]
_CLASSES = {
    name: (task, kinds if isinstance(kinds, str) else kinds[0])
    for task in reversed(_TASKS)
    for name, kinds in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items()
}


class Tagged(torch.Tensor):
    """A subclass that every result inherits, as those of medical images do. So the loss is one too."""


def names():
    return sorted(_CLASSES)


def _compiles_all(options):
    return options.compile_all or bool(options.names)


def cases(name, options):
    # What this process imports, the workers inherit. If an import fails, the run in float32 reports why.
    with contextlib.suppress(Exception):
        getattr(transformers, _CLASSES[name][1])
        if "lora" in options.variants:
            importlib.import_module("peft")
    is_compiled = _compiles_all(options) or name in shuffled(names(), "compiled", options.seed)[::3]
    for variant in options.variants:
        can_generate = _CLASSES[name][0].endswith("CAUSAL_LM")
        if (is_compiled or not variant.startswith("compiled")) and (can_generate or variant != "generate"):
            yield Case(name, variant)


def note(options):
    if _compiles_all(options) or not any(variant.startswith("compiled") for variant in options.variants):
        return "Each architecture ran in each of these variants that its task has."
    return f"Only a third of the architectures were compiled (seed {options.seed}). --compile-all compiles each."


@functools.lru_cache(1)
def _toy(name):
    kind = getattr(transformers, _CLASSES[name][1])
    config = toy_config(kind.config_class)
    with torch.device("meta"):
        size = sum(p.numel() for p in kind(copy.deepcopy(config)).parameters())
    if size > LARGEST:
        raise ValueError(f"The shrunk configuration still has {size:,} parameters.")
    torch.manual_seed(0)
    model = kind(config).float().train()
    round_weights(model)
    return model


def _batch(task, model):
    generator = torch.Generator().manual_seed(1)
    if task.endswith("LM"):
        tokens, labels = torch.randint(3, VOCABULARY - 1, (2, 2, 16), generator=generator)
        mask = torch.ones_like(tokens)
        mask[0, :2] = 0
        return dict(input_ids=tokens, attention_mask=mask, labels=labels)
    if task == "IMAGE_CLASSIFICATION":
        shape = getattr(model.config, "num_channels", 3), IMAGE, IMAGE
        size = getattr(getattr(model.config, "vision_config", model.config), "image_size", None)
        shape = (shape[0], size, size) if isinstance(size, int) else shape
    else:
        shape = (4000,)
    inputs = torch.randn(4, *shape, generator=generator).bfloat16().float()
    return {model.main_input_name: inputs, "labels": torch.tensor([0, 1, 1, 1])}


def _forward(net, batch):
    outputs = net(**batch)
    return outputs.loss.mean(), outputs.logits


def _generate(net, batch):
    """The tokens are prescribed, since rounding would otherwise choose other ones. The raw logits are compared."""
    generated = net.generate(
        input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=3, do_sample=False,
        num_beams=1, prefix_allowed_tokens_fn=lambda row, tokens: [5 + row + len(tokens)], forced_eos_token_id=None,
        pad_token_id=0, output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    return None, generated.logits


def _with_lora(model):
    import peft

    torch.manual_seed(0)
    # By default one factor starts at zero, which leaves the other without a gradient.
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False))
    round_weights(model)
    return model


def program(case, options):
    model = copy.deepcopy(_toy(case.name))
    batch = _batch(_CLASSES[case.name][0], model)
    if case.variant == "generate":
        return Program(model, batch, _generate, "predict", model)
    if case.variant == "lora":
        model = _with_lora(model)
    if case.variant.endswith("checkpointed"):
        model.gradient_checkpointing_enable(dict(use_reentrant=False))
    if case.variant.startswith("subclass"):
        batch = {name: one.as_subclass(Tagged) for name, one in batch.items()}
    stage = "no_grad" if case.variant.endswith("no_grad") else "train"
    return Program(as_variant(model, case.variant, options.backend), batch, _forward, stage, model)
