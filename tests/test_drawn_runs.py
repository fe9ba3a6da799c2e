"""Drawn training runs through every front end, each against an unbroken float32 run without the overflowed steps.

PRECISION_PLUGIN_TEST_DRAWS sets how many are drawn for each front end.
"""

import copy
import os
from typing import NamedTuple

from support.devices import DEVICE
from support.harness import EXACT, Wide, batches, mse, overflow, weights

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from lightning_fabric import Fabric
from torch import nn

from precision_plugin import amp
from precision_plugin.fabric import AmpPrecision as FabricPlugin
from precision_plugin.fp16_utils import FP16_Optimizer, network_to_half

DRAWS = int(os.environ.get("PRECISION_PLUGIN_TEST_DRAWS", 40))
DATA = [(x.to(DEVICE), y.to(DEVICE)) for _, x, y in batches(3)]
PLUGINS = [
    EXACT,
    {**EXACT, "fuse_optimizers": False},
    {**EXACT, "loss_scale": "adaptive"},
    dict(precision="32-true", fuse_optimizers=True),
    dict(precision="16-mixed"),
    dict(precision="16-true"),
    dict(precision="bf16-true"),
]


class Backward(NamedTuple):
    path: list[int]
    loss_id: int
    overflows: bool


class Program(NamedTuple):
    epochs: list[list[list[Backward]]]  # the steps of each epoch, and the backwards of each step
    hooks: dict[str, str]
    clip: float | None
    to_none: bool
    optimizer: str
    shared: bool
    frozen_from: int  # these three are epochs
    grows_at: int
    resumes_at: int


def programs(steps):
    paths = st.lists(st.integers(0, 3), max_size=3, unique=True)
    backward = st.builds(Backward, paths, st.integers(0, 1), st.sampled_from([False] * 6 + [True]))
    epoch = st.lists(st.lists(backward, min_size=1, max_size=3), min_size=1, max_size=steps)
    places = st.sampled_from(["after backward", "before step", "pre-hook", "batch end"])
    hooks = st.dictionaries(places, st.sampled_from(["read", "halve", "replace", "drop", "sanitise"]), max_size=3)
    flag, moment = st.booleans(), st.integers(1, 4)
    return st.builds(
        Program, st.lists(epoch, min_size=2, max_size=4), hooks, st.sampled_from([None, 0.2]), flag,
        st.sampled_from(["sgd", "subclass", "adamw"]), flag, moment, moment, moment,
    )  # fmt: skip


class Subclass(torch.optim.SGD):
    pass


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.head = nn.ModuleList(Wide(8, 8) for _ in range(3)), nn.Linear(8, 4)
        self.a, self.b = nn.Parameter(torch.randn(8) / 4), nn.Parameter(torch.randn(8) / 4)

    def forward(self, x, path, shared):
        for layer in [self.layers[index] for index in path if index < len(self.layers)]:
            x = layer(x).tanh()
        return self.head(x) + (x @ (self.a.view(8, 1) + self.b.view(8, 1)) / 4 if shared else 0)


