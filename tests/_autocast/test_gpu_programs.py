"""Programs that go wrong only on a GPU. Where a CPU can, the test sets up the same cause there."""

import contextlib
import math

from support import loops
from support.devices import DEVICE
from support.harness import (
    HALF_PRECISIONS,
    Wide,
    adamw,
    assert_identical,
    assert_same_update,
    batches,
    half_ended_mlp,
    mlp,
    mse,
    overflow,
    weights,
)

import pytest
import torch
from lightning_fabric import Fabric
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from precision_plugin import amp
from precision_plugin._shims.tensors import as_stored
from precision_plugin._store import stores_of
from precision_plugin.fabric import AmpPrecision as FabricPlugin
from precision_plugin.fp16_utils import network_to_half

RECURRENT = [nn.LSTM, nn.GRU, nn.RNN]


class Reader(nn.Module):
    def __init__(self, kind, packed=False):
        super().__init__()
        self.embed, self.head, self.packed = Wide(8, 8), nn.Linear(16, 4), packed
        self.recurrent = kind(8, 8, num_layers=2, bidirectional=True)

    def forward(self, x):
        x = self.embed(x)
        if self.packed:
            return self.head(self.recurrent(nn.utils.rnn.pack_sequence([x[:10], x[10:]]))[0].data)
        return self.head(self.recurrent(x)[0])


@pytest.mark.parametrize("kind", RECURRENT)
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("packed", [False, True])
def test_a_recurrent_layer_runs_in_bfloat16(host, kind, precision, packed):
    """CUDA's autocast would run it in float16, where these gradients are zero."""
    dtypes = []

    def net():
        model = Reader(kind, packed)
        model.recurrent.register_forward_hook(lambda module, args, output: dtypes.append(output[0].data.dtype))
        return model

    loss = lambda self, batch: mse(self(batch[1]), batch[2]) * 1e-9  # noqa: E731
    host.compare(precision, 3, within=0.1, net=net, optimizer=lambda params: torch.optim.SGD(params, 1e8), loss=loss)
    assert dtypes == [torch.float32] * 3 + [torch.bfloat16] * 3


@pytest.mark.both
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("how", ["GRU", "RNN", "LSTM", "projected LSTM", "packed LSTM"])
def test_the_gradient_of_a_long_sequence_keeps_its_small_terms(host, precision, how):
    def loss(self, batch):
        x = batch[1].repeat(50, 1).view(400, 2, 8).repeat(2, 1, 1)
        x = nn.utils.rnn.pack_sequence([x[:, 0], x[1:, 1]]) if "packed" in how else x
        output = self.net(x)[0]
        return mse(output[0] if "packed" in how else output, 1)

    options = dict(proj_size=12) if "projected" in how else {}
    host.compare(precision, 1, net=lambda: getattr(nn, how.split()[-1])(8, 16, **options), loss=loss)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:RNN module weights are not part of")  # cuDNN has another order, in float32 too
def test_the_casts_of_weights_that_lie_in_one_block(host):
    def on_train_start(self):
        params = list(self.net.recurrent.parameters())
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(params).detach(), params)

    host.compare("bf16-mixed", 3, within=0.1, net=lambda: Reader(nn.GRU), on_train_start=on_train_start)


@pytest.mark.parametrize("kind", RECURRENT)
@pytest.mark.parametrize("way", ["O2", "O3", "network_to_half", "O2, then O0"])
def test_recurrent_weights_stay_in_one_block(kind, way):
    class AsOnCuda(kind):
        def flatten_parameters(self):
            if torch.backends.cudnn.is_available() and DEVICE == "cuda":
                return super().flatten_parameters()
            params = list(self.parameters())
            with as_stored():  # as cuDNN sees them
                parts = nn.utils.parameters_to_vector(params).split([p.numel() for p in params])
                for p, part in zip(params, parts, strict=True):
                    p.data = part.detach().view_as(p)

    model, oracle = loops.made(lambda: Reader(AsOnCuda)), loops.made(lambda: Reader(kind))
    start = weights(oracle)
    if way == "network_to_half":
        network_to_half(model)
    for level in [] if way == "network_to_half" else way.split(", then "):
        amp.initialize(model, opt_level=level, loss_scale=1.0)
    for one in (model, oracle):
        optimizer = torch.optim.SGD(one.parameters(), 1.0)
        mse(one(loops.data(1)[0][1]), 1.0).backward()
        optimizer.step()
    assert len({p.untyped_storage().data_ptr() for p in model.recurrent.parameters()}) == 1
    assert model.recurrent.weight_ih_l0.dtype is (torch.float32 if way.endswith("O0") else torch.float16)
    assert_same_update(weights(model), weights(oracle), start, 0.15)


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("back_end", ["", "torch"])
def test_a_fit_works_under_another_default_device(monkeypatch, new_back_end, precision, back_end):
    monkeypatch.setenv("PRECISION_PLUGIN_BACKEND", back_end)
    half = torch.bfloat16 if "bf" in precision else torch.float16
    results = []
    for default in ("cuda" if DEVICE == "cuda" else "meta", "cpu"):
        model, data = loops.made(lambda: nn.Sequential(Wide(8, 4), nn.BatchNorm1d(4))), loops.data(4)
        with torch.device(default):
            level = "O2" if "true" in precision else "O1"
            model, optimizer = loops.initialize(level, model, adamw(model.parameters()), half_dtype=half)
            for number, x, y in data:
                optimizer.zero_grad()
                loops.backward(level, overflow(mse(model(x), y), number == 1), optimizer)
                optimizer.step()
        results.append(weights(model))
    assert_identical(*results)  # and a fallback's warning would have been an error


