"""A float16 forward that overflows goes on in float32, and nothing else does."""

import copy
import math
import pickle
import random

from support.devices import DEVICE
from support.faults import Apply
from support.harness import assert_identical, assert_same_update, batches, mlp, mse, weights
from support.launching import launch
from support.overflowing import Energy, calm_energy, energy, gentle, loud_at

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from lightning_fabric import Fabric
from torch import nn
from torch.utils.checkpoint import checkpoint

from precision_plugin import amp
from precision_plugin.fabric import AmpPrecision as FabricPlugin
from precision_plugin.huggingface import attach

pytestmark = pytest.mark.filterwarnings(r"ignore:precision-plugin skipped \d+ of", "ignore:The .grad attribute")


def mends(host, names, plugin="16-mixed", data=8, net=energy, within=0.02, trainer={}, **module):  # noqa: B006
    """The run names these modules, skips at most 3 steps, and trains as float32 does on the other batches."""
    data = batches(data) if isinstance(data, int) else data
    window, skipped = trainer.get("accumulate_grad_batches", 1), []

    def note(self, output, batch, index):
        if (index + 1) % window == 0 and self.trainer.precision_plugin.step_was_skipped(self.trainer.optimizers[0]):
            skipped.extend(range(index + 1 - window, index + 1))

    run = host.fit(plugin, host.module(net, gentle, on_train_batch_end=note, **module), data, **trainer)
    assert run.plugin.float32_modules == names and 0 < run.plugin.skipped_steps <= 3
    rest = [batch for index, batch in enumerate(data) if index not in skipped]
    run.assert_like(host.fit(None, host.module(net, gentle, **module), rest, **trainer), within)
    return run


def around(*middle):
    return lambda: nn.Sequential(nn.Linear(8, 16), *[make() for make in middle], nn.Linear(16, 4))


def loud(factor):
    layer = nn.Linear(16, 16)
    layer.weight.data *= factor
    return layer


@pytest.mark.both
@pytest.mark.parametrize("plugin", ["16-mixed", "16-true", dict(loss_scale=128), dict(loss_scale="adaptive")], ids=str)
def test_a_module_whose_own_code_overflows_is_mended_with_one_line(host, plugin, caplog):
    run = mends(host, ["net.2"], plugin)
    lines = [record.getMessage() for record in caplog.records if record.name == "precision_plugin"]
    assert [line for line in lines if "no float16 hardware" not in line] == [
        "precision-plugin runs 'net.2' in float32 from now on, since its float16 forward has overflowed."
    ]
    assert "forward" not in vars(run.module.net[2])


@pytest.mark.both
def test_an_overflow_that_comes_only_now_and_then(host):
    mends(host, ["net.2"], data=loud_at(40, range(3, 40, 9)), net=calm_energy)


def test_an_overflow_that_is_rarer_than_the_first_watch_is_long(host, monkeypatch):
    monkeypatch.setattr("precision_plugin._extras.mending.watch._LEAST", 3)
    assert mends(host, ["net.2"], data=loud_at(40, range(3, 40, 9)), net=calm_energy).plugin.skipped_steps == 2


def test_an_overflow_in_one_batch_of_an_accumulation_window(host):
    mends(host, ["net.2"], data=loud_at(18, [3, 10, 15]), net=calm_energy, trainer=dict(accumulate_grad_batches=3))


class Block(nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), loud(factor), loud(factor)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)))


def test_a_child_whose_large_result_joins_a_half_residual_stream(host):
    net = around(lambda: nn.Linear(16, 16), Block, lambda: Block(1000), Block, lambda: nn.LayerNorm(16))
    mends(host, ["net.3.down"], net=net, within=0.1)


def test_a_large_result_that_the_next_module_would_round_again(host):
    net = around(lambda: loud(1000), lambda: loud(1000), lambda: nn.Linear(16, 16), lambda: nn.LayerNorm(16))
    mends(host, ["net.2", "net.3"], net=net, within=0.1)


@pytest.mark.both
def test_an_overflow_that_leaves_the_loss_finite(host):
    class Gated(nn.Linear):
        def forward(self, x):
            h = 1000 * super().forward(x)
            return torch.tanh(h * h * h * 1e-4 * 1e-4)

    mends(host, ["net.1"], net=around(lambda: Gated(16, 16)))


def test_the_models_own_forward(host):
    def forward(self, x):
        h = 1000 * F.linear(self.net[:2](x), self.net[2].weight)
        return self.net[4](h * h / 1e6)

    mends(host, [""], net=mlp, forward=forward)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["in the model", "in the step", "called twice"])
