"""Saves and loads the masters of half parameters in the state of a fused optimizer that has `master_weights`."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._kernels.formats import master_of
from precision_plugin._store import StoredParameter, load_master, unrounded_copy
from precision_plugin._trees import HALF
from precision_plugin.optim._float32_state import with_keys

_KEY = "master_param"  # as in apex


def _is_plain_half(p: Tensor) -> bool:
    """Whether `p` is a half parameter outside the plugin, which saves unrounded weights with the model instead."""
    return not isinstance(p, StoredParameter) and p.dtype in HALF


def save_and_load_masters(optimizer: Optimizer) -> None:
    loading: dict[Tensor, Tensor] = {}

    def save(optimizer: Optimizer, saved: dict[str, Any]) -> None:
        for p, key in with_keys(optimizer, saved):
            if _is_plain_half(p) and master_of(p) is not None:
                saved["state"][key] = {**saved["state"].get(key, {}), _KEY: unrounded_copy(p)}

    def before(optimizer: Optimizer, saved: dict[str, Any]) -> None:
        loading.clear()
        saved["state"] = dict(saved["state"])  # `saved` is only a shallow copy of the caller's dict
        for p, key in with_keys(optimizer, saved):
            if _KEY in saved["state"].get(key, {}):
                own = saved["state"][key] = dict(saved["state"][key])
                loading[p] = own.pop(_KEY)

    def after(optimizer: Optimizer) -> None:
        """Load only the masters. The weights come from the model's state dict, which may load earlier or later."""
        while loading:
            p, value = loading.popitem()
            if _is_plain_half(p) and value.shape == p.shape:
                load_master(p, value)

    optimizer.register_state_dict_post_hook(save)
    optimizer.register_load_state_dict_pre_hook(before, prepend=True)
    optimizer.register_load_state_dict_post_hook(after)
