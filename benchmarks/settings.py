"""The plugins that the memory benchmarks compare. Each of the last four adds to the one before."""

from collections.abc import Callable
from functools import partial

from pytorch_lightning.plugins import HalfPrecision, Precision

from precision_plugin import AmpPrecision

_ROUNDED = partial(AmpPrecision, "bf16-true", state_bits=8, stochastic_rounding=True)
SETTINGS: dict[str, Callable[[], Precision]] = {
    "float32, no plugin": Precision,
    "Lightning's `bf16-true`": partial(HalfPrecision, "bf16-true"),
    "`bf16-mixed`": partial(AmpPrecision, "bf16-mixed"),
    "`16-true`": partial(AmpPrecision, "16-true"),
    "`bf16-true`": partial(AmpPrecision, "bf16-true"),
    "and `state_bits=8`": partial(AmpPrecision, "bf16-true", state_bits=8),
    "and `stochastic_rounding`": _ROUNDED,
    "and `compact_checkpoints`": partial(_ROUNDED, compact_checkpoints=True),
    "and `step_in_backward`": partial(_ROUNDED, compact_checkpoints=True, step_in_backward=True),
}
