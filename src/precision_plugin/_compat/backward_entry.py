"""Wraps the one function through which `Tensor.backward`, `torch.autograd.grad` and `torch.func` start a backward."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_plugin._compat.patching import one_number, replace
from precision_plugin._shims import private
from precision_plugin._trees import widened

GUARANTEE = "a backward that you call yourself, or that torch.compile traces, runs outside autocast and under the scale"
_ARGUMENTS = ("outputs", "seeds", "retain_graph", "create_graph", "inputs", "allow_unreachable", "accumulate_grad")


class Call(NamedTuple):
    """The arguments of one backward, as torch hands them to autograd."""

    outputs: tuple[Any, ...]  # tensors, or edges of the graph
    seeds: tuple[Tensor | None, ...] = ()  # without seeds, the one output must be a single number
    retain_graph: bool = False
    create_graph: bool = False
    inputs: tuple[Any, ...] = ()
    allow_unreachable: bool = True
    accumulate_grad: bool = True
    options: Mapping[str, Any] = {}  # keywords that only torch needs to know
    positional: int = 5  # how many of the arguments were passed by position
    # The function that our wrapper has replaced, which may be another library's wrapper.
    function: Callable[..., Any] | None = None

    def run(self, scale: float = 1.0) -> Any:
        """Start the backward, with the seeds multiplied by `scale`."""
        values = list(self[: len(_ARGUMENTS)])
        if scale != 1.0 or not self.seeds:
            with torch.enable_grad():
                seeds = self.seeds or [one.new_ones(()).view(one.shape) for one in self.outputs]
                values[1] = tuple([seed if seed is None else widened(seed) * scale for seed in seeds])
        named = dict(zip(_ARGUMENTS[self.positional :], values[self.positional :], strict=True))
        function = self.function or private("torch.autograd.graph:_engine_run_backward")
        return function(*values[: self.positional], **named, **self.options)


def install(undo: ExitStack, route: Callable[[Call], Any]) -> None:
    """Hand every backward of the process to `route`, which must run it."""

    def wrap(earlier: Callable[..., Any]) -> Any:
        @torch.compiler.disable
        def entry(*args: Any, **kwargs: Any) -> Any:
            known = {name: kwargs.pop(name) for name in _ARGUMENTS if name in kwargs}
            return route(Call(*args, **known)._replace(options=kwargs, positional=len(args), function=earlier))

        return entry

    replace(undo, torch.autograd, "_engine_run_backward", wrap)


def check() -> bool:
    """Check that `backward` and `grad` each reach our wrapper once, with the arguments that we expect.

    Also check that a scale takes effect.
    """
    number, seen = one_number(), list[tuple[bool, bool, bool, int]]()
    loss = number * 1

    def route(call: Call) -> Any:
        if not (call.outputs and call.outputs[0] is loss):  # this backward belongs to another thread
            return call.run()
        seen.append((call.retain_graph, call.create_graph, call.accumulate_grad, len(call.inputs)))
        return call.run(4.0)

    with ExitStack() as undo:
        install(undo, route)
        loss.backward(retain_graph=True)
        (slope,) = torch.autograd.grad(loss, number, create_graph=True)
    return seen == [(True, False, True, 0), (True, True, False, 1)] and bool(number.grad == slope == 4)
