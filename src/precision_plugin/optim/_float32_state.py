"""Keeps the state of half parameters in float32 through `Optimizer.load_state_dict`.

torch casts loaded state to its parameter's dtype, which would round the moments away.
"""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from precision_plugin._kernels.formats import HALF


def widen_state(optimizer: Optimizer) -> None:
    """For state that was made in half precision, as Adagrad's constructor does."""
    for p, state in optimizer.state.items():
        if isinstance(p, Tensor) and p.dtype in HALF and isinstance(state, dict):
            state.update({k: v.float() for k, v in state.items() if isinstance(v, Tensor) and v.dtype in HALF})


def _unrounded(loaded: Any, saved: Any) -> Any:
    if isinstance(loaded, Tensor) and loaded.dtype in HALF and isinstance(saved, Tensor):
        return saved.to(loaded.device).float() if saved.is_floating_point() else saved.to(loaded.device)
    if isinstance(loaded, dict):
        return {key: _unrounded(value, saved[key]) if key in saved else value for key, value in loaded.items()}
    if isinstance(loaded, list | tuple):
        return type(loaded)(map(_unrounded, loaded, saved))
    return loaded


def keep_float32_state(optimizer: Optimizer) -> list[RemovableHandle]:
    loading: list[dict[str, Any]] = []

    def before(_: Optimizer, state_dict: dict[str, Any]) -> None:
        loading[:] = [state_dict]

    def after(optimizer: Optimizer) -> None:
        saved = loading.pop()
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            for p, key in zip(group["params"], saved_group["params"], strict=True):
                if p.dtype in HALF and saved["state"].get(key):
                    optimizer.state[p] = _unrounded(optimizer.state[p], saved["state"][key])

    return [
        optimizer.register_load_state_dict_pre_hook(before),
        optimizer.register_load_state_dict_post_hook(after, prepend=True),
    ]
