"""Rules that torch's autocast lacks. They are registered through `torch.library` while any model is fitted."""

import functools
import warnings
import weakref

import torch
from torch import Tensor, nn

_DEVICES = {"cuda": "AutocastCUDA", "xpu": "AutocastXPU"}
# The models share one library, which takes its rules back when the last of them lets go of it.
_libraries: "weakref.WeakKeyDictionary[nn.Module, torch.library.Library]" = weakref.WeakKeyDictionary()


@torch.compiler.disable
def _cross_entropy_in_float32(device: str, *arguments: object) -> Tensor:
    """A GPU's autocast refuses BCELoss, where the CPU's runs it in float32."""
    widened = [a.to(torch.promote_types(a.dtype, torch.float32)) if isinstance(a, Tensor) else a for a in arguments]
    with torch.autocast(device, enabled=False):
        return torch.ops.aten.binary_cross_entropy(*widened)  # type: ignore[no-any-return]


def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being overridden
        for device, key in _DEVICES.items():
            rule = functools.partial(_cross_entropy_in_float32, device)
            library.impl("binary_cross_entropy", rule, key, allow_override=True)
    return library


def hold(model: nn.Module) -> None:
    _libraries[model] = next(iter(_libraries.values()), None) or _register()


def let_go(model: nn.Module) -> None:
    _libraries.pop(model, None)
