"""Carries the plugin's state from spawned or forked workers back to their parent, since Lightning does not."""

import json
import os
from typing import Any

import torch

_CAPACITY = 1 << 17


class Mailbox:
    """A buffer in shared memory, which stays shared when the workers get their copy of the plugin."""

    def __init__(self) -> None:
        self._parent = os.getpid()
        self._bytes = torch.zeros(_CAPACITY, dtype=torch.uint8, device="cpu").share_memory_()

    def post(self, state: dict[str, Any]) -> None:
        letter = bytearray(json.dumps(state).encode().ljust(_CAPACITY))
        self._bytes.copy_(torch.frombuffer(letter, dtype=torch.uint8))

    def collect(self) -> dict[str, Any] | None:
        if os.getpid() != self._parent or not self._bytes[0]:
            return None
        state: dict[str, Any] = json.loads(bytes(self._bytes.tolist()))
        self._bytes.zero_()
        return state
