"""The first stage of scripts/gpu-check. On each back end: the self-check, a fit in each precision, and one timing."""

import logging
import statistics
import time
import warnings

import torch
from harness import DEVICE, HALF_PRECISIONS, Host, adamw, each_back_end, normed_mlp

from precision_plugin._kernels.choice import choice_for
from precision_plugin._kernels.rules import RULES
from precision_plugin.optim import FusedAdamW

device = torch.device(DEVICE)


def seconds(job):
    times = []
    for _ in range(4):
        started = time.perf_counter()
        for _ in range(5):
            job()
        torch.get_device_module(device).synchronize()
        times.append((time.perf_counter() - started) / 5)
    return statistics.median(times[1:])


def timing():
    params = [torch.rand(2**21 if DEVICE == "cuda" else 2**14, device=device) for _ in range(64)]
    for p in params:
        p.grad = torch.rand_like(p)
    whole = torch.cat(params)
    copy = whole.clone()
    floor = 28 / 8 * seconds(lambda: copy.copy_(whole))  # AdamW moves 28 bytes a value, and a copy 8
    ours, theirs = seconds(FusedAdamW(params).step), seconds(torch.optim.AdamW(params, fused=True).step)
    return f"{1e3 * ours:.2f} ms, {floor / ours:.0%} of a copy's bandwidth; torch's fused AdamW {1e3 * theirs:.2f} ms"


logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module=".*lightning")
print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", "with torch", torch.__version__)
host = Host()
for wanted in each_back_end():
    started, choice = time.perf_counter(), choice_for(device)
    *_, backend = (choice.checked(rule) for rule in (None, *RULES))
    assert backend.name.startswith(wanted) and backend is not choice.reference, f"not {wanted}: {choice.reason}"
    print(f"{backend.name}: self-check passed in {time.perf_counter() - started:.1f} s")
    for precision in (*HALF_PRECISIONS, dict(precision="32-true", fuse_optimizers=True)):
        run, _ = host.compare(precision, 4, [1], net=normed_mlp, optimizer=adamw, trainer=dict(gradient_clip_val=0.1))
        assert (run.plugin.backend, run.plugin.skipped_steps) == (backend.name, 1)
        print(f"{backend.name}: {run.plugin.precision} trains as float32 does")
    print(f"{backend.name}: AdamW takes {timing()}")
