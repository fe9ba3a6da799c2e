"""Compares operators under autocast with float32, on the same rounded inputs: values and gradients, in place too.

The samples are those of torch's OpInfo database, and long ones of our own for whatever sums, scans or scatters. Each
runs as it is, with one tensor at a time in half precision, with all of them, with one in the other half dtype, and with
-1e9 for each float constant.

A result is off if it lies further from float32's than ROUNDINGS times the rounding error of the coarsest half dtype in
the call, relative to its norm. It is not if that is no more than such a rounding of the inputs does in float32.
There is no loss scale here, so a value below the half dtype's range counts as rounded to zero.
"""

import contextlib
import functools
import itertools
from typing import NamedTuple

import torch
from lightning_fabric import Fabric
from torch import Tensor
from torch.nn import functional
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from precision_plugin.fabric import AmpPrecision

PRECISIONS = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
ROUNDINGS, TERMS = 8, 10_000
# Their values are not defined, or are random. torch draws other numbers in 16 bits.
WITHOUT_VALUES = ("empty", "new_empty", "resize", "as_strided", "normal", "uniform", "rand")


class Fault(NamedTuple):
    variation: str
    raises: bool
    text: str


def _long_samples(device):
    """By name: a function, and its arguments. All values are positive, so that a sum that stalls shows."""
    rand = functools.partial(torch.rand, device=device)
    row, rows, slots = 8 + rand(TERMS), 0.5 + rand(TERMS, 2), 0.5 + rand(3, 2)
    index = torch.zeros(TERMS, dtype=torch.int64, device=device)
    pairs, image = index[:, None].expand(-1, 2), 0.5 + rand(1, 1, 100, 100)
    point, grid = 0.5 + rand(1, 1, 2, 2), torch.zeros(1, 100, 100, 2, device=device)
    reductions = "sum nansum mean nanmean var std logsumexp cumsum logcumsumexp softmax log_softmax".split()
    samples = {name: (lambda x, name=name: getattr(torch, name)(x, 0), row) for name in reductions}
    for name, function in {
        "index_add": lambda out, x: out.index_add(0, index, x),
        "index_add_": lambda out, x: out.index_add_(0, index, x),
        "scatter_add": lambda out, x: out.scatter_add(0, pairs, x),
        "scatter_add_": lambda out, x: out.scatter_add_(0, pairs, x),
        "scatter_reduce": lambda out, x: out.scatter_reduce(0, pairs, x, "sum"),
        "scatter_reduce_": lambda out, x: out.scatter_reduce_(0, pairs, x, "mean"),
        "scatter_": lambda out, x: out.detach().scatter_(0, pairs, x.detach(), reduce="add"),
        "index_reduce": lambda out, x: out.index_reduce(0, index, x, "mean"),
        "index_put": lambda out, x: out.index_put((index,), x, accumulate=True),
        "index_put_": lambda out, x: out.index_put_((index,), x, accumulate=True),
        "put": lambda out, x: out.put(index, x[:, 0], accumulate=True),
        "put_": lambda out, x: out.put_(index, x[:, 0], accumulate=True),
    }.items():
        samples[name] = function, slots, rows
    for name, function in {
        "index": lambda x: x[index],
        "index_select": lambda x: x.index_select(0, index),
        "gather": lambda x: x.gather(0, pairs),
        "take": lambda x: x.take(index),
        "take_along_dim": lambda x: x.take_along_dim(pairs, 0),
        "embedding": lambda x: functional.embedding(index, x),
        "embedding_bag": lambda x: functional.embedding_bag(index[None], x, mode="sum"),
        "repeat": lambda x: x.repeat(TERMS, 1),
        "tile": lambda x: x.tile(TERMS, 1),
        "repeat_interleave": lambda x: x.repeat_interleave(torch.tensor([TERMS, 1, 1], device=device), 0),
        "expand": lambda x: x[:1].expand(TERMS, 2) * 1,
        "pad": lambda x: functional.pad(x[None], (0, TERMS), "replicate"),
    }.items():
        samples[name] = function, slots
    return samples | {
        "prod": (lambda x: x.prod(), 1 + (rand(TERMS) - 0.5) / 16),
        "cumprod": (lambda x: x.cumprod(0), 1 + (rand(TERMS) - 0.5) / 16),
        "cumsum_": (lambda x: x.cumsum_(0), rows),
        "norm": (lambda x: x.norm(), 100 * row),
        "square": (lambda x: x.square().sum(), 100 * row),
        "normalize": (lambda x: functional.normalize(x, dim=0), 100 * row),
        "dot": (torch.dot, row, row),
        "mv": (lambda x, y: x.T.mv(y), rows * 8, row),
        "matmul": (torch.matmul, rows.T / 2, rows),
        "trapezoid": (torch.trapezoid, row),
        "trace": (lambda x: x[:1000].diag().trace(), row * 10),
        "cov": (lambda x: x.T.cov(), rows + 8),
        "bincount": (lambda x: torch.bincount(index, x.detach()), row),
        "histc": (lambda x: x.detach().histc(2), row),
        "segment_reduce": (lambda x: torch.segment_reduce(x, "sum", lengths=index[:1] + TERMS), row),
        "cross_entropy": (lambda x: functional.cross_entropy(x * 30, index, reduction="sum"), rows),
        "mse_loss": (lambda x, y: functional.mse_loss(x, y, reduction="sum"), row, row / 2),
        "avg_pool2d": (lambda x: functional.avg_pool2d(x, 100), image),
        "overlapping avg_pool2d": (lambda x: functional.avg_pool2d(x, 31, 1), image),
        "adaptive_avg_pool2d": (lambda x: functional.adaptive_avg_pool2d(x, 2), image),
        "overlapping max_pool2d": (lambda x: functional.max_pool2d(x, 31, 1), image.index_fill(2, index[:1] + 50, 2)),
        "unfold": (lambda x: functional.unfold(x[..., :60, :60], 30), image),
        "Tensor.unfold": (lambda x: x[:2000].unfold(0, 1000, 1) * 1, row),
        "fold": (lambda x: functional.fold(x, 60, 30), 0.5 + rand(1, 900, 961)),
        "nearest": (lambda x: functional.interpolate(x, 200), point),
        "bilinear": (lambda x: functional.interpolate(x, 200, mode="bilinear"), point),
        "grid_sample": (lambda x: functional.grid_sample(x, grid, align_corners=False), point),
        "cummax": (lambda x: x.cummax(0).values, row),
        "prelu": (functional.prelu, -rows[:, :1] / 2, rand(1)),
        "batch_norm": (lambda x, w: functional.batch_norm(x, None, None, w, training=True).relu(), rows, rand(2)),
        "layer_norm": (lambda x, w: functional.layer_norm(x, [8], w).relu(), rand(TERMS, 8), rand(8)),
    }


