"""apex's `amp` for plain training loops: `from precision_plugin import amp`.

docs/apex.md lists the differences from apex.
"""

from precision_plugin.amp import _amp_state as _amp_state
from precision_plugin.amp._casts import (
    disable_casts,
    float_function,
    half_function,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from precision_plugin.amp._handle import init
from precision_plugin.amp._initialize import initialize
from precision_plugin.amp._training import load_state_dict, master_params, scale_loss, state_dict

__all__ = [
    "disable_casts", "float_function", "half_function", "init", "initialize", "load_state_dict", "master_params",
    "promote_function", "register_float_function", "register_half_function", "register_promote_function",
    "scale_loss", "state_dict",
]  # fmt: skip
