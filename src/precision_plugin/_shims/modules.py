"""Private names of `nn.Module`."""

from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin._shims import private

APPLY = "_apply"  # the method by which `to`, `half` and their like convert each tensor of a module
CALL = "_call_impl"  # the method by which calling a module runs its hooks and its `forward`
COMPILED_CHILD = "_orig_mod"  # the attribute in which the wrapper of `torch.compile` holds its module
REPLICATE = "_replicate_for_data_parallel"  # the method by which DataParallel makes a shallow copy of a module


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Return the same as `module.parameters(recurse=False)`, ten times as fast."""
    return [p for p in module._parameters.values() if p is not None]


def own_buffers(module: nn.Module) -> list[Tensor]:
    return [buffer for buffer in module._buffers.values() if buffer is not None]


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def with_buffers(modules: list[nn.Module]) -> list[nn.Module]:
    return [module for module in modules if module._buffers]


def contents(root: nn.Module) -> tuple[list[nn.Module], list[Tensor]]:
    """Return all modules and parameters, without the cost of naming them. Tied parameters appear more than once."""
    modules, seen = [root], {root, None}
    for module in modules:
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                modules.append(child)  # type: ignore[arg-type]
    return modules, [p for module in modules for p in module._parameters.values() if p is not None]


def is_compiled(module: nn.Module) -> bool:
    """Whether the module is a wrapper of `torch.compile`, or was compiled in place and so skips `CALL`."""
    return COMPILED_CHILD in module._modules or module._compiled_call_impl is not None


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module inside the wrapper that `torch.compile` returns, or else the module itself."""
    return module if (inner := module._modules.get(COMPILED_CHILD)) is None else inner


def run_always_called_hooks(module: nn.Module, ids: set[int]) -> None:
    """Run the `always_call` forward hooks that have these ids, as torch does when a forward raises an `Exception`."""
    for key, hook in list(module._forward_hooks.items()):
        if key in ids and key in module._forward_hooks_always_called:
            hook(module, (), None)


def change_id(handle: Any, new_id: int) -> None:
    """Give a module's hook a new id, keeping the hook's position in each table of hooks that holds it."""
    for table in [handle.hooks_dict_ref(), *(ref() for ref in handle.extra_dict_ref)]:
        entries = [(new_id if key == handle.id else key, value) for key, value in table.items()]
        table.clear()
        table.update(entries)
    handle.id = new_id


def hook_tables(module: nn.Module) -> dict[str, dict[Any, Any]]:
    """Return the tables that may hold hooks of ours, by their names."""
    names = [name for name in vars(module) if name.startswith(("_forward_", "_state_dict_")) and "hooks" in name]
    return {name: vars(module)[name] for name in names}


def copy_tables(module: nn.Module, without: set[int]) -> None:
    """Give a shallow copy of a module its own tables of children and hooks, without the hooks whose ids are given."""
    for name, table in {"_modules": module._modules, **hook_tables(module)}.items():
        vars(module)[name] = type(table)({key: value for key, value in table.items() if key not in without})


def own_metadata(state_dict: Any) -> dict[str, Any]:
    """Return the root module's entry in a state dict's metadata. torch saves the entry, and ignores unknown keys."""
    return getattr(state_dict, "_metadata", {}).get("", {})  # type: ignore[no-any-return]


def is_distributed() -> bool:
    """Whether a process group is initialized.

    If so, DDP or FSDP may hold on to a parameter's gradient accumulator, and write gradients that no autograd graph
    shows.
    """
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def running_ddp() -> Any:
    """The DistributedDataParallel whose forward is running, if any."""
    return private("torch.nn.parallel:DistributedDataParallel._get_active_ddp_module")()
