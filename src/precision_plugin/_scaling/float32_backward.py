"""Runs the backward of a user's autograd Function as it would run in a float32 program.

Such a backward may clamp its gradient or add a term of its own, so it must get the gradient unscaled. Unscaled values
may be too small for float16. So each operation in the backward gets float32 copies in the place of the half tensors
that the Function has saved.

A kernel that is not torch's may need its tensors to be half. A backward that reaches such a kernel is ended by
`NeedsHalf`, and `BackwardState.run_function` runs it again with scaled gradients. That is right for any exact
derivative, since a derivative is linear in its gradient.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from precision_plugin._core.autocast_state import autocast_disabled
from precision_plugin._core.function_context import NeedsHalf
from precision_plugin._half_weights import functions
from precision_plugin._shims.autograd import is_foreign_operator, never_compile, never_compile_alone
from precision_plugin._shims.tensors import base_of, version
from precision_plugin._store import stored_dtype
from precision_plugin._trees import HALF, leaves, mapped, tensors_in

_HANDS_OUT_MEMORY = ("data_ptr", ".__cuda_array_interface__", "__dlpack__")
_READS_NO_VALUES = functions.DTYPE | functions.MEMORY | functions.GRAD | functions.SET_GRAD | {"grad", "register_hook"}
_PASSES_ON = functions.DETACHING | functions.CASTS - {"float"} | {"clone"}
_TRUSTED_PACKAGES = {*sys.stdlib_module_names, "torch", "numpy", "precision_plugin"}


class Float32Backward(TorchFunctionMode):
    def __init__(self, grads: list[Tensor], scale: Any, can_end: Callable[[], bool]) -> None:
        """`grads` are the unscaled gradients. `can_end` says whether the backward may be run again with half ones."""
        super().__init__()
        self._scale, self._can_end, self._grad_mode = scale, can_end, torch.is_grad_enabled()
        # By the id of a half tensor: that tensor, its float32 copy, and the version that the copy had when it was made.
        self._copies: dict[int, tuple[Tensor, Tensor, int]] = {}
        # The next three dicts are keyed by id too, and keep no tensor alive. The first holds the gradients, and all
        # tensors that were computed from them.
        self._of_gradient = weakref.WeakValueDictionary({id(grad): grad for grad in grads})
        # This holds the float32 tensors that might have been half without this mode.
        self._made = weakref.WeakValueDictionary(self._of_gradient)
        self._exact = weakref.WeakValueDictionary[int, Tensor]()  # float32 tensors that hold float16 values
        self._works_in_numpy = False  # a gradient has become a NumPy array, so extensions such as SciPy get float32

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **(kwargs or {}))
        return self._run(function, args, kwargs or {})

    def _repeats_a_forward(self) -> bool:
        """Return whether the backward is recomputing a forward, which must match the first one and is left alone."""
        return torch.is_grad_enabled() and not self._grad_mode

    def _run(self, function: Any, args: Any, kwargs: Any) -> Any:
        name, tensors = functions.name_of(function), tensors_in(args, kwargs)
        is_foreign = name in _HANDS_OUT_MEMORY or is_foreign_operator(function)
        if self._repeats_a_forward() and not any([id(tensor) in self._of_gradient for tensor in tensors]):
            return function(*args, **kwargs)
        is_changed = any([id(tensor) in self._made or id(tensor) in self._copies for tensor in tensors])
        # On a GPU, dropout draws another mask for another dtype.
        draws_mask = "dropout" in name and kwargs.get("training", True)
        if ((is_foreign and is_changed) or draws_mask) and self._can_end():
            raise NeedsHalf
        self._works_in_numpy |= name in functions.NUMPY and id(tensors[0]) in self._of_gradient
        reads_bits = name == "view" and any([isinstance(one, torch.dtype) for one in (*args, *kwargs.values())])
        is_passed_by = functions.is_metadata(name) or name in _READS_NO_VALUES or "::" in name
        if is_passed_by or reads_bits or (is_foreign and not is_changed):
            return function(*args, **kwargs)
        if name in _PASSES_ON and tensors[0].dtype in HALF and id(tensors[0]) not in self._copies:
            result = function(*args, **kwargs)  # the result stays half, as it may feed a recomputed forward
            self._exact.update({id(one): one for one in tensors_in(result) if tensors[0].dtype is torch.float16})
            return result

        from_gradient = [tensor for tensor in tensors if id(tensor) in self._of_gradient]
        others = [tensor for tensor in tensors if id(tensor) not in self._of_gradient]
        is_bilinear = name in functions.PRODUCTS and len(from_gradient) == len(others) == 1 and "out" not in kwargs
        is_half_product = is_bilinear and from_gradient[0].dtype is torch.float32 and self._is_float16(others[0])
        with autocast_disabled() if from_gradient else nullcontext():
            if is_half_product:
                result = self._half_product(function, from_gradient[0], args, kwargs)
            else:
                result = self._in_float32(function, name, args, kwargs)
        made = {id(one): one for one in tensors_in(result, args[:1] if functions.is_in_place(name) else ())}
        dtypes = [one.dtype if isinstance(one, Tensor) else one for one in leaves(args, kwargs)]
        self._made.update(made if is_changed or any([one is half for one in dtypes for half in HALF]) else {})
        self._of_gradient.update(made if from_gradient and name not in functions.TEMPLATES else {})
        return result

    def _in_float32(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        def wide(value: Any) -> Any:
            return torch.float32 if isinstance(value, torch.dtype) and value in HALF else self._widened(value)

        function = Tensor.float if name in ("half", "bfloat16") else function
        return function(*map(wide, args), **{key: wide(value) for key, value in kwargs.items()})

    def _widened(self, value: Any) -> Any:
        """Replace half tensors with float32 copies. Each has just one copy, so that reads see earlier writes."""

        def copy_of(tensor: Tensor) -> Tensor:
            if tensor.dtype in HALF and id(tensor) not in self._copies:
                self._copies[id(tensor)] = tensor, (copy := tensor.float()), version(copy)
                self._exact.update({id(copy): copy} if tensor.dtype is torch.float16 else {})
            return self._copies[id(tensor)][1] if id(tensor) in self._copies else tensor

        return mapped(value, copy_of)

    def _is_float16(self, operand: Tensor) -> bool:
        """Return whether this operand of a product would have been float16 without this mode."""
        device = operand.device.type
        if torch.is_autocast_enabled(device) and operand.dtype is torch.float32:
            return torch.get_autocast_dtype(device) is torch.float16
        return stored_dtype(operand) is torch.float16 or id(base_of(operand)) in self._exact

    def _half_product(self, function: Any, gradient: Tensor, args: Any, kwargs: Any) -> Any:
        """Run a product in float16, for speed. It is linear in the gradient, so it can safely run under the scale."""

        def narrow(tensor: Tensor) -> Tensor:
            current = self._copies[id(tensor)][1] if id(tensor) in self._copies else tensor
            return (current * self._scale if tensor is gradient else current).half()

        args, kwargs = mapped((args, kwargs), narrow)
        return function(*args, **kwargs).float() / self._scale

    def results(self, returned: Any) -> Any:
        """Write each changed copy back into its half tensor, and replace returned half tensors with their copies."""
        with torch.no_grad():
            for half, copy, before in self._copies.values():
                if version(copy) != before:
                    half.copy_(copy)
        return mapped(returned, lambda tensor: self._copies[id(tensor)][1] if id(tensor) in self._copies else tensor)

    @contextmanager
    def watching_extensions(self) -> Iterator[None]:
        """Raise `NeedsHalf` when the backward calls a C++ extension.

        torch is not told of such a call, but Python reports it to a profile function. If a profiler is already set, it
        is left in place and nothing is watched.
        """

        def on_event(frame: Any, event: str, function: Any) -> None:
            if event == "c_call" and not (self._works_in_numpy or self._repeats_a_forward()):
                homes = getattr(function, "__module__", None), frame.f_globals.get("__name__")
                if (
                    all([home and home.partition(".")[0] not in _TRUSTED_PACKAGES for home in homes])
                    and self._can_end()
                ):
                    raise NeedsHalf

        if sys.getprofile() is not None:
            yield
            return
        sys.setprofile(on_event)
        try:
            yield
        finally:
            sys.setprofile(None)


never_compile_alone(Float32Backward.__torch_function__)
never_compile(Float32Backward._run)
