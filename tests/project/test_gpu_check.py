"""scripts/gpu-check's own logic, rehearsed on the simulated device."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from support import ROOT, simulated_cuda

import pytest

pytestmark = [
    pytest.mark.build,
    pytest.mark.skipif(not simulated_cuda.can_start(), reason="needs the simulated device"),
]


LOGS = ["batches.log", "main.log", "self-check.log", "step.log"]


def gpu_check(*arguments, root=ROOT, **environment):
    command = [root / "scripts/gpu-check", "out", *arguments]
    environment = {**os.environ, "PYTHON": sys.executable, **environment}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def rehearse(*arguments, **options):
    return gpu_check(*arguments, "--simulated", "--installed", **options)


@pytest.fixture
def copy(tmp_path):
    """The script and the sources, with tests of our own."""
    for name in ("scripts", "csrc", "src"):
        shutil.copytree(ROOT / name, tmp_path / "copy" / name)
    for name in ("pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "copy")
    (tmp_path / "copy/tests").mkdir()
    return tmp_path / "copy"


def test_the_default_command_builds_and_gives_what_matters_most():
    status, output = gpu_check("--simulated")
    assert status == 0 and output.count(", on the simulated device") == 8, output
    assert sorted(os.listdir("out")) in (LOGS, sorted([*LOGS, "build.log"]))  # a build that is up to date is kept
    step, batches = Path("out/step.log").read_text(), Path("out/batches.log").read_text()
    assert all(f"{name}: AdamW takes" in step for name in ("native-cuda", "ours, torch", "torch's fused"))
    assert all(batches.count(f"| {name} |") == 2 for name in ("Lightning bf16-mixed, fused", "ours bf16-mixed"))


def test_the_ranks_cover_both_back_ends():
    status, output = rehearse("ranks")
    assert status == 0, output
    ranks = Path("out/ranks.log").read_text()
    assert all(f"{name}, 16-mixed, {end}" in ranks for name in ("DDP", "FSDP2") for end in ("native-cuda", "torch"))


def test_each_ordinary_program_gets_its_row():
    status, output = rehearse("programs", "--seconds", "400")  # the simulated device interprets each kernel
    assert status == 0, output
    table = Path("out/programs.log").read_text()
    assert "simulated device, native-cuda" in table
    assert len(re.findall(r"^\| \S+ \| toy \| trainer (\| [\d.]+ ){3}", table, re.M)) >= 15


def test_each_part_fits_9_minutes_and_all_fit_25():
    script = runpy.run_path(str(ROOT / "scripts/gpu_check.py"))
    stages, parts = script["stages"](), script["PARTS"].values()
    assert [name for part in parts for name in part] == list(stages)
    seconds = [script["BUILD"] + sum(stages[name].seconds for name in part) + script["GRACE"] for part in parts]
    assert max(seconds) <= 9 * 60 and sum(seconds) <= 25 * 60
    files = [word.split("=")[-1] for stage in stages.values() for word in stage.command if word.endswith(".py")]
    assert files and [name for name in files if not (ROOT / name).exists()] == []
    status, output = rehearse("first", "second")
    assert status == 2 and "more than 9 minutes" in output


def test_a_time_out_keeps_pytests_report(copy):
    tests = "import time\ndef test_fails(): assert 6 * 7 == 41\ndef test_hangs(): time.sleep(600)\n"
    (copy / "tests/test_slow.py").write_text(tests)
    status, output = rehearse("suite", "--seconds", "20", root=copy)
    assert status == 1 and "suite: TIMED OUT" in output and "assert (6 * 7) == 41" in output, output


def test_a_failed_build_prints_its_cause(copy):
    (copy / "csrc/portable.h").write_text("#include <no_such_header.h>\n")
    status, output = gpu_check("main", "--simulated", root=copy)
    assert status == 1 and "build: FAILED" in output and "no_such_header.h" in output, output
    assert "== main" not in output


@pytest.mark.parametrize(
    ("tool", "status", "outcome"),
    [
        ('echo "========= Error: Device not supported."; exit 1', 0, "NOT RUN: compute-sanitizer refuses torch alone"),
        ('case "$*" in *pytest*) echo "Invalid __global__ write"; exit 1;; esac', 1, "FAILED"),
        ('echo "========= ERROR SUMMARY: 0 errors"', 0, "passed"),
    ],
)
def test_a_sanitizer_that_refuses_the_device_has_not_run(tmp_path, tool, status, outcome):
    Path("compute-sanitizer").write_text(f"#!/bin/sh\n{tool}\n")
    Path("compute-sanitizer").chmod(0o755)
    found, output = rehearse("sanitizer", PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert found == status and f"sanitizer: {outcome}" in output, output


def test_a_wrong_stage_and_a_missing_gpu_are_named():
    assert "choose from main, self-check" in gpu_check("mian")[1]
    status, output = gpu_check("main")
    assert status == 1 and "torch cannot use a GPU here" in output
