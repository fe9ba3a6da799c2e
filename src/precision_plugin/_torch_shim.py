"""Every use of torch's private names, so that a new torch release is checked in one place.

Nothing here changes torch. This file is apart from the Lightning shim because the core,
which must not import Lightning, needs it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def version(tensor: Tensor) -> int:
    """How often autograd has seen the tensor written in place."""
    return 0 if tensor.is_inference() else tensor._version


def weights_version(module: nn.Module) -> int:
    """A number that grows whenever one of the module's own parameters is written in place."""
    total = 0
    for p in module._parameters.values():
        if p is not None and p.requires_grad and not p.is_inference():
            total += p._version
    return total


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    """`module.parameters(recurse=False)`, ten times as fast."""
    return [p for p in module._parameters.values() if p is not None]


def contents(root: nn.Module) -> tuple[list[nn.Module], list[Tensor]]:
    """All modules and parameters, without the cost of naming them. Tied parameters come more than once."""
    modules, seen = [root], {id(root)}
    for module in modules:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules, [p for module in modules for p in module._parameters.values() if p is not None]


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def running_ddp() -> Any:
    """The DistributedDataParallel whose forward is running, if any."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def takes_hooks(optimizer: object) -> bool:
    """False for wrappers that never ran `Optimizer.__init__`."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def step_hook_count(optimizer: Optimizer) -> int:
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    own = vars(optimizer)
    names = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
    shared = len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks)
    return shared + sum(len(own.get(name, ())) for name in names)


def register_first_post_hook(optimizer: Optimizer, hook: Callable[..., None]) -> Any:
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
    return handle


def mark_stepped(optimizer: Optimizer) -> None:
    """Keep schedulers from taking a skipped step for a step that the user forgot."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def zero_owners(optimizer: Any) -> dict[Tensor, int]:
    """The rank that updates each parameter of a ZeroRedundancyOptimizer."""
    return dict(optimizer._param_to_rank)
