"""Where torch starts a backward, or lets user code into one. It has no hook for these, so they are wrapped."""

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import get_gradient_edge

from precision_plugin._shims import private
from precision_plugin._shims.backwards import Call
from precision_plugin._shims.tensors import as_stored

Table = dict[int, Callable[..., Any]]  # the hooks of one kind on a tensor or node


def _replace(undo: ExitStack, owner: Any, name: str, new: Any) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, new)


def route_backwards(undo: ExitStack, run: Callable[[Call], Any]) -> None:
    @torch.compiler.disable
    def entry(*args: Any, **kwargs: Any) -> Any:
        return run(Call.taken(*args, **kwargs))

    _replace(undo, torch.autograd, "_engine_run_backward", entry)


def watch_hooks(undo: ExitStack, on_hook: Callable[[Table, int, bool], None], on_retain: Any) -> None:
    """`on_hook` gets the table of each new hook, its key there, and whether it runs after accumulation."""

    def told(register: Any, after_accumulation: bool = False) -> Any:
        @functools.wraps(register)
        @torch.compiler.disable
        def wrapper(owner: Any, hook: Any) -> Any:
            result = register(owner, hook)
            handle = result[1] if isinstance(result, tuple) else result
            on_hook(handle.hooks_dict_ref(), handle.id, after_accumulation)
            return result

        return wrapper

    @functools.wraps(retain := Tensor.retain_grad)
    @torch.compiler.disable
    def retain_grad(tensor: Tensor) -> None:
        retain(tensor)
        on_retain(tensor)

    _replace(undo, Tensor, "retain_grad", retain_grad)
    _replace(undo, Tensor, "register_hook", told(Tensor.register_hook))
    _replace(undo, Tensor, "register_post_accumulate_grad_hook", told(Tensor.register_post_accumulate_grad_hook, True))
    _replace(undo, Function, "_register_hook", staticmethod(told(Function._register_hook)))  # for every kind of node


def watch_zero_grad(undo: ExitStack, after: Callable[[Any], None]) -> None:
    """`after` gets the module or optimizer that has filled its gradients with zeros."""

    def told(zero_grad: Any) -> Any:
        @functools.wraps(zero_grad)
        def wrapper(owner: Any, set_to_none: bool = True) -> None:
            if set_to_none and not torch.compiler.is_compiling():
                with as_stored():  # no value is read, and asking each half weight takes four times as long
                    return zero_grad(owner, set_to_none)  # type: ignore[no-any-return]
            zero_grad(owner, set_to_none)
            return None if set_to_none else after(owner)

        return wrapper

    for kind in (torch.nn.Module, torch.optim.Optimizer):
        _replace(undo, kind, "zero_grad", told(kind.zero_grad))


def keep_out_of_graphs(undo: ExitStack, is_needed: Callable[[], bool]) -> None:
    """Dynamo would compile hooks on activations, and the backwards of `torch.func`, where no scale could be kept."""
    variable = private("torch._dynamo.variables.tensor:TensorVariable")
    transform = private("torch._dynamo.variables.ctx_manager:GradIncrementNestingCtxManagerVariable")
    trace_hook, trace_transform = variable._method_register_hook, transform.create

    def leave_graph(what: str, why: str) -> None:
        if is_needed():
            reason = f"precision-plugin runs {what} outside the graph, so that {why}."
            hints = ['Drop fullgraph=True, or use "bf16-mixed", which has no loss scale.']
            private("torch._dynamo.exc:unimplemented")(gb_type="Scale", context="", explanation=reason, hints=hints)

    def register_hook(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if not tensor.source:
            leave_graph("a hook", "it gets gradients without the loss scale")
        return trace_hook(tensor, *args, **kwargs)

    def create(*args: Any, **kwargs: Any) -> Any:
        leave_graph("torch.func", "its gradients do not underflow in float16")
        return trace_transform(*args, **kwargs)

    _replace(undo, variable, "_method_register_hook", register_hook)
    _replace(undo, transform, "create", staticmethod(create))


def _routed(kind: type, original: Any, run: Callable[..., Any]) -> Any:
    """A class method stays one, so that it still gets the subclass through which it is called."""
    if isinstance(original, classmethod):
        function = original.__func__

        def method(cls: type, context: Any, *grads: Any) -> Any:
            return run(cls, functools.partial(function, cls), context, grads)

        return classmethod(functools.wraps(function)(method))
    backward = original.__func__ if isinstance(original, staticmethod) else original
    return staticmethod(functools.wraps(backward)(lambda context, *grads: run(kind, backward, context, grads)))


def wrap_functions(undo: ExitStack, run: Callable[..., Any]) -> None:
    """Route the `backward` of each autograd Function, present or future, that is neither torch's nor ours.

    `run` gets the Function, its backward, the context and the gradients.
    """
    wrapped: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()

    def adopt(kind: type, /, **_: Any) -> None:
        name = "backward" if "backward" in vars(kind) else "vjp"
        if (
            name in vars(kind)
            and kind not in wrapped
            and not kind.__module__.startswith(("torch.", "precision_plugin."))
        ):
            wrapped[kind], routed = name, _routed(kind, vars(kind)[name], run)
            routed.original = vars(kind)[name]  # kept on the class, which thus stays collectable
            setattr(kind, name, routed)

    def restore() -> None:
        for kind, name in list(wrapped.items()):
            if original := getattr(vars(kind).get(name), "original", None):  # unless the user has replaced it since
                setattr(kind, name, original)

    kinds = Function.__subclasses__()
    for kind in kinds:
        kinds += kind.__subclasses__()
        adopt(kind)
    undo.callback(restore)
    _replace(undo, Function, "__init_subclass__", classmethod(adopt))


def hook_tables(leaf: Any) -> list[tuple[Table, bool]]:
    """Those that a leaf has now, each with whether its hooks run after accumulation."""
    return [(leaf._backward_hooks or {}, False), (leaf._post_accumulate_grad_hooks or {}, True)]


@torch.inference_mode(False)
def accumulator_tables(leaf: Tensor) -> list[tuple[Table, bool]]:
    """The same for its node, whose tables only a handle shows."""
    found: list[Any] = []
    if leaf.requires_grad and type(leaf) is torch.nn.Parameter and not leaf.is_inference():
        node = get_gradient_edge(leaf).node
        for register in (node.register_hook, node.register_prehook):
            with register(print) as handle:
                found.append((handle.hooks_dict_ref(), False))
    return found


def kept_by(context: Any) -> list[Any]:
    """What a Function has kept for its backward. A tensor that has been packed away counts as half."""
    saved = [one.data if one.unpack_hook is None else torch.float16 for one in context._raw_saved_tensors]
    attributes = dict(vars(context))
    if not (saved and attributes.get("_fwd_used_autocast")):  # `custom_fwd` notes autocast's dtype in any case
        attributes.pop("_dtype", None)
    return [*saved, *attributes.values()]
