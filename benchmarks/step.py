"""Times unscale, clip, update and scale update inside a real `Trainer.fit`, beside torch's best.

    python benchmarks/step.py [case ...] [--no-compile] [--rounds 5]

The clock runs from the end of backward to the end of the plugin's step. Contenders take turns,
one short fit each per round. The floor is the bytes that two passes must move, over the
bandwidth of an in-place multiplication measured right after each of our fits. On a GPU, every
other step is timed behind queued work, and gets columns of its own.
"""

import argparse
import contextlib
import functools
import gc
import math
from collections import defaultdict
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import measuring
import peers
import pytorch_lightning as pl
import shapes
import torch
from measuring import DEVICE, GPU, Moment
from torch import Tensor, nn
from torch.autograd import Variable
from torch.optim import SGD, Adagrad, AdamW

from precision_plugin import AmpPrecision
from precision_plugin._shims.tensors import as_stored
from precision_plugin.optim import FusedLAMB, FusedLion, FusedMixedPrecisionLamb, FusedNovoGrad

WARM_UP = 3


class Case(NamedTuple):
    shapes: shapes.Shapes
    optimizer: Callable[..., torch.optim.Optimizer] = AdamW
    traffic: int = 32  # bytes per parameter
    precision: str = "16-mixed"
    only: tuple[str, ...] | None = None
    repeats: int = 1  # of the rounds
    ours: Callable[..., torch.optim.Optimizer] | None = None  # for a rule that torch lacks
    options: dict[str, Any] = {}  # noqa: RUF012  # the plugin's


# A shared machine's bandwidth drifts, so the closest contenders run next to each other.
ON_TORCH = "ours, torch back end"
EVERYONE = ("ours, with a hook", "ours", "torch fused", ON_TORCH, "torch.compile", "torch foreach", "lightning")
PAIR = ["ours", "torch fused"]
RULE = ("torch fused", "ours", "torch.compile", "torch foreach")
SMALLEST = dict(state_bits=8, stochastic_rounding=True)
CASES = {
    "gpt2": Case(shapes.gpt2()),
    "small": Case([(1024,)] * 1000, repeats=3),
    "resnet50-sgd": Case(shapes.resnet50(), functools.partial(SGD, momentum=0.9), 24),
    "bert-lamb": Case(shapes.bert_base(), peers.LAMB, 44, ours=functools.partial(FusedLAMB, max_grad_norm=None)),
    "gpt2-bf16": Case(shapes.gpt2(), traffic=28, precision="bf16-true"),
    "gpt2-8-bits": Case(shapes.gpt2(), traffic=12, precision="bf16-true", only=("ours",), options=SMALLEST),
    "gpt2-lion": Case(shapes.gpt2(), peers.LION, 24, only=RULE, ours=FusedLion),
    "gpt2-adagrad": Case(shapes.gpt2(), Adagrad, 24, only=RULE),
    "gpt2-novograd": Case(shapes.gpt2(), peers.NOVOGRAD, 24, only=RULE, ours=FusedNovoGrad),
    "gpt2-bf16-lamb": Case(
        shapes.gpt2(),
        peers.LAMB,
        40,
        "bf16-true",
        RULE,
        ours=functools.partial(FusedMixedPrecisionLamb, max_grad_norm=None),
    ),
    "resnet50": Case(shapes.resnet50(), only=(*PAIR, ON_TORCH)),
    "bert": Case(shapes.bert_base(), only=(*PAIR, ON_TORCH)),
    "gpt2-1.5b": Case(shapes.gpt2(1600, 48), only=(*PAIR, "lightning")),
}


class Gradients(torch.autograd.Function):
    """A backward that costs little and leaves new gradients, with a norm that needs clipping."""

    @staticmethod
    def forward(ctx: Any, *params: Tensor) -> Tensor:
        ctx.params = params
        return torch.zeros((), device=DEVICE)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, ...]:
        with as_stored():  # as a product's backward reads a half weight
            return tuple(p.detach() * scale for p in ctx.params)


class Module(pl.LightningModule):
    def __init__(self, case: Case, make: Callable[..., torch.optim.Optimizer], dtype: torch.dtype) -> None:
        super().__init__()
        values = (torch.empty(shape, device=DEVICE, dtype=dtype).uniform_(-0.1, 0.1) for shape in case.shapes)
        self.weights, self.make = nn.ParameterList(values), make
        self.times: list[tuple[bool, float]] = []  # with whether the GPU was busy

    def training_step(self, batch: object, index: int) -> Tensor:
        return Gradients.apply(*self.weights)

    def start(self) -> None:
        self.in_use = measuring.reset_peak() if self.global_step == 1 else 0
        self.busy = GPU and self.global_step % 2 == 1
        self.started = measuring.start(self.busy)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.make(self.parameters())

    def stop(self, optimizer: torch.optim.Optimizer) -> None:
        if self.global_step >= WARM_UP:
            self.times.append((self.busy, Moment() - self.started))
        if self.global_step == 1:
            state = [t for one in optimizer.state.values() for t in dict.values(one)]
            self.memory = sum(t.nbytes for t in state), max(0, measuring.peak() - self.in_use)

    def cpu(self) -> "Module":
        return self  # the Trainer's teardown need not copy it


