import argparse
import importlib.metadata
import math
import os
import re
import sys
import types
from pathlib import Path

from support import FIXTURES

import pytest
import pytorch_lightning
import torch

from precision_plugin import AmpPrecision
from precision_plugin._autocast import cpu_products
from precision_plugin._extras import doctor
from precision_plugin._extras.cli import main
from precision_plugin._extras.memory import parameter_count

FIXTURE = FIXTURES / "version-1.ckpt"


def test_doctor_ends_with_a_line_that_runs(capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ("torch: 2.", "back end for cpu: native-", "back end for cuda", "bfloat16"))
    assert "self-check passed" in output
    assert output.startswith(f"precision-plugin {importlib.metadata.version('precision-plugin')},")
    trainer = eval(output.splitlines()[-1], {"Trainer": pytorch_lightning.Trainer, "AmpPrecision": AmpPrecision})
    assert isinstance(trainer.precision_plugin, AmpPrecision)


@pytest.mark.cpu
def test_doctor_times_the_products_that_a_run_gets(monkeypatch):
    """On a CPU without half instructions those are float32's. torch's own would take many times as long."""
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    monkeypatch.setattr(doctor, "_busy_width", lambda _: 64)
    dtypes, is_large = set(), cpu_products._is_large  # which each widened product asks
    monkeypatch.setattr(cpu_products, "_is_large", lambda a, b: dtypes.add(a.dtype) or is_large(a, b))
    assert main(["doctor"]) == 0
    assert dtypes == {torch.float16, torch.bfloat16}


def test_doctor_says_why_a_device_gets_torch_operations(capsys, monkeypatch, new_back_end):
    monkeypatch.setenv("PRECISION_PLUGIN_BACKEND", "torch")
    assert main(["doctor"]) == 0
    assert "cpu: torch, with its fused optimizers: PRECISION_PLUGIN_BACKEND=torch is set" in capsys.readouterr().out


@pytest.mark.parametrize("count", ["1.5B", "1500m", "1,500,000,000", "1.5e9", " 1.5 billion"])
def test_a_count_as_people_write_it(count):
    assert parameter_count(count) == 1.5e9


def test_doctor_gives_the_peaks_of_each_setting(capsys):
    assert main(["doctor", "1.5B"]) == 0
    rows = [re.findall(r"([\d.]+) GB", line) for line in capsys.readouterr().out.splitlines() if " GB (" in line]
    assert [row[0] for row in rows] == ["24.0", "12.0", "27.0", "24.0", "21.0", "12.2", "9.2", "9.2", "6.4"]
    assert [row[-1] for row in rows] == ["42.0", "21.0", "27.0", "27.0", "27.0", "30.2", "27.2", "12.2", "12.2"]


@pytest.mark.parametrize("count", ["0", "many", "7GB", "1,5B", "nan"])
def test_doctor_says_how_to_write_a_count(capsys, count):
    with pytest.raises(SystemExit):
        main(["doctor", count])
    assert "Write it as 124M" in capsys.readouterr().err


