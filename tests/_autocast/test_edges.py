"""What a model hands to the user's step is float32. The oracle is the same program in float32."""

import dataclasses
import types

from support import loops
from support.devices import DEVICE
from support.harness import HALF_PRECISIONS, batches, mlp, mse

import pytest
import torch
from lightning_fabric import Fabric
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

from precision_plugin.fabric import AmpPrecision as FabricPlugin

pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute")


def body():
    """Its result is half."""
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)))


def areas(output):
    """The products pass 65504."""
    sides = 320 + 100 * output
    return (sides[:, :8] * sides[:, 8:] / 1e5 - 2).square().mean()


CALLS = {
    "itself": lambda self, x: self(x),
    "its forward": lambda self, x: self.forward(x),
    "a child": lambda self, x: self.net(x),
    "a child's forward": lambda self, x: self.net.forward(x),
    "a deep layer": lambda self, x: self.net[2][2](self.net[0](x)),
    "a slice": lambda self, x: self.net[:3](x),
}


def compare(host, precision, loss, net=body, **methods):
    run, _ = host.compare(precision, 3, net=net, training_step=lambda self, batch, _: loss(self, batch[1]), **methods)
    assert run.plugin.skipped_steps == 0
    return run


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("call", CALLS)
def test_areas_of_large_boxes(host, precision, call):
    compare(host, precision, lambda self, x: areas(CALLS[call](self, x)))


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_inside_the_model_it_stays_half(host, precision):
    def net():
        (model := body())[2][0].register_forward_hook(lambda module, args, output: seen.append(output.dtype))
        return model

    seen = []
    host.fit(precision, host.module(net, training_step=lambda self, batch, _: mse(self(batch[1]), 0)), 1)
    assert seen == [torch.bfloat16 if "bf" in precision else torch.float16]


@pytest.mark.both
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["step", "model", "nested in the step"])
def test_a_checkpoint_repeats_the_dtypes_that_it_had(host, reentrant, where):
    def repeated(function, x):
        return checkpoint(function, x.requires_grad_(), use_reentrant=reentrant)

    def forward(self, x):
        return repeated(lambda x: self.net(x).sin().tanh(), x)

    losses = {
        "step": lambda self, x: repeated(lambda x: areas(self.net(x)), x),
        "model": lambda self, x: areas(self(x)) + self.net[2](self.net[0](x)).square().mean(),
        "nested in the step": lambda self, x: repeated(lambda x: areas(repeated(lambda x: self.net(x).sin(), x)), x),
    }
    compare(host, "16-mixed", losses[where], forward=forward)


class Own(nn.Sequential):
    def forward(self, x):
        return super().forward(x)


class Breaks(nn.Sequential):
    def forward(self, x):
        hidden = self[1](self[0](x))
        torch._dynamo.graph_break()
        return self[2](hidden)


@pytest.mark.parametrize("how", ["step", "wrapper", "in place", "checkpoint in a graph", "graph in a checkpoint"])
def test_a_whole_graph_stays_whole(host, how):
    def compiled(function):
        return torch.compile(function, backend=counter, fullgraph=True)

    def net():
        model = Own(*body())
        if how == "in place":
            model.compile(backend=counter, fullgraph=True)
        return compiled(model) if how == "wrapper" else model

    def loss(self, x):
        return areas(self.net(x))

    torch.compiler.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    losses = {
        "step": compiled(loss),
        "checkpoint in a graph": compiled(lambda self, x: checkpoint(loss, self, x, use_reentrant=False)),
        "graph in a checkpoint": lambda self, x: checkpoint(small, self, x, use_reentrant=False),
    }
    small = compiled(lambda self, x: self.net(x).sin().square().mean())
    compare(host, "16-mixed", losses.get(how, loss), net)
    assert counter.frame_count >= 2  # one in float32, and one under the plugin


def test_a_model_that_breaks_the_graph(host):
    torch.compiler.reset()
    loss = torch.compile(lambda self, x: areas(self.net(x)), backend="aot_eager")
    compare(host, "16-mixed", loss, lambda: nn.Sequential(Breaks(*body())))


def test_many_kinds_of_compiled_blocks_each_get_their_graph(host):
    def block_forward(self, x):
        return nn.functional.linear(x, self.weight)

    def new_kind(number):
        """Dynamo limits the graphs of each code object, so each kind has its own, as classes in a file would."""
        code = block_forward.__code__.replace(co_name=f"forward_{number}")
        return type("Block", (nn.Linear,), {"forward": types.FunctionType(code, globals())})

    def net():
        kinds = map(new_kind, range(12))
        blocks = [kind(16, 16 + place, bias=False) for place, kind in enumerate(kinds)]
        for block in blocks:
            block.compile(backend=counter, fullgraph=True)
        return nn.ModuleList(blocks)

    def forward(self, x):
        return sum(block(x.repeat(1, 2))[:, :4] for block in self.net)

    torch.compiler.reset()
    counter = CompileCounter()
    host.fit("bf16-mixed", host.module(net, forward=forward), 2)
    assert counter.frame_count == 12


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    parts: dict


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_results_in_containers_are_kept_until_the_epoch_ends(host, stage):
    def forward(self, x):
        return Result(hidden := self.net(x), dict(rows=list(hidden + 30)))

    def step(self, batch, index):
        self.seen.extend((result := self(batch[1])).parts["rows"])
        result.scores.cpu().numpy()

    def total(plugin):
        module = host.module(body, forward=forward, validation_step=step, test_step=step, predict_step=step)
        getattr(host.trainer(plugin), stage)(module, torch.utils.data.DataLoader(batches(10), batch_size=None))
        return torch.cat(module.seen).sum().item()

    with pytest.warns(UserWarning, match="returned None") if stage == "predict" else torch.no_grad():
        assert total("16-mixed") == pytest.approx(total(None), rel=1e-3) == total("bf16-mixed")


def test_a_layer_that_a_plain_loop_calls_under_autocast():
    launcher = Fabric(accelerator=DEVICE, devices=1, plugins=FabricPlugin("bf16-mixed"))
    launcher.setup(model := loops.made(body))
    with launcher.autocast():
        output = model[2](torch.ones(2, 16, device=DEVICE))
    assert output.dtype is torch.float32 and torch.equal(output, output.bfloat16().float())


def test_a_library_can_read_the_forward_of_a_module(host):
    def on_train_start(self):
        self.seen.append((self.net.forward.__code__.co_varnames, self.net.forward.__self__))

    run = host.fit("bf16-true", host.module(lambda: Own(*mlp()), on_train_start=on_train_start), 1)
    assert run.module.seen == [(("self", "x"), run.module.net)]
