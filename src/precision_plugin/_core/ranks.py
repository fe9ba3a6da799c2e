"""The collective calls by which the ranks of a distributed run reach the same decisions."""

import math
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from precision_plugin._kernels.backend import COLUMNS, LARGEST, SQUARES
from precision_plugin._shims.tensors import is_sharded


class Ranks:
    """The ranks of a run. The process counts as the only rank until a front end calls `join` or `follow`."""

    def __init__(self) -> None:
        self.size = 1
        self.sharded = False
        self._group: Any = None
        self._device = torch.device("cpu")
        self.wrappers: weakref.WeakSet[Any] = weakref.WeakSet()

    def join(self, device: torch.device, group: Any = None, sharded: bool = False) -> None:
        self._group, self._device, self.size, self.sharded = group, device, dist.get_world_size(group), sharded

    @property
    def is_first(self) -> bool:
        return self.size == 1 or not dist.is_initialized() or dist.get_rank(self._group) == 0

    def follow(self, ddp: Any) -> bool:
        """Join the process group of this DistributedDataParallel wrapper, and return whether the wrapper is new."""
        if is_new := ddp not in self.wrappers:
            self.wrappers.add(ddp)
            self.join(ddp.device, ddp.process_group, self.sharded)
        return is_new

    def syncs(self) -> tuple[bool, bool]:
        """Return two flags: whether DDP may average the next backward's gradients, and whether it is certain to."""
        flags = [
            flag for ddp in self.wrappers for flag in (ddp.require_backward_grad_sync, ddp.require_forward_param_sync)
        ]
        return any(flags), all(flags)

    def largest(self, values: Tensor) -> Tensor:
        """Return the elementwise maximum over the ranks."""
        values = values.to(self._device, copy=True)
        dist.all_reduce(values, dist.ReduceOp.MAX, self._group)
        return values

    def smallest(self, value: float) -> float:
        if self.size == 1:
            return value
        return -self.largest(torch.tensor([-value], dtype=torch.float64, device="cpu")).item()

    def harmless_nodes(self) -> set[str]:
        """Return the names of DDP's autograd nodes that can safely run twice.

        DDP's node only passes gradients on, unless the graph is declared static.
        """
        return set() if any(ddp.static_graph for ddp in self.wrappers) else {"_DDPSinkBackward"}

    def first_text(self, text: str | None) -> str | None:
        """Return this rank's text, or else the text of the lowest rank that has one. All ranks must call this."""
        if self.size == 1:
            return text
        texts: list[str | None] = [None] * self.size
        dist.all_gather_object(texts, text, self._group)
        return text or next((f"On rank {rank}: {other}" for rank, other in enumerate(texts) if other), None)

    def union(self, names: list[str]) -> list[str]:
        """Return the names that any rank has, in the same order on each. All ranks must call this."""
        if self.size == 1 or not self.smallest(-len(names)):
            return names
        lists: list[Any] = [None] * self.size
        dist.all_gather_object(lists, names, self._group)
        return [name for some in lists for name in some]

    def over_shards(self, params: list[Tensor], sums: Tensor) -> Tensor:
        """Combine each rank's gradient statistics into the total for the whole model, with one collective call.

        `sums` is this rank's result of pass one: a row for its total, and then a row for each parameter.
        """
        own = sums[0].to(self._device, copy=True)
        shares = [self._share(p) for p in params]
        if len(set(shares)) > 1:
            weights = torch.tensor(shares, dtype=sums.dtype, device="cpu").to(sums.device, non_blocking=True)
            own[SQUARES] = sums[1:, SQUARES] @ weights
        elif shares:
            own[SQUARES] *= shares[0]
        parts = own.new_empty(self.size, COLUMNS)
        dist.all_gather(list(parts), own, self._group)
        total = parts.sum(0)
        total[LARGEST] = parts[:, LARGEST].max()
        return total

    def _share(self, p: Any) -> float:
        """Return one over the number of ranks that hold the same values of `p`, so that the total counts them once."""
        if not is_sharded(p):
            return 1 / self.size
        pieces = [size for size, how in zip(p.device_mesh.shape, p.placements, strict=True) if not how.is_replicate()]
        return float(math.prod(pieces) / self.size)
