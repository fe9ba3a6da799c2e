"""The examples on real data, and the accuracy that the project claims."""

import importlib
import re
import sys
from pathlib import Path

from support import ROOT
from support.harness import Host

import pytest

pytest.importorskip("sklearn")
pytest.importorskip("jsonargparse")
import digits
import gan_base
import pytorch_lightning as pl

from precision_plugin import AmpPrecision

CONFIGS = ROOT / "configs"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


@pytest.fixture
def run(monkeypatch, capsys):
    def run(main, config, *arguments):
        monkeypatch.setattr(sys, "argv", ["example", "--config", str(config), *arguments])
        main()
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("name", "precisions"),
    [
        ("float32", ["32-true", "16-mixed"]),
        ("float16", ["16-mixed", "bf16-true"]),
        ("bfloat16", ["bf16-mixed", "32-true"]),
    ],
)
def test_digits_trains_and_resumes_in_another_precision(run, name, precisions):
    output = run(digits.main, CONFIGS / f"digits-{name}.yaml")
    lines = re.findall(r"accuracy (.*)%, precision (.*), scale \d+, skipped steps \d+, back end (\w+)", output)
    assert [line[1:] for line in lines] == [(p, "torch" if p == "32-true" else "native") for p in precisions]
    assert all(float(line[0]) > 93 for line in lines) and "Epoch" in output


def test_digits_trains_and_resumes_on_the_torch_back_end(run, monkeypatch, new_back_end):
    monkeypatch.setenv("PRECISION_PLUGIN_BACKEND", "torch")
    lines = re.findall(r"accuracy (.*)%, .* back end (\w+)", run(digits.main, CONFIGS / "digits-float16.yaml"))
    assert [(float(accuracy) > 93, back_end) for accuracy, back_end in lines] == [(True, "torch")] * 2


def summary_with(run, change):
    text = (CONFIGS / "digits-float16.yaml").read_text()
    Path("typed.yaml").write_bytes(change(text).encode())
    output = run(digits.main, "typed.yaml", "--trainer.max_epochs=1", "--resume_epochs=0")
    return re.findall("accuracy .*", output)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("16-mixed", "16"),
        lambda text: text.replace("16-mixed", '"16"'),
        lambda text: text.replace("65536", "6.5536e4").replace("200", "1e4"),
        lambda text: text.replace("dynamic", "DYNAMIC").replace("bf16-true", "BF16-TRUE"),
        lambda text: text.replace("  precision: 16-mixed\n", "").replace("loss_scale: dynamic", "precision: FP16"),
    ],
    ids=["CRLF", "BOM", "16", "quoted", "exponents", "upper case", "FP16"],
)
def test_configs_as_people_type_them_give_the_same_run(run, change):
    assert summary_with(run, change) == summary_with(run, str) != []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("16-mixed", "16-MIXED", "precision.*16-MIXED"), ("dynamic", "1,024", "loss_scale='1,024' is no valid scale")],
)
def test_other_configs_get_a_message_that_names_the_cause(run, capsys, old, new, message):
    with pytest.raises((SystemExit, ValueError)) as error:
        summary_with(run, lambda text: text.replace(old, new))
    assert re.search(message, capsys.readouterr().err + str(error.value), re.S)


def accuracy(plugin, model, steps):
    pl.seed_everything(0, verbose=False)
    trainer, model = Host().trainer(plugin, max_steps=steps, max_epochs=None), model()
    trainer.fit(model)
    return trainer.test(model, verbose=False)[0]["accuracy"]


def weighted(weight):
    return lambda: digits.Classifier("sgd", 0.1 / weight, weight)


def test_a_tiny_loss_learns_only_with_scaling():
    plugins = (None, AmpPrecision(), AmpPrecision(loss_scale=1.0))
    full, scaled, unscaled = (accuracy(plugin, weighted(1e-6), 600) for plugin in plugins)
    assert full > 0.95 and abs(scaled - full) <= 0.01 and unscaled < 0.2


@pytest.mark.parametrize("weight", [1e-11, 1e-8, 1e-4, 1.0, 1e2, 1e4])
def test_the_adaptive_scale_suits_any_loss_weight(weight):
    plugin = AmpPrecision(loss_scale="adaptive")
    # Until it has converged: after 300 steps, rounding alone moves the accuracy by three points.
    assert accuracy(plugin, weighted(weight), 600) >= accuracy(None, weighted(weight), 600) - 0.01
    assert plugin.skipped_steps <= 2


