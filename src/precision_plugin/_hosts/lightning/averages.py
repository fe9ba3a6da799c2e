"""Support for callbacks that average weights.

These callbacks copy the model before the plugin sees it, so the copy has the model's original dtype.
"""

from typing import Any

from torch import nn

from precision_plugin._trees import HALF


def _shapes(module: nn.Module) -> list[tuple[int, ...]]:
    return [p.shape for p in module.parameters() if not nn.parameter.is_lazy(p)]


def half_copies(trainer: Any) -> list[tuple[Any, nn.Module]]:
    """Return the callbacks' 16-bit copies of the model or of a submodule, each paired with its callback."""
    held = [(callback, one) for callback in trainer.callbacks for one in vars(callback).values()]
    half = [
        pair for pair in held if isinstance(pair[1], nn.Module) and any(p.dtype in HALF for p in pair[1].parameters())
    ]
    parts = list(trainer.lightning_module.modules()) if half else []
    shapes = list(map(_shapes, parts))
    return [(callback, module) for callback, module in half if module not in parts and _shapes(module) in shapes]


def load_again(lightning: Any, trainer: Any, saved: dict[str, Any]) -> None:
    """Load the checkpoint into Lightning's averaging callbacks a second time.

    They first loaded it while their copy and the model were still in 16 bits, which rounded the averages.
    """
    for callback, _ in half_copies(trainer):
        state = saved.get("callbacks", {}).get(callback.state_key)
        if isinstance(callback, lightning.callbacks.WeightAveraging):
            callback.on_load_checkpoint(trainer, trainer.lightning_module, saved)
        elif isinstance(callback, lightning.callbacks.StochasticWeightAveraging) and state:
            callback.load_state_dict(state)
