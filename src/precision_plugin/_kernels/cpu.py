"""The back end of the extension's own kernels, in one of the CPU's instruction sets."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from precision_plugin._kernels.compiled import Compiled


class Cpu(Compiled):
    def __init__(self, extension: ModuleType, instruction_set: str) -> None:
        super().__init__(extension, torch.device("cpu"))
        self.name = f"native-{instruction_set}"
        self._driver = extension.cpu_drivers()[instruction_set]

    def upload(self, table: Any) -> Tensor:
        block = self.empty((table.block_bytes,), dtype=torch.uint8)
        table.copy_table(block.data_ptr())
        return block

    def run(self, launches: Any) -> None:
        self._driver.run(launches, torch.get_num_threads())
