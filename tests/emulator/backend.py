"""Builds and loads the extension with the CUDA kernels on an emulated grid, and emulated AVX-512."""

import functools
import importlib.util
import math
import subprocess
import sysconfig
from pathlib import Path

import torch

from precision_plugin._kernels.native import Native

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
EMULATED = ["cuda", "avx512"] if torch.backends.cpu.get_cpu_capability() == "AVX2" else ["cuda"]


def build(folder):
    import nanobind

    root = Path(nanobind.include_dir()).parent
    includes = [CSRC, root / "include", root / "ext/robin_map/include", sysconfig.get_paths()["include"]]
    common = ["g++", "-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-DNB_DOMAIN=emulator"]
    common += [f"-I{path}" for path in includes]
    checked = ["-O1", "-fsanitize=address,alignment,bounds,signed-integer-overflow", "-fno-sanitize-recover=all"]
    ours = [CSRC / "module.cpp", HERE / "runtime.cpp", folder / "cpu.o"]
    wide = ["-mavx2", "-mf16c", "-Wno-psabi", "-include", HERE / "avx512.h"] if "avx512" in EMULATED else []
    cpu = ["-DPP_DRIVER=portable", "-c", CSRC / "cpu.cpp", "-o", folder / "cpu.o"]
    subprocess.run([*common, *checked, *wide, *cpu], check=True)
    subprocess.run([*common, "-c", root / "src/nb_combined.cpp", "-o", folder / "nanobind.o"], check=True)
    target = folder / "_native.so"
    subprocess.run(
        [*common, *checked, "-DPP_HAS_CUDA", "-shared", *ours, folder / "nanobind.o", "-o", target], check=True
    )
    return target


class Emulated(Native):
    """Takes CPU tensors for device memory, and sends some tables as arguments and some as a copy."""

    def _empty(self, *shape):
        return super()._empty(*shape).fill_(math.nan)

    def _launch(self, run, plan, *arguments):
        if plan.on_device is None:
            plan.on_device = torch.full((plan.device_bytes,), 255, dtype=torch.uint8)  # NaN, as a sum
            if len(plan) % 2:
                self._driver.upload((0, 0, 0), plan, plan.on_device.data_ptr())
            else:
                plan.copy_table(plan.on_device.data_ptr())
        run((0, 0, 0), plan, plan.on_device.data_ptr(), *arguments)


@functools.cache
def _load(path):
    spec = importlib.util.spec_from_file_location("_native", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def emulated_backend(path, name):
    cpu = torch.device("cpu")
    return Emulated(_load(path), "cuda", cpu) if name == "cuda" else Native(_load(path), "portable", cpu)
