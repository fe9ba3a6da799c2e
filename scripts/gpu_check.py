"""Checks the package on a GPU, in three parts of at most 9 minutes each, the build included. It needs no network.

Without a STAGE it runs the first part, which gives what matters most. Name `second` or `third` for the others, or
single stages. It uses this Python's torch, Lightning, transformers, scikit-build-core, nanobind and pytest, and builds
the package into build/. Each stage writes FOLDER/STAGE.log as it goes. Tests that need a missing package are skipped.
"""

import argparse
import contextlib
import hashlib
import math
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
GRACE = 15  # seconds for an interrupted pytest to write its report
BUILD = 80  # seconds
LONGEST = 9 * 60  # seconds of one command
PARTS = {
    "first": ["main", "self-check", "step", "batches"],
    "second": ["chosen", "kernels", "ranks", "policy", "programs", "activations"],
    "third": ["suite", "torch", "sanitizer", "benchmark"],
}
OFFLINE = "not download and not huge and not slow"
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rf", "-m", OFFLINE]
# The suite takes any warning for an error. A new machine's libraries may well have some, which are only to be listed.
TOLERANT = ["-W", "default"]
ON_DEVICE = [sys.executable, "tests/on_device.py"]
PARALLEL = ["-p", "xdist", "-n", str(min(15, os.cpu_count() or 1)), "--dist", "loadgroup"]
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
        result = subprocess.run([*SANITIZER, sys.executable, "-c", trial], capture_output=True, text=True, timeout=30)
    except subprocess.TimeoutExpired:
        return "compute-sanitizer hangs on torch alone"
    lines = [line.strip("= ") for line in (result.stdout + result.stderr).splitlines() if "error" in line.lower()]
    return f"compute-sanitizer refuses torch alone: {' '.join(lines[:2])}" if result.returncode or lines[1:] else None


