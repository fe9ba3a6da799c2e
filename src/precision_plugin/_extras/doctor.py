"""`precision-plugin doctor`: shows versions and back ends, and finds the fastest precision."""

import contextlib
import importlib.metadata
import platform
import statistics
import time

import torch
from torch import nn

from precision_plugin import __version__
from precision_plugin._engine import new_engine
from precision_plugin._extras import memory
from precision_plugin._kernels.choice import choice_for
from precision_plugin._kernels.rules import ADAM
from precision_plugin._kernels.selfcheck import CODING
from precision_plugin._policy import make_policy

_WORTHWHILE = 1.1  # how much faster than float32 a half format must be to be recommended


def _installed(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _backend(device: torch.device) -> str:
    choice = choice_for(device)
    *_, backend = map(choice.checked, (None, CODING, ADAM))
    if not choice.reason:
        return f"{backend.name}, the fastest that runs here; self-check passed"
    return f"torch, {'without' if backend is choice.reference else 'with'} its fused optimizers: {choice.reason}"


def _seconds(device: torch.device, precision: str, width: int) -> float:
    """Return the median time of a small network's forward and backward under the plugin, not counting the first run."""
    model = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)).to(device)
    batch = torch.randn(width, width, device=device)
    times: list[float] = []
    with contextlib.closing(new_engine(make_policy(precision))) as engine:
        engine.add_model(model)
        while len(times) < 3 or (sum(times) < 0.5 and len(times) < 50):
            start = time.perf_counter()
            model.zero_grad()
            with engine.autocast(device), engine.training_step():
                loss = model(batch).square().mean()
            with engine.backward(loss) as scaled:
                scaled.backward()
            engine.end_batch()
            loss.item() if device.type == "cpu" else torch.accelerator.synchronize()
            times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _busy_width(device: torch.device) -> int:
    """Return a layer width at which the device, and not Python's overhead, determines the time."""
    return next((width for width in (256, 1024) if _seconds(device, "32-true", width) > 0.003), 4096)


def doctor(parameters: float | None) -> None:
    print(f"precision-plugin {__version__}, Python {platform.python_version()}, {platform.machine()}")
    for name in ("torch", "pytorch-lightning", "lightning", "cuda-bindings"):
        print(f"{name}: {_installed(name)}")
    cpu, accelerator = torch.device("cpu"), torch.accelerator.current_accelerator(check_available=True)
    for device in (cpu, accelerator) if accelerator else (cpu,):
        print(f"back end for {device.type}: {_backend(device)}")
    if accelerator is None:
        built = torch.version.cuda or torch.version.hip
        print(f"back end for cuda: none, since {'torch sees no GPU' if built else 'this torch is built without CUDA'}")
    if parameters is not None:
        print(f"\n{memory.table(parameters)}")
    device_name = torch.cuda.get_device_name() if device.type == "cuda" else device.type
    print(f"\nforward and backward under the plugin, on {device_name}:")
    width = _busy_width(device)
    base, gains = _seconds(device, "32-true", width), {}
    print(f"  float32   {base * 1e3:8.2f} ms")
    for precision, name in (("bf16-mixed", "bfloat16"), ("16-mixed", "float16")):
        try:
            gains[precision] = gain = base / _seconds(device, precision, width)
            print(f"  {name:<9} {base / gain * 1e3:8.2f} ms, {gain:.2f} times float32's speed")
        except RuntimeError as error:
            print(f"  {name:<9} does not run here: {error}")
    # bfloat16 needs no loss scale, so float16 must be clearly faster to win.
    best = "32-true"
    for precision, gain in gains.items():
        best = precision if gain > _WORTHWHILE * gains.get(best, 1.0) else best
    if best == "32-true":
        print("\nHalf precision is no faster on this hardware, but the fused step is. Use:")
        print('Trainer(precision="32-true", plugins=[AmpPrecision(fuse_optimizers=True)])')
    else:
        print(f'\nUse:\nTrainer(precision="{best}", plugins=[AmpPrecision()])')
