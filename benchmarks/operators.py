"""Counts the operators that work in float32 but fail under autocast, without the plugin and with it.

    python benchmarks/operators.py
    PRECISION_PLUGIN_TEST_DEVICE=cuda python tests/on_device.py benchmarks/operators.py    # on the simulated device

It takes the samples of torch's OpInfo database, and runs each forward and backward, and in place: as it is, with one
tensor at a time in half precision, with all of them, and with -1e9 for each float constant.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning_fabric import Fabric
from measuring import DEVICE
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from precision_plugin.fabric import AmpPrecision

PRECISIONS = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
Forward = Callable[[], AbstractContextManager[Any]]


def is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.float32


def failure(function: Callable[..., Any], leaves: list[Any], layout: Any, forward: Forward, backward: bool) -> str:
    """Empty if there is none."""
    own = [v.detach().clone() if isinstance(v, Tensor) else v for v in leaves]
    if backward:
        own = [v.requires_grad_().clone() if isinstance(v, Tensor) and v.is_floating_point() else v for v in own]
    args, kwargs = tree_unflatten(own, layout)
    try:
        with forward():
            result = function(*args, **kwargs)
        for output in tree_leaves(result) if backward else ():
            if isinstance(output, Tensor) and output.requires_grad:
                output.backward(torch.ones_like(output), retain_graph=True)
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return ""


def variations(leaves: list[Any], dtype: torch.dtype) -> Iterator[tuple[str, list[Any], list[Any]]]:
    """Each is its kind, the arguments in float32, and the arguments as autocast may leave them."""

    def halved(values: list[Any], places: list[int]) -> list[Any]:
        return [value.to(dtype) if index in places else value for index, value in enumerate(values)]

    floats = [index for index, value in enumerate(leaves) if is_float(value)]
    yield "no half kernel", leaves, leaves
    yield "no half kernel", leaves, halved(leaves, floats)
    for index in floats if len(floats) > 1 else ():
        yield "mixed dtypes", leaves, halved(leaves, [index])
    for index in [index for index, value in enumerate(leaves) if type(value) is float and floats]:
        large = [*leaves[:index], -1e9, *leaves[index + 1 :]]
        yield "large constant", large, halved(large, floats)


def arguments(op: Any, count: int) -> list[tuple[list[Any], Any]]:
    """None for the few operators whose samples need what the simulated device lacks, such as compressed tensors."""
    try:
        samples = list(itertools.islice(op.sample_inputs(DEVICE, torch.float32), count))
    except (NotImplementedError, RuntimeError) as error:
        print(f"no samples of {op.name}: {str(error)[:80]}")
        return []
    return [tree_flatten(((sample.input, *sample.args), sample.kwargs)) for sample in samples]


def gaps(forward: Forward, dtype: torch.dtype, samples: int) -> dict[str, tuple[str, str]]:
    """The first failure of each operator, and its kind."""
    found: dict[str, tuple[str, str]] = {}
    plain = torch.enable_grad
    for op in op_db:
        if torch.float32 not in op.supported_dtypes(DEVICE):
            continue
        for leaves, layout in arguments(op, samples):
            for name, function in ((op.name, op.op), (f"{op.name}_", op.inplace_variant)):
                if function is None or name in found:
                    continue
                backward = not failure(function, leaves, layout, plain, True)
                for kind, wide, narrow in variations(leaves, dtype):
                    message = failure(function, narrow, layout, forward, backward)
                    if message and not failure(function, wide, layout, plain, backward):
                        found.setdefault(name, (kind, message))
    return found


def main() -> None:
    warnings.simplefilter("ignore")
    for precision, dtype in PRECISIONS.items():
        plugin, model = AmpPrecision(precision), torch.nn.Linear(1, 1)
        before = gaps(lambda dtype=dtype: torch.autocast(DEVICE, dtype), dtype, 20)
        Fabric(accelerator=DEVICE, devices=1, plugins=plugin).setup(model)
        after = gaps(plugin.forward_context, dtype, 20)
        print(f"{precision}: {len(before)} operators fail under autocast, and {len(after)} under the plugin")
        for name, (kind, message) in after.items():
            print(f"  {name}, {kind}: {message[:110]}")


if __name__ == "__main__":
    main()
