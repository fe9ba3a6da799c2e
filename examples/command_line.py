"""What the examples' command lines share."""

import warnings
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.cli import LightningCLI


def parse(module: type[LightningModule], cli: type[LightningCLI] = LightningCLI, **options: Any) -> LightningCLI:
    """Build the module and the Trainer from `--config` and flags, without running them."""
    for noise in (".*does not have many workers", ".*LeafSpec", ".*exists and is not empty", ".*`tensorboardX` has"):
        warnings.filterwarnings("ignore", noise)
    return cli(module, run=False, save_config_callback=None, **options)


def summary(trainer: Trainer) -> str:
    plugin = trainer.precision_plugin
    if not hasattr(plugin, "skipped_steps"):
        return f"precision {plugin.precision}, without AmpPrecision"
    scales = {entry["id"]: entry["scale"] for entry in plugin.state_dict()["scales"]}
    shown = ", ".join(f"{name} {plugin.get_scale(name):g}" for name in scales if name != 0) or f"{plugin.get_scale():g}"
    return (
        f"precision {plugin.precision}, scale {shown}, skipped steps {plugin.skipped_steps}, back end {plugin.backend}"
    )
