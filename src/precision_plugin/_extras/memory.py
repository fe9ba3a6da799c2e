"""Estimates the memory that each setting needs, for the `doctor` command."""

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


def _peaks(weight: float, master: float, state: float, rounds: bool = False) -> tuple[float, float, float]:
    """Return the peak bytes per parameter: in plain steps, with accumulation, and while a portable checkpoint is saved.

    The arguments are the bytes per parameter of the weight, its master and the optimizer's state, and `rounds` stands
    for stochastic rounding. The save is assumed to follow accumulation. A portable checkpoint shares the weights and
    moments that the run holds in float32, and needs additional memory for the others.
    """
    is_half = weight == 2
    # In mixed precision, the weights' 16-bit casts exist at the same time as the last step's float32 gradients.
    steps = weight + master + (2 if is_half else 4 + 2) + state
    summed = weight + master + (2 if rounds else 4) + state
    return steps, max(steps, summed), summed + (4 - master) * is_half + 8 * (state != 8)


def table(count: float) -> str:
    coded = codes.blank(codes.BLOCK, 2, torch.device("meta")).numel() / codes.BLOCK
    least, resuming = 2 + coded, 4 + 2 + coded  # a resume holds the float32 model beside the compact file
    settings = {
        "float32, no plugin": (16, 16, 28),
        'Lightning\'s "bf16-true" (loses small updates)': (8, 8, 14),
        '"16-mixed" or "bf16-mixed"': _peaks(4, 0, 8),
        '"16-true"': _peaks(2, 4, 8),
        '"bf16-true"': _peaks(2, 2, 8),
        "  and state_bits=8": _peaks(2, 2, coded),
        "  and stochastic_rounding=True": _peaks(2, 0, coded, rounds=True),
        "  and compact_checkpoints=True": (least + 2, least + 2, resuming),
        "  and step_in_backward=True": (least + 2 / 16, None, resuming),
    }
    rows = [f"  {'':<46}{'steps':>18}{'accumulating':>18}{'whole run':>18}"]
    for name, (steps, summed, saving) in settings.items():
        sizes = steps, summed, max(summed or steps, saving)
        cells = ["refused" if size is None else f"{_size(size * count)} ({size:.1f})" for size in sizes]
        rows.append(f"  {name:<46}" + "".join(f"{cell:>18}" for cell in cells))
    head = f"the peak for {count:,.0f} parameters with AdamW, and in bytes each; activations come on top:"
    return "\n".join(
        [head, *rows, "A whole run also saves and resumes. Of a GPU's memory, that takes no more than steps."]
    )
