"""The back end of kernels that NVRTC compiles at first use. It is imported only where CUDA is in use."""

import functools
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from precision_plugin._kernels import nvrtc
from precision_plugin._kernels.compiled import Compiled, CompiledPlan
from precision_plugin._kernels.rules import Group, Rule, State
from precision_plugin._shims.tensors import current_stream


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    # The message starts like torch's own, because batch size finders look for that text.
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"CUDA out of memory. precision-plugin's {function.__name__} found no room.")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


class Gpu:
    """Everything that the back end needs to ask torch about one GPU."""

    def __init__(self, device: torch.device) -> None:
        self.index = torch.cuda.current_device() if device.index is None else device.index
        self.device = torch.device("cuda", self.index)
        major, minor = torch.cuda.get_device_capability(self.index)
        self.architecture = 10 * major + minor
        self.cuda_version = str(torch.version.cuda)

    def stream(self) -> int:
        return current_stream(self.index)

    def capturing(self) -> bool:
        with torch.cuda.device(self.index):
            return torch.cuda.is_current_stream_capturing()

    def pinned(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


class Cuda(Compiled):
    """Launches the kernels on torch's current stream, with working memory from torch's allocator."""

    name = "native-cuda"

    def __init__(self, extension: ModuleType, gpu: Gpu) -> None:
        super().__init__(extension, gpu.device)
        nvrtc.check_version(gpu.cuda_version)
        self._extension, self._gpu = extension, gpu
        _call(driver.cuInit, 0)
        # The primary context is the one that torch uses too.
        self._context = _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, gpu.index))
        self._kernels: dict[str, Any] = {}
        self._rules: set[tuple[str, bool]] = set()
        self._load(extension.shared_kernels())

    def plan(self, rule: Rule, groups: list[Group], state: State) -> CompiledPlan:
        # Load the kernels for every storage format at once, since nothing may be loaded during CUDA graph capture.
        for kernels in {(rule.name, False), (rule.name, rule.coded)} - self._rules:
            self._load(self._extension.kernels_of(*kernels))
            self._rules.add(kernels)
        return super().plan(rule, groups, state)

    def upload(self, table: Any) -> Tensor:
        block = self.empty((table.block_bytes,), dtype=torch.uint8)
        if table.table_bytes <= self._extension.PARCEL_BYTES or self._gpu.capturing():
            self._launch_all(functools.partial(table.send_table, block.data_ptr()))
        else:
            pinned = self._gpu.pinned(table.table_bytes)  # torch does not reuse this memory until the copy is done
            table.copy_table(pinned.data_ptr())
            block[: table.table_bytes].copy_(pinned, non_blocking=True)
        return block

    def run(self, launches: Any) -> None:
        self._launch_all(launches.each)

    def _launch_all(self, for_each: Callable[[Callable[[str, int, int], None]], None]) -> None:
        stream, threads = driver.CUstream(self._gpu.stream()), self._extension.THREADS

        def launch(name: str, blocks: int, parameters: int) -> None:
            _call(driver.cuLaunchKernel, self._kernels[name], blocks, 1, 1, threads, 1, 1, 0, stream, parameters, 0)

        self._in_context(lambda: for_each(launch))

    def _load(self, names: Iterable[str]) -> None:
        image = nvrtc.image(self._extension, names, self._gpu.architecture)

        def load() -> None:
            module = _call(driver.cuModuleLoadData, image)
            for name in names:
                self._kernels[name] = _call(driver.cuModuleGetFunction, module, nvrtc.symbol(name).encode())

        try:
            self._in_context(load)
        except torch.OutOfMemoryError:  # the driver cannot use the free blocks that torch's allocator keeps
            torch.cuda.empty_cache()
            self._in_context(load)

    def _in_context(self, work: Callable[[], None]) -> None:
        """Run `work` in this GPU's CUDA context. The calling thread may have another GPU's context, or none yet."""
        _call(driver.cuCtxPushCurrent, self._context)
        try:
            work()
        finally:
            _call(driver.cuCtxPopCurrent)