def test_bfloat16_weights_learn_at_a_small_rate():
    plugins = (None, AmpPrecision("bf16-true"), AmpPrecision("bf16-true", master_weights=False))
    full, masters, bare = (accuracy(plugin, lambda: digits.Classifier(lr=2e-4), 800) for plugin in plugins)
    assert full > 0.85 and abs(masters - full) <= 0.01 and bare < full - 0.05


@pytest.mark.parametrize(("name", "module"), [("dcgan", "Dcgan"), ("wgan_gp", "WganGp")])
def test_the_gans_learn_and_draw(run, name, module):
    module, config = getattr(importlib.import_module(name), module), CONFIGS / f"{name.replace('_', '-')}.yaml"
    output = run(lambda: gan_base.main(module), config, "--trainer.max_epochs=6")
    distance, path = re.search(r"Frechet distance ([\d.]+), precision 16-mixed.* samples in (.*)", output).groups()
    assert float(distance) < gan_base.frechet_distance(module().samples(2000)) / 2
    assert Path(path).read_bytes().startswith(b"\x89PNG")


@pytest.mark.download
@pytest.mark.parametrize("muon", [False, True])
def test_gpt2_learns_a_text_file(run, muon):
    from finetune_gpt2 import main
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    arguments = (main, CONFIGS / "gpt2.yaml", "--model.text=text.txt", "--model.length=4", "--model.lr=1e-3")
    with pytest.raises(SystemExit, match=r"Cannot read text\.txt"):
        run(*arguments)
    Path("text.txt").write_text(" purple monkey dish water" * 3)
    if muon:  # its products are in bfloat16, and take minutes at full width on a CPU that lacks it
        name = "distilbert/distilgpt2"
        GPT2LMHeadModel(GPT2Config.from_pretrained(name, n_embd=48, n_layer=2)).save_pretrained("narrow")
        AutoTokenizer.from_pretrained(name).save_pretrained("narrow")
        arguments += "--model.muon=true", "--model.name=narrow", "--model.lr=0.03"
    first, last = re.search(
        r"loss from (\S+) to (\S+), precision bf16-true", run(*arguments, "--model.batch_size=1")
    ).groups()
    assert float(last) < float(first) - 1 and Path("runs/gpt2/model/model.safetensors").exists()


@pytest.mark.download
def test_lora_learns_on_a_base_that_stays_in_16_bits(run):
    pytest.importorskip("peft")
    from lora_gpt2 import main

    Path("text.txt").write_text(" purple monkey dish water" * 8)
    sizes = "--model.length=4", "--model.batch_size=1", "--model.lr=1e-2"
    output = run(main, CONFIGS / "lora.yaml", "--model.text=text.txt", *sizes)
    first, last = re.search(r"loss from (\S+) to (\S+), precision bf16-true", output).groups()
    assert float(last) < float(first) - 1 and "held 2.00 bytes" in output
    assert Path("runs/lora/adapters/adapter_model.safetensors").exists()


@pytest.mark.download
@pytest.mark.cpu
def test_the_comparison_of_trainers_shows_what_a_half_checkpoint_loses(monkeypatch, capsys):
    import compare_trainers
    import transformers

    name = "distilbert/distilgpt2"
    pl.seed_everything(0, verbose=False)
    config = transformers.GPT2Config.from_pretrained(name, n_embd=12, n_layer=1, initializer_range=0.5)
    transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained("narrow")
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained("narrow")
    Path("text.txt").write_text(" purple monkey dish water" * 25)
    with pytest.raises(SystemExit, match="has 100 tokens, fewer than 1088"):
        compare_trainers.compare("text.txt", "narrow")
    monkeypatch.setattr(compare_trainers, "RUNS", dict(list(compare_trainers.RUNS.items())[:3]))
    compare_trainers.compare("text.txt", "narrow", length=4, lr=2e-4)
    losses = re.findall(r"\| (\d+\.\d+) \| [\d.]+ \| (\d+\.\d+) \| \d+ \| [\d,]+ \|", capsys.readouterr().out)
    full, plain, ours = (float(before) - float(after) for before, after in losses)
    assert ours == pytest.approx(full, rel=0.1) and plain < full / 2