class Script:
    """What the user's code does, whichever front end runs it. In float32 it leaves out the spoilt steps."""

    def __init__(self, program, ours):
        self.program, self.ours, self.net = program, ours, Net().to(DEVICE)
        self.read, self.spoilt = [], False

    def make_optimizer(self):
        late = [*self.net.layers[3:].parameters()]
        groups = [{"params": [p for p in self.net.parameters() if all(p is not other for other in late)]}]
        groups += [{"params": late}] if late else []
        if self.program.optimizer == "adamw":
            optimizer = torch.optim.AdamW(groups, lr=0.1, eps=0.3)
        else:
            optimizer = (Subclass if self.program.optimizer == "subclass" else torch.optim.SGD)(groups, 0.2, 0.5)
        if "pre-hook" in self.program.hooks:
            optimizer.register_step_pre_hook(lambda *_: self.hook("pre-hook"))
        return optimizer

    def grow(self):
        torch.manual_seed(1)
        self.net.layers.append(Wide(8, 8).to(DEVICE))

    def begin_epoch(self, epoch, optimizer):
        self.net.layers[1].requires_grad_(epoch < self.program.frozen_from)
        if epoch == self.program.grows_at:
            self.grow()
            optimizer.add_param_group({"params": [*self.net.layers[3].parameters()]})

    def loss(self, model, backward, number):
        x, y = DATA[number]
        return overflow(mse(model(x, backward.path, self.program.shared), y), backward.overflows and self.ours)

    def hook(self, place):
        action = self.program.hooks.get(place)
        held = [p for p in self.net.parameters() if p.grad is not None]
        if action == "read" and not self.spoilt and all(p.grad.isfinite().all() for p in held) and held:
            self.read.append(float(sum(p.grad.float().square().sum() for p in held)) ** 0.5)
        for p in self.net.head.parameters() if self.net.head.bias.grad is not None else ():
            if action == "halve":
                p.grad.mul_(0.5)
            elif action == "replace":
                p.grad = -p.grad / 2
        for p in held if action == "sanitise" else ():
            p.grad.nan_to_num_(1, 1, 1)
        if action == "drop":
            self.net.layers[0].weight.grad = None

    def steps(self, epoch, model, optimizer, backward, inline_hooks):
        for step in self.program.epochs[epoch]:
            self.spoilt = any(one.overflows for one in step)
            optimizer.zero_grad(set_to_none=self.program.to_none)
            for number, one in enumerate(step):
                backward(self.loss(model, one, number), one.loss_id)
                if inline_hooks:
                    self.hook("after backward")
            if inline_hooks:
                self.hook("before step")
            if self.program.clip:
                nn.utils.clip_grad_value_(
                    [p for p in self.net.parameters() if p.grad is not None], self.program.clip / 8
                )
            if self.ours or not self.spoilt:
                optimizer.step()
            self.hook("batch end")


def with_trainer(host, program, plugin, manual):
    """An epoch is one batch in manual optimization, and else one accumulation window."""
    names = {"after backward": "on_after_backward", "before step": "on_before_optimizer_step"}
    names |= {} if manual else {"batch end": "on_train_batch_end"}

    def fit(epochs, path=None):
        script = Script(program, plugin is not None)

        def on_train_epoch_start(self):
            script.begin_epoch(self.current_epoch, self.trainer.optimizers[0])

        def on_load_checkpoint(self, checkpoint):
            if "net.layers.3.bias" in checkpoint["state_dict"]:
                script.grow()

        def training_step(self, batch, index):
            if manual:

                def backward(loss, loss_id):
                    self.manual_backward(loss, **({"loss_id": loss_id} if plugin else {}))

                return script.steps(self.current_epoch, self.net, self.optimizers(), backward, inline_hooks=False)
            (step,) = program.epochs[self.current_epoch]
            script.spoilt = any(one.overflows for one in step)
            present = index < len(step) and (script.ours or not script.spoilt)
            return script.loss(self.net, step[index], index) if present else None

        methods = {
            names[place]: lambda *_, place=place: script.hook(place) for place in program.hooks if place in names
        }
        methods |= {m.__name__: m for m in (on_train_epoch_start, on_load_checkpoint, training_step)}
        module = host.module(lambda: script.net, lambda _: script.make_optimizer(), manual=manual, **methods)
        options = {} if manual else dict(accumulate_grad_batches=3, gradient_clip_val=program.clip)
        return script, host.fit(plugin, module, 1 if manual else 3, path, max_epochs=epochs, **options)

    count, read, path = len(program.epochs), [], None
    if program.resumes_at < count:
        script, run = fit(program.resumes_at)
        run.trainer.save_checkpoint(path := "a.ckpt")
        read = script.read
    script, run = fit(count, path)
    return weights(script.net), read + script.read, getattr(run.plugin, "skipped_steps", 0)


