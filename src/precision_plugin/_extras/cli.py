"""The `precision-plugin` command."""

import argparse
import contextlib
import importlib.metadata
import platform
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin import __version__, _files
from precision_plugin._core import checkpoint
from precision_plugin._core import compact as _compact
from precision_plugin._engine import new_engine
from precision_plugin._extras import memory, reading
from precision_plugin._kernels.choice import choice_for
from precision_plugin._kernels.rules import ADAM
from precision_plugin._policy import make_policy

_WORTHWHILE = 1.1  # how much faster than float32 a half format must be to be recommended


def _installed(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _backend(device: torch.device) -> str:
    choice = choice_for(device)
    *_, backend = (choice.checked(rule) for rule in (None, ADAM))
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


def _doctor(parameters: float | None) -> None:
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


def _tensors(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{path}/{key}" if path else str(key))


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _load(path: str, trust: bool) -> Mapping[str, Any]:
    saved = reading.load(path, trust)
    if not isinstance(saved, Mapping) or not (checkpoint.find(saved) or next(_tensors(saved), None)):
        raise ValueError("it is no checkpoint: it holds neither a dict of tensors nor a loss scale")
    return saved


def _verdict(saved: Mapping[str, Any], state: checkpoint.Saved, damaged: bool) -> str:
    """Describe what the checkpoint holds, and what a resume would do with it."""
    has_optimizer = any("optim" in str(name) and part for name, part in saved.items() if isinstance(part, dict | list))
    parts = {"weights": next(_tensors(saved), None), "optimizer state": has_optimizer, "a loss scale": state.scales}
    *others, last = [name for name, present in parts.items() if present] or ["nothing to train with"]
    step = f", after {steps} steps" if isinstance(steps := saved.get("global_step"), int) else ""
    holds = f"It holds {', '.join(others)}{' and ' if others else ''}{last}{step}."
    if damaged:
        return (
            f"{holds}\nSome of its values are not finite, and a resume would carry them on. Use an earlier checkpoint."
        )
    if not has_optimizer:
        return f"{holds}\nTraining cannot resume from it. Load it into the model, and start a new fit."
    is_kept = state.scales and not any(map(checkpoint.is_broken, state.scales.values()))
    scale = "keep the saved loss scale" if is_kept else "search for a new loss scale"
    return f"{holds}\nA resume would go on from there, in any precision. In float16 it would {scale}."


def _inspect(path: str, trust: bool) -> None:
    saved = _load(path, trust)
    key = checkpoint.find(saved) or ("amp" if saved.get("amp") else None)
    for part in [*saved.values(), *(saved.get("optimizer_states") or ())]:
        _compact.readable(part)
    state = checkpoint.Saved(None, {}, 0) if key is None else checkpoint.parse(saved[key], key)
    # Callbacks keep infinities of their own, such as ModelCheckpoint's best score so far.
    tensors = _tensors({name: part for name, part in saved.items() if name not in ("callbacks", "loops")})
    dense = ((name, t.coalesce().values() if t.is_sparse else t) for name, t in tensors if t.is_floating_point())
    bad = [(name, count, t.numel()) for name, t in dense if (count := int((~t.double().isfinite()).sum()))]
    print(_verdict(saved, state, damaged=bool(bad)), end="\n\n")
    if state.version == checkpoint.COMPACT:
        print(
            "format: 2, compact; it resumes only under the plugin, unless `precision-plugin convert` makes it portable"
        )
    print(f"precision: {_printable(state.precision or 'not recorded')}")
    dtypes = Counter(str(t.dtype).removeprefix("torch.") for _, t in _tensors(saved.get("state_dict", saved)))
    print(f"weights: {', '.join(f'{count} {name}' for name, count in dtypes.items()) or 'none'}")
    for loss_id, scale in state.scales.items():
        print(f"scale of loss_id={loss_id!r}: {scale.scale:g} (under {key!r})")
    if not state.scales:
        print("scale: none")
    if state.precision:
        print(f"skipped steps: {state.skipped_steps}")
    print(f"non-finite tensors: {len(bad) or 'none'}")
    for name, count, size in bad:
        print(f"  {_printable(name)}: {count} of {size} values")


def _convert(source: str, target: str, trust: bool) -> None:
    saved = _compact.portable(_load(source, trust))
    try:
        _files.save(saved, target)
    except OSError as error:
        raise ValueError(f"{target!r} cannot be written: {error.strerror or error}") from None
    print(f"Wrote {target!r}, which resumes with or without the plugin.")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="precision-plugin", description="Mixed precision for PyTorch Lightning.")
    commands = parser.add_subparsers(dest="command", required=True)
    doctor = commands.add_parser("doctor", help="show versions and back ends, and find the fastest precision here")
    doctor.add_argument(
        "parameters", nargs="?", type=memory.parameter_count, help="a count such as 1.5B, to see each setting's memory"
    )
    inspect = commands.add_parser("inspect", help="show a checkpoint's precision, scales and non-finite tensors")
    inspect.add_argument("file")
    convert = commands.add_parser("convert", help="turn a compact checkpoint into a portable one")
    convert.add_argument("file")
    convert.add_argument("target", help="the file to write")
    for command in (inspect, convert):
        command.add_argument(
            "--trust",
            action="store_true",
            help="open a file that weights_only=True refuses. That can run any code that the file holds",
        )
    parsed = parser.parse_args(arguments)
    try:
        if parsed.command == "doctor":
            _doctor(parsed.parameters)
        elif parsed.command == "inspect":
            _inspect(parsed.file, parsed.trust)
        else:
            _convert(parsed.file, parsed.target, parsed.trust)
    except ValueError as error:
        subject = "" if parsed.command == "doctor" else f"cannot {parsed.command} {parsed.file!r}: "
        print(f"precision-plugin: {subject}{error}", file=sys.stderr)
        return 1
    return 0
