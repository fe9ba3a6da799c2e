"""Runs a model without side effects, and with the same random numbers in every precision."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from precision_plugin._autocast import module_hooks
from precision_plugin._core.undo import Undo
from precision_plugin._shims.autograd import TorchDispatchMode
from precision_plugin._store import StoredParameter, unrounded_copy
from precision_plugin._trees import HALF, cast, tensors_in, widened

_CONTAINERS = (dict, OrderedDict, defaultdict, list, set, deque)


def _copy(value: Any, copies: dict[int, Tensor], in_float32: bool) -> Any:
    if type(value) in _CONTAINERS:
        value = value.copy()
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            value[key] = _copy(value[key], copies, in_float32) if isinstance(value[key], Tensor) else value[key]
        return value
    if type(value) not in (Tensor, nn.Parameter) and not isinstance(value, StoredParameter):
        return value
    if id(value) not in copies:
        data = unrounded_copy(value) if in_float32 or value.dtype not in HALF else value.detach().clone()
        copies[id(value)] = nn.Parameter(data, value.requires_grad) if isinstance(value, nn.Parameter) else data
    return copies[id(value)]


class _Float32Draws(TorchDispatchMode):  # type: ignore[misc]
    """Draws random numbers in float32 and casts them, since the same seed gives other numbers in half precision."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded not in operator.tags or "rnn" in name:
            return operator(*args, **kwargs)
        dtypes = [kwargs.get("dtype"), *(tensor.dtype for tensor in tensors_in(args, kwargs))]
        dtype = next((dtype for dtype in dtypes if dtype is not None), None)
        if dtype not in HALF:
            return operator(*args, **kwargs)
        result = operator(*widened(args), **{**kwargs, **({"dtype": torch.float32} if "dtype" in kwargs else {})})
        if name.endswith("_"):
            return args[0].copy_(result)
        return cast(result, dtype)


@contextmanager
def sandbox(root: nn.Module, device: torch.device, in_float32: bool) -> Iterator[None]:
    """Give the modules copies of their tensors, and remove the hooks of any run, until the context ends.

    The modules stay the same objects. Their attributes and the random state are restored on exit.
    """
    modules, copies = list(root.modules()), dict[int, Tensor]()
    with Undo() as stack:
        for module in modules:
            stack.keep_contents(vars(module))
            vars(module).update({name: _copy(value, copies, in_float32) for name, value in vars(module).items()})
        stack.enter_context(module_hooks.forgotten(modules))
        stack.keep_random_state(device)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # the fused kernels draw different dropout masks
        stack.enter_context(_Float32Draws())
        yield
