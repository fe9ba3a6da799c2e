"""What people write by hand with torch alone, as plugins, so that it runs in the same Trainer."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import measuring
import torch
from pytorch_lightning.plugins import Precision
from torch import Tensor
from torch.optim import Optimizer

MAX_NORM = 1.0
torch._dynamo.config.fail_on_recompile_limit_hit = True  # else a compiled peer would quietly run uncompiled


def lamb(params: list[Tensor], grads: list[Tensor], firsts: list[Tensor], seconds: list[Tensor], count: Tensor) -> None:
    count += 1
    torch._foreach_lerp_(firsts, grads, 0.1)
    torch._foreach_mul_(seconds, 0.999)
    torch._foreach_addcmul_(seconds, grads, grads, 0.001)
    for p, first, second in zip(params, firsts, seconds, strict=True):
        update = (second / (1 - 0.999**count)).sqrt_().add_(1e-6).reciprocal_().mul_(first)
        update.div_(1 - 0.9**count).add_(p, alpha=0.01)
        p.sub_(update.mul_(1e-3 * p.norm() / update.norm()))


def lion(params: list[Tensor], grads: list[Tensor], firsts: list[Tensor], count: Tensor) -> None:
    updates = torch._foreach_lerp(firsts, grads, 0.1)
    torch._foreach_sign_(updates)
    torch._foreach_add_(params, updates, alpha=-1e-4)
    torch._foreach_lerp_(firsts, grads, 0.01)


def novograd(
    params: list[Tensor], grads: list[Tensor], firsts: list[Tensor], squares: list[Tensor], count: Tensor
) -> None:
    count += 1
    for p, grad, first, square in zip(params, grads, firsts, squares, strict=True):
        square.lerp_(grad.norm().square(), 0.001)
        divisor = ((square / (1 - 0.999**count)).sqrt() + 1e-8) * (1 - 0.9**count)
        p.addcdiv_(first.lerp_(grad, 0.1), divisor, value=-1e-3)


class ByHand(Optimizer):
    """For a rule that torch lacks. It leaves the clipping to its caller."""

    def __init__(
        self, rule: Callable[..., None], state: list[Callable[[Tensor], Tensor]], params: Iterable[Tensor], **_: bool
    ) -> None:
        super().__init__(params, {})
        self.params, self.count = self.param_groups[0]["params"], torch.zeros(())
        self.rule, self.compiled_rule, self.makers = rule, torch.compile(rule), state

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        if not self.state:
            self.state.update({p: {key: make(p) for key, make in enumerate(self.makers)} for p in self.params})
        moments = ([self.state[p][key] for p in self.params] for key in range(len(self.makers)))
        self.rule(self.params, [p.grad for p in self.params], *moments, self.count)


LAMB = functools.partial(ByHand, lamb, [torch.zeros_like, torch.zeros_like])
LION = functools.partial(ByHand, lion, [torch.zeros_like])
NOVOGRAD = functools.partial(ByHand, novograd, [torch.zeros_like, lambda p: p.new_ones(())])


class HandWritten(Precision):
    """GradScaler, `clip_grad_norm_` and the step. With half weights: copies to and from float32 masters."""

    def __init__(self, make: Callable[[list[Tensor]], Optimizer], params: list[Tensor]) -> None:
        self.half = params[0].dtype is torch.bfloat16
        self.params = params
        self.masters = [p.detach().float() for p in params] if self.half else params
        for master in self.masters if self.half else ():
            master.grad = torch.zeros_like(master)
        self.optimizer = make(self.masters)
        self.scaler = torch.amp.GradScaler(measuring.DEVICE, enabled=not self.half)

    def pre_backward(self, tensor: Tensor, module: Any) -> Tensor:
        return self.scaler.scale(tensor)

    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **_: Any) -> None:
        closure()
        with torch.no_grad():
            self.step()

    def step(self) -> None:
        if self.half:
            torch._foreach_copy_([m.grad for m in self.masters], [p.grad for p in self.params])
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.masters, MAX_NORM, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.half:
            torch._foreach_copy_(self.params, self.masters)


class Compiled(HandWritten):
    """The same work as two compiled passes, with the skip and the scale decided between them."""

    scale = 65536.0

    def pre_backward(self, tensor: Tensor, module: Any) -> Tensor:
        return tensor * self.scale

    @torch.compile
    def norm(self, grads: list[Tensor]) -> Tensor:
        return torch.stack([grad.float().square().sum() for grad in grads]).sum().sqrt()

    @torch.compile
    def clip(self, grads: list[Tensor], factor: Tensor) -> None:
        for master, grad in zip(self.masters, grads, strict=True):
            master.grad.copy_(grad.float() * factor)

    @torch.compile
    def update(self) -> None:
        self.optimizer.step()
        if self.half:
            torch._foreach_copy_(self.params, self.masters)

    def step(self) -> None:
        grads = [p.grad for p in self.params]
        norm = self.norm(grads) / self.scale
        if not norm.isfinite():
            self.scale /= 2
            return
        factor = (MAX_NORM / (norm + 1e-6)).clamp(max=1.0) / self.scale
        self.clip(grads, factor) if self.half else torch._foreach_mul_(grads, factor)
        if isinstance(self.optimizer, ByHand):
            self.optimizer.rule = self.optimizer.compiled_rule
            self.optimizer.step()
            if self.half:
                torch._foreach_copy_(self.params, self.masters)
        else:
            self.update() if self.optimizer.state else self.optimizer.step()
