"""A quick comparison of a back end with the update rule's formula, made before the back end's first use on a device."""

import math

import torch
from torch import Tensor

from precision_plugin._kernels import activations, codes
from precision_plugin._kernels.backend import LARGEST, SQUARES, Backend, Control
from precision_plugin._kernels.formats import ATTRIBUTE, blank_master, join, master_of, split
from precision_plugin._kernels.noise import written_at_random
from precision_plugin._kernels.rules import Group, Rule, State, with_random_bits
from precision_plugin._kernels.torch_step import update_each

CODING = "the coding of activations"
Subject = Rule | str | None  # an update rule, CODING, or None for pass one and the conversions of half weights
_CPU = torch.device("cpu")
# Each case gives the weight's dtype, the gradient's dtype, the size and the storage offset. The cases cover a view that
# is not aligned, each storage format, and a tensor of two chunks with a tail. A small case comes first, because MKL's
# cos, sin and sqrt can be inexact if their first call runs on several threads.
# See https://github.com/pytorch/pytorch/issues/188792.
_CASES = [
    (torch.float32, torch.float32, 37, 1),
    *((half, grad, 45, 0) for half in (torch.float16, torch.bfloat16) for grad in (half, torch.float32)),
    (torch.float32, torch.float32, 16_421, 0),
]


def _params(device: torch.device) -> list[Tensor]:
    params = []
    for dtype, grad_dtype, size, offset in _CASES:
        ramp = torch.arange(size + offset, dtype=torch.float32, device=_CPU)
        p = ramp.cos().to(device, dtype)[offset:].detach()
        p.grad_dtype = None
        p.grad = (ramp.sin() * 8).to(device, grad_dtype)[offset:]
        vars(p).update({} if dtype is torch.float32 else {ATTRIBUTE: blank_master(p)})
        params.append(p)
    return params


def _optimizer(rule: Rule, device: torch.device) -> tuple[list[Group], State]:
    params = _params(device)
    params.append(params[3].clone())  # a bfloat16 weight without a master, which is rounded at random
    params[-1].grad = params[3].grad.clone()  # type: ignore[union-attr]
    (group,) = with_random_bits([rule.group({**rule.example, "params": params})], {}, stochastic=True)
    state: State = {}
    for p in params:
        state[p] = {str(key): torch.full_like(p, 0.25, dtype=torch.float32) for key in group.keys[1:]}
        if group.codes:
            state[p] = {group.codes: codes.encode(list(state[p].values()), rule.logarithmic)}
        state[p].update({key: p.new_ones((), dtype=torch.float32) for key in ("step", group.scalar) if key})
    return [group], state


def _check_pass_one(backend: Backend) -> None:
    grads = [p.grad for p in _params(backend.device) if p.grad is not None]
    expected = torch.cat([grad.cpu().double() for grad in grads]) / 2
    sums, rejected = backend.measure(grads, 0.5, peaks=True)
    total = sums[0].tolist()
    close = math.isclose(total[SQUARES], expected.square().sum(), rel_tol=1e-4)
    if rejected or not close or total[LARGEST] != expected.abs().max():
        raise ArithmeticError("the gradient norm differs from torch's")


def _check_conversions(backend: Backend) -> None:
    exact = torch.arange(1, 16_422, dtype=torch.float32, device=_CPU) / 7
    for dtype, at_random in ((torch.float16, None), (torch.bfloat16, None), (torch.bfloat16, (5, 3))):
        value = exact.to(backend.device, copy=True)
        weight, joined = torch.zeros_like(value, dtype=dtype), torch.zeros_like(value)
        master = None if at_random else blank_master(weight)
        if not (backend.split(value, weight, master, at_random) and backend.join(joined, weight, master)):
            raise ArithmeticError("ordinary tensors are not taken")
        expected = written_at_random(exact, *at_random).float() if at_random else exact
        split(expected, half := torch.zeros_like(exact, dtype=dtype), blank_master(half))
        if not all(map(torch.equal, (value.cpu(), joined.cpu(), weight.cpu()), (expected, expected, half))):
            raise ArithmeticError(f"a weight in {dtype} is stored differently than by torch")


def _check_activations(backend: Backend) -> None:
    """The first case has two bands of whole packs. The others have rows that are not aligned, with a tail."""
    for dtype, (rows, width) in zip(activations.DTYPES, ((33, 16), (2, 83), (2, 83)), strict=True):
        ramp = torch.arange(rows * width, dtype=torch.float32, device=_CPU).view(rows, width)
        exact = ((ramp * 37 % 101 - 40) * (ramp % width) / 7).to(dtype)
        exact[0, 1], exact[1, 2], exact[1, -1] = math.inf, -math.inf, math.nan
        coded = backend.encode(exact.to(backend.device))
        backend.decode(coded, found := torch.zeros_like(exact, device=backend.device))
        # The factors are sums, whose order differs. All that follows from them must have the same bits.
        activations.decode(activations.encode(exact, factors := coded.factors.cpu()), expected := exact.clone())
        is_same = torch.allclose(found.cpu(), expected, rtol=0, atol=0, equal_nan=True)
        if not (is_same and torch.allclose(factors, activations.factors_of(exact), rtol=1e-4)):
            raise ArithmeticError(f"activations in {dtype} are coded differently than by torch")


def _check_pass_two(backend: Backend, rule: Rule) -> None:
    ours, theirs = _optimizer(rule, backend.device), _optimizer(rule, _CPU)
    plan = backend.plan(rule, *ours)
    if plan.rest:
        raise ArithmeticError("ordinary tensors are not taken")
    total = plan.total(1.0)  # as in a step, one plan serves both passes
    if total is None:
        total = backend.measure([p.grad for p in ours[0][0].params], 1.0, peaks=False)[0][0]
    control = Control(total, unscale=0.125, max_norm=50.0, write_grads=True)
    plan.update(control._replace(measured=total * math.inf))  # this step must be skipped
    plan.update(control)
    update_each(rule, *theirs, control._replace(measured=total.cpu()))
    # The second stage of a kernel for whole tensors reads the moments after they were rounded to 8 bits.
    tolerance = 0.02 if rule.coded and rule.needs_whole_tensors else 1e-5
    for mine, other in zip(ours[0][0].params, theirs[0][0].params, strict=True):
        if not torch.allclose(join(mine, master_of(mine)).cpu(), join(other, master_of(other)), atol=tolerance):
            raise ArithmeticError(f"the {rule.name} update of {mine.dtype} differs from torch's")
    if rule.coded:
        found, expected = (torch.cat([own[codes.KEY].cpu() for own in one[1].values()]) for one in (ours, theirs))
        if (found != expected).sum() > 0.01 * found.numel():  # a difference in the last bit may change a few codes
            raise ArithmeticError(f"the {rule.name} moments in 8 bits differ from torch's")


@torch.inference_mode(False)
@torch.no_grad()
def check(backend: Backend, subject: Subject) -> None:
    """Raise if the back end computes this subject wrongly. torch's default device and dtype do not matter."""
    if subject is None:
        _check_pass_one(backend)
        _check_conversions(backend)
    elif isinstance(subject, str):
        _check_activations(backend)
    else:
        _check_pass_two(backend, subject)
