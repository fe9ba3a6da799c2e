"""The memory that each setting needs, for `doctor`."""

import argparse
import math
import re

import torch

from precision_plugin._kernels import codes

_UNITS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12, "thousand": 1e3, "million": 1e6, "billion": 1e9}


def parameter_count(text: str) -> float:
    parts = re.fullmatch(r"(\d{1,3}(?:[,_]\d{3})+|\d*\.?\d+(?:e\+?\d{1,2})?)\s*([a-z]*)", text.strip().lower())
    count = float(parts[1].replace(",", "")) * _UNITS.get(parts[2], 0) if parts else 0
    if not 1 <= count < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is no count of parameters. Write it as 124M, 1.5B or 7000000000.")
    return count


def _size(count: float) -> str:
    unit, name = next(
        pair for pair in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (0, "")) if count >= pair[0]
    )
    return f"{count / unit:.1f} {name}" if unit else f"{count:.0f} B"


def table(count: float) -> str:
    coded = codes.blank(codes.BLOCK, 2, torch.device("meta")).numel() / codes.BLOCK
    settings = {  # bytes for weight, master, gradient and state
        '"32-true", "16-mixed" or "bf16-mixed"': 4 + 0 + 4 + 8,
        '"16-true"': 2 + 4 + 2 + 8,
        '"bf16-true"': 2 + 2 + 2 + 8,
        '"bf16-true", stochastic_rounding=True': 2 + 0 + 2 + 8,
        '"bf16-mixed", state_bits=8': 4 + 0 + 4 + coded,
        '"bf16-true", state_bits=8': 2 + 2 + 2 + coded,
        '"bf16-true", state_bits=8, stochastic_rounding=True': 2 + 0 + 2 + coded,
    }
    rows = [f"  {name:<52} {size:5.1f} bytes each {_size(size * count):>10}" for name, size in settings.items()]
    head = f"weights, gradients and AdamW's state of {count:,.0f} parameters; activations come on top:"
    return "\n".join([head, *rows])
