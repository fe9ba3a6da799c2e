"""Builds and loads the extension under sanitizers, with a stand-in for the CUDA driver, and emulated AVX-512."""

import ctypes
import functools
import importlib.util
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from precision_plugin._kernels import choice
from precision_plugin._kernels.cpu import Cpu
from precision_plugin._kernels.rules import RULES

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
EMULATED = ["cuda", "avx512"] if torch.backends.cpu.get_cpu_capability() == "AVX2" else ["cuda"]


def all_kernels(extension):
    return extension.shared_kernels().union(
        *(extension.kernels_of(rule.name, coded) for rule in RULES for coded in (False, True))
    )


def build(folder):
    import nanobind

    from precision_plugin._kernels import nvrtc

    (folder / "csrc").symlink_to(CSRC)
    (folder / "instances.h").write_text(nvrtc.instances(choice.extension(), all_kernels(choice.extension())))
    root = Path(nanobind.include_dir()).parent
    includes = [CSRC, folder, root / "include", root / "ext/robin_map/include", sysconfig.get_paths()["include"]]
    common = ["g++", "-std=c++17", "-fPIC", "-fno-strict-aliasing", *(f"-I{path}" for path in includes)]
    checked = ["-O1", "-fsanitize=address,alignment,bounds,signed-integer-overflow", "-fno-sanitize-recover=all"]
    part = ["-c", "-fvisibility=hidden", "-DNB_DOMAIN=emulator"]
    wide = [*checked, "-mavx2", "-mf16c", "-Wno-psabi", "-include", HERE / "avx512.h"] if "avx512" in EMULATED else []
    jobs = {
        "libcuda.so.1": [*checked, "-shared", "-Wl,-soname,libcuda.so.1", HERE / "driver.cpp"],
        "cpu.o": [*part, *wide, "-DPP_DRIVER=portable", CSRC / "cpu/driver.cpp"],
        "module.o": [*part, *checked, "-O0", CSRC / "bind/module.cpp"],
        "nanobind.o": [*part, root / "src/nb_combined.cpp"],
    }
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: subprocess.run([*common, *jobs[name], "-o", folder / name], check=True), jobs))
    subprocess.run([*common, *checked, "-shared", *folder.glob("*.o"), "-o", folder / "_native.so"], check=True)
    return folder


class Emulator:
    """In the place of `cuda.Gpu`: the host's memory stands for the device's."""

    device, index, architecture = torch.device("cpu"), 0, 90

    def __init__(self, folder):
        from precision_plugin._kernels import nvrtc

        self.cuda_version, self.current_stream, self.graph_pool = f"{nvrtc.version()[0]}.0", 0, []
        self.driver = ctypes.CDLL(f"{folder}/libcuda.so.1")  # found by its name from now on
        spec = importlib.util.spec_from_file_location("_native", f"{folder}/_native.so")
        self.extension = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.extension)

    def variable(self, name, kind=ctypes.c_int):
        return kind.in_dll(self.driver, name)

    def stream(self):
        return self.current_stream

    def capturing(self):
        return bool(self.variable("capturing").value)

    def pinned(self, size):
        assert not self.capturing(), "a replay would read memory that has been reused"
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def backend(self, name):
        from precision_plugin._kernels.cuda import Cuda

        class Emulated(Cuda):
            def empty(backend, shape, dtype):
                tensor = super().empty(shape, dtype)
                tensor.view(torch.uint8).fill_(255)  # NaN, as a sum
                self.graph_pool += [tensor] * self.capturing()
                return tensor

        return Emulated(self.extension, self) if name == "cuda" else Cpu(self.extension, "portable")


emulator = functools.cache(Emulator)
