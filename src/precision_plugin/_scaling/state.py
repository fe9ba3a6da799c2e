"""A backward that runs under a loss scale. User code gets unscaled gradients, and its results are scaled again."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from precision_plugin._compat import function_nodes, scope
from precision_plugin._core.backward_state import Backward, BackwardState, Way
from precision_plugin._core.function_context import Attempts, NeedsHalf
from precision_plugin._core.grads import scaled_again, union, unscaled
from precision_plugin._core.graph import Graph
from precision_plugin._core.undo import Undo
from precision_plugin._hardware import is_capturing
from precision_plugin._scaling import hooks, linearity
from precision_plugin._scaling.float32_backward import Float32Backward
from precision_plugin._scaling.hook_scope import HookScope
from precision_plugin._scaling.retained import Retained
from precision_plugin._shims.autograd import gradient_dtypes
from precision_plugin._shims.tensors import as_stored, is_view_of, without_torch_function
from precision_plugin._trees import HALF, mapped, tensors_in


@dataclass(eq=False)
class ScaledBackward(BackwardState):
    """A running backward that hands unscaled gradients to the user's hooks and Functions.

    `scale` is None in a run without a loss scale. Hooks then only need to see the earlier sums that are set aside.
    """

    is_trial: bool = False  # true for a trial of the search for a scale, in which hooks do not run
    has_called_user_code: bool = False

    def __post_init__(self) -> None:
        self.scale = self.scale if self.shared.policy.is_scaled else None
        outer = getattr(state := scope.carried(), "backward", state)
        self.retained = Retained(self.scale, self.is_trial, getattr(outer, "retained", None))

    @functools.cached_property
    def owners(self) -> dict[int, Tensor]:
        """Maps the id of each leaf, and of its gradient, to the leaf. It is built when user code first needs it."""
        with without_torch_function():
            return {id(one): p for p in self.leaves for one in (p.grad, p) if one is not None}

    @contextmanager
    def running(self, graph: Graph) -> Iterator[None]:
        with ExitStack() as undo:
            if not self.nested:
                undo.enter_context(self.retained.scaled())
            with as_stored():
                # FSDP2 runs the hooks of its shards itself, and those are in no graph.
                for leaf in graph.leaves if self.nested else union(graph.leaves, self.leaves):
                    hooks.wrap_for_one_backward(leaf, undo)
            for node in filter(function_nodes.is_compiled_outside_autocast, graph.function_nodes):
                function_nodes.wrap(undo, node, _run_compiled)
            with super().running(graph):
                yield

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        with Undo() as undo:
            undo.set(self, "retained", Retained(self.scale or 1.0, True, self.retained))
            with self.retained.scaled():
                yield

    def _scale_for(self, grads: list[Tensor]) -> Any:
        return self.scale

    def _hook_scope(self) -> AbstractContextManager[Any]:
        self.has_called_user_code = True
        return HookScope(self).entered()

    # Hooks.

    def run_hook(self, hook: Callable[..., Any], args: tuple[Any, ...], after_accumulation: bool) -> Any:
        """Call a hook of the user's with unscaled gradients, and scale its result again.

        For a hook after accumulation, `args[0]` is the parameter. For any other hook it is the gradient, or the tuple
        of gradients, that the hook may replace.
        """
        if self.is_trial:
            return None
        if self.scale is None and not (after_accumulation and self.set_aside):
            return hook(*args)
        if after_accumulation:
            with self._hook_scope():
                # Unscale `.grad` now, since compiled code, such as a compiled step, reads it unseen by the HookScope.
                scope.carried().show(args[0])
                return hook(*args)
        scale = self._scale_for(tensors_in(args))
        given = mapped(args, lambda grad: unscaled(grad, scale))
        with self._hook_scope():
            result = hook(*given)
        result = given[0] if result is None else result  # the hook may have changed its argument in place
        if isinstance(args[0], tuple) and isinstance(result, tuple) and len(result) == len(args[0]):
            return tuple(_in_place_of(old, new, scale) for old, new in zip(args[0], result, strict=True))
        return _in_place_of(args[0], result, scale)

    # Functions.

    def ways(self) -> list[Way]:
        if self.scale is None:
            return super().ways()
        if self.shared.policy.compute_dtype not in HALF:
            return [self._in_float32, *super().ways()]
        return [self._in_float32, self._in_float32_under_autocast, *super().ways()]

    def _as_it_is(self, attempts: Attempts, backward: Backward, grads: tuple[Any, ...]) -> Any:
        """Hand over the scaled gradients. The first time that float32 has failed, check that they do no harm."""
        if self.scale is None or not attempts.errors or self.is_traced or is_capturing():
            return backward(*grads)
        with linearity.LinearityCheck(tensors_in(grads), attempts.kept) as check:
            results = backward(*grads)
        if not check.is_linear(results):
            raise linearity.refusal(function_nodes.function_of(attempts.node))
        return results

    def _in_float32_under_autocast(self, attempts: Attempts, backward: Backward, grads: tuple[Any, ...]) -> Any:
        """Run in float32 under autocast, for a backward that recomputes a forward and needs the same casts again."""
        if attempts.need_half():
            raise NeedsHalf
        return self._under_autocast(attempts, backward, grads, self._in_float32)

    def _in_float32(self, attempts: Attempts, backward: Backward, grads: tuple[Any, ...]) -> Any:
        given, nested = tensors_in(grads), self.nested
        scale = self._scale_for(given)

        def can_end() -> bool:
            """Return whether a retry with half gradients makes sense, and is still safe.

            The Function must have a half input, gradient or kept tensor, and must have changed nothing so far.
            """
            with without_torch_function():
                return (
                    not _dtypes(attempts.node, given + attempts.kept).isdisjoint(HALF)
                    and not attempts.have_written()
                    and self.nested == nested
                )

        grads = mapped(grads, lambda grad: unscaled(grad, scale))
        mode = Float32Backward(tensors_in(grads), scale, can_end)
        is_in_doubt = attempts.errors or not self.shared.known_ways.get(function_nodes.function_of(attempts.node))
        with self._hook_scope(), mode, mode.watching_extensions() if is_in_doubt else nullcontext():
            results = backward(*grads)
        results = mode.results(results)
        half = [result for result in tensors_in(results) if result.dtype is torch.float16]
        if any([not any([is_view_of(result, kept) for kept in attempts.kept]) for result in half]) and can_end():
            raise NeedsHalf  # code that we cannot see has rounded the unscaled values to float16
        return mapped(results, lambda result: scaled_again(result, scale, given))


def _dtypes(node: Any, tensors: list[Tensor]) -> set[torch.dtype]:
    """Return the dtypes of the node's inputs and of the tensors."""
    inputs = {gradient_dtypes(earlier)[place] for earlier, place in node.next_functions if earlier is not None}
    return inputs | {tensor.dtype for tensor in tensors}


