"""Finds the caller on the call stack, for cases where torch or Lightning needs a different answer than user code."""

import functools
import sys
import traceback
from typing import Any

import torch

_COMPILER = ("torch._inductor", "torch._functorch._aot", "torch._subclasses", "torch._dynamo.variables")
_MODEL = ("torch.nn.modules", "torch.utils.checkpoint", "torch.optim", "torch.autograd.graph")


def _module_of(frame: Any) -> str:
    return "" if frame is None else str(frame.f_globals.get("__name__"))


def _caller() -> Any:
    """Return the frame that has called into this package, ignoring Dynamo's frames."""
    frame: Any = sys._getframe()
    while _module_of(frame).startswith(("precision_plugin.", "torch._dynamo.")):
        frame = frame.f_back
    return frame


def is_compiler() -> bool:
    """Whether the caller is torch.compile, or code that it has generated.

    The compiler leaves `__torch_function__` enabled in some places, so its calls reach our handlers.
    """
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_filename.startswith("<eval_with_key>"):  # an FX graph, the compiler's or the user's own
            frame = frame.f_back
            while _module_of(frame).startswith(("torch.nn.modules.module", "torch.fx.")):
                frame = frame.f_back
            return _module_of(frame).startswith(("torch._dynamo", "torch._functorch", "torch._inductor"))
        if (answer := _is_compilers_module(frame.f_globals.get("__name__"))) is not None:
            return answer
        frame = frame.f_back
    return False


@functools.cache
def _is_compilers_module(name: str | None) -> bool | None:
    """Return None for a module that both the compiler and a model may have called."""
    return name.startswith(_COMPILER) if name and name.startswith(_COMPILER + _MODEL) else None


def is_export() -> bool:
    """Whether torch.export is running. It makes fake twins of the weights before it says so."""
    frame = _caller()
    while _module_of(frame).startswith("torch._subclasses"):
        frame = frame.f_back
    return torch.compiler.is_exporting() or _module_of(frame).startswith(("torch.export.", "torch._export."))


def place_in_user_code() -> str:
    """Return a name for the line of user code that has called into torch.

    The name is the function's name and the line's offset within it, so edits to other functions do not change it.
    """
    frame: Any = sys._getframe()
    while frame.f_back and _module_of(frame).partition(".")[0] in ("precision_plugin", "torch", "contextlib"):
        frame = frame.f_back
    return f"{frame.f_code.co_name}+{(frame.f_lineno or 0) - frame.f_code.co_firstlineno}"


def is_repeated_forward() -> bool:
    """Whether the call comes from a forward that an activation checkpoint recomputes, and not from a backward in it."""
    names = (_module_of(frame) for frame, _ in traceback.walk_stack(_caller()))
    ends = ("torch.utils.checkpoint", "precision_plugin._compat.backward_entry")
    return next((name for name in names if name in ends), None) == ends[0]


def is_checkpoint() -> bool:
    """Whether the caller is an activation checkpoint, which compares the saved tensors with the recomputed ones."""
    return _module_of(_caller()) == "torch.utils.checkpoint"


def makes_fake_tensor() -> bool:
    """Whether a compiler is making a fake twin of a tensor."""
    return _module_of(_caller()) == "torch._subclasses.meta_utils"


def is_moving_state() -> bool:
    """Whether Lightning is moving an optimizer's state to a device, as it does at a resume and after a fit."""
    return bool(_caller().f_code.co_name == "_optimizer_to_device")
