"""Compiles the device and its kernels with g++, once for each version of their sources."""

import hashlib
import importlib.metadata
import importlib.util
import re
import subprocess
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
CACHE = HERE.parents[2] / "build/simulated-cuda"
TORCH = Path(importlib.util.find_spec("torch").origin).parent  # without importing it


def _included(source):
    """The text of each of our files that it includes, at any depth."""
    texts = [(HERE / name).read_text() for name in re.findall(r'#include "(.*)"', source)]
    return [*texts, *map(_included, texts)]


def _library(name, source, *options):
    """`source` is the text that is compiled. Processes that start together wait for the one that builds."""
    key = hashlib.sha256(repr([source, options, _included(source)]).encode()).hexdigest()[:16]
    path = CACHE / f"{name}-{key}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            draft = path.with_suffix(".draft")
            command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{HERE}", "-x", "c++", "-", "-x", "none", *options]
            subprocess.run([*command, "-o", draft], input=source, text=True, check=True)
            draft.rename(path)
    return path


def driver():
    return _library("driver", '#include "machine.cpp"\n#include "driver.cpp"', "-O2", "-Wl,-soname,libcuda.so.1")


def operators():
    source = f'#include "operators.cpp"  // for torch {importlib.metadata.version("torch")}'
    linked = [str(driver()), f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-ltorch_cpu", "-lc10"]
    return _library("operators", source, "-O0", "-isystem", f"{TORCH}/include", *linked)


def kernel(name, source):
    """A GPU wraps integers around, and rounds each operation that PTX lists."""
    exact = ["-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno", "-march=native"]
    return _library(name, source, "-Og", *exact, str(driver()))
