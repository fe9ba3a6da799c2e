"""What a program hands to a host, and how it names its sizes."""

import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor, nn

Arguments = tuple[int, ...]


class Program(NamedTuple):
    """A training program without its loop.

    Attributes:
        networks: The modules that the host prepares.
        batch: The tensors that every batch consists of.
        losses: The first trains the first network, the second the second, and so on, each with an optimizer of its
            own. A loss is called with all networks, as the host has prepared them, and then the batch's tensors.
        optimizer: A class to use in the place of AdamW.
        after_batch: What the program does after the last step of each batch.
        copies: Modules that the program holds but never calls, such as a weight average.
        learning_rate: The default is so low that no program learns its one batch by heart while it is timed.
    """

    networks: Sequence[nn.Module]
    batch: Sequence[Tensor]
    losses: Sequence[Callable[..., Tensor]]
    optimizer: type[torch.optim.Optimizer] | None = None
    after_batch: Callable[[], object] = lambda: None
    copies: Sequence[nn.Module] = ()
    learning_rate: float = 1e-5


class Workload(NamedTuple):
    """A function that builds a program, and its arguments for each size."""

    build: Callable[..., Program]
    sizes: dict[str, Arguments]


def sized(
    toy: Arguments, small: Arguments, large: Arguments, gpu: Arguments, **more: Arguments
) -> Callable[..., Workload]:
    """Give a function its sizes. `toy` is for rehearsals and tests, and `gpu` takes the place of `large` on a GPU."""
    return lambda build: Workload(build, dict(toy=toy, small=small, large=large, gpu=gpu, **more))


def workloads_in(*modules: ModuleType) -> dict[str, Workload]:
    named = [pair for module in modules for pair in vars(module).items()]
    return {name.replace("_", "-"): one for name, one in named if isinstance(one, Workload)}


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def classification(model: nn.Module, *batch: Tensor) -> Tensor:
    """The batch is the model's inputs, and then the labels."""
    return nn.functional.cross_entropy(model(*batch[:-1]), batch[-1])


def regression(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.mse_loss(model(inputs), targets)
