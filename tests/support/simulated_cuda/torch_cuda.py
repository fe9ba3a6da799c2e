"""The part of `torch.cuda` that a CPU build of torch lacks, on top of the simulated runtime."""

import contextlib
import ctypes
import time
import types

import torch
from torch.nn import functional

# No such GPU exists. NVRTC does not know it, so the package compiles to PTX, as for any GPU newer than NVRTC.
PROPERTIES = types.SimpleNamespace(
    name="simulated device", major=9, minor=9, total_memory=2**34, multi_processor_count=1
)


class Event(torch.Event):
    def __new__(cls, **options):
        return super().__new__(cls, "cuda")

    def record(self, stream=None):
        self.moment = time.perf_counter()
        super().record(stream)

    def elapsed_time(self, later):
        """By the host's clock, so that the benchmarks can be rehearsed. It says nothing about a GPU."""
        return 1e3 * (later.moment - self.moment)


class Stream(torch.Stream):
    def __new__(cls, device="cuda", priority=0, **identity):
        return super().__new__(cls, **identity) if identity else super().__new__(cls, "cuda:0")

    @property
    def cuda_stream(self):
        return self.stream_id

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


def current_stream(device=None):
    now = torch.accelerator.current_stream()
    return Stream(stream_id=now.stream_id, device_index=now.device_index, device_type=now.device_type)


@contextlib.contextmanager
def stream(wanted):
    before = current_stream()
    torch.accelerator.set_stream(wanted or before)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


class _OnlyDevice(contextlib.nullcontext):
    """`torch.cuda.device`, which must be a class."""


def _identity():
    from cuda.bindings import nvrtc

    torch.version.cuda = f"{nvrtc.nvrtcVersion()[1]}.0"
    torch.backends.cudnn.enabled = False
    torch._C._cuda_getCurrentRawStream = lambda index: current_stream().cuda_stream
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    torch._C._show_config = lambda: PROPERTIES.name  # it would ask CUDA's library; torch-geometric reads it on import
    return dict(
        _initialized=True,
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=_OnlyDevice,
        get_device_properties=lambda device=None: PROPERTIES,
        is_bf16_supported=lambda including_emulation=True: True,
    )


def _streams(operators):
    def set_sync_debug_mode(mode):
        ctypes.c_int64.in_dll(operators, "sync_debug_mode").value = ["default", "warn", "error"].index(mode)

    return dict(
        Event=Event,
        Stream=Stream,
        stream=stream,
        current_stream=current_stream,
        set_stream=lambda wanted: torch.accelerator.set_stream(wanted),
        synchronize=lambda device=None: torch.accelerator.synchronize(),
        set_sync_debug_mode=set_sync_debug_mode,
        _sleep=lambda cycles: None,
    )


def _storages(operators):
    """A CPU build refuses to make or resize one on `cuda`, as copying and loading a tensor do."""

    def new(kind, *size, **options):
        if torch.device(options.get("device") or "cpu").type != "cuda":
            return torch._C.StorageBase.__new__(kind, *size, **options)
        return torch.empty(size or 0, dtype=torch.uint8, device="cuda").untyped_storage()

    def resize_(storage, size):
        if not storage.is_cuda:
            return torch._C.StorageBase.resize_(storage, size)
        operators.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_uint64(size))
        return storage

    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = staticmethod(new), resize_


def _memory(driver):
    allocated, peak = (ctypes.c_int64.in_dll(driver, name) for name in ("allocated_bytes", "peak_bytes"))
    return dict(
        memory_allocated=lambda device=None: allocated.value,
        max_memory_allocated=lambda device=None: peak.value,
        reset_peak_memory_stats=lambda device=None: setattr(peak, "value", allocated.value),
        empty_cache=lambda: None,
    )


def _graphs(driver):
    capturing = ctypes.c_int64.in_dll(driver, "capturing")

    class CUDAGraph:
        def replay(self):
            if status := driver.replay_graph(ctypes.c_int64(current_stream().cuda_stream)):
                raise RuntimeError(f"the replay failed with status {status}")

    @contextlib.contextmanager
    def graph(cuda_graph):
        driver.forget_graph()
        capturing.value = True
        try:
            yield
        finally:
            capturing.value = False

    return dict(CUDAGraph=CUDAGraph, graph=graph, is_current_stream_capturing=lambda: bool(capturing.value))


def _random(generator):
    return dict(
        default_generators=(generator,),
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
        get_rng_state_all=lambda: [generator.get_state()],
        set_rng_state_all=lambda states: generator.set_state(*states),
    )


def _with_bias(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _with_bias(from_input, input_bias) + _with_bias(from_hidden, hidden_bias)
    enter, forget, candidate, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    inputs, hiddens = _with_bias(from_input, input_bias).chunk(3, 1), _with_bias(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (functional.sigmoid(one + other) for one, other in zip(inputs[:2], hiddens[:2], strict=True))
    candidate = (inputs[2] + reset * hiddens[2]).tanh()
    return candidate + keep * (hidden - candidate), keep


def _widening_mm(left, right, out_dtype):
    assert left.dtype is right.dtype
    return left.to(out_dtype) @ right.to(out_dtype)


def _widening_addmm(bias, left, right, out_dtype, *, out, **factors):
    return torch.addmm(bias.to(out_dtype), left.to(out_dtype), right.to(out_dtype), out=out, **factors)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Fused, by the CPU's flash attention, so that no matrix of scores is saved. That kernel has no dropout."""
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    fits = all(part.ndim == 4 and part.stride(3) == 1 and part.numel() for part in (query, key, value))
    fits = (
        fits
        and query.shape[::3] == key.shape[::3] == value.shape[::3]
        and (enable_gqa or query.shape[1] == key.shape[1])
    )
    fits = fits and (attn_mask is None or (attn_mask.ndim in (2, 4) and not attn_mask.requires_grad))
    if fits and not dropout_p and torch.backends.cuda.flash_sdp_enabled():
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
    unfused = torch.ops.aten._scaled_dot_product_attention_math
    return unfused(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


# Operators that have no CPU kernel. Without cuDNN, a recurrent layer calls the two cells, whose last result is scratch.
_only_on_cuda = torch.library.Library("aten", "IMPL")


def install(driver, operators):
    generator = torch.Generator()
    operators.register_operators(ctypes.c_void_p(generator._cdata))
    for key in ("AutogradCUDA", "CUDA"):
        _only_on_cuda.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        _only_on_cuda.impl("_thnn_fused_gru_cell", _gru_cell, key)
        _only_on_cuda.impl("scaled_dot_product_attention", _attention, key)
    _only_on_cuda.impl("mm.dtype", _widening_mm, "CUDA")
    _only_on_cuda.impl("addmm.dtype_out", _widening_addmm, "CUDA")
    for library in ("cudnn", "miopen"):
        _only_on_cuda.impl(f"_use_{library}_ctc_loss", lambda *_: False, "CUDA")
    _storages(operators)
    vars(torch.cuda.random).update(_random(generator))
    vars(torch.cuda).update(_identity() | _streams(operators) | _memory(driver) | _graphs(driver) | _random(generator))
