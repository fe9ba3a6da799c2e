"""Watches one batch, operation by operation, for the place where values stop being finite."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from precision_plugin._core.graph import graph_nodes
from precision_plugin._extras.diagnosis.findings import FLOAT16_MAX, Cause, Finding, backward_cause, forward_cause
from precision_plugin._policy import MIN_SCALE
from precision_plugin._shims.tensors import local
from precision_plugin._trees import leaves, tensors_in


class _Values(NamedTuple):
    """A summary of one tensor's values. In `low` and `high`, a value that is not finite counts as zero."""

    tensor: Tensor
    low: float
    high: float
    finite: bool
    has_nan: bool

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)


def _inspect(data: Any) -> list[_Values]:
    found = []
    for tensor in tensors_in(data):
        if tensor.is_floating_point() and tensor.layout is torch.strided:
            with suppress(RuntimeError):  # the tensor is empty, on the meta device, or inside vmap
                values = local(tensor).detach()
                low, high = map(float, values.nan_to_num(0.0, 0.0, 0.0).aminmax())
                found.append(_Values(tensor, low, high, bool(values.isfinite().all()), bool(values.isnan().any())))
    return found


def _magnitudes(before: list[_Values], after: _Values, what: str) -> str:
    largest = max((values.largest for values in before), default=0.0)
    dtype = str(after.tensor.dtype).removeprefix("torch.")
    return f"{what} of magnitude up to {largest:.3g} give {'NaN' if after.has_nan else 'inf'} in {dtype}"


