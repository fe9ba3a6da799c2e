"""Which half dtypes a device multiplies in hardware. Nothing is timed, so runs repeat."""

import os

import torch

# Values of ONEDNN_MAX_CPU_ISA.
_WITHOUT_BFLOAT16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2", "AVX512_CORE", "AVX512_CORE_VNNI")
_WITH_FLOAT16 = ("DEFAULT", "ALL", "AVX512_CORE_AMX_FP16", "AVX10_1_512_AMX_FP16", "AVX10_2_512_AMX_2")


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """torch uses such instructions only through oneDNN. Those that merely convert float16 do not count."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    has = torch.cpu.get_capabilities().get
    limit = (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "DEFAULT").upper()
    if dtype is torch.float16:
        return bool(has("amx_fp16")) and limit in _WITH_FLOAT16
    return bool(has("avx512_bf16") or has("bf16")) and limit not in _WITHOUT_BFLOAT16