def _run_compiled(node: Any, backward: Backward, *grads: Any) -> Any:
    """Run the backward of a graph that was compiled outside the run's scope, and may contain hooks and Functions.

    A graph without float16 simply gets unscaled gradients. One with float16 needs the scale, and was traced so that it
    takes the scale off around its hooks and Functions (see `runs._route_traced`).
    """
    scale, given = getattr(scope.carried(), "scale", None), tensors_in(grads)
    if scale is None or not given or torch.float16 in _dtypes(node, given) or function_nodes.saves_float16(node):
        return backward(*grads)
    factor = scaled_again(given[0].new_ones(()), scale, given)
    with scope.carry(None):
        results = backward(*mapped(grads, lambda grad: unscaled(grad, scale).to(grad.dtype)))
    return mapped(results, lambda result: result * factor.to(result.device))


def _in_place_of(old: Any, new: Any, scale: Any) -> Any:
    if not isinstance(new, Tensor):
        return new
    return scaled_again(new, scale, [old]).to(old.dtype) if isinstance(old, Tensor) else new * scale


class TracedBackward(ScaledBackward):
    """A backward that torch.compile is tracing. The compiled graph asks for the scale each time that it runs."""

    def _scale_for(self, grads: list[Tensor]) -> Any:
        return _running_scale(grads[0].detach()) if grads else 1.0

    def _hook_scope(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def running(self, graph: Graph) -> Any:
        return BackwardState.running(self, graph)  # the hooks of leaves run outside the graph


@torch.library.custom_op("precision_plugin::running_scale", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _running_scale(grad: Tensor) -> Tensor:
    """Return the running backward's scale. `grad` keeps the compiler from moving this call into the forward."""
    return grad.new_full((), getattr(scope.carried(), "scale", None) or 1.0, dtype=torch.float32)


_running_scale.register_fake(lambda grad: grad.new_empty((), dtype=torch.float32))
