"""The device that the tests run on. `scripts/test --device cuda` sets it. Import this before torch.

`cuda` is a GPU under a CUDA build of torch, and the simulated device under a CPU build.
"""

import os

from support import simulated_cuda

VARIABLE = "PRECISION_PLUGIN_TEST_DEVICE"
DEVICE = os.environ.get(VARIABLE, "cpu")
if DEVICE not in ("cpu", "cuda"):
    raise SystemExit(f"The tests cannot run on the device {DEVICE!r}. Name cpu or cuda.")

SIMULATED = DEVICE == "cuda" and simulated_cuda.can_start()
if SIMULATED:
    simulated_cuda.start()

ON_CPU = {VARIABLE: "cpu", "CUDA_VISIBLE_DEVICES": ""}  # the environment of a process that is to see no other device


def has_cuda():
    import torch

    return simulated_cuda.can_start() or torch.cuda.is_available()
