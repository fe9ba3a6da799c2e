"""The ways to save activation memory: their time and peak in a Trainer, over those under Lightning's `bf16-mixed`.

    OMP_NUM_THREADS=1 python benchmarks/activations.py [MODEL ...] [--size large] [--settings recomputed compiled]
    PRECISION_PLUGIN_TEST_DEVICE=cuda python tests/on_device.py benchmarks/activations.py --size tall --rounds 1

The second command gives a device's peaks. "checkpointed" repeats each block, and "compiled" is `torch.compile`.
Both run under Lightning's plugin.
"""

import argparse
import functools
import sys

import measuring
import workloads
from hosts import Contender
from measuring import IS_SIMULATED
from programs import measure
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from turns import Contest, Job

BLOCKS = ("GPT2Block", "LlamaDecoderLayer", "ViTLayer", "ResNetBottleNeckLayer", "ResnetBlock2D")


def checkpointed(network: nn.Module) -> None:
    if isinstance(network, nn.Sequential):
        network.forward = functools.partial(checkpoint_sequential, list(network), 3, use_reentrant=False)
    for block in [module for module in network.modules() if type(module).__name__ in BLOCKS]:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def compiled(network: nn.Module) -> None:
    """Triton cannot serve the simulated device. There the compiler chooses what to save, but fuses nothing."""
    network.compile(backend="aot_eager_decomp_partition" if IS_SIMULATED else "inductor")


SETTINGS = {
    "plugin": Contender("bf16-mixed", {}),
    "recomputed": Contender("bf16-mixed", dict(recompute_activations=True)),
    "8-bit": Contender("bf16-mixed", dict(activation_bits=8)),
    "checkpointed": Contender("bf16-mixed", change=checkpointed),
    "compiled": Contender("bf16-mixed", change=compiled),
}


def main() -> int:
    models = [name.removeprefix("heavy-") for name in workloads.HEAVY]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(models))
    parser.add_argument("--size", choices=["toy", "small", "large", "tall", "wide"], default="large")
    parser.add_argument("--settings", nargs="+", choices=list(SETTINGS), default=list(SETTINGS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(models):
        parser.error(f"there is no model {unknown.pop()!r}; choose from {', '.join(models)}")
    for workload in workloads.HEAVY.values() if IS_SIMULATED else ():
        workload.sizes["gpu"] = workload.sizes["large"]  # a GPU's sizes would not fit into the host's memory
    jobs = [Job(f"heavy-{name}", arguments.size, "trainer") for name in arguments.models or models]
    with Contest([Contender("bf16-mixed"), *(SETTINGS[name] for name in arguments.settings)]) as contest:
        print(measuring.hardware(), end="\n\n")
        return int(measure(contest, jobs, arguments.settings, arguments.rounds)[1])


if __name__ == "__main__":
    sys.exit(main())