def with_loop(program, plugin, front_end):
    def set_up(script, saved):
        model, optimizer = script.net, script.make_optimizer()
        owner, backward = None, lambda loss, _: loss.backward()
        if plugin and front_end == "fabric":
            owner = FabricPlugin(**plugin)
            fabric = Fabric(accelerator=DEVICE, devices=1, plugins=owner)
            model, optimizer = fabric.setup(model, optimizer)
            backward = lambda loss, loss_id: fabric.backward(loss, loss_id=loss_id)  # noqa: E731
        elif plugin and front_end == "amp":
            options, owner = dict(plugin), amp
            precision = options.pop("precision")
            level = "O0" if precision == "32-true" else "O1" if "mixed" in precision else "O2"
            half = torch.bfloat16 if "bf" in precision else torch.float16
            amp.initialize(model, optimizer, opt_level=level, half_dtype=half, num_losses=2, **options)

            def backward(loss, loss_id):
                with amp.scale_loss(loss, optimizer, loss_id) as scaled:
                    scaled.backward()
        elif plugin:
            network_to_half(model)
            optimizer = FP16_Optimizer(optimizer, dynamic_loss_scale=True, dynamic_loss_args=dict(init_scale=1024))
            backward = lambda loss, _: optimizer.backward(loss)  # noqa: E731
        parts = [script.net, optimizer, *filter(None, [owner])]
        for part, state in zip(parts, saved or [], strict=False):
            part.load_state_dict(state)
        return model, optimizer, backward, parts

    script = Script(program, plugin is not None)
    model, optimizer, backward, parts = set_up(script, None)
    for epoch in range(len(program.epochs)):
        if epoch == program.resumes_at:
            saved, read = copy.deepcopy([part.state_dict() for part in parts]), script.read
            script = Script(program, plugin is not None)
            script.read = read
            if epoch > program.grows_at:
                script.grow()
            model, optimizer, backward, parts = set_up(script, saved)
        script.begin_epoch(epoch, optimizer)
        script.steps(epoch, model, optimizer, backward, inline_hooks=True)
    return weights(script.net), script.read, getattr(parts[-1], "skipped_steps", None)


@pytest.mark.filterwarnings("ignore:.*module\\(s\\) in eval mode", "ignore:precision-plugin skipped")
@pytest.mark.parametrize("front_end", ["automatic", "manual", "fabric", "amp", "fp16_utils"])
@settings(max_examples=DRAWS, phases=[Phase.generate])  # shrinking a whole run takes minutes
@given(data=st.data())
def test_drawn_runs(host, front_end, data):
    program = data.draw(programs(steps=1 if front_end == "automatic" else 3))
    plugin = dict(precision="16-true") if front_end == "fp16_utils" else data.draw(st.sampled_from(PLUGINS))
    plugin = {"init_scale": 256.0, "growth_interval": 2, "diagnose": False, **plugin}
    if front_end == "fp16_utils":  # its optimizer's state names the half parameters, so they must all be there at once
        program = program._replace(grows_at=9)
    if front_end == "automatic" and "pre-hook" in program.hooks:  # there it sees what the last step left
        program = program._replace(hooks={**program.hooks, "pre-hook": "halve"})

    if front_end == "automatic" and program.shared:  # torch's clip_grad_norm_ would multiply shared memory twice
        program = program._replace(clip=None)

    if program.shared and not program.to_none:  # torch adds twice to shared memory that it kept, but not after a resume
        program = program._replace(resumes_at=9)

    def run(program, plugin):
        if front_end in ("automatic", "manual"):
            return with_trainer(host, program, plugin, front_end == "manual")
        return with_loop(program, plugin, front_end)

    (found, read, skipped), (expected, expected_read, _) = (
        run(program, plugin),
        run(program._replace(resumes_at=9), None),
    )
    within = {"32": 1e-4, "16": 0.01, "bf": 0.08}[plugin["precision"][:2]]
    start = Script(program, False)
    start.grow()
    moved = sum((value - weights(start.net)[name]).square().sum() for name, value in expected.items()) ** 0.5
    assert found.keys() == expected.keys()
    assert sum((found[name] - value).square().sum() for name, value in expected.items()) ** 0.5 <= within * moved
    assert read == pytest.approx(expected_read, rel=within)
    assert skipped in (None, sum(any(one.overflows for one in step) for epoch in program.epochs for step in epoch))
