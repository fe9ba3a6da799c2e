"""Chooses the back end for a device: the fastest one that starts and passes its self-check."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable
from types import ModuleType

import torch

from precision_plugin._kernels.backend import Backend
from precision_plugin._kernels.cpu import Cpu
from precision_plugin._kernels.selfcheck import Subject, check
from precision_plugin._kernels.torch_ops import TorchOps

VARIABLE = "PRECISION_PLUGIN_BACKEND"
_NAMES = ("avx512", "avx2", "portable", "torch")
# Running out of memory does not show that a back end is broken. The error reaches the caller, who may lower the batch
# size, and the back end is tried again at its next use.
_OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)


class _Misconfigured(ValueError):
    pass


def extension() -> ModuleType:
    try:
        return importlib.import_module("precision_plugin._kernels._native")
    except ImportError as error:
        raise ImportError(
            f"the compiled extension is missing ({error}); install a C++17 compiler and reinstall"
        ) from None


def _cpu(device: torch.device, wanted: str) -> Backend:
    built = list(extension().cpu_drivers())
    if wanted and wanted not in built:
        raise _Misconfigured(f"{VARIABLE}={wanted} cannot run here. Unset it, or use one of: {', '.join(built)}.")
    return Cpu(extension(), wanted or built[0])


def _cuda(device: torch.device, wanted: str) -> Backend:
    module = extension()
    try:
        from precision_plugin._kernels.cuda import Cuda, Gpu
    except ImportError as error:
        major = str(torch.version.cuda).split(".")[0]
        raise ImportError(f"cuda-bindings is missing ({error}); run pip install 'cuda-bindings=={major}.*'") from None
    return Cuda(module, Gpu(device))


NATIVE: dict[str, Callable[[torch.device, str], Backend]] = {"cpu": _cpu, "cuda": _cuda}  # by the type of device


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"precision-plugin runs on torch operations, with the same results but slower: {reason}.", stacklevel=2
    )


class Choice:
    """The back ends of one device, in order of preference.

    Our kernels come first. If they fail, torch's fused optimizers take over. If those fail too, plain torch operations
    are used, which are also the reference for the self-check.
    """

    def __init__(self, device: torch.device) -> None:
        wanted = os.environ.get(VARIABLE, "").strip().lower()
        if wanted and wanted not in _NAMES:
            raise ValueError(f"{VARIABLE}={wanted} is unknown. Unset it, or use one of: {', '.join(_NAMES)}.")
        self.reason = ""  # why there are no kernels
        self._failed = False
        self.passed: dict[Subject, Backend] = {}  # the back end that has passed each self-check
        self.reference = TorchOps(device, fused=False)
        self._candidates: list[Backend] = [TorchOps(device, fused=True), self.reference]
        kind = "ROCm" if device.type == "cuda" and torch.version.hip else device.type
        if wanted == "torch":
            self.reason = f"{VARIABLE}=torch is set"
        elif kind not in NATIVE:
            self.reason = f"there are no kernels for {kind}"
        else:
            try:
                self._candidates.insert(0, NATIVE[kind](device, wanted))
            except (_Misconfigured, *_OUT_OF_MEMORY):
                raise
            except Exception as error:
                self.reason, self._failed = str(error), True

    def checked(self, subject: Subject) -> Backend:
        """Return the first back end that passes the self-check for this subject.

        Each update rule, and the coding of activations, is checked, and on CUDA compiled, when it is first used.
        """
        while subject not in self.passed and len(self._candidates) > 1:
            backend = self._candidates[0]
            try:
                check(backend, subject)
                self.passed[subject] = backend
            except _OUT_OF_MEMORY:
                raise
            except Exception as error:
                self.passed.clear()
                # Another thread may have removed this back end already, so the list is filtered and not popped.
                self._candidates = [other for other in self._candidates if other is not backend]
                if not isinstance(backend, TorchOps):
                    self.reason, self._failed = f"the {backend.name} kernels failed their self-check ({error})", True
        return self._candidates[0]

    def backend(self, subject: Subject) -> Backend:
        """Return the checked back end, and warn if a better one has failed."""
        backend = self.checked(subject)
        if self._failed:
            self._failed = False
            _warn_once(self.reason)
        return backend


@functools.cache
def choice_for(device: torch.device) -> Choice:
    if device.type == "cuda" and device.index is None:
        return choice_for(torch.device("cuda", torch.cuda.current_device()))
    return Choice(torch.device("cpu") if device.type == "cpu" else device)


def backend_for(device: torch.device, subject: Subject = None) -> Backend:
    choice = choice_for(device)
    return choice.passed.get(subject) or choice.backend(subject)
