"""Trains a program under each host, with the plugin or with the host's own precision."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import measuring
import pytorch_lightning as pl
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from lightning_fabric import Fabric
from lightning_fabric import plugins as fabric_plugins
from measuring import DEVICE, GPU
from torch import Tensor, nn
from torch.optim import Optimizer
from workloads import Program

import precision_plugin
import precision_plugin.fabric
from precision_plugin import amp
from precision_plugin._shims.lightning import fabric_allows_backward
from precision_plugin.huggingface import attach

Batches = Iterable[Sequence[Tensor]]
SMALLEST = dict(state_bits=8, stochastic_rounding=True)


class Contender(NamedTuple):
    """A way to train.

    Attributes:
        precision: A name such as "bf16-mixed".
        options: The plugin's further arguments. If they are None, the host runs without the plugin.
        fused: Whether the host then gets torch's fused AdamW. The plugin always gets the plain one, as from a user.
        change: What is done to each network before the host gets it.
    """

    precision: str
    options: dict[str, Any] | None = None
    fused: bool = True
    change: Callable[[nn.Module], None] | None = None

    @property
    def dtype(self) -> torch.dtype:
        return {"16": torch.float16, "bf16": torch.bfloat16, "32": torch.float32}[self.precision.split("-")[0]]

    def can_train(self, program: Program) -> bool:
        """Moments in 8 bits exist only in our kernels."""
        return program.optimizer is None or "state_bits" not in (self.options or ())

    def optimizers(self, program: Program) -> list[Optimizer]:
        options = dict(fused=True) if self.fused and self.options is None and program.optimizer is None else {}
        kind, trained = program.optimizer or torch.optim.AdamW, program.networks[: len(program.losses)]
        return [kind(network.parameters(), lr=program.learning_rate, **options) for network in trained]

    def plugin(self, ours: type, lightnings: Any) -> Any:
        """Return the plugin for the Trainer or Fabric. `lightnings` is that host's module of plugins."""
        if self.options is not None:
            return ours(self.precision, **self.options)
        if self.dtype is torch.float32:
            return lightnings.Precision()
        if self.precision.endswith("true"):
            return lightnings.HalfPrecision(self.precision)
        return lightnings.MixedPrecision(self.precision, DEVICE)


class Module(pl.LightningModule):
    """A program with one loss runs under automatic optimization, and any other under manual optimization."""

    def __init__(self, program: Program, contender: Contender) -> None:
        super().__init__()
        self.program, self.contender = program, contender
        self.held = nn.ModuleList([*program.networks, *program.copies])
        self.automatic_optimization = len(program.losses) == 1

    def configure_optimizers(self) -> list[Optimizer]:
        return self.contender.optimizers(self.program)

    def training_step(self, batch: Sequence[Tensor], index: int) -> Tensor | None:
        if self.automatic_optimization:
            return self.program.losses[0](*self.program.networks, *batch)
        for loss, optimizer in zip(self.program.losses, self.optimizers(), strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss(*self.program.networks, *batch))
            optimizer.step()
        return None

    def on_train_batch_end(self, *_: object) -> None:
        self.program.after_batch()

    def cpu(self) -> "Module":
        return self  # the Trainer's teardown need not copy it


def under_trainer(program: Program, contender: Contender, batches: Batches, **options: object) -> None:
    plugin = contender.plugin(precision_plugin.AmpPrecision, pl.plugins)
    measuring.trainer(plugin, max_epochs=1, **options).fit(Module(program, contender), batches)


def _loop(
    program: Program,
    batches: Batches,
    networks: Sequence[nn.Module],
    optimizers: Sequence[Optimizer],
    backward: Callable[[Tensor, int], object],
    step: Callable[[Optimizer], object] = lambda optimizer: optimizer.step(),
    around_loss: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> None:
    """The loop that a user writes. `backward` is given a loss and its index."""
    for batch in batches:
        for index, (loss_of, optimizer) in enumerate(zip(program.losses, optimizers, strict=True)):
            optimizer.zero_grad()
            with around_loss():
                loss = loss_of(*networks, *batch)
            backward(loss, index)
            step(optimizer)
        program.after_batch()


def under_fabric(program: Program, contender: Contender, batches: Batches) -> None:
    plugin = contender.plugin(precision_plugin.fabric.AmpPrecision, fabric_plugins)
    fabric = Fabric(accelerator=DEVICE, devices=1, plugins=[plugin])
    networks = [fabric.setup_module(network) for network in program.networks]
    optimizers = [fabric.setup_optimizers(optimizer) for optimizer in contender.optimizers(program)]
    around_loss = contextlib.nullcontext
    if contender.options is None and len(program.losses) > 1:
        # Under its own precisions Fabric refuses `torch.autograd.grad`, which a critic's gradient penalty needs.
        around_loss = functools.partial(fabric_allows_backward, ["lightning_fabric"])
    _loop(program, batches, networks, optimizers, lambda loss, _: fabric.backward(loss), around_loss=around_loss)


def under_accelerate(program: Program, contender: Contender, batches: Batches) -> None:
    own = {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(contender.dtype, "no")
    accelerator = Accelerator(mixed_precision=own if contender.options is None else "no", cpu=not GPU)
    try:
        if contender.options is not None:
            attach(accelerator, contender.precision, **contender.options)
        prepared, count = accelerator.prepare(*program.networks, *contender.optimizers(program)), len(program.networks)
        _loop(program, batches, prepared[:count], prepared[count:], lambda loss, _: accelerator.backward(loss))
        accelerator.end_training()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)  # it would keep its precision for the whole process


def _under_autocast(program: Program, contender: Contender, batches: Batches) -> None:
    dtype = contender.dtype
    scaler = torch.amp.GradScaler(DEVICE, enabled=dtype is torch.float16)

    def step(optimizer: Optimizer) -> None:
        scaler.step(optimizer)
        scaler.update()

    def autocast() -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if dtype is torch.float32 else torch.autocast(DEVICE, dtype)

    optimizers = contender.optimizers(program)
    _loop(program, batches, program.networks, optimizers, lambda loss, _: scaler.scale(loss).backward(), step, autocast)


def under_amp(program: Program, contender: Contender, batches: Batches) -> None:
    """Without the plugin, this is a plain loop under `torch.autocast`, with a GradScaler for float16."""
    if contender.options is None:
        _under_autocast(program, contender, batches)
        return
    networks, optimizers = amp.initialize(
        list(program.networks),
        contender.optimizers(program),
        opt_level="O2" if contender.precision.endswith("true") else "O1",
        half_dtype=contender.dtype,
        num_losses=len(program.losses),
        **contender.options,
    )

    def backward(loss: Tensor, index: int) -> None:
        with amp.scale_loss(loss, optimizers[index], loss_id=index) as scaled:
            scaled.backward()

    _loop(program, batches, networks, optimizers, backward)
    amp.initialize(networks, optimizers, enabled=False)  # or the run would live on beside the next one


HOSTS: dict[str, Callable[[Program, Contender, Batches], None]] = {
    "trainer": under_trainer,
    "fabric": under_fabric,
    "attach": under_accelerate,
    "amp": under_amp,
}