def test_a_checkpointed_model(host, where, reentrant):
    def forward(self, x):
        return checkpoint(self.net, x.clone().requires_grad_(), use_reentrant=reentrant)

    def loss(self, batch):
        first = self(batch[1] * 0.01) if where == "called twice" else 0
        return mse(first + (forward(self, batch[1]) if where == "in the step" else self(batch[1])), batch[2])

    mends(host, ["net.2"], net=calm_energy, forward=forward, loss=loss)


@pytest.mark.cpu
@pytest.mark.parametrize("part", ["net", "step"])
def test_a_compiled_model(host, part):
    torch.compiler.reset()
    module, graphs = host.module(energy, gentle), []

    def backend(graph, _):
        return lambda *args: graphs.append(module.global_step) or graph(*args)

    if part == "net":
        module.net = torch.compile(module.net, backend=backend)
    else:
        module.training_step = torch.compile(module.training_step, backend=backend)
    plugin = host.fit("16-mixed", module, 8).plugin
    assert plugin.float32_modules == ["net.2"] and plugin.skipped_steps <= 3 and graphs[-1] == 7


def test_a_gan_in_manual_optimization(host):
    def training_step(self, batch, index):
        critic, fake = self.net[1], self.net[0](batch[1])
        losses = [lambda: F.softplus(critic(fake.detach()) - critic(batch[2])), lambda: F.softplus(-critic(fake))]
        for optimizer, loss in zip(self.optimizers()[::-1], losses, strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss().mean())
            optimizer.step()

    def fit(plugin, data):
        net = lambda: nn.ModuleList([energy(), nn.Sequential(nn.Linear(4, 16), *mlp()[1:])])  # noqa: E731
        each = lambda self: [gentle(part.parameters()) for part in self.net]  # noqa: E731
        return host.fit(
            plugin, host.module(net, manual=True, training_step=training_step, configure_optimizers=each), data
        )

    run = fit("16-mixed", 8)
    assert run.plugin.float32_modules == ["net.0.2"] and run.plugin.skipped_steps == (2 if DEVICE == "cpu" else 4)
    run.assert_like(fit(None, batches(8)[run.plugin.skipped_steps // 2 :]), 0.05)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.draws = []

    def forward(self, x):
        self.count += 1
        self.draws.append((random.random(), float(torch.rand(()))))
        return x


def test_a_repeated_call_leaves_random_state_and_buffers_as_one_call_does(host):
    def fit(plugin):
        random.seed(0)
        net = around(Counter, lambda: nn.Dropout(0.1), lambda: Energy(16, 16))
        run = host.fit(plugin, host.module(net, gentle), 6)
        return run, run.module.net[1]

    (run, ours), (_, theirs) = fit("16-mixed"), fit(None)
    assert run.plugin.float32_modules == ["net.3"] and ours.draws == theirs.draws and ours.count == 6


@pytest.mark.parametrize("fault", ["input", "target", "root", "step"])
def test_what_float32_in_a_module_does_not_cure_changes_nothing_and_is_diagnosed(host, fault):
    def loss(self, batch):
        out = self(batch[1] * (math.nan if fault == "input" else 1))
        out = out + (1e7 * out).half() if fault == "step" else out
        return mse(out, batch[2] * (math.nan if fault == "target" else 1))

    net = around(lambda: nn.Linear(16, 16), lambda: Apply(torch.sqrt if fault == "root" else torch.tanh))
    plugin = host.plugin(dict(max_consecutive_skips=6))
    with pytest.warns(RuntimeWarning, match="forward pass is not finite"), pytest.raises(FloatingPointError):
        host.fit(plugin, host.module(net, loss=loss), 8)
    assert plugin.float32_modules == [] and "float32_modules" not in plugin.state_dict()


def test_a_bad_batch_changes_no_bit_of_the_run(host):
    data = batches(8)
    data[2][1][0, 0] = data[5][1][0, 0] = math.nan
    runs = [host.fit(dict(auto_float32=flag, skip_spikes=6), host.module(), data) for flag in (True, False)]
    assert_identical(runs[0].weights, runs[1].weights)


def test_it_can_be_turned_off(host):
    plugin = host.fit(dict(auto_float32=False), host.module(energy), 3).plugin
    assert plugin.skipped_steps == 3 and plugin.float32_modules == []


# Saved state.


@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-mixed", "32-true"])
def test_a_resume_keeps_the_list(host, precision):
    first = host.fit("16-mixed", host.module(energy, gentle), 4)
    first.trainer.save_checkpoint("a.ckpt")
    run = host.fit(precision, host.module(energy, gentle), 4, "a.ckpt", max_epochs=2)
    assert run.plugin.skipped_steps == first.plugin.skipped_steps
    assert pickle.loads(pickle.dumps(run.plugin)).state_dict()["float32_modules"] == ["net.2"]
    if precision == "16-mixed":
        assert_identical(run.weights, host.fit(precision, host.module(energy, gentle), 4, max_epochs=2).weights)


def test_names_that_the_model_lacks_are_kept_and_other_values_are_refused(host):
    plugin = host.plugin("16-mixed")
    plugin.load_state_dict({**plugin.state_dict(), "float32_modules": ["gone"]})
    assert host.fit(plugin, data=1).plugin.float32_modules == ["gone"]
    with pytest.raises(ValueError, match=r"float32_modules.* should hold strings"):
        plugin.load_state_dict({**plugin.state_dict(), "float32_modules": [1]})


def test_a_new_model_starts_with_an_empty_list(host):
    plugin = host.fit("16-mixed", host.module(energy, gentle), 4).plugin
    assert_identical(host.fit(plugin, data=3).weights, host.fit("16-mixed", data=3).weights)
    assert plugin.float32_modules == []


# Plain loops.


def in_loop(kind, nets, precision="16-mixed", compiled=False):
    """Return the models to call, a function that steps on a loss, and one that gives the plugin's state."""
    optimizer = gentle([p for net in nets for p in net.to(DEVICE).parameters()])
    nets = [torch.compile(net, backend="eager") if compiled else net for net in nets]
    if kind == "fabric":
        fabric = Fabric(accelerator=DEVICE, devices=1, plugins=[plugin := FabricPlugin(precision)])
        nets, optimizer = [fabric.setup_module(net) for net in nets], fabric.setup_optimizers(optimizer)
        backward, names = fabric.backward, lambda: plugin.float32_modules
    elif kind == "attach":
        attachment = attach(accelerator := Accelerator(cpu=DEVICE == "cpu"), precision)
        *nets, optimizer = accelerator.prepare(*nets, optimizer)
        backward, names = accelerator.backward, lambda: attachment.float32_modules
    else:
        amp.initialize(nets, optimizer, opt_level="O1" if precision == "16-mixed" else "O2")
        names = lambda: amp.state_dict()["loss_scaler0"].get("float32_modules", [])  # noqa: E731

        def backward(loss):
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()

    def step(loss):
        optimizer.zero_grad()
        backward(loss)
        optimizer.step()

    return nets, step, names


@pytest.mark.both
@pytest.mark.parametrize("how", ["16-mixed", "16-true", "compiled"])
@pytest.mark.parametrize("kind", ["fabric", "attach", "amp"])
def test_plain_loops_with_two_models(kind, how):
    torch.compiler.reset()
    both = nn.Sequential(nn.Sequential(*mlp()[:4], nn.Linear(16, 8)), energy()).to(DEVICE)
    twin, start, skips = copy.deepcopy(both), weights(both), 0
    (first, second), step, names = in_loop(kind, list(both), how.replace("compiled", "16-mixed"), how == "compiled")
    optimizer = gentle(twin.parameters())
    for _, x, y in batches(8):
        x, y = x.to(DEVICE), y.to(DEVICE)
        step(loss := mse(second(8 * first(x)), y))
        skips += not loss.isfinite()
        if loss.isfinite():
            optimizer.zero_grad()
            mse(twin[1](8 * twin[0](x)), y).backward()
            optimizer.step()
    assert names() == ["1:2"] and 0 < skips <= 3
    assert_same_update(weights(both), weights(twin), start, 0.05)


# Evaluation.


def predictions(host, plugin, net=energy, **methods):
    module = host.module(net, **{"predict_step": lambda self, batch, index: self(batch[1]), **methods})
    trainer = host.trainer(plugin)
    return torch.cat(trainer.predict(module, torch.utils.data.DataLoader(batches(2), batch_size=None))), trainer


def is_close(found, expected):
    return (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.both
@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_in_evaluation_the_call_is_repeated(host, precision):
    net = around(lambda: nn.BatchNorm1d(16), lambda: Energy(16, 16))

    def forward(self, x):
        return self.net(x.mul_(2))

    found, trainer = predictions(host, precision, net, forward=forward)
    assert is_close(found, predictions(host, None, net, forward=forward)[0])
    assert trainer.precision_plugin.float32_modules == ["net.2"]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["fabric", "attach", "amp"])
def test_evaluation_in_a_plain_loop(kind, compiled):
    torch.compiler.reset()
    net, x = energy().to(DEVICE).eval(), batches(1)[0][1].to(DEVICE)
    with torch.no_grad():
        expected = net(x)
        (model,), _, names = in_loop(kind, [net], compiled=compiled)
        assert is_close(model(x), expected) and names() == ["2"]


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore")
def test_evaluation_of_a_module_that_is_compiled_as_a_whole(host):
    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    graphs, module = [], host.module(energy, predict_step=lambda self, batch, index: self(batch[1]))
    trainer, data = host.trainer("16-mixed"), torch.utils.data.DataLoader(batches(2), batch_size=None)
    found = torch.cat(trainer.predict(torch.compile(module, backend=backend), data))
    assert is_close(found, predictions(host, None)[0]) and trainer.precision_plugin.float32_modules == ["net.2"]
    assert graphs[-1].count("nn.linear(") == 4


@pytest.mark.cpu
def test_an_evaluation_that_must_be_one_graph_stays_one(host):
    torch.compiler.reset()
    step = torch.compile(lambda self, batch, index: self(batch[1]), backend="eager", fullgraph=True)
    assert is_close(predictions(host, "16-mixed", mlp, predict_step=step)[0], predictions(host, None, mlp)[0])


def test_a_list_among_the_arguments_is_written_once(host):
    def forward(self, x, past):
        past.append(x)
        return self.net(torch.cat(past))

    methods = dict(forward=forward, predict_step=lambda self, batch, index: self(batch[1], []))
    assert is_close(predictions(host, "16-mixed", **methods)[0], predictions(host, None, **methods)[0])


def test_a_cache_among_the_arguments_is_an_error_with_the_fix(host):
    class Cache:
        def __init__(self):
            self.past = []

    def forward(self, x, cache):
        cache.past.append(x)
        return self.net(x)

    methods = dict(forward=forward, predict_step=lambda self, batch, index: self(batch[1], Cache()))
    with pytest.raises(FloatingPointError, match=r"NaN from finite inputs.*among its arguments.*keep_float32"):
        predictions(host, "16-mixed", **methods)
    assert predictions(host, "16-mixed", mlp, **methods)[0].isfinite().all()


def test_in_evaluation_a_nan_that_float32_has_too_is_returned(host):
    found, trainer = predictions(host, "16-mixed", around(lambda: nn.Linear(16, 16), lambda: Apply(torch.sqrt)))
    assert found.isnan().any() and trainer.precision_plugin.float32_modules == []


# The audit.


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-mixed"])
def test_the_audit_takes_its_own_advice(host, precision):
    class Offset(nn.Linear):
        def forward(self, x):
            return (super().forward(x) + 2000) - 2000

    def fit(plugin, **options):
        return host.fit(plugin, host.module(around(lambda: Offset(16, 16)), gentle), 4, **options)

    run = fit(precision, callbacks=[audit := host.ours.PrecisionAudit(batches=1, every_n_steps=2, apply=True)])
    assert run.plugin.float32_modules == ["net.1"] and str(audit.result).count("Healthy") == 1
    run.assert_like(fit(None))
    assert fit(precision, callbacks=[host.ours.PrecisionAudit(batches=1)]).plugin.float32_modules == []


# Real models.


class LinearAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Conv2d(16, 48, 1), nn.Conv2d(16, 16, 1)

    def forward(self, x):
        q, k, v = self.qkv(x).flatten(2).chunk(3, 1)
        q, k, v = F.elu(q) + 1, F.elu(k) + 1, F.pad(v, (0, 0, 0, 1), value=1.0)
        mixed = (v @ k.mT) @ q
        return x + self.out((mixed[:, :-1] / mixed[:, -1:]).view_as(x))


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_a_linear_attention_over_a_large_image(host, precision):
    net = lambda: nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), LinearAttention(), nn.Conv2d(16, 3, 1))  # noqa: E731
    data = [(number, image, image.flip(1)) for number, image in enumerate(torch.rand(6, 1, 3, 128, 128))]
    mends(host, ["net.1"], precision, data, net)


@pytest.mark.download
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_distilgpt2_with_one_block_enlarged(host, precision):
    from transformers import AutoModelForCausalLM

    def net():
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
        for p in model.transformer.h[3].mlp.parameters():
            p.data *= 100
        model.transformer.wte.requires_grad_(False)
        return model

    def fit(plugin, count):
        module = host.module(net, lambda p: torch.optim.SGD(p, 1e-3), loss=lambda self, x: self.net(x, labels=x).loss)
        return host.fit(plugin, module, [torch.tensor([[464, 3290, 318, 257, 922]])] * count, gradient_clip_val=1.0)

    run = fit(precision, 4)
    assert run.plugin.float32_modules == ["net.transformer.h.3.mlp.c_proj"] and 0 < run.plugin.skipped_steps <= 3
    found, expected = run.weights, fit(None, 4 - run.plugin.skipped_steps).weights
    error, moved = (sum(float((a[n] - expected[n]).square().sum()) for n in found) for a in (found, run.start))
    assert error < 0.05**2 * moved


@pytest.mark.slow
@pytest.mark.cpu
def test_no_rank_repeats_alone_a_call_that_talks_to_some_others(tmp_path):
    code, log = launch("subgroup.py", tmp_path)
    assert code == 0, log
