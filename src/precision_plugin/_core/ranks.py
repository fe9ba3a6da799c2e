"""What the ranks of a distributed run tell each other."""

import math
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from precision_plugin._kernels.backend import COLUMNS, LARGEST, SQUARES
from precision_plugin._shims.tensors import is_sharded


class Ranks:
    """Alone until a front end calls `join` or `follow`."""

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
        """Say whether it is new."""
        if is_new := ddp not in self.wrappers:
            self.wrappers.add(ddp)
            self.join(ddp.device, ddp.process_group, self.sharded)
        return is_new

    def syncs(self) -> tuple[bool, bool]:
        """Whether DDP may, and whether it surely will, average the next backward."""
        flags = [
            flag for ddp in self.wrappers for flag in (ddp.require_backward_grad_sync, ddp.require_forward_param_sync)
        ]
        return any(flags), all(flags)

    def largest(self, values: Tensor) -> Tensor:
        """The elementwise maximum over the ranks."""
        values = values.to(self._device, copy=True)
        dist.all_reduce(values, dist.ReduceOp.MAX, self._group)
        return values

    def smallest(self, value: float) -> float:
        if self.size == 1:
            return value
        return -self.largest(torch.tensor([-value], dtype=torch.float64, device="cpu")).item()

    def harmless_nodes(self) -> set[str]:
        """DDP's own autograd node only passes gradients on, unless the graph is declared static."""
        return set() if any(ddp.static_graph for ddp in self.wrappers) else {"_DDPSinkBackward"}

    def first_text(self, text: str | None) -> str | None:
        """This rank's text, or else that of the lowest rank that has one."""
        if self.size == 1:
            return text
        texts: list[str | None] = [None] * self.size
        dist.all_gather_object(texts, text, self._group)
        return text or next((f"On rank {rank}: {other}" for rank, other in enumerate(texts) if other), None)

    def over_shards(self, params: list[Tensor], sums: Tensor) -> Tensor:
        """Pass one's total for the whole model, from each rank's rows, in one collective."""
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
        """One over the number of ranks that hold the same values."""
        if not is_sharded(p):
            return 1 / self.size
        pieces = [size for size, how in zip(p.device_mesh.shape, p.placements, strict=True) if not how.is_replicate()]
        return float(math.prod(pieces) / self.size)