def test_inspect(capsys):
    assert main(["inspect", str(FIXTURE)]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "It holds weights, optimizer state and a loss scale, after 3 steps.",
        "A resume would go on from there, in any precision. In float16 it would keep the saved loss scale.",
        "",
        "precision: 16-true",
        "weights: 4 float32",
        "scale of loss_id=0: 512 (under 'AmpPrecision')",
        "skipped steps: 1",
        "non-finite tensors: none",
    ]
    saved = torch.load(FIXTURE, weights_only=True)
    del saved["AmpPrecision"]
    saved["state_dict"]["net.0.bias"][:2] = math.nan
    saved["optimizer_states"][0]["state"][1]["exp_avg"][0] = math.inf
    torch.save(saved, "bad.ckpt")
    main(["inspect", "bad.ckpt"])
    output = capsys.readouterr().out
    assert "512 (under 'MixedPrecision')" in output and "state_dict/net.0.bias: 2 of 16" in output
    assert "optimizer_states/0/state/1/exp_avg: 1 of 16" in output and "Use an earlier" in output.splitlines()[1]
    torch.save(torch.nn.Linear(1, 1).state_dict(), "weights.pt")
    main(["inspect", "weights.pt"])
    assert capsys.readouterr().out.startswith("It holds weights.\nTraining cannot resume")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    "make",
    [
        lambda path: None,
        Path.mkdir,
        Path.touch,
        lambda path: path.write_text("epoch,loss\n"),
        lambda path: path.write_bytes(FIXTURE.read_bytes()[:2000]),
        lambda path: torch.save([1, 2], path),
        lambda path: torch.save({"state_dict": MakesAFolder()}, path),
        lambda path: torch.save({"AmpPrecision": {"version": 9}}, path),
    ],
)
def test_a_file_that_is_no_checkpoint_gets_one_line(capsys, make):
    make(Path("file"))
    assert main(["inspect", "file"]) == 1
    output = capsys.readouterr()
    assert (
        not output.out
        and output.err.startswith("precision-plugin: cannot inspect 'file'")
        and output.err.count("\n") == 1
    )
    assert not Path("ran").exists()


COMMANDS = pytest.mark.parametrize(
    "command", [["inspect", "file"], ["convert", "file", "target"]], ids=["inspect", "convert"]
)


def with_a_changed_weight(data):
    weight = torch.load(FIXTURE, weights_only=True)["state_dict"]["net.0.weight"].numpy().tobytes()
    return data.replace(weight, bytes(len(weight)))


@COMMANDS
@pytest.mark.parametrize("trust", [[], ["--trust"]], ids=str)
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:3],
        lambda data: data[: len(data) // 2],
        lambda data: data[:-1],
        with_a_changed_weight,
    ],
    ids=["empty", "three bytes", "half", "last byte", "a weight"],
)
def test_a_damaged_file_is_named_as_such(capsys, command, trust, damage):
    Path("file").write_bytes(damage(FIXTURE.read_bytes()))
    assert main([*command, *trust]) == 1
    assert "it is damaged" in capsys.readouterr().err and os.listdir() == ["file"]


@COMMANDS
def test_a_file_with_other_objects_needs_trust(capsys, command):
    saved = torch.load(FIXTURES / "version-2.ckpt", weights_only=True)
    torch.save({**saved, "hyper_parameters": {"args": argparse.Namespace(lr=1)}}, "file")
    assert main(command) == 1
    assert re.search(r"such as 'argparse.Namespace'.*--trust", capsys.readouterr().err)
    assert main([*command, "--trust"]) == 0
    if "convert" in command:
        converted = torch.load("target", weights_only=False)
        assert converted["hyper_parameters"]["args"].lr == 1 and "state" in converted["optimizer_states"][0]


def test_a_trusted_file_whose_code_is_missing_says_so(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", module := types.ModuleType("settings"))
    module.Settings = type("Settings", (), {"__module__": "settings"})
    torch.save({"w": torch.ones(1), "settings": module.Settings()}, "file")
    del sys.modules["settings"]
    assert main(["inspect", "file", "--trust"]) == 1 and "No module named 'settings'" in capsys.readouterr().err
    sys.modules["settings"] = module


@pytest.mark.parametrize("how", ["old format", "no checksums"])
def test_files_that_torch_writes_in_other_ways_open(capsys, how):
    torch.serialization.set_crc32_options(how != "no checksums")
    try:
        torch.save({"w": torch.ones(1)}, "file", _use_new_zipfile_serialization=how != "old format")
    finally:
        torch.serialization.set_crc32_options(True)
    trust = ["--trust"] if how == "old format" and torch.__version__ >= "2.14" else []  # torch itself asks for that
    assert main(["inspect", "file", *trust]) == 0 and capsys.readouterr().out.startswith("It holds weights.")
