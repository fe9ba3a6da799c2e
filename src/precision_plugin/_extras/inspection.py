"""`precision-plugin inspect` and `convert`, which read a checkpoint."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from precision_plugin import _files
from precision_plugin._core import checkpoint
from precision_plugin._core import compact as _compact
from precision_plugin._extras import reading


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


def inspect(path: str, trust: bool) -> None:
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


def convert(source: str, target: str, trust: bool) -> None:
    saved = _compact.portable(_load(source, trust))
    try:
        _files.save(saved, target)
    except OSError as error:
        raise ValueError(f"{target!r} cannot be written: {error.strerror or error}") from None
    print(f"Wrote {target!r}, which resumes with or without the plugin.")
