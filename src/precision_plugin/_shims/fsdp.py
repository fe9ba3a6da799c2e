"""Private names of FSDP2, which has no public way to change a dtype after a module has been sharded."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin._shims.tensors import sharded_like


def is_fully_sharded(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def set_shard(tensor: Any, shard: Tensor) -> None:
    """Replace this rank's values of a DTensor or a plain tensor with `shard`, which may have another dtype.

    The tensor remains the same Python object.
    """
    if (like := sharded_like(tensor)) is None:
        tensor.data = shard
        return
    new: Any = like(shard)
    tensor.data, tensor._local_tensor, tensor._spec = new, shard, new._spec


class Unit:
    """The parameters that FSDP2 gathers together."""

    def __init__(self, module: Any, group: Any) -> None:
        self._module, self.key = module, group
        self.params: list[Tensor] = [one.sharded_param for one in group.fsdp_params]
        infos = [one._module_info for one in group.fsdp_params]
        self.owners: list[nn.Module] = [owner for info in infos for owner in (info.module, *info.shared_modules)]

    @property
    def dtypes(self) -> list[Any]:
        """Each parameter's `MixedPrecisionPolicy`."""
        return [one.mp_policy for one in self.key.fsdp_params]

    def gathering_in(self, dtype: torch.dtype) -> list[Any]:
        """Return policies that gather the parameters in `dtype`, and by default reduce the gradients in float32.

        If the user has set a `param_dtype` for any parameter of the unit, the policies are returned unchanged.
        """
        if any(own.param_dtype is not None for own in self.dtypes):
            return self.dtypes
        return [
            dataclasses.replace(own, param_dtype=dtype, reduce_dtype=own.reduce_dtype or torch.float32)
            for own in self.dtypes
        ]

    @torch.inference_mode(False)
    @torch.no_grad()
    def change(self, dtypes: list[Any], stored: dict[int, torch.dtype]) -> None:
        """Set each parameter's policy, and cast the shards whose indices are in `stored` to the dtypes given there.

        The parameters remain the same Python objects.
        """
        self._module.reshard()
        self.key.mp_policy = dtypes[0]  # torch 2.11 and 2.13 read the policy from the group
        for place, one in enumerate(self.key.fsdp_params):
            if place in stored:
                p = getattr(one._module_info.module, one._module_info.param_name)
                grad, p.grad = p.grad, None
                set_shard(p, p._local_tensor.to(stored[place]))
                if p.grad_dtype is not p.dtype:  # once set, `grad_dtype` no longer follows the parameter's dtype
                    p.grad_dtype = None
                p.grad = None if grad is None else grad.to(p.dtype)
                one.reset_sharded_param()
            one.mp_policy, one.all_gather_outputs = dtypes[place], []
            vars(one).pop("_unsharded_param", None)
        self.key._init_mp_dtypes()


def units(root: nn.Module) -> list[Unit]:
    found = {}
    for module in filter(is_fully_sharded, root.modules()):
        state = module._get_fsdp_state()  # type: ignore[operator]
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        found.update({id(group): Unit(module, group) for group in groups if group is not None and group.fsdp_params})
    return list(found.values())


def held_back(roots: Iterable[nn.Module]) -> tuple[set[int], Callable[[], list[Tensor]]]:
    """Return the ids of the gathered parameters, and a function that lists the gradients not yet reduced over ranks."""
    groups = [unit.key for root in roots for unit in units(root)]
    all_params = [one for group in groups for one in group.fsdp_params]
    gathered = [one._unsharded_param for one in all_params if "_unsharded_param" in vars(one)]

    def grads() -> list[Tensor]:
        found = [p.grad for p in gathered] + [one.unsharded_accumulated_grad for one in all_params]
        return [grad for grad in (*found, *(group._partial_reduce_output for group in groups)) if grad is not None]

    return set(map(id, gathered)), grads
