"""Private names of torch's optimizers."""

import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin._shims import private

HAS_STEPPED = "_opt_called"  # a scheduler warns if it is stepped before its optimizer has this attribute
SHARE_WEIGHTS = "_sync_params"  # the method by which ZeRO's ranks send each other what they have updated


def fused(name: str) -> Any:
    """Return torch's fused kernel for "sgd", "adam" or "adamw"."""
    return private(f"torch:_fused_{name}_")


def allow_foreach(kind: type[Tensor]) -> None:
    """Let torch's optimizers choose their foreach code for parameters of this type, as they do for DTensor."""
    private("torch.optim.optimizer:_foreach_supported_types").append(kind)


def takes_hooks(optimizer: object) -> bool:
    """Whether hooks can be registered on the optimizer. A wrapper that never ran `Optimizer.__init__` has no tables."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def allow_no_groups(optimizer: Optimizer) -> None:
    """Let the optimizer step without a warning while its `param_groups` is empty.

    torch's step would take an empty list to mean that all groups are capturable, and warn that no graph is being
    captured. The constructor sets this attribute, but a copied optimizer has not run the constructor.
    """
    vars(optimizer).setdefault("_warned_capturable_if_run_uncaptured", True)


def is_hook_table(attribute: object) -> bool:
    return isinstance(attribute, str) and attribute.startswith("_optimizer_")


def run_state_dict_hooks(optimizer: Optimizer, kind: str, *saved: Any) -> Any:
    """Run the hooks of this kind, for an optimizer that overrides `state_dict` and `load_state_dict`.

    A hook that is given the saved state may return a replacement. The final state is returned.
    """
    for hook in getattr(optimizer, f"_optimizer_{kind}_hooks").values():
        if (changed := hook(optimizer, *saved)) is not None and saved:
            saved = (changed,)
    return next(iter(saved), None)


def has_state_dict_hook(optimizer: Optimizer, hook: object) -> bool:
    return hook in optimizer._optimizer_state_dict_post_hooks.values()


def count_step_hooks(optimizer: Optimizer) -> tuple[int, int]:
    """Return how many hooks run before the optimizer's step, and how many after. Global hooks count, except ours."""
    everywhere = private("torch.optim.optimizer:_global_optimizer_pre_hooks").values()
    before = sum([getattr(hook, "__module__", None) != "precision_plugin._core.runs" for hook in everywhere])
    after = len(private("torch.optim.optimizer:_global_optimizer_post_hooks"))
    own = vars(optimizer)
    before += len(own.get("_optimizer_step_pre_hooks", ()))
    after += len(own.get("_optimizer_step_post_hooks", ()))
    return before, after


def has_plain_step(optimizer: Optimizer) -> bool:
    """Whether the optimizer's `step` is wrapped only by torch itself, to run hooks or for a scheduler."""
    method, own = type(optimizer).step, vars(optimizer).get("step")
    if private("torch.autograd:_profiler_enabled")():  # torch's wrapper must run, since it labels the step in a profile
        return False
    if own is not None and getattr(own, "__wrapped__", None) is not method:
        return False
    homes = [getattr(one, "__globals__", {}).get("__name__") for one in (method, own) if one is not None]
    return set(homes) <= {"torch.optim.optimizer", "torch.optim.lr_scheduler"}


def keep_innermost(optimizer: Any, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Reorder the optimizer's hooks, so that `before` runs last before the step and `after` runs first after it."""
    for table, last in ((optimizer._optimizer_step_pre_hooks, True), (optimizer._optimizer_step_post_hooks, False)):
        for key in [key for key, hook in table.items() if hook in (before, after)]:
            table.move_to_end(key, last)


def is_zero(optimizer: object) -> bool:
    # The module is not imported here, because its import is slow and emits warnings.
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer)


def shares_of_zero(zero: Any) -> dict[int, list[Tensor]]:
    """Return the parameters that each rank of a ZeRO optimizer updates, by global rank."""
    return {
        dist.get_global_rank(zero.process_group, rank): [p for group in groups for p in group["params"]]
        for rank, groups in enumerate(zero._partition_parameters())
    }
