"""`enable` under Lightning. The oracles are the plain line, and float32 for what `enable` must not reach."""

import contextlib
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

from support.harness import QUIET, Toy, assert_identical, batches, mse, sgd, weights

import lightning.fabric
import lightning_fabric
import pytest
import pytorch_lightning as pl
import torch

from precision_plugin import AmpPrecision, enable, fabric

pytestmark = pytest.mark.cpu


class Module(Toy, pl.LightningModule):
    pass


def trainer(**options):
    return pl.Trainer(**QUIET | dict(accelerator="cpu", max_epochs=1) | options)


def precision(**options):
    """The precision of a Trainer that is built now, or None if its plugin is not ours."""
    plugin = trainer(**options).precision_plugin
    return plugin.precision if isinstance(plugin, AmpPrecision) else None


@pytest.mark.parametrize("programs", [None, "32-true", "bf16-true", "16-mixed"])
def test_a_trainer_trains_as_with_the_plain_line(each_host, programs):
    settings = dict(precision="16-true", init_scale=256.0, keep_float32=["net.0"])
    with enable(**settings):
        run = each_host.fit(None, each_host.module(overflows=[2]), precision=programs)
    assert_identical(run.weights, each_host.fit(settings, each_host.module(overflows=[2])).weights)
    run.assert_like(each_host.fit(None, data=batches(6, without=[2])))
    assert (run.plugin.skipped_steps, run.plugin.get_scale()) == (1, 128)


@pytest.mark.parametrize("namespace", [lightning_fabric, lightning.fabric])
def test_a_fabric_trains_as_with_the_plain_line(namespace):
    def train(**options):
        host = namespace.Fabric(accelerator="cpu", **options)
        model, optimizer = host.setup(model := Module(), sgd(model.parameters()))
        for _, x, y in batches(3):
            host.backward(mse(model(x), y))
            optimizer.step(), optimizer.zero_grad()
        return weights(model)

    with enable("bf16-true"):
        ours = train(precision="16-true")
    assert_identical(ours, train(plugins=fabric.AmpPrecision("bf16-true")))
    assert not torch.equal(ours["net.2.weight"], train()["net.2.weight"])


def test_each_trainer_has_its_own_plugin_and_the_log_has_one_line(caplog):
    with enable("bf16-mixed"):
        assert trainer().precision_plugin is not trainer().precision_plugin
    lines = [record.message for record in caplog.records if record.name == "precision_plugin"]
    assert lines == ["precision-plugin runs this program's Trainer in bf16-mixed, where it would have used 32-true."]


def test_code_outside_the_block_trains_as_before(host):
    before, early = host.fit(None, precision="bf16-mixed").weights, trainer(precision="bf16-mixed")
    with pytest.raises(KeyError), enable("16-true"):
        host.fit(None)
        early.fit(module := Module(), torch.utils.data.DataLoader(batches(6), batch_size=None))
        raise KeyError
    assert_identical(weights(module), before)
    assert_identical(host.fit(None, precision="bf16-mixed").weights, before)


def test_the_latest_call_counts_until_its_block_ends():
    first = enable("16-true")
    try:
        with enable("bf16-true"):
            with enable("bf16-mixed"):
                assert precision() == "bf16-mixed"
            assert precision() == "bf16-true"
        assert precision() == "16-true"
    finally:
        with first:
            pass
    assert precision() is None
    with first:
        assert precision() == "16-true"


def test_without_a_precision_it_takes_the_programs_if_that_is_half():
    with enable(state_bits=8):
        assert [precision(precision=name) for name in ("bf16-true", 32, None)] == ["bf16-true", "16-mixed", "16-mixed"]
    with enable(opt_level="O2"):
        assert precision(precision="bf16-mixed") == "16-true"