@pytest.mark.parametrize("kept", [0.0, math.nan])
def test_a_loss_that_is_overwritten_after_its_backward(host, kept):
    """As a replayed CUDA graph does. The scale falls only if the loss was finite at the time."""

    def training_step(self, batch, index):
        self.zero_grad()
        loss = overflow(self.loss(batch) + kept)
        self.manual_backward(loss)
        loss.data.fill_(0.0 if math.isnan(kept) else math.nan)
        self.optimizers().step()

    run = host.fit("16-mixed", host.module(manual=True, training_step=training_step), 2)
    assert (run.plugin.skipped_steps, run.plugin.get_scale()) == (2, 1024 if math.isnan(kept) else 256)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
def test_cuda_graphs_in_manual_optimization(host):
    def training_step(self, batch, index):
        torch.compiler.cudagraph_mark_step_begin()
        self.zero_grad()
        self.manual_backward(self.graphed(*batch[1:], torch.tensor(1e6 if batch[0] == 3 else 1.0, device="cuda")))
        self.optimizers().step()

    def fit(plugin, data):
        module = host.module(manual=True, training_step=training_step)
        module.graphed = torch.compile(lambda x, y, weight: mse(module(x), y) * weight, mode="reduce-overhead")
        return host.fit(plugin, module, data)

    run = fit("16-mixed", 7)
    run.assert_like(fit(None, batches(7, [3])))
    assert (run.plugin.skipped_steps, run.plugin.get_scale()) == (1, 512)


def trained(level, make, **options):
    model = loops.made(make)
    model, optimizer = loops.initialize(level, model, torch.optim.SGD(model.parameters(), 0.5), **options)
    for _, x, y in loops.data(3):
        optimizer.zero_grad()
        loops.backward(level, mse(model(x), y), optimizer)
        optimizer.step()
    return {name: value for name, value in weights(model).items() if "running" not in name}


@pytest.mark.cuda
@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.BatchNorm1d(2),
        lambda: nn.InstanceNorm1d(2, affine=True),
        lambda: nn.GroupNorm(1, 2),
        lambda: nn.LayerNorm(8),
    ],
)
@pytest.mark.parametrize("options", [dict(level="O3"), dict(level="O2", keep_batchnorm_fp32=False)], ids=str)
def test_a_half_norm_after_a_float32_operation(norm, options):
    """CUDA's autocast upsamples in float32."""

    def make():
        body = nn.Unflatten(1, (2, 4)), nn.Upsample(scale_factor=2), norm(), nn.Flatten()
        return nn.Sequential(Wide(8, 8, bias=False), *body, nn.Tanh(), nn.Linear(16, 4))

    assert_same_update(trained(make=make, **options), trained(None, make), weights(loops.made(make)), 0.15)


@pytest.mark.parametrize("decorator", [amp.float_function, amp.half_function, amp.promote_function])
@pytest.mark.parametrize("around", [contextlib.nullcontext, amp.disable_casts])
@pytest.mark.parametrize("reentrant", [False, True])
def test_apexs_casts_inside_activation_checkpointing(decorator, around, reentrant):
    dtypes = []

    @decorator
    def gate(x):
        dtypes.append((x.dtype, torch.is_autocast_enabled(DEVICE)))
        return x.tanh() * x.sigmoid()

    class Checkpointed(nn.Sequential):
        def forward(self, x):
            x = self[0](x).float()
            with around():
                x = checkpoint(lambda x: gate(self[1](x)) * 2, x, use_reentrant=reentrant)
            return self[2](x)

    def make():
        return Checkpointed(nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 4))

    found = trained("O1", make)
    assert len(dtypes) == 6 + (not reentrant) and len(set(dtypes)) == 1  # the first scale has a trial
    amp.initialize(nn.Identity(), enabled=False)
    assert_same_update(found, trained(None, make), weights(loops.made(make)), 0.01)


