"""The rest of a real run, each part against float32."""

import gc
import os
import subprocess
import sys

from support.devices import DEVICE, ON_CPU
from support.faults import masked, planted
from support.harness import adamw, assert_identical, batches, mlp, mse, normed_mlp, overflow
from support.launching import WORKERS
from support.manual_steps import simple

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

SOME = ["16-mixed", "16-true", "bf16-true"]


def compiled(host, plugin, module, data):
    """The weights, and how many graphs Dynamo made."""
    graphs = []
    torch.compiler.reset()

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return host.fit(plugin, torch.compile(module, backend=backend), data), len(graphs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("plugin", [*SOME, dict(precision="16-true", keep_float32=["net.2"])], ids=str)
def test_compile_gains_no_graph_break(host, plugin):
    if isinstance(plugin, dict) and torch.__version__ < "2.13":
        pytest.skip("this Dynamo cannot trace turning autocast off in a hook")

    def net():
        return normed_mlp().append(nn.RMSNorm(4))

    def module():
        return host.module(net, training_step=lambda self, batch, *_: mse(self(batch[0]), batch[1]))

    data = [batch[1:] for batch in batches(4)]
    (run, graphs), (oracle, expected) = (compiled(host, p, module(), data) for p in (plugin, None))
    run.assert_like(oracle)
    assert graphs == expected


@pytest.mark.filterwarnings("ignore")
def test_compile_in_manual_optimization_and_with_a_fault(host):
    runs = [compiled(host, p, host.module(manual=True, training_step=simple()), 3)[0] for p in ("16-true", None)]
    runs[0].assert_like(runs[1])
    with pytest.raises(FloatingPointError, match=r"net\.1\.1"):
        compiled(host, dict(max_consecutive_skips=4, auto_float32=False), host.module(planted(masked)), 5)


@pytest.mark.parametrize("precision", SOME)
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("manual", [True, False])
def test_activation_checkpointing(host, precision, reentrant, manual):
    def forward(self, x):
        return checkpoint(self.net[1:], self.net[0](x), use_reentrant=reentrant)

    methods = dict(forward=forward, manual=manual, **({"training_step": simple()} if manual else {}))
    host.compare(dict(precision=precision, init_scale=1024), skipped=[1, 2, 3], **methods)


def tunable(host):
    def train_dataloader(self):
        rows = [row for _, x, y in batches(4) for row in zip(range(16), x, y, strict=True)]
        return DataLoader(rows, batch_size=self.batch_size)

    return host.module(
        lr=0.1,
        batch_size=2,
        train_dataloader=train_dataloader,
        loss=lambda self, batch: mse(self(batch[1]), batch[2]),
        configure_optimizers=lambda self: torch.optim.SGD(self.parameters(), self.lr, 0.5),
    )


@pytest.mark.filterwarnings("ignore:.*restored callbacks|.*Be aware that when using|.*resuming from a checkpoint")
@pytest.mark.parametrize("precision", SOME)
def test_the_tuner_leaves_no_trace(host, precision):
    results = []
    for plugin in (dict(precision=precision, growth_interval=7, max_scale=4096), None):
        module, trainer = tunable(host), host.trainer(plugin)
        start = {name: value.clone() for name, value in module.state_dict().items()}
        tuner = host.pl.tuner.Tuner(trainer)
        finder = tuner.lr_find(module, min_lr=1e-3, max_lr=0.3, num_training=20, update_attr=False)
        size = tuner.scale_batch_size(module, max_trials=3)
        assert_identical(dict(module.state_dict()), start)
        assert plugin is None or trainer.scaler.get_scale() == (1 if precision[0] == "b" else 1024)
        trainer.fit(module)
        results.append((torch.tensor(finder.results["loss"]), size, dict(module.state_dict())))
    torch.testing.assert_close(*results, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("precision", SOME)
@pytest.mark.parametrize("kind", ["StochasticWeightAveraging", "WeightAveraging", "EMAWeightAveraging"])
def test_weight_averaging(host, precision, kind):
    options = {
        "StochasticWeightAveraging": dict(swa_lrs=0.05, swa_epoch_start=2),
        "WeightAveraging": dict(use_buffers=DEVICE == "cpu"),  # on cuda, torch's mean fails for an integer buffer
        "EMAWeightAveraging": dict(decay=0.7),
    }

    def fit(plugin):
        callback = getattr(host.pl.callbacks, kind)(**options.get(kind, {}))
        module = host.module(
            normed_mlp, validation_step=lambda self, batch, index: self.seen.append(float(self.loss(batch)))
        )
        module.val_dataloader = lambda: DataLoader(batches(1), batch_size=None)
        return host.fit(plugin, module, 3, max_epochs=4, callbacks=[callback])

    run, oracle = fit(precision), fit(None)
    run.assert_like(oracle)
    assert run.module.seen == pytest.approx(oracle.module.seen, rel=0.02)


@pytest.mark.parametrize("precision", SOME)
def test_an_average_inside_the_module_stays_in_float32(host, precision):
    def net():
        model = mlp()
        return nn.ModuleList([model, AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))])

    def on_train_batch_end(self, *_):
        self.net[1].update_parameters(self.net[0])
        assert self.net[1].module[2].weight.dtype is torch.float32

    host.compare(
        precision, net=net, forward=lambda self, x: self.net[0](x), on_train_batch_end=on_train_batch_end, within=0.15
    )


