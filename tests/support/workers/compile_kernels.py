"""Compiles every kernel with one major version of NVRTC, for each architecture that it offers.

That takes half a minute for each. So unless PRECISION_PLUGIN_TEST_ALL_KERNELS is set, the architectures that the
command line does not name get only the kernels of AdamW.
"""

import ctypes
import importlib.metadata
import os
import re
import sys

major, *named = sys.argv[1:]
files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12" if major == "12" else "nvidia-cuda-nvrtc")
for file in files:  # as torch does
    if file.name.startswith(("libnvrtc.so", "libnvrtc-builtins.so")):
        ctypes.CDLL(str(file.locate()))

from support.harness import all_kernels  # noqa: E402

from precision_plugin._kernels import choice, nvrtc  # noqa: E402

assert nvrtc.version()[0] == int(major)
extension = choice.extension()
for architecture in [a for a in nvrtc.architectures() if 70 <= a <= 120]:
    is_whole = str(architecture) in named or os.environ.get("PRECISION_PLUGIN_TEST_ALL_KERNELS")
    kernels = all_kernels() if is_whole else extension.shared_kernels() | extension.kernels_of("Adam", False)
    _, log = nvrtc.build(extension, kernels, nvrtc.target(architecture), "--ptxas-options=-v")
    pattern = (
        r"entry function '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes.*?Used (\d+) reg"
    )
    found = {name: list(map(int, figures)) for name, *figures in re.findall(pattern, log, re.S)}
    assert set(found) == set(map(nvrtc.symbol, kernels)), log
    assert not re.search("warning(?!: Architectures prior to)", log), log  # NVRTC 12 deprecates Volta
    assert not (spilled := {name: uses for name, uses in found.items() if any(uses[:3])}), (architecture, spilled)
    adam = [uses[3] for name, uses in found.items() if "Adam" in name]
    assert architecture < 75 or max(adam) <= 64  # 1,024 threads a multiprocessor
    print(f"sm_{architecture}")