def names():
    return [*dict.fromkeys(op.name for op in op_db), *(f"long {name}" for name in _long_samples("cpu"))]


def _cases(name, device, count):
    """Each is its name, a function, and its arguments as leaves and a layout."""
    torch.manual_seed(0)
    if name.startswith("long "):
        function, *args = _long_samples(device)[name.removeprefix("long ")]
        yield name, function, *tree_flatten((args, {}))
    for op in [op for op in op_db if op.name == name and torch.float32 in op.supported_dtypes(device)]:
        with contextlib.suppress(NotImplementedError, RuntimeError):  # the simulated device has no compressed tensors
            for sample in list(itertools.islice(op.sample_inputs(device, torch.float32), count)):
                arguments = tree_flatten(((sample.input, *sample.args), sample.kwargs))
                if "attention" in name:  # without its dropout
                    arguments = [0.0 if type(value) is float else value for value in arguments[0]], arguments[1]
                yield name, op.op, *arguments
                if op.inplace_variant is not None and not sample.broadcasts_input:
                    yield f"{name}_", op.inplace_variant, *arguments


def _is_float(value):
    return isinstance(value, Tensor) and value.dtype is torch.float32


def _variations(leaves, dtype):
    """Each is its kind, its arguments in float32, and the dtype of those that are to be half."""
    floats = [index for index, value in enumerate(leaves) if _is_float(value)]
    other = torch.float16 if dtype is torch.bfloat16 else torch.bfloat16
    yield "float32", leaves, {}
    yield "half", leaves, dict.fromkeys(floats, dtype)
    for index in floats if len(floats) > 1 else ():
        yield "half beside float32", leaves, {index: dtype}
    if len(floats) > 1:
        yield "both half dtypes", leaves, {**dict.fromkeys(floats, dtype), floats[0]: other}
    for index in [index for index, value in enumerate(leaves) if type(value) is float and floats]:
        yield "large constant", [*leaves[:index], -1e9, *leaves[index + 1 :]], dict.fromkeys(floats, dtype)


