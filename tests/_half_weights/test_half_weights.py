"""Half weights with float32 masters."""

import copy
import math
from collections import namedtuple

from support.harness import (
    Wide,
    adamw,
    assert_identical,
    batches,
    mlp,
    mse,
    needs_torchscript,
    normed_mlp,
    sgd,
    stored_dtypes,
    weights,
)
from support.optimizers import TORCH_OPTIMIZERS

import pytest
import torch
from lightning_fabric import Fabric
from torch import nn

from precision_plugin._kernels.formats import master_of
from precision_plugin._shims.tensors import as_stored
from precision_plugin.fabric import AmpPrecision as FabricPlugin

pytestmark = pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
HALF = {"16-true": torch.float16, "bf16-true": torch.bfloat16}


def note_dtypes(self, *_):
    self.seen.append(stored_dtypes(self.net))


@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
def test_default_adam_and_every_other_optimizer_track_float32(host, precision, name):
    def optimizer(params):
        return getattr(torch.optim, name)([p for p in params if p.ndim == 2 or name != "Muon"], lr=1e-3)

    # Several of these take the sign of a gradient, so one near zero may flip a whole step.
    run, _ = host.compare(precision, skipped=[1], optimizer=optimizer, on_train_batch_start=note_dtypes, within=0.2)
    assert run.module.seen[0]["2.weight"] is run.module.seen[0]["2.bias"] is HALF[precision]
    state = [v for one in run.optimizer_state[0].values() for v in one.values() if torch.is_tensor(v)]
    assert all(value.dtype is torch.float32 for value in state)


def test_masters_start_unrounded_and_the_optimizer_keeps_the_models_parameters(host, precision):
    def on_train_batch_end(self, *_):
        assert list(map(id, self.trainer.optimizers[0].param_groups[0]["params"])) == list(map(id, self.parameters()))
        self.seen += [weights(self), weights(copy.deepcopy(self))]

    module = host.module(
        optimizer=lambda params: torch.optim.RMSprop(params, lr=0.0), on_train_batch_end=on_train_batch_end
    )
    run = host.fit(precision, module, 1)
    assert_identical([*module.seen, dict(module.named_parameters())], [run.start] * 3)
    assert not any(m._forward_hooks or m._forward_pre_hooks or m._state_dict_hooks for m in module.modules())


def test_without_masters_small_updates_are_lost(host, precision):
    tiny = dict(optimizer=lambda params: torch.optim.SGD(params, lr=1e-5))
    host.compare(precision, within=0.1, **tiny)
    run = host.fit(dict(precision=precision, master_weights=False), host.module(**tiny))
    assert (run.weights["net.2.weight"] == run.start["net.2.weight"].to(HALF[precision])).float().mean() > 0.9


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(16) + 0.5)

    def forward(self, x):
        return x * self.gain


SENSITIVE = {
    "batch": lambda: nn.BatchNorm1d(16),
    "instance": lambda: nn.Sequential(nn.Unflatten(1, (2, 8)), nn.InstanceNorm1d(2, affine=True), nn.Flatten()),
    "layer": lambda: nn.Sequential(nn.Unflatten(1, (2, 8)), nn.LayerNorm((2, 8)), nn.Flatten()),
    "group": lambda: nn.GroupNorm(2, 16),
    "rms": lambda: nn.RMSNorm(16),
    "custom": Gain,
    "prelu": nn.PReLU,
    "spectral": lambda: nn.utils.spectral_norm(nn.Linear(16, 16)),
    "weight": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)),
    "named": lambda: nn.Sequential(nn.Linear(16, 16)),
}


@pytest.mark.parametrize("kind", SENSITIVE)
def test_sensitive_layers_keep_float32(host, precision, kind):
    def net():
        return nn.Sequential(Wide(8, 16), nn.Tanh(), SENSITIVE[kind](), Wide(16, 4))

    plugin = dict(precision=precision, keep_float32=["net.2"] if kind == "named" else None)
    run, _ = host.compare(plugin, net=net, on_train_batch_start=note_dtypes, within=0.1)
    for name, dtype in run.module.seen[0].items():
        assert dtype is (torch.float32 if name.startswith("2.") else HALF[precision]), name


def test_sync_batch_norm_keeps_float32_and_a_wrong_name_is_refused(host, precision):
    module = host.module(
        lambda: nn.SyncBatchNorm.convert_sync_batchnorm(normed_mlp()), on_train_batch_start=note_dtypes
    )
    with pytest.raises(ValueError, match=r"'net\.9'.*'net\.0'"):
        host.fit(dict(precision=precision, keep_float32=["net.9"]), module)
    assert module.net[2].weight.dtype is torch.float32
    assert host.fit(precision, module).module.seen[0]["3.weight"] is torch.float32