def test_the_main_threads_block_reaches_workers_but_theirs_stay_their_own():
    together = threading.Barrier(3, timeout=60)

    def trial(name):
        with enable(name) if name else contextlib.nullcontext():
            together.wait()
            found = precision()
            together.wait()
        return found

    names = ["16-true", "bf16-mixed", None]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(trial, names)) == names
        with enable("bf16-true"):
            assert list(pool.map(trial, names)) == ["16-true", "bf16-mixed", "bf16-true"]


def test_what_the_program_has_to_keep_is_left_alone_with_a_warning():
    own = pl.plugins.HalfPrecision("bf16-true")
    with enable("16-mixed"):
        for options in (dict(plugins=own), dict(strategy=pl.strategies.SingleDeviceStrategy(precision_plugin=own))):
            with pytest.warns(UserWarning, match="leaves this Trainer.*HalfPrecision"):
                assert trainer(**options).precision_plugin is own
        with pytest.warns(UserWarning, match="of its own, AmpPrecision"):
            assert precision(precision="bf16-true", plugins=[AmpPrecision()]) == "bf16-true"
        with pytest.warns(UserWarning, match="64-true.*float32 data"):
            assert trainer(precision=64).precision == "64-true"
        with pytest.warns(UserWarning, match="FSDP1"):
            strategy = type("Sharded", (pl.strategies.FSDPStrategy,), {})()
            assert isinstance(trainer(strategy=strategy).precision_plugin, pl.plugins.FSDPPrecision)


def test_a_strategy_that_serves_several_trainers_does_not_carry_the_plugin_on():
    options = dict(strategy=pl.strategies.SingleDeviceStrategy(), accelerator="auto", precision="32-true")
    with enable("bf16-true"):
        assert precision(**options) == precision(**options) == "bf16-true"
    assert precision(**options) is None


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (dict(precision="bf61"), ValueError, "bf16-mixed"),
        (dict(state_bit=8), TypeError, "probably mean state_bits"),
        (dict(widens=True), TypeError, "no argument widens"),
        (dict(precision="16-true", stochastic_rounding=True), ValueError, "bf16-true"),
    ],
)
def test_a_bad_setting_is_refused_at_once_and_enables_nothing(arguments, error, message):
    with pytest.raises(error, match=message):
        enable(**arguments)
    assert precision() is None


@pytest.mark.parametrize("compact", [False, True])
def test_a_pickle_has_the_plugin_only_until_the_trainer_has_run(compact):
    with enable("bf16-true", compact_checkpoints=compact):
        built = trainer()
    shipped = pickle.loads(pickle.dumps(built))
    shipped.fit(Module(), torch.utils.data.DataLoader(batches(2), batch_size=None))
    assert shipped.precision == copy.deepcopy(shipped).precision == "bf16-true"
    assert b"precision_plugin." not in (saved := pickle.dumps(shipped))
    assert pickle.loads(saved).precision == "32-true"


@pytest.mark.parametrize("strategy", ["auto", "ddp_spawn"])
def test_a_plugin_among_saved_arguments_loads_with_weights_only(each_host, strategy):
    plugin = each_host.AmpPrecision(init_scale=256.0, keep_float32=("net.0",))
    first = each_host.fit(plugin, each_host.module(overflows=[2]), precision="16-true")
    each_host.trainer(plugin, strategy=strategy, precision="16-true")
    torch.save(dict(plugins=[plugin], unused=fabric.AmpPrecision("bf16")), "arguments.pt")
    saved = torch.load("arguments.pt", weights_only=True)
    assert (saved["plugins"][0].get_scale(), saved["unused"].precision) == (128, "bf16-mixed")
    again = each_host.fit(saved["plugins"][0], each_host.module(overflows=[2]), precision="16-true")
    again.assert_like(first)


def test_the_error_for_a_librarys_own_precision_names_enable():
    with pytest.raises(ValueError, match=r"disagree.*precision_plugin\.enable\('bf16-true'\)"):
        trainer(precision="32-true", plugins=[AmpPrecision("bf16-true")])
