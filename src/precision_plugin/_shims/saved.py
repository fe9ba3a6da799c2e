"""Private names by which the tensors that autograd has saved are found and replaced."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from precision_plugin._shims import private
from precision_plugin._shims.autograd import TorchDispatchMode, saved_names

without_autocast = private("torch._C:_DisableAutocast")
_set_exclusion = private("torch._C:_SetExcludeDispatchKeyGuard")
_VIEW_KEY = private("torch._C:DispatchKey").ADInplaceOrView


class LightDispatchMode(TorchDispatchMode):  # type: ignore[misc]
    """A mode whose handler torch does not wrap to hide it from Dynamo. Use `never_compile`, which costs no time."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def has_hooks() -> bool:
    """Whether tensors that are saved now get hooks, such as those of an activation checkpoint or of offloading."""
    return private("torch._C._autograd:_top_saved_tensors_default_hooks")(True) is not None


def has_dispatch_mode() -> bool:
    return bool(private("torch._C:_len_torch_dispatch_stack")())


def unhooked_slots(node: Any) -> dict[str, Any]:
    """Return the slots in which one of torch's own nodes holds a single tensor, by name. `data` is that, or None."""
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return {}
    return {
        name.removeprefix("_raw_saved_"): slot
        for name in saved_names(node.__class__)
        if type(slot := getattr(node, name)) is not tuple and slot.unpack_hook is None
    }


def saved_argument(node: Any, name: str) -> Any:
    """Return a number that the node has saved, or what the slot of that name holds. No hook runs."""
    slot = getattr(node, f"_raw_saved_{name}", None)
    return getattr(node, f"_saved_{name}", None) if slot is None else slot.data


def result_shape(node: Any) -> tuple[int, ...]:
    return tuple(node._input_metadata[0].shape)


def replace(slot: Any, packed: Any, unpack: Callable[[Any], Tensor]) -> None:
    """Make the slot let go of its tensor, and ask `unpack(packed)` for it in the backward."""
    slot.register_hooks(lambda _: packed, unpack)


def alias_of(tensor: Tensor) -> Tensor:
    """Return a detached tensor that shares the storage and the version, also when called inside a dispatch mode."""
    with _set_exclusion(_VIEW_KEY, False):
        return tensor.detach()


def modified_in_place(tensor: Tensor, expected: int) -> RuntimeError:
    """Return the error that autograd raises for a saved tensor that has been written."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"[{tensor.type()} {list(tensor.shape)}] is at version {tensor._version}; expected version {expected} instead."
    )


def written_arguments(operator: Any) -> dict[int, str]:
    arguments = enumerate(operator._schema.arguments)
    return {place: one.name for place, one in arguments if one.alias_info and one.alias_info.is_write}


def makes_a_view(operator: Any) -> bool:
    return bool(operator.is_view) or operator is torch.ops.aten._unsafe_view.default