Inputs = namedtuple("Inputs", "x extra")


class Busy(nn.Module):
    """Tied, frozen and recurrent weights, nested inputs, and float32 tensors made on the way."""

    def __init__(self, recurrent):
        super().__init__()
        self.table, self.head = nn.Embedding(16, 16), nn.Linear(16, 16, bias=False)
        self.head.weight = self.table.weight
        self.frozen = Wide(8, 16).requires_grad_(False)
        self.recurrent, self.mix = recurrent(16, 16), nn.Bilinear(16, 8, 16)
        self.attention = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, activation="gelu")
        self.register_buffer("offsets", torch.rand(16))

    def forward(self, inputs):
        x = self.frozen(inputs.x) + self.table(inputs.extra["ids"][0]) + self.offsets
        state = torch.zeros(1, 16, device=x.device)
        hidden, _ = self.recurrent(x, (state, state) if isinstance(self.recurrent, nn.LSTM) else state)
        return self.head(self.attention(self.mix(hidden, inputs.x)))[:, :4] / 4


@pytest.mark.parametrize("recurrent", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("mixed", [False, True])
def test_a_busy_model(host, precision, recurrent, mixed):
    data = [(i, Inputs(x, {"ids": [torch.arange(16) % 4]}), y) for i, x, y in batches(3)]
    precision = precision.replace("true", "mixed") if mixed else precision
    run, oracle = (host.fit(plugin, host.module(lambda: Busy(recurrent)), data) for plugin in (precision, None))
    run.assert_like(oracle, 0.1)
    assert run.module.net.head.weight is run.module.net.table.weight
    assert_identical(run.weights["net.frozen.weight"], run.start["net.frozen.weight"])


@pytest.mark.parametrize("make", [sgd, lambda params: torch.optim.Adagrad(params, lr=0.1, eps=0.1)])
@needs_torchscript
def test_scripted_layers_and_sparse_gradients(host, precision, make):
    def net():
        scripted = torch.jit.script(nn.Sequential(nn.Tanh()))
        return nn.Sequential(nn.Embedding(8, 8, sparse=True), nn.Linear(8, 4), scripted)

    def forward(self, x):
        return self.net(x.argmax(1))

    host.compare(precision, net=net, forward=forward, optimizer=make, trainer=dict(accumulate_grad_batches=2))


def test_targets_stay_unrounded_and_the_model_works_outside_steps(host, precision):
    def training_step(self, batch, index):
        assert batch[2].dtype is torch.float32
        return nn.functional.mse_loss(self(batch[1]), batch[2])

    def on_train_epoch_end(self):
        self.seen.append(self(torch.ones(2, 8, device=self.device)).detach().cpu().numpy())

    run, oracle = host.compare(precision, training_step=training_step, on_train_epoch_end=on_train_epoch_end)
    assert run.module.seen[0] == pytest.approx(oracle.module.seen[0], abs=0.02)


CHANGES = {
    "data": lambda net: net[2].weight.data.clamp_(-0.1, 0.1),
    "no_grad": lambda net: nn.init.constant_(net[2].weight, 0.125),
    "zero": lambda net: net[2].weight.data[:8].zero_(),
    "load": lambda net: net.load_state_dict({k: v * 0.7 for k, v in net.state_dict().items()}),
    "assign": lambda net: setattr(net[2].weight, "data", net[2].weight.data.flip(0).t().contiguous().t()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("make", [sgd, lambda params: torch.optim.RMSprop(params, lr=0.01, eps=0.1)])
def test_masters_never_go_stale(host, precision, change, make):
    def on_train_batch_start(self, batch, index):
        if index == 2:
            CHANGES[change](self.net)

    host.compare(precision, optimizer=make, on_train_batch_start=on_train_batch_start)


def test_clamping_at_every_step_keeps_the_small_updates_of_other_weights(host, precision):
    def on_train_batch_end(self, *_):
        for p in self.parameters():
            p.data.clamp_(-1, 1)

    host.compare(
        precision, within=0.1, optimizer=lambda p: torch.optim.SGD(p, lr=1e-4), on_train_batch_end=on_train_batch_end
    )


@pytest.mark.parametrize("manual", [False, True])
def test_micro_batches_are_summed_in_float32(host, precision, manual):
    def training_step(self, batch, index):
        loss = self.net.weight.float().sum() * (1.0 if index == 0 else 2.0**-12)
        if not manual:
            return loss * 500
        self.manual_backward(loss)
        if index == 499:
            self.optimizers().step()

    net = lambda: nn.Linear(16, 16, bias=False)  # noqa: E731
    module = host.module(
        net, lambda params: torch.optim.SGD(params, lr=1.0), manual=manual, training_step=training_step
    )
    run = host.fit(precision, module, [0] * 500, accumulate_grad_batches=1 if manual else 500)
    torch.testing.assert_close(
        run.start["net.weight"] - run.weights["net.weight"], torch.full((16, 16), 1 + 499 * 2.0**-12)
    )


def test_tiny_gradients_are_never_unscaled_in_float16(host, precision):
    def on_before_optimizer_step(self, optimizer):
        self.seen += [p.grad.dtype for p in list(self.trainer.precision_plugin.main_params(optimizer))[2:4]]

    run, _ = host.compare(
        dict(precision=precision, init_scale=2.0**24),
        optimizer=lambda params: torch.optim.SGD(params, lr=1e6),
        loss=lambda self, batch: mse(self(batch[1]), batch[2]) * 1e-7,
        on_before_optimizer_step=on_before_optimizer_step,
    )
    assert set(run.module.seen) == {torch.float32 if precision == "16-true" else torch.bfloat16}


def test_bytes_per_parameter_with_adamw(host, precision):
    def on_train_end(self):
        state, params = self.trainer.optimizers[0].state, list(self.net[2].parameters())
        with as_stored():
            held = [(p, p.grad, master_of(p), state[p]["exp_avg"], state[p]["exp_avg_sq"]) for p in params]
            self.seen.append(sum(t.nbytes for row in held for t in row) / sum(p.numel() for p in params))

    run = host.fit(precision, host.module(optimizer=adamw, on_train_end=on_train_end), gradient_clip_val=1.0)
    assert run.module.seen == [14 if precision == "bf16-true" else 16]


@pytest.mark.parametrize("when", [0, 3])
def test_a_group_that_is_added_during_a_fit_trains_as_in_float32(host, precision, when):
    def on_train_batch_start(self, batch, index):
        if index == when:
            self.net[2].zero_grad()
            self.trainer.optimizers[0].add_param_group({"params": self.net[2].parameters(), "lr": 1e-4})

    host.compare(
        precision,
        configure_optimizers=lambda self: sgd(self.net[4].parameters()),
        on_train_batch_start=on_train_batch_start,
    )


def test_finetuning_unfreezes_unrounded_weights(host, precision):
    class Thaw(host.pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[2])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net[2], optimizer, lr=1e-4)

    def optimizer(params):
        return sgd(p for p in params if p.requires_grad)

    run, oracle = (
        host.fit(p, host.module(optimizer=optimizer), callbacks=[Thaw()], max_epochs=2) for p in (precision, None)
    )
    run.assert_like(oracle)


def test_a_model_that_arrives_in_half_precision_gets_masters(host, precision):
    def net(dtype):
        return lambda: mlp().to(HALF[precision]).to(dtype)

    tiny = lambda params: torch.optim.SGD(params, lr=1e-4)  # noqa: E731
    host.fit(precision, host.module(net(HALF[precision]), tiny)).assert_like(
        host.fit(None, host.module(net(torch.float32), tiny))
    )


def test_lazy_layers_and_an_optimizer_that_raises(host, precision):
    class Failing(torch.optim.RMSprop):
        def step(self, closure=None):
            raise ZeroDivisionError

    module = host.module(optimizer=Failing)
    start = weights(module)
    trainer = host.trainer(precision)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(module, torch.utils.data.DataLoader(batches(2), batch_size=None))
    assert_identical(weights(module), start)
    assert trainer.optimizers[0].param_groups[0]["params"][2] is module.net[2].weight

    lazy = host.module(
        lambda: nn.Sequential(nn.Linear(8, 16), nn.LazyLinear(16), nn.Linear(16, 4)), on_train_batch_end=note_dtypes
    )
    host.trainer(precision).fit(lazy, torch.utils.data.DataLoader(batches(3), batch_size=None))
    assert lazy.seen[-1]["1.weight"] is HALF[precision] and math.isfinite(lazy.net[1].weight.detach().sum())


def test_init_module_builds_float32_weights(host, precision):
    fabric = Fabric(accelerator="cpu", plugins=FabricPlugin(precision))
    for context in (host.trainer(precision).init_module, fabric.init_module):
        with context():
            weight = nn.Linear(8, 8).weight
        assert weight.dtype is torch.float32 and not torch.equal(weight, weight.half().float())
