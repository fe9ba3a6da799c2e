"""Gives a CPU build of torch a `cuda` device in host memory. docs/architecture.md says what is real on it.

machine.cpp     memory, and streams whose order is checked
driver.cpp      libcuda.so.1 for the real cuda-bindings. It runs the kernels that NVRTC has compiled to PTX,
                which ptx.py translates with instructions.h
operators.cpp   torch's operators, by their CPU kernels (host_views.h), and the device's runtime (runtime.h)
torch_cuda.py   the functions of `torch.cuda`
"""

import ctypes
import functools
import os
import sys

from support.simulated_cuda import build, ptx


def can_start():
    """A CUDA build of torch has kernels and a runtime of its own."""
    return sys.platform == "linux" and not (build.TORCH / "lib/libtorch_cuda.so").exists()


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)
def _translate(module, name):
    return _kernel(module.decode(), name.decode())


@functools.cache
def _kernel(module, name):
    library = ctypes.CDLL(build.kernel(name, ptx.to_cpp(module, name)))
    return ctypes.addressof(ctypes.c_char.in_dll(library, "kernel"))


@functools.cache
def driver():
    return ctypes.CDLL(build.driver())


def variable(name):
    """One of those that machine.h and driver.cpp offer to Python."""
    return ctypes.c_int64.in_dll(driver(), name)


@functools.cache
def start():
    if "torch" in sys.modules:
        raise RuntimeError("torch looks for its devices only once, so start the simulated one before importing torch.")
    variable("translate").value = ctypes.cast(_translate, ctypes.c_void_p).value
    operators = ctypes.CDLL(build.operators())
    os.environ.setdefault("PRECISION_PLUGIN_CACHE", str(build.CACHE / "ptx"))

    from support.simulated_cuda import torch_cuda

    torch_cuda.install(driver(), operators)
