"""A weight that trains, or that user code writes, never loses digits, however it came to be half.

Runs are drawn from freezing, casting, writing, saving and resuming. Every change is smaller than a half weight's last
digit. The oracle is an unbroken float32 loop without the plugin, in which a cast does nothing.
PRECISION_PLUGIN_TEST_DRAWS sets how many runs are drawn for each host.
"""

import copy
import os
import shutil
from typing import NamedTuple

from support.devices import DEVICE
from support.harness import HALF_PRECISIONS, assert_same_update, batches, mse, weights
from support.huggingface import arguments, calling, forget_accelerate
from support.writes import WRITES

import pytest
import torch
import transformers
from accelerate import Accelerator
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from lightning_fabric import Fabric
from torch import nn

from precision_plugin import amp, fabric
from precision_plugin.huggingface import attach

DRAWS = int(os.environ.get("PRECISION_PLUGIN_TEST_DRAWS", 20))
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
X, Y = (tensor.to(DEVICE) for tensor in batches(1)[0][1:])
TARGET = torch.linspace(-2, 2, 256).view(16, 16).to(DEVICE)
MIDDLE = [1, 2, 3]


class Step(NamedTuple):
    frozen: frozenset[int]
    write: tuple[str, int] | None  # after the step, as is the cast
    casts: list[torch.dtype]
    resumes: bool  # the run is saved after this step, and goes on with a new model


class Program(NamedTuple):
    precision: str
    loaded: torch.dtype
    steps: list[Step]


layers = st.sampled_from(MIDDLE)
writes = st.none() | st.tuples(st.sampled_from(sorted(WRITES)), layers)
casts = st.sampled_from([[], [], [], [BF16], [F16], [BF16, F32], [F16, F32]])
steps = st.builds(Step, st.frozensets(layers), writes, casts, st.sampled_from([False, False, True]))
programs = st.builds(
    Program,
    st.sampled_from(HALF_PRECISIONS),
    st.sampled_from([BF16, BF16, F16, F32]),
    st.lists(steps, min_size=3, max_size=6),
)


class Net(nn.Module):
    def __init__(self, program, ours):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([nn.Linear(8, 16), *(nn.Linear(16, 16) for _ in MIDDLE), nn.Linear(16, 4)])
        self.to(program.loaded).to(program.loaded if ours else F32)
        self.steps, self.ours = program.steps, ours
        self.before(0)  # so a resumed model is frozen as the first one was, and not as the saved one

    def forward(self, x=X, labels=None):
        for layer in self.layers:
            x = layer(x).tanh()
        return dict(loss=mse(x, Y))

    def before(self, number):
        for index in MIDDLE:
            self.layers[index].requires_grad_(index not in self.steps[number].frozen)

    def after(self, number):
        _, write, casts, _ = self.steps[number]
        if write is not None:
            WRITES[write[0]](self.layers[write[1]], TARGET)
        for dtype in casts if self.ours else ():
            self.to(dtype)

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), 1e-3, momentum=0.5)


def loop(net, model, optimizer, backward, numbers):
    for number in numbers:
        net.before(number)
        optimizer.zero_grad()
        backward(model(X)["loss"])
        optimizer.step()
        net.after(number)


# Each host takes these steps with a new model, from the saved run unless they are the first, and then saves.


def under_a_trainer(host, net, precision, numbers):
    methods = dict(
        training_step=lambda self, *_: self.net()["loss"],
        on_train_epoch_start=lambda self: net.before(self.current_epoch),
        on_train_epoch_end=lambda self: net.after(self.current_epoch),
    )
    module = host.module(lambda: net, lambda _: net.optimizer(), **methods)
    run = host.fit(precision, module, 1, "saved.ckpt" if numbers.start else None, max_epochs=numbers.stop)
    run.trainer.save_checkpoint("saved.ckpt")


def under_fabric(host, net, precision, numbers):
    launcher = Fabric(accelerator=DEVICE, devices=1, plugins=(plugin := fabric.AmpPrecision(precision)))
    model, optimizer = launcher.setup(net, net.optimizer())
    state = dict(model=model, optimizer=optimizer, amp=plugin)
    if numbers.start:
        launcher.load("saved.ckpt", state)
    loop(net, model, optimizer, launcher.backward, numbers)
    launcher.save("saved.ckpt", state)


def under_amp(host, net, precision, numbers):
    def backward(loss):
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()

    level = dict(opt_level="O2" if "true" in precision else "O1", half_dtype=BF16 if "bf" in precision else F16)
    model, optimizer = amp.initialize(net.to(DEVICE), net.optimizer(), **level)
    parts = model, optimizer, amp
    for part, state in zip(parts, torch.load("saved.ckpt") if numbers.start else (), strict=False):
        part.load_state_dict(state)
    loop(net, model, optimizer, backward, numbers)
    torch.save([part.state_dict() for part in parts], "saved.ckpt")


def under_an_accelerator(host, net, precision, numbers):
    forget_accelerate()
    attach(accelerator := Accelerator(cpu=DEVICE == "cpu"), precision)
    model, optimizer = accelerator.prepare(net, net.optimizer())
    if numbers.start:
        accelerator.load_state("saved")
    loop(net, model, optimizer, accelerator.backward, numbers)
    accelerator.save_state("saved")
    accelerator.end_training()


def under_hugging_faces_trainer(host, net, precision, numbers):
    hooks = dict(
        on_step_begin=lambda _: net.before(trainer.state.global_step),
        on_step_end=lambda _: net.after(trainer.state.global_step - 1),
    )
    saving = dict(save_strategy="steps", save_steps=numbers.stop, max_steps=numbers.stop)
    args = arguments(**saving, lr_scheduler_type="constant", max_grad_norm=0.0, per_device_train_batch_size=1)
    data, optimizers = [dict(labels=0)] * 8, (net.to(DEVICE).optimizer(), None)
    trainer = transformers.Trainer(net, args, train_dataset=data, optimizers=optimizers, callbacks=calling(**hooks))
    attach(trainer, precision)
    trainer.train(resume_from_checkpoint=f"run/checkpoint-{numbers.start}" if numbers.start else None)


HOSTS = [under_a_trainer, under_fabric, under_amp, under_an_accelerator, under_hugging_faces_trainer]


@pytest.mark.both
@pytest.mark.filterwarnings("ignore:.*module\\(s\\) in eval mode")
@pytest.mark.parametrize("train", HOSTS)
@settings(max_examples=DRAWS, phases=[Phase.generate])  # shrinking a whole run takes minutes
@given(program=programs)
def test_no_weight_loses_digits(host, train, program):
    oracle, count = Net(program, ours=False).to(DEVICE), len(program.steps)
    start = weights(oracle)
    loop(oracle, oracle, oracle.optimizer(), torch.Tensor.backward, range(count))

    shutil.rmtree("run", ignore_errors=True)
    ends = sorted({count, *(number + 1 for number, step in enumerate(program.steps) if step.resumes)})
    for begin, end in zip([0, *ends], ends, strict=False):
        train(host, net := Net(program, ours=True), program.precision, range(begin, end))
    for model in (net, copy.deepcopy(net)):
        assert_same_update(weights(model), weights(oracle), start, 0.05)
