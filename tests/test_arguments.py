import importlib
import math
import pickle

from support.harness import QUIET

import pytest
import torch

from precision_plugin import amp, optim


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[(typed, "16-mixed") for typed in (None, 16, "16", "fp16", " Float16 ", "16-MIXED")],
        *[("BF16", "bf16-mixed"), ("bf16-true", "bf16-true"), ("fp16-true", "16-true"), (32, "32-true")],
    ],
)
def test_precisions_as_people_type_them(host, typed, meant):
    assert host.trainer(host.AmpPrecision(typed)).precision == meant


@pytest.mark.parametrize(
    ("level", "precision", "scale"),
    [("O0", "32-true", 1), ("o1", "16-mixed", 65536), ("O2", "16-true", 65536), ("O3", "16-true", 1)],
)
def test_opt_levels(host, level, precision, scale):
    plugin = host.AmpPrecision(opt_level=level)
    assert (plugin.precision, plugin.get_scale()) == (precision, scale)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(precision="8-mixed"), "Use one of '16-mixed'"),
        (dict(precision=64), "Use one of"),
        (dict(opt_level="01"), 'letter O.*mean "O1"'),
        (dict(opt_level="O1", precision="bf16"), "'bf16-mixed', but.*'16-mixed'"),
        *[(dict(loss_scale=bad), "positive, finite") for bad in (0, -1, math.nan, math.inf, "fast", True)],
        *[({name: 0.0}, f"{name}.*positive") for name in ("init_scale", "min_scale", "max_scale")],
        *[(dict(activation_bits=bad), "activation_bits.*Pass 8 or 16") for bad in (4, 32, True, None)],
        (dict(min_scale=8, max_scale=4), "Lower min_scale"),
        (dict(loss_scale=128, max_scale=64), "widen the range"),
        *[
            ({name: 0.5}, f"{name}.*whole number")
            for name in ("growth_interval", "hysteresis", "max_consecutive_skips")
        ],
        (dict(skip_together="maybe"), "True or False"),
        (dict(keep_float32=[int]), "module names"),
    ],
)
def test_wrong_arguments_are_refused_with_the_fix(host, arguments, message):
    with pytest.raises(ValueError, match=message):
        host.AmpPrecision(**arguments)


def test_the_trainers_precision_is_taken_or_must_agree(each_host):
    trainer = each_host.trainer(each_host.AmpPrecision(), precision="bf16-true")
    assert (trainer.precision, trainer.scaler.get_scale()) == ("bf16-true", 1.0)
    assert each_host.trainer(each_host.AmpPrecision(loss_scale="128.0"), precision=32).scaler.get_scale() == 128
    with pytest.raises(ValueError, match=r"'bf16-mixed', but precision='16-mixed'.*Remove one"):
        each_host.trainer(each_host.AmpPrecision("bf16"), precision="16-mixed")
    strategy = each_host.pl.strategies.SingleDeviceStrategy(precision_plugin=each_host.AmpPrecision())
    assert each_host.pl.Trainer(strategy=strategy, precision="bf16-mixed", **QUIET).precision == "bf16-mixed"
    assert each_host.pl.Trainer(plugins=each_host.AmpPrecision(), precision="16-true", **QUIET).precision == "16-true"


def test_lightning_still_refuses_other_plugins(each_host):
    with pytest.raises(ValueError, match="Choose one"):
        each_host.trainer(each_host.pl.plugins.HalfPrecision(), precision="16-true")


@pytest.mark.parametrize(
    ("strategy", "instead"), [("deepspeed_stage_2", "ZeroRedundancy"), ("fsdp", "FSDP2"), ("xla", "bf16-true")]
)
def test_unsupported_strategies_name_the_alternative(each_host, strategy, instead):
    with pytest.raises(ValueError, match=instead):
        each_host.trainer(
            "16-mixed", strategy=each_host.pl.strategies.FSDPStrategy() if strategy == "fsdp" else strategy
        )


def test_a_used_plugin_can_be_pickled(each_host):
    plugin = pickle.loads(pickle.dumps(each_host.fit("16-mixed", each_host.module(overflows=[1])).plugin))
    assert (plugin.get_scale(), plugin.skipped_steps) == (512, 1)


FUSED = [getattr(optim, name) for name in optim.__all__ if name.startswith("Fused")]


def one_parameter():
    return [torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))]


@pytest.mark.parametrize("kind", FUSED)
def test_an_optimizers_arguments_as_yaml_gives_them(kind):
    typed = kind(one_parameter(), lr="1e-4", weight_decay="1e-2", maximize="False", master_weights="false")
    clean = kind(one_parameter(), lr=1e-4, weight_decay=1e-2, maximize=False, master_weights=False)
    assert typed.defaults == clean.defaults and typed.master_weights is False


@pytest.mark.parametrize("betas", [[0.8, 0.9], ("8e-1", "0.9"), "(0.8, 0.9)", "0.8,0.9"])
def test_betas_as_people_type_them(betas):
    assert optim.FusedLion(one_parameter(), betas=betas).defaults["betas"] == (0.8, 0.9)


@pytest.mark.parametrize("kind", [optim.FusedLion, optim.FusedAdamW, optim.FusedMixedPrecisionLamb])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(betas=0.9), r"betas=0\.9 is invalid\. Pass two numbers"),
        (dict(betas=None), r"betas=None is invalid\. Pass two numbers"),
        (dict(lr="fast"), r"lr='fast' is invalid\. Pass a single number"),
        (dict(master_weights="maybe"), r"master_weights='maybe' is invalid\. Pass True or False"),
        (dict(weight_dekay=0.1), r"^Fused\w+ has no argument weight_dekay\. You probably mean weight_decay"),
    ],
)
def test_a_wrong_argument_of_an_optimizer_is_named_with_the_fix(kind, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kind(one_parameter(), **arguments)


def test_a_misspelt_keyword_is_named_with_the_right_one(host):
    with pytest.raises(TypeError, match=r"^AmpPrecision has no argument state_bit\. You probably mean state_bits"):
        host.AmpPrecision(state_bit=8)
    with pytest.raises(TypeError, match=r"^amp\.initialize has no argument max_scale\..* pass max_loss_scale"):
        amp.initialize(torch.nn.Linear(1, 1), max_scale=8.0)
    with pytest.raises(TypeError, match=r"^amp\.initialize has no argument skip_spike\. You probably mean skip_spikes"):
        amp.initialize(torch.nn.Linear(1, 1), skip_spike=6)


@pytest.mark.parametrize(
    ("namespace", "given", "right"),
    [
        ("lightning.pytorch", "precision_plugin", "precision_plugin.lightning"),
        ("pytorch_lightning", "precision_plugin.lightning", "precision_plugin"),
        ("pytorch_lightning", "precision_plugin.fabric", "precision_plugin"),
    ],
)
def test_the_plugin_of_another_namespace_gets_the_right_import(namespace, given, right):
    with pytest.raises(TypeError, match=f"from {right} import AmpPrecision"):
        importlib.import_module(namespace).Trainer(
            precision=16, plugins=[importlib.import_module(given).AmpPrecision()]
        )
