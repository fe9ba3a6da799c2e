"""AdamW's step alone on each back end, beside torch's fused AdamW and the bandwidth of a copy. It takes seconds.

python benchmarks/bandwidth.py [VALUES IN EACH OF 64 TENSORS]
"""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable

import torch
from measuring import DEVICE, GPU, torch_back_end

from precision_plugin._kernels.choice import backend_for
from precision_plugin.optim import FusedAdamW


def seconds(job: Callable[[], object]) -> float:
    times = []
    for _ in range(4):
        started = time.perf_counter()
        for _ in range(5):
            job()
        torch.get_device_module(DEVICE).synchronize()
        times.append((time.perf_counter() - started) / 5)
    return statistics.median(times[1:])


def main(size: int) -> None:
    print(torch.cuda.get_device_name() if GPU else "CPU", "with torch", torch.__version__)
    params = [torch.rand(size, device=DEVICE) for _ in range(64)]
    for p in params:
        p.grad = torch.rand_like(p)
    whole = torch.cat(params)
    copy = whole.clone()
    floor = 28 / 8 * seconds(lambda: copy.copy_(whole))  # AdamW moves 28 bytes a value, and a copy 8

    def show(name: str, taken: float) -> None:
        print(f"{name}: AdamW takes {1e3 * taken:.2f} ms, {floor / taken:.0%} of a copy's bandwidth")

    for back_end in (contextlib.nullcontext, torch_back_end):
        with back_end():
            taken = seconds(FusedAdamW(params).step)
            show(f"ours, {backend_for(whole.device).name}", taken)
    show("torch's fused", seconds(torch.optim.AdamW(params, fused=True).step))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2**21)
