"""Adds the place and the fix to an error about dtypes."""

import re
import traceback
from collections.abc import Iterable

from torch import nn
from torch.autograd.function import BackwardCFunction

_MARK = "\n\nprecision-plugin: "
# An error's text decides only whether the error gets a note, and never what a run computes.
_NAMES_A_HALF_DTYPE = re.compile(
    r"\b(half(?!view|weight)|b?float16)|(Half|BFloat16)Tensor"
    r"|(same|expected|mixed) (scalar |d)?type|\.dtype to be equal",
    re.I,
)
# This finds a demand for a half dtype, as in "only supports fp16 and bf16", if the same clause does not allow float32.
_WITHIN_CLAUSE = r"(?:(?!\b(?:but|got|found|not|same|float|float32|fp32)\b|[.;]\s).)*"
_WANTS_A_HALF_DTYPE = re.compile(
    rf"\b(only|expect\w*|must|needs?|requires?)\b{_WITHIN_CLAUSE}\b(half|b?float16|(fp|bf)16(?!-))\b"
    rf"{_WITHIN_CLAUSE}(\b(but|got|found|not)\b|[.;]\s|$)",
    re.I | re.M,
)
_POOLS = ("concurrent.futures", "multiprocessing.pool", "threading")


def _advice(error: BaseException, roots: Iterable[nn.Module]) -> str:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    selves = [frame.f_locals.get("self") for frame in frames]
    names = {id(module): name for root in roots for name, module in root.named_modules()}
    inner = next((names[id(one)] for one in reversed(selves) if names.get(id(one))), None)
    place = "the model's own code" if inner is None else f"module {inner!r}"
    keep = "" if inner is None else f", or run the module in float32 with keep_float32=[{inner!r}]"
    if "unsupported ScalarType" in str(error):
        return f"NumPy has no bfloat16, which {place} hands to it. Write tensor.float().numpy()."
    if "mutating `.data`" in str(error):
        return "a graph cannot give a 16-bit weight new memory. Write weight.data.copy_(value), or drop fullgraph=True."
    if _WANTS_A_HALF_DTYPE.search(str(error)):
        return (
            f"in {place}, an operation that takes only 16 bits got a wider tensor. Autocast does not cast for it, so "
            "pass it tensor.to(torch.bfloat16) or tensor.to(torch.float16), whichever the run's precision is. If an "
            "operator such as sigmoid has made it float32, you can also name that in half_operators."
        )
    if node := next((one for one in selves if isinstance(one, BackwardCFunction)), None):
        return (
            f"the backward of {node.__class__.__name__.removesuffix('Backward')} runs without the autocast that its "
            "forward had. Decorate its forward with @torch.amp.custom_fwd(device_type=...) and its backward with "
            "@torch.amp.custom_bwd(device_type=...), or name the module that calls it in keep_float32."
        )
    if any(str(frame.f_globals.get("__name__")).startswith(_POOLS) for frame in frames):
        return (
            f"{place} ran in a worker thread, and autocast holds only in the thread that entered it. "
            f"Enter the plugin's forward_context() or torch.autocast there too, or hand it tensor.float(){keep}."
        )
    return f"in {place}, a half-precision tensor met an operation that cannot take it. Pass it tensor.float(){keep}."


def explain(error: BaseException, roots: Iterable[nn.Module]) -> None:
    """If the error is about dtypes, add the place and the fix to it. Other errors stay as they are.

    The message itself is extended, since Python 3.10 has no exception notes.
    """
    if not isinstance(error, RuntimeError | TypeError) or len(error.args) != 1 or _MARK in str(error):
        return
    if _NAMES_A_HALF_DTYPE.search(str(error)) or _WANTS_A_HALF_DTYPE.search(str(error)):
        error.args = (f"{error}{_MARK}{_advice(error, roots)}",)