@pytest.mark.both
@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize(
    "criterion",
    [
        nn.BCELoss(),
        lambda p, y: functional.binary_cross_entropy(p, y, weight=y + 1, reduction="none").mean(),
        lambda p, y: functional.binary_cross_entropy(p, y.to(p.dtype), reduction="sum") / 64,
    ],
)
def test_binary_cross_entropy_runs_in_float32(host, precision, criterion):
    def loss(self, batch):
        probabilities = self(batch[1]).sigmoid()
        result = criterion(probabilities, (batch[2] > 0).float())
        assert result.dtype is torch.float32
        return result

    host.compare(precision, 3, net=half_ended_mlp, loss=loss)


@pytest.mark.cuda
def test_the_rule_for_it_lasts_only_as_long_as_the_run(host):
    def refused():
        with torch.autocast("cuda"), contextlib.suppress(RuntimeError):
            return functional.binary_cross_entropy(*torch.rand(2, 3, device="cuda")) is None
        return True

    during = []
    host.fit("16-true", host.module(training_step=lambda *_: during.append(refused())), 1)
    assert during == [False] and refused()


@pytest.mark.cuda
@pytest.mark.parametrize("front_end", ["trainer", "fabric"])
def test_a_checkpoint_is_made_on_the_host(host, front_end):
    def wide():
        return nn.Sequential(Wide(8, 512), nn.Linear(512, 512), Wide(512, 4))

    def check(model, save):
        expected = weights(model)
        assert {value.device.type for value in model.state_dict().values()} == {DEVICE}  # for a weight average, say
        stores_of(list(model.parameters()))[0].pack()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        save()
        assert torch.cuda.max_memory_allocated() - before < 512 * 512
        saved = torch.load("saved.ckpt", weights_only=True)
        assert_identical(saved["state_dict"], expected)
        counts = [own["step"] for own in saved["optimizer_states"][0]["state"].values()]
        assert {tensor.device.type for tensor in (*saved["state_dict"].values(), *counts)} == {"cpu"}

    if front_end == "trainer":
        end = lambda self: check(self, lambda: self.trainer.save_checkpoint("saved.ckpt"))  # noqa: E731
        trainer = host.fit("bf16-true", host.module(wide, adamw, on_train_end=end), 1).trainer
        assert all(own["step"].is_cpu for own in trainer.optimizers[0].state.values())
        assert "lightning_module_state_dict" not in vars(trainer.strategy)
        return
    fabric = Fabric(accelerator=DEVICE, devices=1, plugins=FabricPlugin("bf16-true"))
    model = loops.made(wide)
    model, optimizer = fabric.setup(model, adamw(model.parameters()))
    fabric.backward(model(loops.data(1)[0][1]).sum())
    optimizer.step()
    check(model, lambda: fabric.save("saved.ckpt", dict(state_dict=model, optimizer_states=[optimizer.state_dict()])))


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("front_end", ["fabric", "trainer"])
def test_the_threads_of_data_parallel_run_in_bfloat16(host, monkeypatch, precision, front_end):
    """They enter autocast with its default of float16, in which these gradients are zero."""

    def on_one_device(self, x):
        halves = [(half,) for half in x.chunk(2)]
        return torch.cat(nn.parallel.parallel_apply([self.module] * 2, halves, devices=[0, 0]))

    def fast(params):
        return torch.optim.SGD(params, 1e8)

    def under_fabric(plugin):
        launcher = Fabric(accelerator="cuda", devices=1, strategy="dp", plugins=plugin)
        model, optimizer = launcher.setup(net := loops.made(), fast(net.parameters()))
        launcher.backward(1e-9 * mse(model(loops.data(1)[0][1]), 1.0))
        optimizer.step()
        return weights(net)

    monkeypatch.setattr(nn.DataParallel, "forward", on_one_device)
    if front_end == "fabric":
        assert_same_update(under_fabric(FabricPlugin(precision)), under_fabric(None), weights(loops.made()), 0.05)
    else:
        loss = lambda self, batch: 1e-9 * mse(self(batch[1]), batch[2])  # noqa: E731
        host.compare(precision, 2, net=lambda: nn.DataParallel(mlp(), [0]), optimizer=fast, loss=loss)
