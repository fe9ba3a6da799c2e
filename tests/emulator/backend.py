"""Builds and loads the extension with the CUDA kernels on an emulated grid."""

import functools
import importlib.util
import math
import subprocess
import sysconfig
from pathlib import Path

import torch

from precision_plugin._kernels.native import Native

CSRC = Path(__file__).parents[2] / "csrc"


def build(folder):
    import nanobind

    root = Path(nanobind.include_dir()).parent
    includes = [CSRC, root / "include", root / "ext/robin_map/include", sysconfig.get_paths()["include"]]
    common = ["g++", "-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-DNB_DOMAIN=emulator"]
    common += [f"-I{path}" for path in includes]
    checked = ["-O1", "-fsanitize=address,alignment,bounds,signed-integer-overflow", "-fno-sanitize-recover=all"]
    ours = [CSRC / "module.cpp", CSRC / "cpu.cpp", Path(__file__).with_name("runtime.cpp")]
    subprocess.run([*common, "-c", root / "src/nb_combined.cpp", "-o", folder / "nanobind.o"], check=True)
    defines = ["-DPP_HAS_CUDA", "-DPP_DRIVER=portable"]
    target = folder / "_native.so"
    subprocess.run([*common, *checked, *defines, "-shared", *ours, folder / "nanobind.o", "-o", target], check=True)
    return target


class Emulated(Native):
    """Takes CPU tensors for device memory, and sends the table as a captured graph would."""

    def _empty(self, rows):
        return super()._empty(rows).fill_(math.nan)

    def _launch(self, run, plan, *arguments):
        table = torch.empty(len(plan.table()), dtype=torch.uint8)
        self._driver.upload((0, 0, 0), plan, table.data_ptr())
        scratch = self._empty(plan.chunks)
        run((0, 0, 0), plan, (table.data_ptr(), scratch.data_ptr()), *arguments)


@functools.cache
def emulated_backend(path):
    spec = importlib.util.spec_from_file_location("_native", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return Emulated(module, "cuda", torch.device("cpu"))
