"""Notices when the backward of an autograd Function, which must get scaled gradients, is not linear in them.

A backward that calls a kernel from outside torch gets scaled gradients (see `float32_backward.py`). If it also clamps
them, or adds a term of its own, its result is wrong by a factor of up to the scale. This module follows the torch
operations around the kernel, and raises an error for that. It cannot see what a kernel does, so it draws no conclusion
from a kernel's results, or from any operation that it does not know.
"""

import enum
import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from precision_plugin._core.constants import checksum
from precision_plugin._core.function_context import NotLinear
from precision_plugin._half_weights import functions
from precision_plugin._shims.autograd import is_foreign_operator, never_compile, never_compile_alone
from precision_plugin._shims.tensors import has_storage, unobserved
from precision_plugin._trees import leaves, tensors_in

# These operations add or compare their operands, so either all of those must carry the scale, or none.
_MIXING = set("add iadd radd sub isub rsub clamp clamp_min clamp_max clip hardtanh maximum minimum".split())
# These are linear in each operand, and the next ones in their first.
_PRODUCTS = set("mul imul rmul matmul mm bmm".split())
_LINEAR = {*"div idiv truediv itruediv neg sum mean clone contiguous reshape".split(), *functions.CASTS}
_NORMALISING = {"sign", "normalize"}
_TO_PYTHON = {"item", "tolist", "__float__", *functions.NUMPY}
_UNRELATED = functions.TEMPLATES | functions.GRAD  # the values of their results do not come from their operands


class _Kind(enum.Enum):
    SCALED = enum.auto()  # the tensor is linear in the gradients
    PLAIN = enum.auto()  # it is made from saved tensors alone
    BOUNDED = enum.auto()  # it has been clamped, normalised or added to, and so does not grow with the scale
    UNKNOWN = enum.auto()


class _Note(NamedTuple):
    kind: _Kind
    checksum: Tensor  # this changes if a kernel writes the tensor


class LinearityCheck(TorchFunctionMode):
    def __init__(self, grads: list[Tensor], kept: list[Tensor]) -> None:
        super().__init__()
        self._notes = weakref.WeakKeyDictionary[Any, _Note]()  # by storage, so that views share a note
        self._has_mixed = False  # a gradient has been added to, or compared with, something that has no scale
        self._has_lost_track = False  # a gradient may have become a Python number
        self._note(kept, _Kind.PLAIN)
        self._note(grads, _Kind.SCALED)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **(kwargs or {}))
        return self._run(function, args, kwargs or {})

    def _run(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = functions.name_of(function)
        if self._has_lost_track or functions.is_metadata(name) or name in _UNRELATED or is_foreign_operator(function):
            return function(*args, **kwargs)
        kind = self._kind_of_result(name, args, kwargs)
        result = function(*args, **kwargs)
        written = tensors_in(functions.target_of(name, args, kwargs))
        given = {_storage(one) for one in tensors_in(args, kwargs)}
        self._note(written or [one for one in tensors_in(result) if _storage(one) not in given], kind)
        return result

    def _kind_of_result(self, name: str, args: Any, kwargs: Any) -> _Kind:
        operands = leaves(args, [value for key, value in kwargs.items() if key not in ("alpha", "out")])
        kinds = [self._kind_of(one) for one in operands if isinstance(one, Tensor)]
        not_plain = [kind for kind in kinds if kind is not _Kind.PLAIN]
        if not not_plain:
            return _Kind.PLAIN if kinds else _Kind.UNKNOWN
        self._has_lost_track |= name in _TO_PYTHON
        operation = name.strip("_")
        if operation in _MIXING and kwargs.get("alpha") != 0:
            has_constant = any([isinstance(one, int | float) and 0 < abs(one) < math.inf for one in operands])
            if has_constant or _Kind.PLAIN in kinds or _Kind.BOUNDED in kinds:
                is_statistic = functions.is_in_place(name) and kinds[0] is _Kind.PLAIN
                self._has_mixed |= _Kind.SCALED in kinds and not is_statistic
                return _Kind.BOUNDED
            return _Kind.UNKNOWN if _Kind.UNKNOWN in kinds else _Kind.SCALED
        if len(not_plain) == 1 and (operation in _PRODUCTS or (operation in _LINEAR and kinds[0] is not _Kind.PLAIN)):
            return not_plain[0]
        is_bounded = operation in _NORMALISING or (operation in ("setitem", "copy") and kinds[-1] is _Kind.BOUNDED)
        return _Kind.BOUNDED if is_bounded else _Kind.UNKNOWN

    def _note(self, tensors: list[Tensor], kind: _Kind) -> None:
        for storage in [storage for one in tensors if (storage := _storage(one)) is not None]:
            if kind is _Kind.UNKNOWN:
                self._notes.pop(storage, None)
            else:
                self._notes[storage] = _Note(kind, _checksum(storage))

    def _kind_of(self, tensor: Tensor) -> _Kind:
        """Nothing is known of a tensor that a kernel has written, or of zeros, which fit every scale."""
        if (storage := _storage(tensor)) is None or (note := self._notes.get(storage)) is None:
            return _Kind.UNKNOWN
        with unobserved():
            values = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor  # float8 has few operations
            is_valid = values.any() and torch.equal(note.checksum, _checksum(storage))
        return note.kind if is_valid else _Kind.UNKNOWN

    def is_linear(self, results: Any) -> bool:
        """Return False if the backward that has returned these results is certainly not linear in its gradients."""
        return not (self._has_mixed or _Kind.BOUNDED in map(self._kind_of, tensors_in(results)))


def _storage(tensor: Tensor) -> Any:
    """Return the storage of a plain tensor, or None for one whose values may be elsewhere."""
    with unobserved():
        return tensor.untyped_storage() if type(tensor) is Tensor and has_storage(tensor) else None


def _checksum(storage: Any) -> Tensor:
    with unobserved():
        return checksum(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))


def refusal(function: type) -> NotLinear:
    return NotLinear(
        f"The backward of {function.__qualname__} gets gradients that are multiplied by the loss scale, because it "
        "calls a kernel from outside torch or cannot run in full precision. But it also clamps or normalises them, or "
        "adds a term of its own, which would give a wrong result. Move that part into a second autograd Function, "
        'which will get unscaled gradients, or use "bf16-mixed".'
    )


never_compile_alone(LinearityCheck.__torch_function__)
never_compile(LinearityCheck._run)