class Probe(TorchFunctionMode):
    """Traces each tensor that is not finite back to the operation that first produced such a value.

    The result of an operation inherits the finding of its input. Healthy models hold infinities too, in masks, so a
    finding is reported only if it reaches a loss.
    """

    def __init__(self, roots: list[nn.Module]) -> None:
        super().__init__()
        self.active = self.paused = False
        self.latest: Finding | None = None
        self._roots = roots
        self._inside: list[str] = []
        self._origins = WeakIdKeyDictionary()  # the findings, by storage, so that views share their base's finding

    @contextmanager
    def observing(self, inside: nn.Module | None = None) -> Iterator[None]:
        """Watch the operations that run in this context. `inside` is a model whose forward has already begun."""
        with ExitStack() as stack:
            for root in self._roots:
                for name, module in root.named_modules():
                    if module is not inside and not isinstance(module, torch.jit.ScriptModule):
                        enter = functools.partial(self._enter_module, name)
                        stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                        stack.enter_context(module.register_forward_hook(self._leave_module, always_call=True))
            self._inside = [] if inside is None else [""]
            self.active = True
            stack.callback(self._stop)
            stack.enter_context(self)
            yield

    def _stop(self) -> None:
        self.active, self._inside = False, []

    @contextmanager
    def pausing(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    def _here(self) -> str | None:
        return self._inside[-1] if self._inside else None

    def tag(self, data: Any) -> None:
        """Mark the autograd nodes behind `data` as belonging to the running module, unless they are marked already."""
        with self.pausing():
            stack = [t.grad_fn for t in tensors_in(data)]
        while stack:
            node: Any = stack.pop()
            if node is not None and node.metadata.get("amp_probe", (None,))[0] != id(self):
                node.metadata["amp_probe"] = (id(self), self._here())
                stack += [earlier for earlier, _ in node.next_functions]

    def _enter_module(self, name: str, module: nn.Module, args: Any) -> None:
        self.tag(args)
        self._inside.append(name)

    def _leave_module(self, module: nn.Module, args: Any, output: Any) -> None:
        self.tag(output)
        del self._inside[-1:]

    def origin(self, data: Any) -> Finding | None:
        """Return the finding that explains why a tensor in `data` is not finite, if there is one."""
        with self.pausing():
            found = (self._origins.get(_storage(v.tensor)) for v in _inspect(data) if not v.finite)
            return next((finding for finding in found if finding is not None), None)

    def blame(self, tensors: list[Tensor], finding: Finding) -> None:
        with self.pausing():
            for tensor in tensors:
                self._origins[_storage(tensor)] = finding

    @torch.compiler.disable
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "an operation")
        if self.paused or name in ("__get__", "__set__") or "empty" in name:
            return func(*args, **kwargs)
        inputs = _inspect((args, kwargs))  # before an in-place operation overwrites them
        result = func(*args, **kwargs)
        for output in _inspect(args[0] if name == "__setitem__" else result):
            if not output.finite:
                constants = [c for c in leaves(args, kwargs) if type(c) in (int, float)]
                self.latest = self._origins[_storage(output.tensor)] = self._trace(name, inputs, constants, output)
        return result

    def _trace(self, name: str, inputs: list[_Values], constants: list[float], output: _Values) -> Finding:
        """Return the finding for an output that is not finite: an input's finding, or a new one for this operation."""
        here = functools.partial(Finding, self._here(), "forward", f"`{name}`")
        sources = [self._origins.get(_storage(v.tensor)) or self._given(v, here) for v in inputs if not v.finite]
        if real := [source for source in sources if not source.deliberate]:
            return real[0]
        magnitudes = _magnitudes(inputs, output, "inputs")
        if sources and not output.has_nan:
            return sources[0]
        if sources:
            return here(f"with an infinite mask, {magnitudes}", Cause.MASK)
        if -math.inf in constants:
            return here("the constant -inf is used", Cause.MASK, deliberate=True)
        if huge := [c for c in constants if abs(c) > FLOAT16_MAX]:
            magnitudes = f"with the constant {huge[0]:.3g}, {magnitudes}"
        return here(magnitudes, forward_cause(name, [(v.low, v.high) for v in inputs], constants, output.has_nan))

    def _given(self, values: _Values, here: Callable[..., Finding]) -> Finding:
        """Return the finding for an input that was already not finite before the batch began."""
        tensor = values.tensor
        if not values.has_nan and not local(tensor).isposinf().any():
            return here("an input already holds -inf", Cause.INPUT, deliberate=True)
        own = any(tensor is t for root in self._roots for t in (*root.parameters(), *root.buffers()))
        what = f"{'a weight' if own else 'an input'} of shape {tuple(tensor.shape)}"
        return here(f"{what} already holds {'NaN' if values.has_nan else 'inf'}", Cause.WEIGHT if own else Cause.INPUT)

    @contextmanager
    def backward(self, losses: list[Tensor], scale: float, lowest: float, found: list[Finding]) -> Iterator[None]:
        """Watch a backward that runs at `scale`, and append a finding for its first non-finite gradient to `found`.

        `lowest` is the lowest value to which the loss scale can fall.
        """
        later: dict[Any, list[str]] = defaultdict(list)
        seen = [0.0]

        def look(node: Any, made: Any, received: Any) -> None:
            if found:
                return
            before, after = _inspect(received), _inspect(made)
            fault = next((values for values in before + after if not values.finite), None)
            if fault is None:
                seen[0] = max((values.largest for values in after), default=seen[0])
                return
            owner = node.metadata.get("amp_probe", (None, None))
            place = functools.partial(
                Finding, owner[1] if owner[0] == id(self) else None, "backward", f"`{node.name()}`"
            )
            arrived_bad = any(values is fault for values in before)
            always = None if arrived_bad else _overflows_again(node, received, min(1.0, MIN_SCALE / scale))
            cause = Cause.HOOK if always is None else backward_cause(node.name(), later[node])
            # The node was not run again, so the sizes must decide. The only case here that a lower scale can cure is a
            # float16 sum of large gradients.
            if always is None:
                size = seen[0] if arrived_bad else max((values.largest for values in before), default=0.0)
                always = (
                    fault.tensor.dtype is not torch.float16 or size < 1.0 or (fault.has_nan and size < FLOAT16_MAX**0.5)
                )
            always = always or cause is Cause.BCE
            magnitudes = "the gradient arrives non-finite" if arrived_bad else _magnitudes(before, fault, "gradients")
            if not always and scale <= lowest and fault.tensor.dtype is torch.float16:
                always, cause = True, cause if scale <= 1.0 else Cause.SCALE
            found.append(place(magnitudes, cause, certain=always))

        with ExitStack() as stack:
            stack.enter_context(self.pausing())
            for node in graph_nodes(loss.grad_fn for loss in losses):
                stack.enter_context(node.register_hook(functools.partial(look, node)))
                for earlier, _ in node.next_functions:
                    later[earlier].append(node.name())
            yield


def _storage(tensor: Tensor) -> Any:
    return local(tensor).untyped_storage()


def _overflows_again(node: Any, received: Any, factor: float) -> bool | None:
    """Run one of torch's own nodes again on its gradients times `factor`, and return whether it still overflows.

    Return None if this node cannot be run twice.
    """
    if not callable(node) or isinstance(node, torch.autograd.function.BackwardCFunction):
        return None
    try:
        with torch.no_grad():
            made = node(*(None if g is None else (g.float() * factor).to(g.dtype) for g in received))
    except RuntimeError:
        return None
    return not all(values.finite for values in _inspect(made))