def _run(function, leaves, layout, forward, backward):
    """Its floating results, and then the gradients of its floating arguments."""
    inputs = [v.detach().clone() if isinstance(v, Tensor) else v for v in leaves]
    wanted = [v.requires_grad_() for v in inputs if backward and isinstance(v, Tensor) and v.is_floating_point()]
    args, kwargs = tree_unflatten([v.clone() if isinstance(v, Tensor) else v for v in inputs], layout)
    torch.manual_seed(0)
    with forward():
        outputs = [one for one in tree_leaves(function(*args, **kwargs)) if isinstance(one, Tensor)]
    ends = [one for one in outputs if one.requires_grad]
    seeds = [torch.ones_like(one) if one.layout is not torch.strided else _seed(one) for one in ends]
    grads = torch.autograd.grad(ends, wanted, seeds, allow_unused=True) if ends and wanted else ()
    return [one if one is not None and one.is_floating_point() else None for one in (*outputs, *grads)]


def _seed(output):
    """Positive and exact in 16 bits, and not constant, under which many gradients would be zero."""
    return (1 + torch.arange(output.numel(), device=output.device) % 4 / 2).to(output.dtype).view(output.shape)


def _errors(found, expected, dtype):
    for one, other in zip(found, expected, strict=False):
        if one is None or other is None or one.shape != other.shape:
            yield 0.0
            continue
        limit = torch.finfo(one.dtype)
        one, other = (tensor.detach().to_dense().cpu().double() for tensor in (one, other))
        held = other.abs() <= limit.max  # a result that its own dtype cannot hold is rounded to infinity
        size = other[held].norm().clamp(min=max(limit.tiny, torch.finfo(dtype).tiny) * max(1, other.numel()) ** 0.5)
        yield float(((one - other)[held].norm() / size).nan_to_num(torch.inf, torch.inf))


def _fault(function, leaves, layout, halves, forward, dtype, has_values):
    exact = [v.bfloat16().half().float() if _is_float(v) else v for v in leaves]
    for backward in (True, False):
        with contextlib.suppress(Exception):
            expected = _run(function, exact, layout, torch.enable_grad, backward)
            break
    else:
        return None
    try:
        found = _run(
            function, [v.to(halves[i]) if i in halves else v for i, v in enumerate(exact)], layout, forward, backward
        )
    except Exception as error:
        return True, f"{type(error).__name__}: {error}".splitlines()[0]
    rounding = max(torch.finfo(one).eps / 2 for one in (dtype, *halves.values()))
    errors = list(_errors(found, expected, dtype)) if has_values else []
    if max(errors, default=0) <= ROUNDINGS * rounding:
        return None
    allowed = [rounding] * len(errors)
    for seed in range(4):
        torch.manual_seed(seed)
        moved = [
            v * (1 + rounding * torch.randn(v.shape, device=v.device).sign()) if _is_float(v) else v for v in exact
        ]
        with contextlib.suppress(Exception):
            allowed = list(
                map(max, allowed, _errors(_run(function, moved, layout, torch.enable_grad, backward), expected, dtype))
            )
    off = [error for error, limit in zip(errors, allowed, strict=True) if error > ROUNDINGS * limit]
    return (False, f"off by {max(off) / rounding:.3g} roundings") if off else None


def faults(names, forward, dtype, device, samples):
    """By operator: its first failure, or else the first time that it was off."""
    found = {}
    for name, function, leaves, layout in itertools.chain.from_iterable(_cases(n, device, samples) for n in names):
        for variation, values, halves in () if name in found and found[name].raises else _variations(leaves, dtype):
            has_values = variation != "large constant" and not name.startswith(WITHOUT_VALUES) and name not in found
            if fault := _fault(function, values, layout, halves, forward, dtype, has_values):
                found[name] = Fault(variation, *fault)
    return found


@contextlib.contextmanager
def plugin_forward(precision, device):
    fabric = Fabric(accelerator=device, devices=1, plugins=AmpPrecision(precision))
    model = fabric.setup(torch.nn.Identity())
    yield fabric.autocast
    del model
