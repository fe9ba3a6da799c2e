"""Compiles the CUDA kernels with NVRTC, which comes with torch and needs no GPU."""

import functools
import logging
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from cuda.bindings import nvrtc

from precision_plugin._kernels import disk_cache

# Without fused multiply-adds, a GPU rounds as the CPU's kernels do. That costs no time, since memory bandwidth limits
# the kernels' speed either way.
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--fmad=false")


def _call(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    status, *results = function(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return list(results)


def version() -> tuple[int, int]:
    major, minor = _call(nvrtc.nvrtcVersion)
    return major, minor


def architectures() -> list[int]:
    return list(_call(nvrtc.nvrtcGetSupportedArchs)[0])


def check_version(torch_cuda: str) -> None:
    """Raise if NVRTC's major version is newer than that of torch's CUDA.

    Machine code from an NVRTC of torch's own major version runs on every driver that torch runs on.
    """
    major, minor = version()
    if major > (wanted := int(torch_cuda.split(".")[0])):
        raise RuntimeError(
            f"NVRTC {major}.{minor} is newer than torch's CUDA {torch_cuda}, and may need a newer driver; "
            f"uninstall it, and run pip install 'cuda-bindings=={wanted}.*'"
        )


def target(architecture: int) -> str:
    """Return the compile target: machine code if NVRTC knows the GPU, or else PTX for the driver to translate."""
    known = architectures()
    if architecture < max(min(known), 70):
        raise RuntimeError(f"this GPU is sm_{architecture}, but the kernels need sm_{max(min(known), 70)} or newer")
    return f"sm_{architecture}" if architecture in known else f"compute_{max(a for a in known if a < architecture)}"


def symbol(kernel: str) -> str:
    """Return a kernel's name in the compiled code and in profiles. The extension names a kernel by its C++ type."""
    return "precision_plugin_" + "_".join(re.findall(r"\w+", kernel))


def instances(extension: ModuleType, kernels: Iterable[str]) -> str:
    """Return the C++ source lines that instantiate these kernels."""
    lines = [f"PP_KERNEL({symbol(kernel)}, {kernel})" for kernel in sorted(kernels)]
    lines += [f"static_assert(sizeof(pp::{name}) == {size});" for name, size in extension.SIZES]
    return "\n".join(lines) + "\n"


def _headers(extension: ModuleType) -> dict[bytes, bytes]:
    root = Path(str(extension.__file__)).with_name("csrc")
    return {path.relative_to(root).as_posix().encode(): path.read_bytes() for path in sorted(root.rglob("*.h"))}


def build(extension: ModuleType, kernels: Iterable[str], target: str, *options: str) -> tuple[bytes, str]:
    """Compile the kernels, and return the compiled image and the compiler's log."""
    source, headers = '#include "cuda/entry.h"\n' + instances(extension, kernels), _headers(extension)
    flags = [flag.encode() for flag in (*_OPTIONS, f"--gpu-architecture={target}", *options)]
    (program,) = _call(
        nvrtc.nvrtcCreateProgram, source.encode(), b"kernels.cu", len(headers), list(headers.values()), list(headers)
    )

    def fetch(size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
        buffer = bytearray(_call(size, program)[0])
        _call(get, program, buffer)
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace").rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC failed with {status.name}: {log.strip()[:1000]}")
        if target.startswith("sm_"):
            return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
        return fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _say_why_this_takes_time(target: str) -> None:
    logging.getLogger("precision_plugin").warning(
        "precision-plugin is compiling its CUDA kernels for %s, which takes a few seconds. Later runs find them in %s.",
        target,
        disk_cache.folder(),
    )


def image(extension: ModuleType, kernels: Iterable[str], architecture: int) -> bytes:
    """Return the compiled image for the driver to load. It comes from the cache on disk if it is there."""
    chosen = target(architecture)

    def make() -> bytes:
        _say_why_this_takes_time(chosen)
        return build(extension, kernels, chosen)[0]

    return disk_cache.fetch((_headers(extension), instances(extension, kernels), _OPTIONS, chosen, version()), make)
