"""The back end of torch's own operations, for every device that has no kernels."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from precision_plugin._kernels import activations, formats, layouts
from precision_plugin._kernels.backend import AtRandom, Grads, with_total
from precision_plugin._kernels.noise import written_at_random
from precision_plugin._kernels.rules import Group, Rule, State
from precision_plugin._kernels.torch_lists import bucket_size, in_pieces
from precision_plugin._kernels.torch_step import TorchPlan
from precision_plugin._shims.tensors import foreach, is_sharded
from precision_plugin._trees import HALF


def _widest_float(device: torch.device) -> torch.dtype:
    try:
        return torch.zeros((), dtype=torch.float64, device=device).dtype
    except Exception:  # Apple's GPUs have no float64, and each such device raises a different error
        return torch.float32


def _multiply(grads: Sequence[Tensor], factor: Tensor | float) -> None:
    """Multiply the gradients in place by `factor`. Each value is multiplied once, even if gradients share memory."""
    # foreach operations refuse to write to a negated or conjugated view.
    odd = layouts.overlapping(grads) | {index for index, grad in enumerate(grads) if grad.is_neg() or grad.is_conj()}
    if isinstance(factor, Tensor):
        factor = factor.to(grads[0].device, torch.promote_types(grads[0].dtype.to_real(), torch.float32))
    # A GPU rounds a zero-dimensional factor to the other operand's dtype. A factor with dimensions takes part in type
    # promotion, and so stays in float32.
    is_rounded = isinstance(factor, Tensor) and not factor.is_cpu and grads[0].dtype in HALF

    def factor_for(grad: Tensor) -> Any:
        return factor.reshape([1] * grad.ndim) if is_rounded else factor  # type: ignore[union-attr]

    apart = [grad for index, grad in enumerate(grads) if index not in odd]
    if apart:
        foreach.mul_(apart, list(map(factor_for, apart)) if is_rounded else factor)
    for index, product in [(index, grads[index] * factor_for(grads[index])) for index in odd]:
        grads[index].copy_(product)


def _norms(grads: list[Tensor], order: float) -> list[Tensor]:
    """Return the norms of tensors that all have one dtype. The norms are never computed in half precision."""
    if grads[0].dtype not in HALF:
        return list(foreach.norm(grads, order))
    if not grads[0].is_cpu:
        return list(foreach.norm(grads, order, dtype=torch.float32))
    size = bucket_size(grads[0].device)  # a CPU needs a float32 copy of each piece, which should fit in its cache
    room = torch.empty(min(size, max([grad.numel() for grad in grads])), dtype=torch.float32, device="cpu")
    pieces = [
        [torch.linalg.vector_norm(room[: piece.numel()].copy_(piece), order) for piece in grad.flatten().split(size)]
        for grad in grads
    ]
    return [own[0] if len(own) == 1 else torch.linalg.vector_norm(torch.stack(own), order) for own in pieces]


class TorchOps:
    """A back end made of torch operations.

    With `fused`, it calls torch's fused optimizers, which some devices lack or compute wrongly.
    """

    name = "torch"

    def __init__(self, device: torch.device, fused: bool) -> None:
        self.device, self._fused = device, fused
        self._dtype = _widest_float(device)

    def plan(self, rule: Rule, groups: list[Group], state: State) -> TorchPlan:
        return TorchPlan(self.device, self._fused, rule, groups, state)

    def join(self, value: Tensor, weight: Tensor, master: Tensor | None) -> bool:
        for part, half, rest in in_pieces(value, weight, master):
            part.copy_(formats.join(half, rest))
        return True

    def split(self, value: Tensor, weight: Tensor, master: Tensor | None, at_random: AtRandom | None) -> bool:
        if at_random is not None:
            value.copy_(written_at_random(value, *at_random))
        for piece in in_pieces(value, weight, master):
            formats.split(*piece)
        return True

    def encode(self, values: Tensor) -> activations.Coded:
        return activations.encode(values, activations.factors_of(values))

    def decode(self, coded: activations.Coded, values: Tensor) -> None:
        activations.decode(coded, values)

    @torch.no_grad()
    def measure(self, grads: Grads, factor: Tensor | float, peaks: bool) -> tuple[Tensor, list[int]]:
        rejected: list[int] = []
        by_dtype: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
        for row, grad in enumerate(grads):
            if grad is None:
                continue
            if (
                grad.device != self.device
                or grad.layout is not torch.strided
                or (type(grad) is not Tensor and is_sharded(grad))
            ):
                rejected.append(row)
            elif grad.numel():
                by_dtype[grad.dtype][row] = grad
        if isinstance(factor, Tensor) or factor != 1.0:
            for own in by_dtype.values():
                _multiply(list(own.values()), factor)

        def column(order: float) -> Tensor:
            zero = torch.zeros((), dtype=torch.float32, device=self.device)
            values = [zero] * len(grads)
            for own in by_dtype.values():
                for row, norm in zip(own, _norms(list(own.values()), order), strict=True):
                    # The norm of a wrapper subclass is of that class, which may not hand out its values.
                    values[row] = norm if type(norm) is type(zero) else zero.new_tensor(norm.item())
            return torch.stack(values).to(self._dtype)

        norms = column(2)
        # A CPU takes six times as long to find the largest magnitude as to find the norm, which is an upper bound.
        largest = column(math.inf) if peaks or self.device.type != "cpu" else norms.clone()
        if self.device.type == "cpu":
            _measure_extremes_again({row: g for own in by_dtype.values() for row, g in own.items()}, norms, largest)
        largest = torch.where(largest.isfinite() & ~norms.isnan(), largest, math.inf)
        # Where only the squares overflow, an upper bound stands in, so that a clip never lets too much through.
        most = max([grad.numel() for own in by_dtype.values() for grad in own.values()], default=1)
        norms = torch.where(norms.isfinite(), norms, largest * math.sqrt(most))
        return with_total(torch.stack([norms.square(), largest, torch.zeros_like(norms)], dim=1)), rejected


def _measure_extremes_again(grads: dict[int, Tensor], norms: Tensor, largest: Tensor) -> None:
    """Recompute in float64 the norms whose squares may have overflowed or underflowed in float32.

    This is done only on a CPU, since picking those gradients on another device would need a synchronization.
    """
    for row in ((norms < 1e-15) | norms.isinf()).nonzero().view(-1).tolist():
        if row not in grads:
            continue
        sizes = grads[row].abs()
        largest[row] = peak = sizes.max()
        norms[row] = torch.linalg.vector_norm(sizes, dtype=torch.float64) if 0 < peak < math.inf else peak
