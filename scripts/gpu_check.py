"""Checks the package on a GPU, in stages that each run alone and take under 8 minutes. It needs no network.

It uses this Python's torch, Lightning, scikit-build-core, nanobind and test extra, and builds the package
once, into build/. Each stage writes FOLDER/STAGE.log as it goes. Without a STAGE, all run in order.
"""

import argparse
import contextlib
import hashlib
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SITE = ROOT / "build/gpu-site"
GRACE = 20  # seconds for an interrupted pytest to write its report
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rf", "-m", "not download and not huge"]
ON_DEVICE = [sys.executable, "tests/on_device.py"]
PARALLEL = ["-p", "xdist", "-n", str(min(12, os.cpu_count() or 1)), "--dist", "loadgroup"]
# cuda-bindings asks the driver for functions that it may not have, which is no error of ours.
SANITIZER = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no"]

Command = list[str]
Environment = dict[str, str]


def _nothing() -> str | None:
    return None


class Stage(NamedTuple):
    about: str
    seconds: int
    command: Command
    environment: Environment = {}  # noqa: RUF012
    obstacle: Callable[[], str | None] = _nothing  # why it cannot run on this machine


def _sanitizer_obstacle() -> str | None:
    if not shutil.which(SANITIZER[0]):
        return "compute-sanitizer is not on PATH"
    trial = "import torch; torch.ones(1, device='cuda').sum().item()"
    try:
        result = subprocess.run([*SANITIZER, sys.executable, "-c", trial], capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:
        return "compute-sanitizer hangs on torch alone"
    lines = [line.strip("= ") for line in (result.stdout + result.stderr).splitlines() if "error" in line.lower()]
    return f"compute-sanitizer refuses torch alone: {' '.join(lines[:2])}" if result.returncode or lines[1:] else None


def stages(simulated: bool = False) -> dict[str, Stage]:
    """The most useful first: the first three take five minutes at most."""

    def tests(*names: str) -> Command:
        return [f"tests/{name}.py" for name in names]

    kernels = tests("_kernels/test_kernels", "_kernels/test_coded_kernels")
    chosen = "(cuda or gpu or both) and not download"
    training = tests("_lightning/test_automatic", "_lightning/test_manual", "_weights/test_half_weights")
    training += tests("test_checkpoints", "test_fabric", "amp/test_amp")
    examples = [] if importlib.util.find_spec("jsonargparse") else tests("project/test_examples")
    benchmark = ["benchmarks/step.py", "gpt2", "gpt2-bf16", "small", "resnet50-sgd", "bert-lamb", "--no-compile"]
    return {
        "main": Stage("the digit classifier trains and resumes", 100, [*PYTEST, *tests("project/test_main_job")]),
        "self-check": Stage(
            "each rule on each back end against torch's formula",
            140,
            [*PYTEST, *kernels, "-k", "the_self_check_passes"],
        ),
        "step": Stage(
            "AdamW's time beside torch's fused AdamW and a copy",
            60,
            [*ON_DEVICE, "benchmarks/bandwidth.py", *(["64"] if simulated else [])],
        ),
        "chosen": Stage(
            "what the default suite runs on cuda: bytes, waits, launches, streams and graphs",
            300,
            [*PYTEST, *PARALLEL, "-m", chosen],
        ),
        "kernels": Stage("each back end against float64", 300, [*PYTEST, *PARALLEL, *kernels]),
        "suite": Stage(
            "the other tests, on the CUDA kernels",
            440,
            [*PYTEST, *PARALLEL, *(f"--ignore={path}" for path in kernels + examples)],
        ),
        "torch": Stage(
            "the tests of training, on the torch back end",
            440,
            [*PYTEST, *PARALLEL, *training],
            {"PRECISION_PLUGIN_BACKEND": "torch"},
        ),
        "ranks": Stage(
            "DDP, ZeRO and FSDP2 over NCCL, on both back ends",
            300,
            [sys.executable, "tests/support/workers/collectives.py"],
            {"MASTER_ADDR": "127.0.0.1", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"},
        ),
        "sanitizer": Stage(
            "the kernels' tests under compute-sanitizer",
            380,
            [*SANITIZER, "--kernel-name", "kns=precision_plugin", *PYTEST, *kernels, "-k", _SANITIZED],
            {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
            _sanitizer_obstacle,
        ),
        "benchmark": Stage(
            "whole steps in a Trainer on both back ends, beside torch's",
            440,
            [*ON_DEVICE, *benchmark, "--rounds", "2"],
        ),
    }


_SANITIZED = "cuda and not 1000 and not hard_cases and not defaults"


def run(command: Command, environment: Environment, log: Path, seconds: float) -> int | None:
    """The exit status, or None if the time ran out. pytest writes its report at SIGINT, but not at SIGTERM."""
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
        )
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def show_end(log: Path, lines: int = 30) -> None:
    print("\n".join(log.read_text(errors="replace").splitlines()[-lines:]), flush=True)


def build(log: Path) -> bool:
    """Unless it is up to date. pip succeeds even where the extension does not compile, so look for that."""
    sources = [*ROOT.glob("csrc/**/*.*"), *ROOT.glob("src/**/*.py"), ROOT / "CMakeLists.txt", ROOT / "pyproject.toml"]
    stamp = SITE / hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()
    if stamp.exists():
        return True
    shutil.rmtree(SITE, ignore_errors=True)
    options = ["-v", "--no-index", "--no-deps", "--no-build-isolation", "--target", str(SITE)]
    status = run([sys.executable, "-m", "pip", "install", *options, "."], dict(os.environ), log, 240)
    if status == 0 and any(SITE.glob("precision_plugin/_kernels/_native*")):
        stamp.touch()
        return True
    print(f"== build: FAILED; all of it is in {log}")
    text = log.read_text(errors="replace")
    if first_error := re.search(r"^.*\berror\b.*$(\n.*){0,15}", text, re.I | re.M):
        print(first_error[0], "...", sep="\n")
    show_end(log, 10)
    return False


def check(name: str, stage: Stage, environment: Environment, folder: Path, seconds: float) -> str:
    print(f"== {name}: {stage.about}", flush=True)
    log, started = folder / f"{name}.log", time.monotonic()
    if obstacle := stage.obstacle():
        log.write_text(obstacle + "\n")
        return f"NOT RUN: {obstacle}"
    status = run(stage.command, environment | stage.environment, log, seconds)
    show_end(log)
    outcome = "TIMED OUT" if status is None else "FAILED" if status else "passed"
    return f"{outcome} after {time.monotonic() - started:.0f} s"


def main() -> int:
    listing = "\n".join(f"  {name:<10} {stage.about}" for name, stage in stages().items())
    parser = argparse.ArgumentParser(
        "scripts/gpu-check", description=__doc__, epilog=f"stages:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )  # fmt: skip
    parser.add_argument("folder", nargs="?", default="runs/gpu", metavar="FOLDER", help="default: runs/gpu")
    parser.add_argument("stages", nargs="*", metavar="STAGE")
    parser.add_argument("--simulated", action="store_true", help="rehearse on the simulated device")
    parser.add_argument("--installed", action="store_true", help="check the installed package, and build none")
    parser.add_argument("--seconds", type=float, help="the limit of each stage, in place of its own")
    arguments = parser.parse_intermixed_args()
    if arguments.folder in stages():
        arguments.folder, arguments.stages = parser.get_default("folder"), [arguments.folder, *arguments.stages]
    folder = Path(arguments.folder).resolve()
    known = stages(arguments.simulated)
    if unknown := [name for name in arguments.stages if name not in known]:
        parser.error(f"there is no stage {unknown[0]!r}; choose from {', '.join(known)}")
    probe = [sys.executable, "-c", "import torch; torch.ones(1, device='cuda')"]
    if not arguments.simulated and (found := subprocess.run(probe, capture_output=True, text=True)).returncode:
        print(f"torch cannot use a GPU here: {found.stderr.strip().splitlines()[-1]}", file=sys.stderr)
        return 1

    signal.signal(signal.SIGINT, signal.default_int_handler)  # if ours were ignored, the stages' would be too
    folder.mkdir(parents=True, exist_ok=True)
    if not arguments.installed and not build(folder / "build.log"):
        return 1
    paths = [*([] if arguments.installed else [str(SITE)]), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        "PRECISION_PLUGIN_TEST_DEVICE": "cuda",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the suite takes any warning for an error, another plugin's too
    }
    outcomes = {}
    for name in arguments.stages or known:
        outcomes[name] = check(name, known[name], environment, folder, arguments.seconds or known[name].seconds)
        outcomes[name] += ", on the simulated device" if arguments.simulated else ""
        print(f"== {name}: {outcomes[name]}", flush=True)
    if len(outcomes) > 1:
        print("", *(f"{name:<10} {outcome}" for name, outcome in outcomes.items()), sep="\n")
    return int(not all(outcome.startswith(("passed", "NOT RUN")) for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
