"""Which weights are rounded, and models that come in 16 bits, quantised, pruned or tied."""

import copy

from support.devices import DEVICE
from support.harness import HALF_PRECISIONS, Wide, adamw, assert_identical, batches, mlp, mse, stored_dtypes, weights

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize, prune

from precision_plugin._kernels.formats import master_of
from precision_plugin._shims.tensors import as_stored

half = pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
every = pytest.mark.parametrize("precision", HALF_PRECISIONS)


def note_dtypes(self, *_):
    self.seen.append(stored_dtypes(self.net))


TIES = {
    "transposed": lambda a: nn.Parameter(a.t()),
    "data": lambda a: nn.Parameter(a.data),
    "frozen": lambda a: nn.Parameter(a.detach().t(), requires_grad=False),
}


@half
@pytest.mark.parametrize("tie", [*TIES, "buffer"])
@pytest.mark.cpu
def test_weights_that_share_memory_stay_tied(host, precision, tie):
    """On the CPU, since moving the model unties them."""

    def net():
        model = nn.Sequential(Wide(8, 16), nn.Tanh(), nn.Linear(16, 16), Wide(16, 4))
        del model[2].weight
        if tie == "buffer":
            model[2].register_buffer("weight", model[0].weight.detach().t())
        else:
            model[2].weight = TIES[tie](model[0].weight)
        return model

    run, _ = host.compare(precision, net=net)
    assert run.module.net[0].weight.data_ptr() == run.module.net[2].weight.data_ptr()


