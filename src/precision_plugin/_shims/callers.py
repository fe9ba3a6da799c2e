"""Tells from the call stack who is asking, where torch or Lightning needs another answer than user code does."""

import sys
import traceback
from typing import Any

from precision_plugin._shims import private

_COMPILER = ("torch._inductor", "torch._functorch._aot", "torch._subclasses", "torch._dynamo.variables")
_MODEL = ("torch.nn.modules", "torch.utils.checkpoint", "torch.optim", "torch.autograd.graph")


def _module_of(frame: Any) -> str:
    return "" if frame is None else str(frame.f_globals.get("__name__"))


def _caller() -> Any:
    """The frame that has called into this package."""
    frame: Any = sys._getframe()
    while _module_of(frame).startswith(("precision_plugin.", "torch._dynamo.")):
        frame = frame.f_back
    return frame


def is_compiler() -> bool:
    """Whether torch.compile, or code that it has made, is asking. It leaves `__torch_function__` on in places."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_filename.startswith("<eval_with_key>"):  # a graph, which may also be the user's own
            frame = frame.f_back
            while _module_of(frame).startswith(("torch.nn.modules.module", "torch.fx.")):
                frame = frame.f_back
            return _module_of(frame).startswith(("torch._dynamo", "torch._functorch", "torch._inductor"))
        if (name := _module_of(frame)).startswith(_COMPILER + _MODEL):
            return name.startswith(_COMPILER)
        frame = frame.f_back
    return False


def is_between_graphs() -> bool:
    """Whether code that Dynamo has rewritten is asking, at a graph break."""
    rewritten = private("torch._dynamo.utils:orig_code_map")
    return any(frame.f_code in rewritten for frame, _ in traceback.walk_stack(_caller()))


def place_in_user_code() -> str:
    """The function and line that have called into torch. The name lasts through edits of other functions."""
    frame: Any = sys._getframe()
    while frame.f_back and _module_of(frame).partition(".")[0] in ("precision_plugin", "torch", "contextlib"):
        frame = frame.f_back
    return f"{frame.f_code.co_name}+{(frame.f_lineno or 0) - frame.f_code.co_firstlineno}"


def is_repeated_forward() -> bool:
    """Whether a forward that an activation checkpoint repeats is asking, and not a backward within that forward."""
    names = (_module_of(frame) for frame, _ in traceback.walk_stack(_caller()))
    ends = ("torch.utils.checkpoint", "precision_plugin._compat.backward_entry")
    return next((name for name in names if name in ends), None) == ends[0]


def is_checkpoint() -> bool:
    """Whether an activation checkpoint is asking, which compares what autograd has saved with what it has repeated."""
    return _module_of(_caller()) == "torch.utils.checkpoint"


def is_moving_state() -> bool:
    """Whether Lightning is moving an optimizer's state to a device, as it does at a resume and after a fit."""
    return bool(_caller().f_code.co_name == "_optimizer_to_device")
