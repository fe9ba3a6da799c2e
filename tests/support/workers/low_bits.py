"""The manual's recipes for torchao's float8 and bitsandbytes' 4 bits, against the same models without the plugin."""

import sys

from support import ROOT
from support.harness import HALF_PRECISIONS, Host, assert_identical, assert_same_update, tolerance
from support.pages import snippets

import torch
from torch import nn

from precision_plugin import AmpPrecision


def recipe(word):
    """The recipe, as far as it builds the model, and the rest of it."""
    code = next(code for code in snippets(ROOT / "docs/recipes.md", "python") if word in code)
    return code[: code.index("trainer = ")], code[code.index("trainer = ") :]


def float8():
    host, (build, rest) = Host(), recipe("torchao")

    def net(converts=True):
        # The float8 layers get their inputs from a 16-bit layer, as they do in a real model.
        middle = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
        if converts:
            exec(build, dict(module=middle))
        return nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 32), nn.Tanh(), middle, nn.Tanh(), nn.Linear(32, 4))

    exec(rest, dict(Trainer=host.pl.Trainer, AmpPrecision=AmpPrecision))
    exact = host.fit(None, host.module(lambda: net(converts=False)), max_epochs=2).weights

    def error(run):
        return torch.cat([(value - exact[name]).flatten() for name, value in run.weights.items()]).norm()

    # Any other rounding moves some values to the next float8 number, so two float8 runs differ by float8's own error.
    float8s_own = error(host.fit(None, host.module(net), max_epochs=2))
    for precision in HALF_PRECISIONS:
        whole = host.fit(precision, host.module(net), max_epochs=2)
        assert 0.5 * float8s_own < error(whole) < 1.3 * float8s_own
        assert whole.plugin.skipped_steps == 0
        host.fit(precision, host.module(net)).trainer.save_checkpoint("half-way.ckpt")
        resumed = host.fit(precision, host.module(net), ckpt_path="half-way.ckpt", max_epochs=2)
        assert_identical(resumed.weights, whole.weights)


def four_bits():
    from support.huggingface import arguments, llama, rows, run

    llama().save_pretrained("tiny")
    build, rest = recipe("BitsAndBytesConfig")

    def model(dtype):
        torch.manual_seed(0)
        exec(build.replace("torch.bfloat16", str(dtype)), names := dict(name="tiny"))
        for module in names["model"].modules():
            if hasattr(module, "lora_A"):  # PEFT has rounded it to the dtype of the base
                nn.init.uniform_(module.lora_A.default.weight, -0.1, 0.1)
        return names

    def trained(one):
        return {name: value for name, value in one.items() if "lora" in name}

    exec(rest, model(torch.bfloat16) | dict(args=arguments(max_steps=1), data=rows()))
    oracle = run(model(torch.float32)["model"]).train()
    for precision in HALF_PRECISIONS:
        dtype = torch.bfloat16 if "bf" in precision else torch.float16
        whole = run(model(dtype)["model"], precision, arguments(save_strategy="steps", save_steps=3)).train()
        assert_same_update(
            trained(whole.weights), trained(oracle.weights), trained(oracle.start), 2 * tolerance(precision)
        )
        packed = {name: value for name, value in whole.start.items() if value.dtype is torch.uint8}
        assert packed and all(torch.equal(whole.weights[name], value) for name, value in packed.items())
        resumed = run(model(dtype)["model"], precision).train(resume_from_checkpoint="run/checkpoint-3")
        assert_identical(resumed.weights, whole.weights)


globals()[sys.argv[1]]()
