"""Chooses the back end for a device, once."""

import functools
import importlib
import os
import warnings
from types import ModuleType

import torch

from precision_plugin._kernels.native import Native, NativeCuda
from precision_plugin._kernels.selfcheck import check

VARIABLE = "PRECISION_PLUGIN_BACKEND"
_NAMES = ("avx512", "avx2", "portable", "torch")


@functools.cache
def extension() -> ModuleType | str:
    """The compiled module, or why there is none."""
    try:
        return importlib.import_module("precision_plugin._kernels._native")
    except ImportError as error:
        return f"the compiled extension is missing ({error}); install a C++17 compiler and reinstall"


def choose(device: torch.device, wanted: str) -> Native | str:
    """A checked back end, or why there is none."""
    module = extension()
    if isinstance(module, str):
        return module
    built = list(module.drivers())
    if device.type == "cuda" and (torch.version.hip or "cuda" not in built):
        return "the extension has no kernels for this GPU; for CUDA, put nvcc on PATH and reinstall"
    name = "cuda" if device.type == "cuda" else wanted or built[0]
    if name not in built:
        raise ValueError(f"{VARIABLE}={wanted} cannot run here. Unset it, or use one of: {', '.join(built)}.")
    try:
        backend = (NativeCuda if name == "cuda" else Native)(module, name, device)
        check(backend)
    except Exception as error:
        return f"the {name} kernels failed their self-check ({error}); please report this"
    return backend


@functools.cache
def _say_once(reason: str) -> None:
    warnings.warn(
        f"precision-plugin runs on torch operations, with the same results but slower: {reason}.",
        stacklevel=2,
    )


@functools.cache
def backend_for(device: torch.device) -> Native | None:
    """None stands for torch operations."""
    wanted = os.environ.get(VARIABLE, "").lower()
    if wanted and wanted not in _NAMES:
        raise ValueError(f"{VARIABLE}={wanted} is unknown. Unset it, or use one of: {', '.join(_NAMES)}.")
    if wanted == "torch" or device.type not in ("cpu", "cuda"):
        return None
    chosen = choose(device, wanted)
    if isinstance(chosen, str):
        _say_once(chosen)
        return None
    return chosen


def backend_name(device: torch.device) -> str:
    backend = backend_for(device)
    return "torch" if backend is None else f"native-{backend.name}"
