import math
import pickle

import pytest
from harness import QUIET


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


def test_the_trainers_precision_is_taken_or_must_agree(host):
    trainer = host.trainer(host.AmpPrecision(), precision="bf16-true")
    assert (trainer.precision, trainer.scaler.get_scale()) == ("bf16-true", 1.0)
    assert host.trainer(host.AmpPrecision(loss_scale="128.0"), precision=32).scaler.get_scale() == 128
    with pytest.raises(ValueError, match=r"'bf16-mixed', but precision='16-mixed'.*Remove one"):
        host.trainer(host.AmpPrecision("bf16"), precision="16-mixed")
    strategy = host.pl.strategies.SingleDeviceStrategy(precision_plugin=host.AmpPrecision())
    assert host.pl.Trainer(strategy=strategy, precision="bf16-mixed", **QUIET).precision == "bf16-mixed"
    assert host.pl.Trainer(plugins=host.AmpPrecision(), precision="16-true", **QUIET).precision == "16-true"


def test_lightning_still_refuses_other_plugins(host):
    with pytest.raises(ValueError, match="Choose one"):
        host.trainer(host.pl.plugins.HalfPrecision(), precision="16-true")


@pytest.mark.parametrize(
    ("strategy", "instead"), [("deepspeed_stage_2", "ZeroRedundancy"), ("fsdp", "FSDP2"), ("xla", "bf16-true")]
)
def test_unsupported_strategies_name_the_alternative(host, strategy, instead):
    with pytest.raises(ValueError, match=instead):
        host.trainer("16-mixed", strategy=host.pl.strategies.FSDPStrategy() if strategy == "fsdp" else strategy)


def test_a_used_plugin_can_be_pickled(host):
    plugin = pickle.loads(pickle.dumps(host.fit("16-mixed", host.module(overflows=[1])).plugin))
    assert (plugin.get_scale(), plugin.skipped_steps) == (512, 1)
