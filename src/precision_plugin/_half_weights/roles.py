"""Sorts torch's functions by what they need of a half weight."""

import functools
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch


class Role(Enum):
    IDENTITY = auto()  # needs neither the values nor the dtype, as with shape, device and hooks
    DTYPE = auto()  # needs the dtype, but no values
    MEMORY = auto()  # needs the address of memory that has the dtype which user code sees
    TEMPLATE = auto()  # makes a new tensor like the weight
    PRODUCT = auto()  # autocast would round the weight anyway
    RECURRENT = auto()
    NORM = auto()  # takes weights in the dtype of its input
    EMBEDDING = auto()
    VIEW = auto()  # returns a view where it can
    CAST = auto()
    DETACH = auto()
    SET_DATA = auto()
    GRAD = auto()
    SET_GRAD = auto()
    REPLICATE = auto()
    DIFFERENTIATE = auto()
    WRITE = auto()  # writes in place
    ARITHMETIC = auto()  # the operations that update a weight average
    COPY = auto()  # the operations that make a weight average's first value
    NUMPY = auto()  # hands the memory to code whose writes torch does not show
    READ = auto()  # everything else


_NAMES = {
    Role.IDENTITY: """size dim ndimension numel nelement stride dim_order __len__ __dir__ has_names requires_grad_
        register_hook register_post_accumulate_grad_hook retain_grad record_stream backward is_floating_point
        is_complex is_contiguous is_inference is_neg is_conj is_signed is_pinned is_shared _is_view _use_count
        _has_compatible_shallow_copy_type _cudnn_rnn_flatten_weight""",
    Role.DTYPE: "dtype itemsize nbytes element_size result_type",
    Role.MEMORY: "data_ptr untyped_storage storage _typed_storage storage_offset __cuda_array_interface__ __dlpack__",
    Role.TEMPLATE: """empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_zeros new_ones
        new_full new_tensor""",
    Role.PRODUCT: """linear matmul __matmul__ __rmatmul__ linalg_matmul mm bmm addmm addbmm baddbmm einsum tensordot
        conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution conv_tbc grouped_mm
        _grouped_mm multi_head_attention_forward scaled_dot_product_attention lstm_cell gru_cell rnn_tanh_cell
        rnn_relu_cell""",
    Role.RECURRENT: "lstm gru rnn_tanh rnn_relu",
    Role.NORM: "batch_norm instance_norm layer_norm group_norm rms_norm prelu bilinear embedding_bag",
    Role.EMBEDDING: "embedding",
    Role.VIEW: """t T mT H mH transpose swapaxes movedim permute view view_as reshape reshape_as flatten unflatten
        squeeze unsqueeze expand expand_as chunk split unbind narrow select __getitem__ contiguous""",
    Role.CAST: "to type type_as half bfloat16 cpu cuda xpu",
    Role.DETACH: "detach data",
    Role.SET_DATA: "data=",
    Role.GRAD: "grad _grad",
    Role.SET_GRAD: "grad= _grad=",
    Role.REPLICATE: "get_device",  # DataParallel calls this last, before it copies the weights in C++
    Role.WRITE: "__setitem__ __iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ipow__ __imod__ __ifloordiv__",
    Role.ARITHMETIC: """add sub mul div lerp addcmul addcdiv __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__
        __truediv__ _foreach_add _foreach_sub _foreach_mul _foreach_div _foreach_lerp""",
    Role.COPY: "clone cat concat concatenate stack",
    Role.NUMPY: "numpy __array__",
    Role.READ: "real",
}
_ACCESSORS = ("__get__", "__set__", "__delete__")
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}


def name_of(function: Callable[..., Any]) -> str:
    """Return the function's name, without an operator's overload.

    The getter of an attribute is called `name`, and its setter `name=`.
    """
    name: str = getattr(function, "__name__", "")
    if name not in _ACCESSORS:
        return name.partition(".")[0]
    attribute = function.__self__  # type: ignore[attr-defined]
    return str(getattr(attribute, "fget", attribute).__name__) + ("" if name == "__get__" else "=")


@functools.lru_cache(maxsize=4096)
def role_of(function: Callable[..., Any]) -> Role:
    name, module = name_of(function), getattr(function, "__module__", None) or ""
    if getattr(function, "__name__", "") in _ACCESSORS:
        return _ROLES.get(name, Role.IDENTITY)
    if function is torch.autograd.grad:
        return Role.DIFFERENTIATE
    # An extension's operator is written for the dtype that the weight shows, and may read its memory directly.
    if module.startswith("torch._ops.") and module != "torch._ops.aten":
        return Role.MEMORY
    return _ROLES.get(name, Role.WRITE if name.endswith("_") and not name.endswith("__") else Role.READ)