@pytest.mark.parametrize("precision", SOME)
def test_the_model_summary(host, precision):
    def on_train_start(self):
        self.seen = host.pl.utilities.model_summary.ModelSummary(self, max_depth=-1).out_sizes

    runs = [host.module(on_train_start=on_train_start) for _ in range(2)]
    for plugin, module in zip((precision, None), runs, strict=True):
        module.example_input_array = torch.ones(2, 8)
        host.fit(plugin, module, 1, enable_model_summary=True)
    assert runs[0].seen == runs[1].seen == [[2, 4], *[[2, 16]] * 4, [2, 4]]


@pytest.mark.parametrize("precision", SOME)
def test_fit_test_fit_and_two_trainers(host, precision):
    def run(first, second, test):
        module = host.module(
            normed_mlp, adamw, test_step=lambda self, batch, index: self.seen.append(float(self.loss(batch)))
        )
        loader, trainer = DataLoader(batches(3), batch_size=None), host.trainer(first)
        for epochs in (1, 2):
            if test:
                trainer.test(module, loader, verbose=False)
            trainer.fit_loop.max_epochs = epochs
            trainer.fit(module, loader)
        return host.fit(second, module, 3)

    ours, oracle = run(precision, "bf16-mixed", True), run(None, None, True)
    torch.testing.assert_close(ours.weights, oracle.weights, atol=5e-3, rtol=0)
    assert ours.module.seen == pytest.approx(oracle.module.seen, rel=0.02)
    assert_identical(ours.weights, run(precision, "bf16-mixed", False).weights)


def test_a_trainer_inside_another_keeps_its_own_state(host):
    def on_train_batch_end(self, *_):
        self.seen.append(host.fit("16-true", host.module(overflows=[0, 1]), 3).plugin.get_scale())

    run = host.fit("16-mixed", host.module(overflows=[0], on_train_batch_end=on_train_batch_end), 3)
    run.assert_like(host.fit(None, data=batches(3, without=[0])))
    assert (run.module.seen, run.plugin.get_scale()) == ([256] * 3, 512)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        parts = [(nn.Conv2d(12, 12, 3, padding=1, bias=False), nn.BatchNorm2d(12), nn.SiLU()) for _ in range(2)]
        self.body = nn.Sequential(*parts[0], *parts[1])

    def forward(self, x):
        return x + self.body(x)


@pytest.mark.parametrize("precision", SOME)
def test_a_resnet_in_channels_last_stays_on_the_kernels(host, precision, monkeypatch):
    def net():
        layers = [
            nn.Unflatten(1, (2, 2, 2)),
            nn.Conv2d(2, 12, 3, padding=1),
            Residual(),
            Residual(),
            nn.Flatten(),
            nn.Linear(48, 4),
        ]
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    assert host.fit(precision, data=1).plugin.backend != "torch"
    monkeypatch.delattr("precision_plugin._kernels.update_each")
    run, _ = host.compare(precision, 4, [1], net=net, optimizer=lambda params: torch.optim.SGD(params, 0.02, 0.9))
    assert run.module.net[1].weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.download
@pytest.mark.filterwarnings("ignore")
def test_distilgpt2_with_its_tied_embeddings(host):
    from transformers import AutoModelForCausalLM

    def fit(plugin):
        module = host.module(
            lambda: AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32),
            lambda params: torch.optim.SGD(params, 1e-3),
            loss=lambda self, batch: self.net(batch, labels=batch).loss,
        )
        return host.fit(plugin, module, [torch.tensor([[464, 3290, 318, 257, 922]])] * 2, gradient_clip_val=1.0)

    oracle = fit(None)
    expected, names = oracle.weights, [name for name in oracle.start if name.endswith("weight")]
    for precision, within in (("16-mixed", 0.05), ("16-true", 0.05), ("bf16-true", 0.3)):
        run = fit(dict(precision=precision, init_scale=64))
        found = run.weights
        error, moved = (sum(float((a[n] - expected[n]).square().sum()) for n in names) for a in (found, oracle.start))
        assert error < within**2 * moved and run.plugin.skipped_steps == 0
        assert run.module.net.lm_head.weight is run.module.net.transformer.wte.weight


@pytest.mark.slow
def test_memory_stays_flat_over_10000_steps_with_random_overflows(host):
    marks, batch = [], batches(1)[0]
    bad = (torch.rand(10_000) < 0.2).tolist()

    def training_step(self, index, _):
        if index in (2_000, 9_999):
            gc.collect()
            marks.append((len(gc.get_objects()), sys.getallocatedblocks()))
        return overflow(mse(self(batch[1].to(DEVICE)), batch[2].to(DEVICE)), bad[index])

    with pytest.warns(RuntimeWarning, match="steps in a row"):
        module = host.module(mlp, adamw, training_step=training_step)
        run = host.fit(dict(precision="16-true", growth_interval=3), module, range(10_000))
    assert run.plugin.skipped_steps >= sum(bad)
    assert marks[1][0] - marks[0][0] < 500 and marks[1][1] - marks[0][1] < 2000


@pytest.mark.cpu
@pytest.mark.slow
def test_another_device_runs_on_the_torch_back_end():
    """By choice: the warning after a failed attempt at the kernels would be an error there."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        WORKERS / "other_device.py",
    ]
    result = subprocess.run(command, env=os.environ | ON_CPU, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:]
