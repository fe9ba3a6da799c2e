"""Adds a backward's gradients to those that half weights have already, without losing the small terms.

The sum is kept in float32. Under stochastic rounding it is kept in bfloat16 and rounded at random. Each new gradient is
added as it arrives, and then freed. Only where DDP or FSDP2 needs `.grad` for itself is the sum set aside until the
backward ends.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from precision_plugin import _kernels
from precision_plugin._core.grads import rescale, with_grads
from precision_plugin._half_weights import sums
from precision_plugin._kernels.backend import LARGEST, Control
from precision_plugin._kernels.rules import SGD, Group
from precision_plugin._kernels.rules.sgd import ADDING
from precision_plugin._shims.tensors import as_stored, is_sharded, on_stored
from precision_plugin._store import widen_grad

_SMALLEST = 4096  # a gradient with fewer values is summed in float32 in any case


class RandomSums:
    """Adds the gradients of one backward to bfloat16 sums, with stochastic rounding.

    An addition can be written as a step of SGD, so the SGD kernel carries it out.
    """

    def __init__(self, steps: int, backwards: int) -> None:
        """The seed is derived from the run's count of steps, and the count of backwards since the last step."""
        self._seed = (0x85EBCA6B * (steps + 1) + 0xC2B2AE35 * backwards) % 2**32
        self._counts: dict[torch.device, Tensor] = {}

    @staticmethod
    def suit(total: Tensor) -> bool:
        is_dense = total.dtype is torch.bfloat16 and not (total.is_sparse or total.requires_grad)
        return is_dense and total.numel() >= _SMALLEST

    @torch.no_grad()
    def add(self, total: Tensor, new: Tensor) -> None:
        if new.is_sparse or (new.dtype, new.stride()) != (total.dtype, total.stride()):
            new = torch.empty_like(total).copy_(new.to_dense() if new.is_sparse else new)
        (holder := total.detach()).grad = new
        if total.device not in self._counts:
            self._counts[total.device] = torch.zeros((), dtype=torch.float32, device=total.device)
        group = Group(1.0, ADDING, [holder], ("step",), seeds={id(holder): self._seed}, stochastic=True)
        _kernels.Step(SGD, [group], {holder: {"step": self._counts[total.device]}}).update(Control())

    @on_stored
    def on_arrival(self, p: Any, grads: tuple[Any]) -> tuple[Tensor] | None:
        """A pre-hook of the weight's gradient accumulator, which adds the new gradient to `.grad` itself.

        The accumulator is given zeros to add, so that the hooks which follow it still run.
        """
        if (new := grads[0]) is None or p.grad is None or new.requires_grad or not self.suit(p.grad):
            return None
        self.add(p.grad, new)
        return (p.grad.new_zeros(()).expand_as(p.grad),)


@contextmanager
def summed(
    half: list[Any], ddp_averages: bool, ddp_is_behind: bool, after_step: bool, at_random: RandomSums | None
) -> Iterator[tuple[dict[int, Tensor], list[Tensor]]]:
    """Surround a backward, so that it adds to the gradients of the `half` parameters without losing small terms.

    Yield the sums that are set aside, by the id of their parameter, and a list. On exit, the list holds the parameters
    whose gradient was set aside and that the backward did not reach.

    `ddp_averages` says that DDP may average in this backward, and `ddp_is_behind` that it has not yet averaged the
    earlier gradients. If both hold, the earlier sum must go through DDP's 16-bit buckets, and is rounded once for that.

    `after_step` says that this is the first backward since a step. A gradient that was zeroed after the step does not
    start a float32 sum, so that the run goes on as it would after a resume.
    """
    aside, zeros, unreached = dict[int, Tensor](), dict[int, Tensor](), list[Tensor]()
    with ExitStack() as stack:
        with as_stored():
            stack.callback(sums.forget_uses, half)
            held = with_grads(half) if after_step else []
            sizes = rescale(held, 1.0)[1:, LARGEST].tolist() if held else []
            zeroed = {id(p) for p, size in zip(held, sizes, strict=True) if size == 0}
            stack.callback(_add_to_those_aside, half, aside, zeros, unreached, at_random)
            for p in half:
                if (earlier := p.grad) is None:
                    if p.grad_dtype is not p.dtype:
                        p.grad_dtype = p.dtype
                    continue
                is_rounded = at_random is not None and at_random.suit(earlier)
                if not p.requires_grad:  # the weight was frozen while it had a gradient, and gets no new one
                    continue
                if at_random is not None and is_rounded and not is_sharded(p):
                    _keep_half(p, earlier)
                    node = get_gradient_edge(p).node  # the accumulator lives only while someone holds it
                    hook = node.register_prehook(functools.partial(at_random.on_arrival, p))
                    stack.callback(lambda hook=hook, _=node: hook.remove())  # type: ignore[misc]
                elif (ddp_averages and ddp_is_behind) or (id(p) in zeroed and earlier.dtype is p.dtype):
                    _keep_half(p, earlier.to(p.dtype))
                elif id(p) in zeroed:
                    zeros[id(p)] = _keep_half(p, None)
                elif ddp_averages or is_sharded(p):
                    aside[id(p)] = _keep_half(p, None).to(earlier.dtype if is_rounded else torch.float32)
                else:
                    widen_grad(p)
        yield aside, unreached


def _keep_half(p: Any, grad: Tensor | None) -> Tensor:
    """Set `p.grad`, and have autograd make new gradients in the stored dtype. Return the previous gradient."""
    earlier, p.grad, p.grad_dtype = p.grad, None, p.dtype
    p.grad = grad
    return earlier  # type: ignore[no-any-return]


@on_stored
def _add_to_those_aside(
    half: list[Any],
    aside: dict[int, Tensor],
    zeros: dict[int, Tensor],
    unreached: list[Tensor],
    at_random: RandomSums | None,
) -> None:
    for p in half if aside or zeros else ():
        if (earlier := aside.get(id(p), zeros.get(id(p)))) is None:
            continue
        new, p.grad_dtype = p.grad, None
        if new is None:
            p.grad = earlier
            unreached.append(p)
        elif id(p) in aside and at_random is not None and at_random.suit(earlier):
            at_random.add(earlier, new)
            p.grad = earlier
        elif id(p) in aside:
            p.grad = earlier + new if earlier.requires_grad or new.requires_grad else earlier.add_(new)
