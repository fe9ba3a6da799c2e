"""The benchmark of ordinary programs trains what it times, and reports what it has measured."""

import importlib
import logging
import re
import subprocess
import sys
import types

from support import ROOT

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore")]

FOLDER = ROOT / "benchmarks"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(FOLDER)
    import workloads


@pytest.fixture
def benchmark(monkeypatch):
    """Its modules. Importing them quiets some loggers, which other tests read."""
    from support.huggingface import forget_accelerate

    forget_accelerate()
    monkeypatch.syspath_prepend(FOLDER)
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric", "precision_plugin")]
    levels = [logger.level for logger in loggers]
    names = ("hosts", "measuring", "programs", "turns")
    yield types.SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)


def trained(benchmark, name, host, contender):
    """How far three batches move each module of the toy program, and the dtypes that its layers have returned."""
    if name == "graphsage":
        if not hasattr(torch.jit, "script"):
            pytest.skip("torch-geometric needs TorchScript, which this torch lacks")
        pytest.importorskip("torch_geometric")
    torch.manual_seed(0)
    workload, dtypes = workloads.ALL[name], set()
    program = workload.build(*workload.sizes["toy"])._replace(learning_rate=1e-3)

    def weights():
        modules = [*program.networks, *program.copies]
        return [torch.cat([p.detach().float().flatten() for p in module.parameters()]) for module in modules]

    for layer in program.networks[0].modules():
        layer.register_forward_hook(lambda _, __, result: dtypes.add(getattr(result, "dtype", None)))
    before = weights()
    benchmark.hosts.HOSTS[host](program, contender, iter([program.batch] * 3))
    return [new - old for new, old in zip(weights(), before, strict=True)], dtypes


def assert_learns_as_in_float32(benchmark, name, host, contender):
    expected, _ = trained(benchmark, name, "amp", benchmark.programs.FLOAT32)
    updates, dtypes = trained(benchmark, name, host, contender)
    # Adam gives the smallest gradients a whole step too, so rounding turns some of the update around.
    errors = [float((own - wanted).norm() / wanted.norm()) for own, wanted in zip(updates, expected, strict=True)]
    assert all(error < 0.5 for error in errors), errors
    return dtypes


@pytest.mark.parametrize("name", workloads.ORDINARY | workloads.HELD_OUT)
def test_each_program_learns_as_in_float32(benchmark, name):
    """The hosts take the programs in turn. The next test gives each host the cases in which they differ."""
    host = list(benchmark.hosts.HOSTS)[list(workloads.ALL).index(name) % 4]
    for options in (None, {}):
        assert_learns_as_in_float32(benchmark, name, host, benchmark.hosts.Contender("bf16-mixed", options))


@pytest.mark.parametrize("host", ["trainer", "fabric", "attach", "amp"])
@pytest.mark.parametrize("name", ["weight-average", "wgan-gp"])
def test_each_host_learns_as_in_float32_and_computes_in_16_bits(benchmark, name, host):
    settings = benchmark.programs.SETTINGS
    for contender in (benchmark.hosts.Contender("bf16-mixed"), settings["bf16-true"], settings["16-mixed"]):
        assert contender.dtype in assert_learns_as_in_float32(benchmark, name, host, contender)


def test_the_peak_counts_the_tensors_that_live_at_once(benchmark):
    earlier = torch.ones(10**6)
    with benchmark.measuring.TensorPeak() as memory:
        kept = torch.empty(1000, dtype=torch.uint8)
        for size in (5000, 2000):
            torch.empty(size, dtype=torch.uint8)
        del earlier, kept
        assert memory.stop() == 6000


def test_a_cell_compares_the_turns_of_the_same_round(benchmark):
    """Here the machine slows down in the middle of the second round."""
    own, peer = benchmark.turns.Result(30, [2.0, 20.0, 20.0]), benchmark.turns.Result(20, [1.0, 1.0, 10.0])
    assert benchmark.programs.cell_of(None, "", own, peer)[2:] == (2.0, 1.5)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "peer"), [([], "(bf16-mixed|float32)"), (["--float16"], "(16-mixed|float32)")])
def test_the_command_prints_its_tables(options, peer):
    command = [sys.executable, FOLDER / "programs.py", "own-optimizer", "dqn", "--sizes", "toy", "--rounds", "1"]
    result = subprocess.run([*command, *options], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-4000:]
    assert re.search(rf"The peer is each host's own {peer},", result.stdout)
    rows = re.findall(r"^\| dqn \| toy \| (\w+) (?:\| [\d.]+ )+\|$", result.stdout, re.M)
    assert rows == ["trainer", "fabric", "attach", "amp"]
    assert result.stdout.count("not offered") == (0 if options else 4) and result.stdout.count("The worst are") == 2


@pytest.mark.slow
def test_the_table_of_activation_memory():
    pytest.importorskip("diffusers"), pytest.importorskip("peft")
    options = ["--size", "toy", "--rounds", "1", "--settings", "plugin", "recomputed", "checkpointed"]
    result = subprocess.run([sys.executable, FOLDER / "activations.py", *options], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    peaks = re.findall(r"^\| heavy-.*\| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \|$", result.stdout, re.M)
    assert len(peaks) == 6 and all(min(map(float, row[1:])) < float(row[0]) for row in peaks[:3]), result.stdout