def stages(simulated: bool = False) -> dict[str, Stage]:
    """The most useful first. The simulated device takes toy sizes."""

    def tests(*names: str) -> Command:
        return [f"tests/{name}.py" for name in names]

    kernels = tests("_kernels/test_kernels", "_kernels/test_coded_kernels")
    kernels += tests("_kernels/test_conversions", "_kernels/test_activation_codes")
    training = tests(
        "_hosts/lightning/test_automatic", "_hosts/lightning/test_manual", "_half_weights/test_half_weights"
    )
    training += tests("test_checkpoints", "test_fabric", "amp/test_amp")
    marked = "(cuda or gpu or both)"
    models = ["toy-gpt2", "toy-resnet"] if simulated else ["gpt2", "resnet50"]
    case, size = ("small", "toy") if simulated else ("gpt2", "large")
    heavy = ["gpt2", "vit", "resnet50", "dcgan", "--size", size, "--rounds", "1"]
    return {
        "main": Stage(
            "the digit classifier trains and resumes", 60, [*PYTEST, *TOLERANT, *tests("project/test_main_job")]
        ),
        "self-check": Stage(
            "each rule on each back end against torch's formula",
            60,
            [*PYTEST, *TOLERANT, *kernels, "-k", "the_self_check_passes"],
        ),
        "step": Stage(
            "AdamW's time beside torch's fused AdamW and a copy",
            40,
            [*ON_DEVICE, "benchmarks/bandwidth.py", *(["64"] if simulated else [])],
        ),
        "batches": Stage(
            "whole batches of GPT-2 and ResNet-50 beside Lightning's plugin",
            100,
            [*ON_DEVICE, "benchmarks/batches.py", *models, "--brief", "--rounds", "1"],
        ),
        "chosen": Stage(
            "the tests that are marked for cuda: bytes, waits, launches, streams and graphs",
            90,
            [*PYTEST, *PARALLEL, "-m", f"{marked} and {OFFLINE}"],
        ),
        "kernels": Stage("each back end against float64", 100, [*PYTEST, *PARALLEL, *kernels]),
        "ranks": Stage(
            "DDP, ZeRO and FSDP2 over NCCL, on both back ends",
            50,
            [sys.executable, "tests/support/workers/collectives.py"],
            {"MASTER_ADDR": "127.0.0.1", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"},
        ),
        "policy": Stage(
            "the arithmetic in 16 bits and the bytes saved for backward, beside CUDA's autocast",
            35,
            [*ON_DEVICE, "benchmarks/policy.py", "gpt2", "llama", "llama-lora", "resnet50", "vit", "sn-gan"],
        ),
        "programs": Stage(
            "the time and memory of ordinary programs in a Trainer, beside Lightning's plugin",
            110,
            [*ON_DEVICE, "benchmarks/programs.py", "--hosts", "trainer", "--sizes", size, "--rounds", "2"],
        ),
        "activations": Stage(
            "the time and memory of recomputed and 8-bit activations, beside activation checkpointing",
            60,
            [*ON_DEVICE, "benchmarks/activations.py", *heavy, "--settings", "recomputed", "8-bit", "checkpointed"],
        ),
        "suite": Stage(
            "the other tests, on the CUDA kernels",
            240,
            [*PYTEST, *PARALLEL, "-m", f"not {marked} and {OFFLINE}", *(f"--ignore={path}" for path in kernels)],
        ),
        "torch": Stage(
            "the tests of training, on the torch back end",
            50,
            [*PYTEST, *PARALLEL, *training, "-k", "not the_advertised_line"],  # which asks for the kernels
            {"PRECISION_PLUGIN_BACKEND": "torch"},
        ),
        "sanitizer": Stage(
            "the kernels' tests under compute-sanitizer",
            100,
            [*SANITIZER, "--kernel-name", "kns=precision_plugin", *PYTEST, *kernels, "-k", _SANITIZED],
            {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
            _sanitizer_obstacle,
        ),
        "benchmark": Stage(
            "whole steps in a Trainer on both back ends, beside torch's",
            55,
            [*ON_DEVICE, "benchmarks/step.py", case, "--no-compile", "--rounds", "1"],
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


def build(log: Path, seconds: float) -> bool:
    """Unless it is up to date. pip succeeds even where the extension does not compile, so look for that."""
    sources = [*ROOT.glob("csrc/**/*.*"), *ROOT.glob("src/**/*.py"), ROOT / "CMakeLists.txt", ROOT / "pyproject.toml"]
    stamp = SITE / hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()
    if stamp.exists():
        return True
    shutil.rmtree(SITE, ignore_errors=True)
    options = ["-v", "--no-index", "--no-deps", "--no-build-isolation", "--target", str(SITE)]
    status = run([sys.executable, "-m", "pip", "install", *options, "."], dict(os.environ), log, seconds)
    if status == 0 and any(SITE.glob("precision_plugin/_kernels/_native*")):
        stamp.touch()
        return True
    print(f"== build: FAILED; all of it is in {log}")
    text = log.read_text(errors="replace")
    if first_error := re.search(r"^.*\berror\b.*$(\n.*){0,15}", text, re.I | re.M):
        print(first_error[0], "...", sep="\n")
    show_end(log, 10)
    return False


def check(name: str, stage: Stage, environment: Environment, folder: Path, deadline: float) -> str:
    print(f"== {name}: {stage.about}", flush=True)
    log, started = folder / f"{name}.log", time.monotonic()
    if started >= deadline:
        return "OUT OF TIME before it began"
    if obstacle := stage.obstacle():
        log.write_text(obstacle + "\n")
        return f"NOT RUN: {obstacle}"
    status = run(stage.command, environment | stage.environment, log, deadline - time.monotonic())
    show_end(log)
    outcome = "TIMED OUT" if status is None else "FAILED" if status else "passed"
    return f"{outcome} after {time.monotonic() - started:.0f} s"


def parse_arguments() -> argparse.Namespace:
    known = stages()
    listing = [
        f"{part}:" + "".join(f"\n  {name:<10} {known[name].about}" for name in own) for part, own in PARTS.items()
    ]
    parser = argparse.ArgumentParser(
        "scripts/gpu-check", description=__doc__, epilog="\n".join(listing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )  # fmt: skip
    parser.add_argument("folder", nargs="?", default="runs/gpu", metavar="FOLDER", help="default: runs/gpu")
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="a stage or a part; default: first")
    parser.add_argument("--simulated", action="store_true", help="rehearse on the simulated device")
    parser.add_argument("--installed", action="store_true", help="check the installed package, and build none")
    parser.add_argument(
        "--seconds", type=float, help="the limit of each stage, in place of its own and of the 9 minutes"
    )
    arguments = parser.parse_intermixed_args()
    if arguments.folder in {*known, *PARTS}:
        arguments.folder, arguments.stages = parser.get_default("folder"), [arguments.folder, *arguments.stages]
    arguments.stages = list(
        dict.fromkeys(name for one in arguments.stages or ["first"] for name in PARTS.get(one, [one]))
    )
    if unknown := [name for name in arguments.stages if name not in known]:
        parser.error(f"there is no stage {unknown[0]!r}; choose from {', '.join([*known, *PARTS])}")
    if not arguments.seconds and BUILD + sum(known[name].seconds for name in arguments.stages) + GRACE > LONGEST:
        parser.error("these stages may take more than 9 minutes; run them in several commands, or pass --seconds")
    return arguments


def main() -> int:
    arguments, started = parse_arguments(), time.monotonic()
    folder, known = Path(arguments.folder).resolve(), stages(arguments.simulated)
    probe = [sys.executable, "-c", "import torch; torch.ones(1, device='cuda')"]
    if not arguments.simulated and (found := subprocess.run(probe, capture_output=True, text=True)).returncode:
        print(f"torch cannot use a GPU here: {found.stderr.strip().splitlines()[-1]}", file=sys.stderr)
        return 1

    signal.signal(signal.SIGINT, signal.default_int_handler)  # if ours were ignored, the stages' would be too
    folder.mkdir(parents=True, exist_ok=True)
    # A stage may use the time that those before it have left. If the build is slow, the last stages lose theirs.
    limits = {name: arguments.seconds or known[name].seconds for name in arguments.stages}
    if not arguments.installed and not build(folder / "build.log", BUILD + sum(limits.values()) / 2):
        return 1
    paths = [*([] if arguments.installed else [str(SITE)]), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        "PRECISION_PLUGIN_TEST_DEVICE": "cuda",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the suite takes any warning for an error, another plugin's too
    }
    outcomes, planned = {}, started + BUILD
    end = math.inf if arguments.seconds else planned + sum(limits.values())
    for name, seconds in limits.items():
        planned += seconds
        deadline = min(max(time.monotonic() + seconds, 0 if arguments.seconds else planned), end)
        outcomes[name] = check(name, known[name], environment, folder, deadline)
        outcomes[name] += ", on the simulated device" if arguments.simulated else ""
        print(f"== {name}: {outcomes[name]}", flush=True)
    if len(outcomes) > 1:
        print("", *(f"{name:<10} {outcome}" for name, outcome in outcomes.items()), sep="\n")
    return int(not all(outcome.startswith(("passed", "NOT RUN")) for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