class Double(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.first, self.fine, self.head = Wide(8, 16), kind(16, 16).double(), nn.Linear(16, 4)

    def forward(self, x):
        x = self.fine(self.first(x).double())
        x = x[0] if isinstance(x, tuple) else x
        assert x.dtype is torch.float64
        return self.head(x.float())


@every
@pytest.mark.parametrize("kind", [nn.Linear, nn.LSTM])
@pytest.mark.parametrize("kept", [[], ["net.fine"], ["net"]], ids=str)
def test_float64_is_left_alone(host, precision, kind, kept):
    plugin = dict(precision=precision, keep_float32=kept)
    run, _ = host.compare(plugin, 3, net=lambda: Double(kind), on_train_batch_end=note_dtypes)
    assert {dtype for name, dtype in run.module.seen[0].items() if "fine" in name} == {torch.float64}


class Packed(nn.Parameter):
    pass


class Quantised(nn.Module):
    """Two or four int8 values in each float, as bitsandbytes has them with `quant_storage`."""

    def __init__(self, storage):
        super().__init__()
        self.weight = Packed(torch.randint(-128, 128, (8, 8), dtype=torch.int8).view(storage), requires_grad=False)

    def forward(self, x):
        return functional.linear(x, self.weight.view(torch.int8) / 256)


@every
@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("kept", [[], ["Quantised"]], ids=str)
def test_packed_bits_are_left_alone(host, precision, storage, kept):
    def on_train_batch_end(self, *_):
        self.seen.append(self.state_dict()["net.0.weight"].view(torch.int8).cpu().clone())

    def module():
        net = lambda: nn.Sequential(Quantised(storage), Wide(8, 4))  # noqa: E731
        return host.module(net, on_train_batch_end=on_train_batch_end)

    run, oracle = (host.fit(p, module()) for p in (dict(precision=precision, keep_float32=kept), None))
    assert_identical(run.module.seen, oracle.module.seen)
    assert type(run.module.net[0].weight) is Packed
    torch.testing.assert_close(run.weights["net.1.weight"], oracle.weights["net.1.weight"], atol=0.01, rtol=0)


def normed(dtype, then=None):
    def net():
        layers = Wide(8, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.LayerNorm(16), nn.Linear(16, 4)
        return nn.Sequential(*layers).to(dtype).to(then or dtype)

    return net


def gentle(params):
    return torch.optim.AdamW([p for p in params if p.requires_grad], 2e-5, eps=1e-3)


@every
@pytest.mark.parametrize("loaded", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.both
def test_a_model_loaded_in_16_bits_gets_float32s_digits_and_resumes_with_them(host, precision, loaded):
    whole = host.fit(precision, host.module(normed(loaded), gentle), max_epochs=2)
    whole.assert_like(host.fit(None, host.module(normed(loaded, torch.float32), gentle), max_epochs=2))
    assert {value.dtype for value in whole.weights.values()} == {torch.float32, torch.int64}

    host.fit(precision, host.module(normed(loaded), gentle)).trainer.save_checkpoint("first.ckpt")
    resumed = host.fit(precision, host.module(normed(loaded), gentle), ckpt_path="first.ckpt", max_epochs=2)
    assert_identical(resumed.weights, whole.weights)


@every
def test_a_model_that_is_only_tested_stays_in_16_bits(host, precision):
    def test_step(self, batch, index):
        self.loss(batch)
        with as_stored():
            self.seen.append((self.net[0].weight.dtype, master_of(self.net[0].weight)))

    module = host.module(normed(torch.bfloat16), test_step=test_step)
    before = weights(module)
    host.trainer(precision).test(module, torch.utils.data.DataLoader(batches(1), batch_size=None), verbose=False)
    assert module.seen == [(torch.bfloat16, None)]
    assert_identical(weights(module), before)


class Adapted(nn.Module):
    def __init__(self, dtype, then=None):
        super().__init__()
        base = nn.Sequential(nn.Embedding(8, 16), nn.LayerNorm(16), nn.Linear(16, 16), nn.Linear(16, 4))
        self.base = base.to(dtype).to(then or dtype).requires_grad_(False)
        self.down, self.up = nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)

    def forward(self, x):
        x = self.base[:2](x.argmax(1))
        return self.base[3](self.base[2](x) + self.up(self.down(x)))


@every
@pytest.mark.parametrize("loaded", [torch.bfloat16, torch.float16], ids=str)
def test_a_frozen_base_stays_as_it_was_loaded(host, precision, loaded):
    def on_train_end(self):
        matrices = [p for p in self.net.base.parameters() if p.ndim == 2]
        assert {(p.dtype, p.untyped_storage().nbytes() / p.numel(), master_of(p)) for p in matrices} <= {
            (dtype, size, None)
        }
        assert self.state_dict()["net.base.2.weight"].dtype is copy.deepcopy(self.net).base[2].weight.dtype is dtype
        self.seen = self(torch.eye(8, device=DEVICE)).detach().cpu()

    dtype, size = loaded, 2
    run = host.fit(precision, host.module(lambda: Adapted(loaded), gentle, on_train_end=on_train_end))
    dtype, size = torch.float32, 4
    oracle = host.fit(None, host.module(lambda: Adapted(loaded, dtype), gentle, on_train_end=on_train_end))
    run.assert_like(oracle, 0.05)
    torch.testing.assert_close(run.module.seen, oracle.module.seen, atol=0.02, rtol=0)
    assert_identical(*({k: v for k, v in one.items() if "base" in k} for one in (run.weights, run.start)))
    assert {(type(p), *vars(p)) for p in run.module.parameters()} == {(nn.Parameter,)}


@every
def test_a_16_bit_base_that_thaws_gets_its_digits_then(host, precision):
    def on_train_batch_start(self, batch, index):
        if index == 2:
            thawed = self.net.base[2].requires_grad_()
            self.trainer.optimizers[0].add_param_group({"params": thawed.parameters()})

    run, oracle = (
        host.fit(p, host.module(net, gentle, on_train_batch_start=on_train_batch_start))
        for p, net in [
            (precision, lambda: Adapted(torch.bfloat16)),
            (None, lambda: Adapted(torch.bfloat16, torch.float32)),
        ]
    )
    run.assert_like(oracle, 0.05)
    assert (run.weights["net.base.2.weight"].dtype, run.weights["net.base.3.weight"].dtype) == (
        torch.float32,
        torch.bfloat16,
    )


@every
def test_averaging_into_a_frozen_16_bit_weight_loses_nothing(host, precision):
    @torch.no_grad()
    def on_train_batch_end(self, *_):
        self.load_state_dict(self.state_dict())
        self.net.base[2].weight.lerp_(self.net.up.weight @ self.net.down.weight, 0.001)

    run, oracle = (
        host.fit(p, host.module(lambda d=d: Adapted(torch.bfloat16, d), gentle, on_train_batch_end=on_train_batch_end))
        for p, d in [(precision, None), (None, torch.float32)]
    )
    run.assert_like(oracle, 0.05)
    assert [name for name, value in run.weights.items() if "base" in name and value.dtype is torch.float32] == [
        "net.base.2.weight"
    ]


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight

    def right_inverse(self, weight):
        return weight / 2


SURGERIES = {
    "prune": (lambda m: prune.l1_unstructured(m, "weight", 0.3), lambda m: prune.remove(m, "weight")),
    "prune rows": (lambda m: prune.ln_structured(m, "weight", 0.5, 2, 0), lambda m: prune.remove(m, "weight")),
    "parametrize": (
        lambda m: parametrize.register_parametrization(m, "weight", Doubled()),
        lambda m: parametrize.remove_parametrizations(m, "weight"),
    ),
    "spectral": (parametrizations.spectral_norm, lambda m: parametrize.remove_parametrizations(m, "weight")),
    "old spectral": (nn.utils.spectral_norm, lambda m: None),
}


@half
@pytest.mark.parametrize("surgery", SURGERIES)
@pytest.mark.parametrize("undone", [False, True])
def test_pruning_and_parametrizations_in_the_middle_of_a_fit(host, precision, surgery, undone):
    def on_train_batch_start(self, batch, index):
        if index == 1 or (index == 4 and undone):
            SURGERIES[surgery][index > 1](self.net[2])
        self.seen.append(set(stored_dtypes(self.net[2]).values()))

    run, oracle = (
        host.fit(p, host.module(optimizer=adamw, on_train_batch_start=on_train_batch_start)) for p in (precision, None)
    )
    torch.testing.assert_close(*(dict(one.module.named_parameters()) for one in (run, oracle)), atol=4e-3, rtol=0)
    assert all(torch.float32 not in dtypes for dtypes in run.module.seen)
    assert {(type(p), p.dtype) for p in run.module.parameters()} == {(nn.Parameter, torch.float32)}


@half
def test_lightnings_pruning_with_its_lottery_ticket(host, precision):
    def pruning():
        return [host.pl.callbacks.ModelPruning("l1_unstructured", amount=0.2, parameter_names=["weight"])]

    run, oracle = (host.fit(p, host.module(mlp), callbacks=pruning(), max_epochs=2) for p in (precision, None))
    torch.testing.assert_close(run.weights, oracle.weights, atol=5e-3, rtol=0)


@every
def test_what_hugging_face_keeps_in_float32(host, precision):
    transformers = pytest.importorskip("transformers")

    def net():
        sizes = dict(vocab_size=8, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, dropout_rate=0.0)
        model = transformers.T5EncoderModel(transformers.T5Config(**sizes))
        with torch.no_grad():  # as in the larger T5 models, its results lie beyond float16's range
            model.encoder.block[0].layer[1].DenseReluDense.wo.weight.mul_(2e5)
        return model

    def loss(self, batch):
        return mse(self.net(batch[1].argsort(1)).last_hidden_state[:, 0, :4], batch[2])

    run, oracle = (
        host.fit(p, host.module(net, loss=loss, on_train_batch_end=note_dtypes), 2) for p in (precision, None)
    )
    assert run.plugin.skipped_steps == 0
    name = "net.encoder.final_layer_norm.weight"
    torch.testing.assert_close(run.weights[name], oracle.weights[name], atol=5e-3, rtol=0)
    matrices = {name.split(".")[-2]: dtype for name, dtype in run.module.seen[0].items() if "DenseRelu" in name}
    assert matrices["wo"] is torch.float32 and (matrices["wi"] is torch.float32) == ("mixed" in precision)
