"""Private names that are needed to repeat a forward: what it has saved, and whether it communicates."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from precision_plugin._shims import private
from precision_plugin._shims.autograd import saved_names


def _raw_saved(node: Any, name: str) -> list[Any]:
    with suppress(RuntimeError):  # a backward has freed them
        saved = getattr(node, name)
        return [one for one in (saved if isinstance(saved, tuple) else [saved]) if one is not None]
    return []


def saved_tensors(node: Any) -> list[Tensor]:
    """Return the tensors that an autograd node holds itself or through a hook of ours, and not through another hook."""
    raw = [one for name in saved_names(node.__class__) for one in _raw_saved(node, name)]
    ours = [one for one in raw if getattr(one.unpack_hook, "__module__", "").startswith("precision_plugin.")]
    plain = [one.data for one in raw if one.unpack_hook is None and isinstance(one.data, Tensor)]
    return plain + [one.unpack_hook(one.data) for one in ours]


def is_recomputed(node: Any) -> bool:
    """Whether the backward of this node will repeat a forward, as that of an activation checkpoint does."""
    hooks = [one.unpack_hook for name in saved_names(node.__class__) for one in _raw_saved(node, name)]
    return "Checkpoint" in node.name() or any("checkpoint" in getattr(hook, "__module__", "") for hook in hooks if hook)


def has_earlier_forward_hook(module: nn.Module) -> bool:
    """Whether a forward hook of the user's runs before ours, whose ids are negative."""
    return next(iter(module._forward_hooks), -1) >= 0


class Collectives(NamedTuple):
    """Numbers that grow with each collective call."""

    of_all: int  # in the process groups that have every rank
    of_some: int  # in the smaller groups


def collectives_so_far() -> Collectives:
    of_all = of_some = 0
    is_distributed = dist.is_available() and dist.is_initialized()
    for group in list(private("torch.distributed.distributed_c10d:_world").pg_map) if is_distributed else ():
        with suppress(RuntimeError, AttributeError):  # some back ends do not count
            if group.size() == dist.get_world_size():
                of_all += group._get_sequence_number_for_group()
            elif group.size() > 1:
                of_some += group._get_sequence_number_for_group()
    return Collectives(of_all, of_some)
