"""The tensors among a function's arguments, and their dtypes."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from precision_plugin._kernels.formats import HALF

_NAMES_A_HALF_DTYPE = re.compile(
    r"\b(half|b?float16)|(Half|BFloat16)Tensor|(same|expected|mixed) (scalar |d)?type|\.dtype to be equal", re.I
)


def tensors_in(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value, {})
    return found


def mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if type(value) is dict:
        return {key: mapped(part, change) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)([mapped(part, change) for part in value])
    return value


def widened(value: Any) -> Any:
    return mapped(value, lambda tensor: tensor.float() if tensor.dtype in HALF else tensor)


def is_dtype_error(error: BaseException) -> bool:
    return isinstance(error, RuntimeError | TypeError) and _NAMES_A_HALF_DTYPE.search(str(error)) is not None


def retried_in_one_dtype(call: Callable[[Any, Any], Any], args: Any, kwargs: Any, in_place: bool) -> Any:
    """Some functions refuse to mix dtypes. They get float32, or else the dtype of the tensor that they write."""
    try:
        return call(args, kwargs)
    except RuntimeError as error:
        tensors = tensors_in(args, kwargs)
        if not is_dtype_error(error) or "out" in kwargs or not any([t.dtype in HALF for t in tensors]):
            raise
    dtype = tensors[0].dtype if in_place else torch.float32
    return call(*mapped((args, kwargs), lambda t: t.to(dtype) if t.dtype in (torch.float32, *HALF) else t))
