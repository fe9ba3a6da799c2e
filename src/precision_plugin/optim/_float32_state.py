"""Keeps the state of half parameters in float32 through `Optimizer.load_state_dict`.

torch casts loaded state to its parameter's dtype, which would round the moments to 16 bits.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from precision_plugin._trees import HALF, widened


def widen_state(optimizer: Optimizer) -> None:
    """Convert state that was created in half precision to float32. Adagrad's constructor creates such state."""
    for p, state in optimizer.state.items():
        if isinstance(p, Tensor) and p.dtype in HALF and isinstance(state, dict):
            dict.update(state, {key: widened(value) for key, value in dict.items(state) if isinstance(value, Tensor)})


def _unrounded(loaded: Any, saved: Any, originals: dict[int, Tensor]) -> Any:
    if isinstance(loaded, Tensor) and loaded.dtype in HALF and isinstance(saved, Tensor):
        saved = originals.get(id(saved), saved).to(loaded.device)
        return saved.float() if saved.is_floating_point() else saved
    if isinstance(loaded, dict):
        return {
            key: _unrounded(value, saved[key], originals) if key in saved else value for key, value in loaded.items()
        }
    if isinstance(loaded, list | tuple):
        return type(loaded)(_unrounded(one, other, originals) for one, other in zip(loaded, saved, strict=False))
    return loaded


def with_keys(optimizer: Optimizer, saved: dict[str, Any]) -> Iterator[tuple[Tensor, Any]]:
    """Yield each parameter with its key in the saved state. If the groups do not match, torch reports that later."""
    for group, other in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        yield from zip(group["params"], other["params"], strict=False)


def _half_parameters(optimizer: Optimizer, saved: dict[str, Any]) -> list[tuple[Tensor, Any]]:
    pairs = with_keys(optimizer, saved)
    return [(p, key) for p, key in pairs if p.dtype in HALF and isinstance(saved["state"].get(key), dict)]


def keep_float32_state(optimizer: Optimizer) -> list[RemovableHandle]:
    loading: list[tuple[dict[str, Any], dict[int, Tensor]]] = []

    def before(optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """Hand torch tensors that are already rounded, or it would warn about a rounding that `after` undoes.

        `saved` is only a shallow copy of the caller's dict.
        """
        originals: dict[int, Tensor] = {}
        saved["state"] = dict(saved["state"])
        for p, key in _half_parameters(optimizer, saved):
            own = saved["state"][key] = dict(saved["state"][key])
            for name, value in own.items():
                if isinstance(value, Tensor) and name != "step":
                    own[name] = value.to(p.dtype)
                    originals[id(own[name])] = value
        loading[:] = [(saved, originals)]

    def after(optimizer: Optimizer) -> None:
        saved, originals = loading.pop()
        for p, key in _half_parameters(optimizer, saved):
            optimizer.state[p] = _unrounded(optimizer.state[p], saved["state"][key], originals)

    return [
        optimizer.register_load_state_dict_pre_hook(before),
        optimizer.register_load_state_dict_post_hook(after, prepend=True),
    ]
