"""Code that is no part of a run does not notice it, and a run does not notice the runs before it."""

import copy
import functools
import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

from support import TESTS, loops
from support.devices import DEVICE
from support.harness import HALF_PRECISIONS, assert_identical, assert_same_update, mlp, mse, sgd, weights
from support.hooked import Clamp
from support.launching import launch

import pytest
import torch
from lightning_fabric import Fabric
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from precision_plugin._compat import scope
from precision_plugin.fabric import AmpPrecision as FabricPlugin

compiles_regions = pytest.mark.skipif(torch.__version__ < "2.13", reason="this Dynamo cannot trace keep_float32")


@pytest.mark.cpu
@pytest.mark.slow
def test_plain_programs_and_runs_have_the_bits_of_a_fresh_process(tmp_path):
    code, log = launch("bystanders.py", tmp_path)
    assert code == 0, log


def normed():
    return nn.Sequential(*mlp()[:3], nn.RMSNorm(16), nn.Linear(16, 16), nn.Linear(16, 4))


@compiles_regions
@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("front_end", ["trainer", "fabric"])
def test_runs_with_equal_settings_share_their_compiled_graphs(host, front_end, precision):
    """The model has thin layers, a layer that casts its input, and one that is kept in float32."""
    torch.compiler.reset()
    counter, counts = CompileCounter(), []
    for _ in range(3):
        model = nn.Sequential(torch.compile(loops.made(normed), backend=counter, fullgraph=True))
        if front_end == "trainer":
            host.fit(dict(precision=precision, keep_float32=["*.4"]), host.module(lambda own=model: own), 2)
        else:
            launcher = Fabric(accelerator=DEVICE, devices=1, plugins=FabricPlugin(precision, keep_float32=["*.4"]))
            launcher.backward(launcher.setup(model)(loops.data(1)[0][1]).sum())
        counts.append(counter.frame_count)
    assert counts == [counts[0]] * 3 and counts[0] > 0


@compiles_regions
def test_a_graph_is_not_reused_for_other_settings(host):
    def fit(kept):
        def net():
            return nn.Sequential(torch.compile(mlp(), backend="aot_eager"))

        return host.fit(dict(precision="bf16-mixed", keep_float32=kept), host.module(net), 2).weights

    torch.compiler.reset()
    alone = fit(["*.2"])
    torch.compiler.reset()
    assert not torch.equal(fit([])["net.0._orig_mod.2.weight"], alone["net.0._orig_mod.2.weight"])
    assert_identical(fit(["*.2"]), alone)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # which Dynamo itself asks for
@pytest.mark.parametrize("front_end", ["O1", "fabric"])
def test_a_compiled_loss_in_a_plain_loop_is_part_of_the_run(front_end):
    """It runs outside the model's forward, and its graph has been compiled before, with no run."""
    torch.compiler.reset()
    loss = torch.compile(lambda output, y: mse(Clamp.apply(output), y), backend="aot_eager", fullgraph=True)

    def train(front_end):
        optimizer = sgd((model := loops.made()).parameters())
        if front_end == "fabric":
            model, optimizer = Fabric(accelerator=DEVICE, devices=1, plugins=FabricPlugin()).setup(model, optimizer)
        else:
            loops.initialize(front_end, model, optimizer)
        for _, x, y in loops.data(3):
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
        return weights(model)

    expected = train(None)
    assert_same_update(train(front_end), expected, weights(loops.made()), 0.02)


def _under_own_autocast(output, features, weight):
    with torch.autocast(DEVICE, torch.float16, enabled=features.dtype is torch.float16):
        return Clamp.apply((output.repeat(1, 4) @ output.repeat(1, 4)).float()).square().mean()


OUTSIDE_THE_FORWARD = {
    "half weight": lambda output, features, weight: Clamp.apply(weight).square().sum(),
    "half activation": lambda output, features, weight: Clamp.apply(features).float().square().sum(),
    "own autocast": _under_own_autocast,
}


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("size", [1.0, 1e-9])
@pytest.mark.parametrize("name", OUTSIDE_THE_FORWARD)
def test_compiled_code_outside_the_forward_is_part_of_the_run_that_its_half_tensors_come_from(name, size):
    """With the larger loss the Function clamps. With the smaller one, unscaled gradients would underflow."""
    loss = torch.compile(OUTSIDE_THE_FORWARD[name], backend="aot_eager", fullgraph=True)

    def gradient(plugins):
        torch.compiler.reset()
        model, features = loops.made(), []
        model[2].register_forward_hook(lambda module, args, output: features.append(output))
        launcher = Fabric(accelerator=DEVICE, devices=1, plugins=plugins)
        wrapped, _ = launcher.setup(model, sgd(model.parameters()))
        launcher.backward(size * loss(wrapped(loops.data(1)[0][1]), features[0], model[2].weight))
        return model[2].weight.grad

    expected = gradient(None)
    plugin = FabricPlugin("16-true", loss_scale=2.0**10 if size == 1 else 2.0**30)
    assert (gradient(plugin) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("selective", [False, True])
def test_a_checkpoint_outside_the_run_is_repeated_as_it_was_recorded(host, precision, selective):
    """Its thread has torch's own autocast, under which a sigmoid is half. The run's backward passes through it."""
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])

    def forward(self, x):
        def work():
            with torch.autocast(DEVICE, dtype, enabled=is_on):
                options = dict(use_reentrant=False, **(dict(context_fn=contexts) if selective else {}))
                return checkpoint(lambda x: self.net[2](x).sigmoid().tanh(), self.net[0](x), **options)

        dtype, is_on = torch.get_autocast_dtype(DEVICE), torch.is_autocast_enabled(DEVICE)
        with ThreadPoolExecutor(1) as pool:
            return self.net[4](pool.submit(work).result())

    host.compare(precision, 3, forward=forward)


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore")
def test_trainers_in_several_threads(host):
    precisions, start, found = ["16-mixed", "bf16-mixed", "16-true"], host.module(), []
    expected = {precision: host.fit(precision, copy.deepcopy(start), 2).weights for precision in precisions}

    def train(precision):
        found.extend((host.fit(precision, copy.deepcopy(start), 2).weights, expected[precision]) for _ in range(10))

    threads = [threading.Thread(target=train, args=[precision]) for precision in precisions]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(found) == 30
    assert_identical(*zip(*found, strict=True))


@pytest.mark.simulated
def test_a_run_on_a_gpu_leaves_the_cpus_kernels_alone():
    program = """
        from support.harness import Host
        import torch

        def tables():
            lines = "".join(map(torch._C._dispatch_dump, ["aten::mm", "aten::sigmoid"])).splitlines()
            devices = ("CPU", "AutocastCPU"), "AutocastCUDA"
            return [[line for line in lines if line.startswith(keys)] for keys in devices]

        before = tables()
        Host().fit("16-mixed")
        assert tables()[0] == before[0] and tables()[1] != before[1]
    """
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")])}
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True, env=environment)


def test_carrying_a_value_into_a_backward_leaves_its_reference_count_alone():
    """torch 2.11 releases a reference that it never took, which would free the value while it is in use."""
    value = object()
    others = [value] * 8  # these keep the value alive if the count is wrong
    count = sys.getrefcount(value)
    with scope.carry(value), scope.carry(others):
        assert scope.carried() is others
    assert sys.getrefcount(value) == count
