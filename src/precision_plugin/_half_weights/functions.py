"""Names torch's functions, and groups those that need the same of a weight. `handlers.py` serves each group."""

import functools
from collections.abc import Callable
from typing import Any


def _group(names: str) -> frozenset[str]:
    return frozenset(names.split())


# These need neither the values nor the dtype. The same goes for any attribute that is in no other group.
METADATA = _group("""
    size dim ndimension numel nelement stride dim_order __len__ __dir__ has_names requires_grad_ retain_grad backward
    register_post_accumulate_grad_hook record_stream is_floating_point is_complex is_contiguous is_inference is_neg
    is_conj is_signed is_pinned _is_view _use_count _has_compatible_shallow_copy_type _cudnn_rnn_flatten_weight
""")
DTYPE = _group(".dtype .itemsize .nbytes element_size result_type")
# These hand out the address of memory, which must have the dtype that user code sees.
MEMORY = _group("data_ptr untyped_storage storage _typed_storage storage_offset .__cuda_array_interface__ __dlpack__")
NUMPY = _group("numpy __array__")
TEMPLATES = _group("""
    empty_like zeros_like ones_like full_like rand_like randn_like new new_empty new_zeros new_ones new_full new_tensor
""")
# Autocast would round the weight for these anyway.
PRODUCTS = _group("""
    linear matmul __matmul__ __rmatmul__ linalg_matmul mm bmm addmm addbmm baddbmm einsum tensordot conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d convolution conv_tbc grouped_mm _grouped_mm
    multi_head_attention_forward scaled_dot_product_attention lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
""")
RECURRENT = _group("lstm gru rnn_tanh rnn_relu")
# These take weights in the dtype of their input.
NORMS = _group("batch_norm instance_norm layer_norm group_norm rms_norm prelu bilinear embedding_bag")
# These return a view where they can.
VIEWS = _group("""
    t .T .mT .H .mH transpose swapaxes swapdims movedim moveaxis permute view view_as reshape reshape_as flatten ravel
    unflatten squeeze unsqueeze expand expand_as broadcast_to chunk split split_with_sizes tensor_split unbind narrow
    select diagonal __getitem__ contiguous
""")
DETACHING = _group("detach .data")
CASTS = _group("to type type_as float half bfloat16 cpu cuda xpu")
GRAD, SET_GRAD = _group(".grad ._grad"), _group(".grad= ._grad=")
# These update a weight average, and make its first value.
ARITHMETIC = _group("""
    add sub mul div lerp addcmul addcdiv __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ _foreach_add
    _foreach_sub _foreach_mul _foreach_div _foreach_lerp
""")
COPIES = _group("clone cat concat concatenate stack")
# These are in place, but compute no values.
RESHAPING = _group("as_strided_ detach_ resize_ resize_as_ set_ share_memory_ squeeze_ t_ transpose_ unsqueeze_")

# These write into no argument and return no view of one. Their in-place forms write only into the first argument.
_READS = (
    ARITHMETIC
    | COPIES
    | _group("""
    abs __abs__ neg __neg__ square pow __pow__ sqrt exp log log1p sign tanh sigmoid clamp where copy sum mean std var
    min max amin amax norm linalg_norm linalg_vector_norm linalg_matrix_norm dot dist mse_loss l1_loss normalize histc
    isfinite isnan isinf count_nonzero equal allclose eq ne lt le gt ge __eq__ __ne__ __lt__ __le__ __gt__ __ge__
""")
)
_ASSIGNMENTS = _group("__setitem__ __iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ipow__ __imod__ __ifloordiv__")
_NEED_MORE_THAN_METADATA = DTYPE | MEMORY | VIEWS | DETACHING | GRAD | SET_GRAD | {".data=", ".real"}


@functools.lru_cache(maxsize=4096)
def name_of(function: Callable[..., Any]) -> str:
    """Return the function's name, without an operator's overload.

    The getter of an attribute is called `.name` and its setter `.name=`. An extension's operator is `namespace::name`.
    """
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        attribute = function.__self__  # type: ignore[attr-defined]
        return f".{getattr(attribute, 'fget', attribute).__name__}{'' if name == '__get__' else '='}"
    home, _, namespace = (getattr(function, "__module__", None) or "").rpartition(".")
    return (f"{namespace}::" if home == "torch._ops" and namespace != "aten" else "") + name.partition(".")[0]


@functools.lru_cache(maxsize=4096)
def is_metadata(name: str) -> bool:
    return name in METADATA or (name.startswith(".") and name not in _NEED_MORE_THAN_METADATA)


def is_torchs(function: Callable[..., Any]) -> bool:
    """A method of `Tensor` that is written in C++ names no module."""
    return (getattr(function, "__module__", None) or "torch").partition(".")[0] == "torch"


def is_in_place(name: str) -> bool:
    return name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__") and "::" not in name)


def may_be_written(name: str, args: Any, kwargs: Any) -> Any:
    """Return the arguments that the call may write, or hand out a view of. For a function that is not listed, all."""
    is_writer = is_in_place(name)
    if (name.removesuffix("_") if is_writer else name).removeprefix("_foreach_") not in _READS:
        return args, kwargs
    return args[:is_writer], kwargs  # an operator may call its `out` by any name


def target_of(name: str, args: Any, kwargs: Any) -> Any:
    """Return the tensor, or the list of tensors, into which this call writes values, or else None."""
    if (is_in_place(name) and name not in RESHAPING) or kwargs.get("inplace"):
        return args[0] if args else kwargs.get("tensor")  # torch.nn.init passes its target by this keyword
    return args[1] if kwargs.get("max_norm") is not None and len(args) > 1 else kwargs.get("out")