class Watching(Module):
    def on_before_optimizer_step(self, optimizer: object) -> None:
        """Its mere presence makes the plugin unscale in memory."""


def timed(plugin: Any) -> Any:
    class Timed(type(plugin)):
        def backward(self, loss: Tensor, model: Module, *arguments: Any) -> None:
            with loss.register_hook(lambda _: Variable._execution_engine.queue_callback(model.start)):  # at its end
                super().backward(loss, model, *arguments)

        def optimizer_step(self, optimizer: Any, model: Module, **arguments: Any) -> None:
            super().optimizer_step(optimizer, model=model, **arguments)
            model.stop(getattr(self, "optimizer", optimizer))

    plugin.__class__ = Timed
    return plugin


def set_up(case: Case, name: str) -> tuple[Module, Any]:
    half = case.precision == "bf16-true"
    if name.startswith("ours"):
        make = case.ours or case.optimizer
        module = (Watching if "hook" in name else Module)(case, make, torch.float32)
        return module, timed(AmpPrecision(case.precision, **case.options))
    if name == "lightning":
        plugin = pl.plugins.MixedPrecision(case.precision.replace("true", "mixed"), DEVICE)
        return Module(case, case.optimizer, torch.float32), timed(plugin)
    module = Module(case, SGD, torch.bfloat16 if half else torch.float32)
    make = functools.partial(case.optimizer, **({"fused": True} if name == "torch fused" else {"foreach": True}))
    return module, timed((peers.Compiled if name == "torch.compile" else peers.HandWritten)(make, list(module.weights)))


def bandwidth() -> float:
    """Bytes per second of an in-place multiplication; on a GPU, of a copy if that is faster."""
    values = torch.rand(2**29 if GPU else 2**27, device=DEVICE)
    jobs = [lambda: values.mul_(1.0001), *([functools.partial(values.clone().copy_, values)] if GPU else [])]

    def seconds(job: Callable[[], object]) -> float:
        started = measuring.start(busy=True)
        job()
        return Moment() - started

    return 2 * values.nbytes / min(median(seconds(job) for _ in range(7)) for job in jobs)


class Result(NamedTuple):
    times: dict[str, float]
    behind_work: dict[str, float]  # on a GPU
    memory: dict[str, tuple[int, int]]
    floor: float


def run(case: Case, names: list[str], rounds: int) -> Result:
    count = sum(map(math.prod, case.shapes))
    times, memory, speeds = {False: defaultdict(list), True: defaultdict(list)}, {}, []
    compiled = functools.cache(functools.partial(set_up, case))  # so that it is compiled once
    for _ in range(rounds):
        for name in names:
            module, plugin = compiled(name) if name == "torch.compile" else set_up(case, name)
            clip = None if isinstance(plugin, peers.HandWritten) else peers.MAX_NORM
            batches = range(WARM_UP + (20 if GPU else 4 if count > 1e7 else 40))
            with measuring.torch_back_end() if name == ON_TORCH else contextlib.nullcontext():
                measuring.trainer(plugin, max_epochs=1, gradient_clip_val=clip).fit(module, batches)
                assert (getattr(plugin, "backend", None) == "torch") == (name == ON_TORCH)
            assert not getattr(plugin, "skipped_steps", 0)
            for busy, seconds in module.times:
                times[busy][name].append(seconds)
            memory[name], module.times = module.memory, []
            del module, plugin
            gc.collect()
            if name == "ours":
                speeds.append(bandwidth())
    torch.compiler.reset()
    idle, behind_work = ({name: median(own) for name, own in times[busy].items()} for busy in (False, True))
    return Result(idle, behind_work, memory, count * case.traffic / median(speeds))


def print_result(title: str, result: Result) -> None:
    def cells(times: dict[str, float], name: str) -> list[str]:
        return [f"{1e3 * times[name]:.2f}", f"{times[name] / times['ours']:.2f}", f"{result.floor / times[name]:.0%}"]

    clocks = {"ms": result.times} | ({"ms behind work": result.behind_work} if GPU else {})
    header = [cell for clock in clocks for cell in (clock, "times ours", "of the floor's speed")]
    rows = [
        [name, *(cell for times in clocks.values() for cell in cells(times, name)), *(f"{b / 1e6:.0f}" for b in used)]
        for name, used in result.memory.items()
    ]
    measuring.print_table([f"{title}, floor {1e3 * result.floor:.2f} ms", *header, "state MB", "peak on top MB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()!r}; choose from {', '.join(CASES)}")
    print(measuring.hardware(), end="\n\n")
    for title in arguments.cases or [title for title in CASES if title != "gpt2-1.5b" or GPU]:
        case = CASES[title]
        names = case.only or EVERYONE
        left_out = ["torch.compile"] * arguments.no_compile + ["torch fused"] * (case.ours is not None)
        result = run(case, [name for name in names if name not in left_out], case.repeats * arguments.rounds)
        print_result(title, result)


if __name__ == "__main__":
    main()
