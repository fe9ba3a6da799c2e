"""Trains on a device that is neither a CPU nor CUDA. torch lets a process define one, and only one.

Its tensors keep their values in CPU tensors. Like Apple's GPUs it has no float64, and like any
accelerator it does not mix with CPU tensors.
"""

import pytorch_lightning as pl
import torch
from harness import Host, adamw, batches, normed_mlp, sgd
from test_manual import CLIPS, simple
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


class ToyTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        assert values.dtype is not torch.float64, "this device has no float64"
        layout = dict(strides=values.stride(), storage_offset=values.storage_offset(), dtype=values.dtype)
        made = cls._make_wrapper_subclass(cls, values.shape, device=TOY, **layout)
        made.values = values
        return made

    def tolist(self):
        return self.values.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is not aten.copy_.default:
            assert not any(t.is_cpu and t.ndim for t in tree_leaves(args) if isinstance(t, torch.Tensor)), func
        own, options = tree_map_only(cls, lambda t: t.values, (args, kwargs))
        if func in (aten.addmm.default, aten.mm.default):
            products.add(own[0].dtype)
        target = options.pop("device", None) or TOY
        result = func(*own, **options)
        if target.type == "cpu" or (func is aten.copy_.default and args[0].is_cpu):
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


host = Host()
for precision in ("16-mixed", "bf16-mixed"):  # half weights need `p.data = ...`, which such a tensor cannot do
    for optimizer in (sgd, adamw):
        for manual in (False, True):
            module = dict(net=normed_mlp, optimizer=optimizer)
            module.update(dict(manual=True, training_step=simple(CLIPS["lightning norm"])) if manual else {})
            clip = {} if manual else dict(gradient_clip_val=0.1)
            oracle = host.fit(None, host.module(**module), batches(4, [1]), **clip)
            products.clear()
            place = dict(accelerator=Accelerator(), strategy=pl.strategies.SingleDeviceStrategy(TOY))
            run = host.fit(precision, host.module(overflows=[1], **module), 4, **place, **clip)
            run.assert_like(oracle)
            assert (run.plugin.backend, run.plugin.skipped_steps) == ("torch", 1)
            assert products == {torch.bfloat16 if "bf" in precision else torch.float16}
