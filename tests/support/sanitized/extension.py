"""Builds and loads the extension under AddressSanitizer, with the widest of the CPU's kernels."""

import functools
import importlib.util
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from precision_plugin._kernels.cpu import Cpu

VARIABLE = "PRECISION_PLUGIN_TEST_SANITIZED"  # the folder of a build, for the tests to use as their back end
HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"
_INSTRUCTIONS = {
    "AVX512": ["-mavx512f", "-mf16c"],
    "AVX2": ["-mavx2", "-mf16c", "-Wno-psabi", "-include", HERE / "avx512.h"],  # which emulates the 16 lanes
}


def build(folder):
    import nanobind

    root = Path(nanobind.include_dir()).parent
    includes = [CSRC, root / "include", root / "ext/robin_map/include", sysconfig.get_paths()["include"]]
    common = ["g++", "-std=c++17", "-fPIC", "-fno-strict-aliasing", *(f"-I{path}" for path in includes)]
    checked = ["-O1", "-fsanitize=address,alignment,bounds,signed-integer-overflow", "-fno-sanitize-recover=all"]
    part = ["-c", "-fvisibility=hidden", "-DNB_DOMAIN=sanitized"]
    widest = _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), [])
    jobs = {
        "cpu.o": [*part, *checked, *widest, "-DPP_DRIVER=portable", CSRC / "cpu/driver.cpp"],
        "module.o": [*part, *checked, "-O0", CSRC / "bind/module.cpp"],
        "nanobind.o": [*part, root / "src/nb_combined.cpp"],
    }
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: subprocess.run([*common, *jobs[name], "-o", folder / name], check=True), jobs))
    subprocess.run([*common, *checked, "-shared", *folder.glob("*.o"), "-o", folder / "_native.so"], check=True)
    return folder


@functools.cache
def back_end(folder):
    spec = importlib.util.spec_from_file_location("_native", f"{folder}/_native.so")
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    return Cpu(extension, "portable")
