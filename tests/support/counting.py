"""Counts what needs no clock, on a GPU and on the simulated device alike."""

import contextlib
import gc
import warnings
from unittest import mock

import torch


@contextlib.contextmanager
def waits():
    """A list that gains an entry for each wait of the host. An event counts however soon it is done."""
    found, synchronize = [], torch.cuda.Event.synchronize

    def wait_for(event):
        found.append("an event")
        synchronize(event)

    def note(message, category, filename, line, *_):
        if "synchronizing CUDA operation" in str(message):
            found.append(f"{filename}:{line}")

    with (
        warnings.catch_warnings(),
        mock.patch.multiple(torch.cuda.Event, query=lambda event: False, synchronize=wait_for),
    ):
        warnings.filterwarnings("always", ".*[sS]ynchroniz")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def launches():
    """Its `call_count` is the number of our kernels that were launched."""
    from cuda.bindings import driver

    with mock.patch.object(driver, "cuLaunchKernel", wraps=driver.cuLaunchKernel) as spy:
        yield spy


class Peaks:
    """The device's peak bytes a parameter in each phase, beyond what it held before."""

    def __init__(self, module):
        gc.collect()
        self.phases, self._count = {}, sum(p.numel() for p in module.parameters())
        self._before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()

    def end(self, phase):
        peak = (torch.cuda.max_memory_allocated() - self._before) / self._count
        self.phases[phase] = max(peak, self.phases.get(phase, 0))
        torch.cuda.reset_peak_memory_stats()
