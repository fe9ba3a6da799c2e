"""A device that is neither a CPU nor CUDA. torch lets a process define one, and only one.

Its tensors keep their values in CPU tensors. Like Apple's GPUs it has no float64, and like any
accelerator it does not mix with CPU tensors. `clock` notes each value that is read to the host.
"""

import pytorch_lightning as pl
import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend("toy", Backend())
TOY = torch.device("toy:0")
products = set()


class clock:
    batch = 0
    reads = []  # noqa: RUF012  # the batch of each read, and that in which its tensor was made

    @classmethod
    def read(cls, tensor):
        cls.reads.append((cls.batch, tensor.batch))


class ToyTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        assert values.dtype is not torch.float64, "this device has no float64"
        layout = dict(strides=values.stride(), storage_offset=values.storage_offset(), dtype=values.dtype)
        made = cls._make_wrapper_subclass(cls, values.shape, device=TOY, **layout)
        made.values, made.batch = values, clock.batch
        return made

    def tolist(self):
        clock.read(self)
        return self.values.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func not in (aten.copy_.default, aten._to_copy.default):
            assert not any(t.is_cpu and t.ndim for t in tree_leaves(args) if isinstance(t, torch.Tensor)), func
        own, options = tree_map_only(cls, lambda t: t.values, (args, kwargs))
        if func in (aten.addmm.default, aten.mm.default):
            products.add(own[0].dtype)
        target = options.pop("device", None) or TOY
        result = func(*own, **options)
        if func in (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default):
            clock.read(args[0])
        if target.type == "cpu" or (func is aten.copy_.default and args[0].is_cpu):
            clock.read(args[func is aten.copy_.default])
            return result
        return return_and_correct_aliasing(func, args, kwargs, tree_map_only(torch.Tensor, cls, result))


def on_cpu(func):
    return lambda *args, **kwargs: ToyTensor(func(*args, **{**kwargs, "device": "cpu"}))


def cast_linear(*args):
    with torch.autocast("toy", enabled=False):
        return aten.linear(*tree_map_only(torch.Tensor, lambda t: t.to(torch.get_autocast_dtype("toy")), args))


kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
kernels.impl("empty.memory_format", on_cpu(aten.empty.memory_format), "PrivateUse1")
kernels.impl("empty_strided", on_cpu(aten.empty_strided.default), "PrivateUse1")
kernels.impl("_copy_from", lambda source, target, non_blocking=False: target.values.copy_(source), "PrivateUse1")
kernels.impl("linear", cast_linear, "AutocastPrivateUse1")
fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


class Accelerator(pl.accelerators.CPUAccelerator):
    def setup_device(self, device):
        pass


def place():
    """The Trainer's arguments for it."""
    return dict(accelerator=Accelerator(), strategy=pl.strategies.SingleDeviceStrategy(TOY))
