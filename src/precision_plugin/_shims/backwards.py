"""Starts a backward, and carries a value along with it, into whichever threads autograd runs it on."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_plugin._shims import private
from precision_plugin._shims.autograd import running_backward
from precision_plugin._trees import widened


class Call(NamedTuple):
    """One backward, as `Tensor.backward`, `torch.autograd.grad` and `torch.func` hand it to autograd."""

    outputs: tuple[Any, ...]  # tensors, or edges of the graph
    seeds: tuple[Tensor | None, ...]
    retain_graph: bool
    create_graph: bool
    inputs: tuple[Any, ...]
    allow_unreachable: bool
    accumulate_grad: bool
    options: tuple[tuple[str, Any], ...] = ()  # keywords that only torch needs to know

    @staticmethod
    def taken(*args: Any, **kwargs: Any) -> "Call":
        options = tuple([(name, kwargs.pop(name)) for name in [*kwargs] if name not in Call._fields])
        return Call(*args, **kwargs)._replace(options=options)

    @staticmethod
    def of(loss: Tensor, inputs: list[Any]) -> "Call":
        return Call((loss,), (), False, False, tuple(inputs), True, True)

    def run(self, scale: float = 1.0) -> Any:
        """Without seeds, the one output must be a single number."""
        with torch.enable_grad():
            given = self.seeds or [one.new_ones(()).view(one.shape) for one in self.outputs]
            seeds = [seed if seed is None or scale == 1.0 else widened(seed) * scale for seed in given]
        run_backward = private("torch.autograd.graph:_engine_run_backward")
        with _passed_on(self.outputs) as outputs:
            return run_backward(outputs, tuple(seeds), *self[2:-1], **dict(self.options))


class _Thread(threading.local):
    latest: tuple[int, Any] = (-1, None)  # a value, with the id of the backward in which it was set


_thread, _by_backward = _Thread(), dict[int, Any]()


def carried() -> Any:
    """What `carry` has set, in this thread or in the one that started the backward which this thread works on."""
    (set_in, value), running = _thread.latest, running_backward()
    return value if set_in == running else _by_backward.get(running, value)


@contextmanager
def carry(value: object) -> Iterator[None]:
    before, _thread.latest = _thread.latest, (running_backward(), value)
    try:
        yield
    finally:
        _thread.latest = before


@contextmanager
def _passed_on(outputs: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """A backward's id is known only inside it. So each output gets a node in front, which runs before any hook."""
    if (value := carried()) is None or torch.accelerator.current_accelerator() is None:
        yield outputs
        return
    ids = set()

    def note(_: object) -> None:
        ids.add(running := running_backward())
        _by_backward[running] = value

    with ExitStack() as stack:
        stack.callback(lambda: [_by_backward.pop(one) for one in ids])
        outputs = tuple(map(_with_own_node, outputs))
        for one in outputs:
            if (node := one.grad_fn if isinstance(one, Tensor) else one.node) is not None:
                stack.enter_context(node.register_prehook(note))
        yield outputs


@torch.enable_grad()
def _with_own_node(output: Any) -> Any:
    """Not an edge, nor a result of `torch.func`, which a view would take out of its graph."""
    if not isinstance(output, Tensor) or private("torch._C:_functorch").is_functorch_wrapped_tensor(output):
        return output
    return output.view_as(output) if output.layout is torch.strided and not output.is_nested else output.clone()
