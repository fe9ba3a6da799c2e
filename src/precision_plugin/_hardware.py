"""Finds out what the devices support, such as which half dtypes they multiply in hardware.

Nothing is timed here, so every run on the same machine gets the same answers.
"""

import os
from collections.abc import Callable

import torch

# The values of ONEDNN_MAX_CPU_ISA that rule out bfloat16 instructions, and the values that allow float16 ones.
_WITHOUT_BFLOAT16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2", "AVX512_CORE", "AVX512_CORE_VNNI")
_WITH_FLOAT16 = ("DEFAULT", "ALL", "AVX512_CORE_AMX_FP16", "AVX10_1_512_AMX_FP16", "AVX10_2_512_AMX_2")


def is_initialized(device: torch.device) -> bool:
    """Return whether the device's runtime has started.

    Any other query would initialise a GPU, after which the process cannot fork workers.
    """
    return bool(getattr(torch.get_device_module(device), "is_initialized", lambda: True)())


def is_capturing() -> bool:
    """Return whether a CUDA graph is capturing this thread's work, which then does not run and cannot be waited for."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Return whether torch can multiply this half dtype with native instructions of the CPU.

    torch uses such instructions only through oneDNN. Instructions that merely convert float16 do not count.
    """
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    has = torch.cpu.get_capabilities().get
    limit = (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "DEFAULT").upper()
    if dtype is torch.float16:
        return bool(has("amx_fp16")) and limit in _WITH_FLOAT16
    return bool(has("avx512_bf16") or has("bf16")) and limit not in _WITHOUT_BFLOAT16


def half_dtypes(device: torch.device) -> list[torch.dtype]:
    """Return the half dtypes that are worth using on the device.

    On a CPU that is never float16, which is no faster than bfloat16 there, and needs a loss scale.
    """
    if device.type == "cpu":
        return [torch.bfloat16] * cpu_multiplies(torch.bfloat16)
    if device.type == "cuda" and torch.version.hip:  # torch reports bfloat16 support for every AMD card
        architecture = torch.cuda.get_device_properties(device).gcnArchName
        return [torch.float16, *[torch.bfloat16] * (not architecture.startswith(("gfx900", "gfx906", "gfx10")))]
    if device.type == "cuda":  # below compute capability 7.0, only 6.0 multiplies float16 faster than float32
        version = torch.cuda.get_device_capability(device)
        return [torch.float16] * (version >= (7, 0) or version == (6, 0)) + [torch.bfloat16] * (version >= (8, 0))
    if device.type == "xpu":
        return [torch.float16, *[torch.bfloat16] * torch.xpu.is_bf16_supported(including_emulation=False)]
    return [torch.float16] * (device.type == "mps")  # torch cannot tell whether an Apple GPU emulates bfloat16


def is_emulated(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the device is known to have no hardware for the products of this dtype."""
    if dtype is torch.float32 or device.type not in ("cpu", "cuda", "xpu"):
        return False
    return not (cpu_multiplies(dtype) if device.type == "cpu" else dtype in half_dtypes(device))


def fastest_precision(device: torch.device, on_all_ranks: Callable[[bool], bool] = bool) -> tuple[str, str]:
    """Return the name of the fastest precision that every rank supports, and the reason for that choice.

    `on_all_ranks` takes this rank's answer to a question, and returns whether the answer is yes on every rank.
    """
    own, name = half_dtypes(device), f"this {device.type} device"
    has_bfloat16, has_float16 = (on_all_ranks(dtype in own) for dtype in (torch.bfloat16, torch.float16))
    if has_bfloat16:
        return "bf16-mixed", f"{name} has bfloat16 hardware"
    name = name if len(own) == has_float16 else "another rank's device"
    if has_float16:
        return "16-mixed", f"{name} has hardware for float16, but not for bfloat16"
    return "32-true", f"{name} has no 16-bit hardware that would be faster"
