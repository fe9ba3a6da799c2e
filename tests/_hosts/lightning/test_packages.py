"""Other people's packages, against float32."""

import math

from support.harness import HALF_PRECISIONS, Host, assert_same_update, batches, mlp, mse, tolerance, weights

import pytest
import torch
from torch.utils.data import DataLoader

pytestmark = [pytest.mark.xdist_group("packages"), pytest.mark.filterwarnings("ignore::FutureWarning")]
half = pytest.mark.parametrize("precision", ["16-true", "bf16-true"])


def slow(params):
    return torch.optim.SGD([p for p in params if p.requires_grad], lr=1e-3)


def start():
    torch.manual_seed(0)
    return weights(mlp())


@half
def test_diffusers_average_and_its_swap(host, precision):
    training_utils = pytest.importorskip("diffusers.training_utils")

    def fit(plugin, foreach):
        def on_train_start(self):
            self.average = training_utils.EMAModel(self.parameters(), decay=0.99, min_decay=0.99, foreach=foreach)

        def on_train_batch_end(self, *_):
            self.average.step(self.parameters())
            self.average.store(self.parameters())
            self.average.copy_to(self.parameters())
            self.seen = weights(self.net)
            self.average.restore(self.parameters())

        methods = dict(on_train_start=on_train_start, on_train_batch_end=on_train_batch_end)
        return host.fit(plugin, host.module(optimizer=slow, **methods), 12)

    for foreach in (False, True):
        run, oracle = fit(precision, foreach), fit(None, foreach)
        run.assert_like(oracle)
        assert_same_update(run.module.seen, oracle.module.seen, start(), 0.05)


@half
@pytest.mark.parametrize("made_in", ["setup", "on_train_start"])
@pytest.mark.parametrize("foreach", [False, True])
def test_ema_pytorch(host, precision, made_in, foreach):
    ema_pytorch = pytest.importorskip("ema_pytorch")

    def make(self, *_, **__):
        options = dict(update_after_step=0, update_every=1, include_online_model=False, use_foreach=foreach)
        self.average = ema_pytorch.EMA(self.net, beta=0.99, min_value=0.99, **options)

    methods = {made_in: make, "on_train_batch_end": lambda self, *_: self.average.update()}
    run, oracle = (host.fit(p, host.module(optimizer=slow, **methods), 12) for p in (precision, None))
    assert_same_update(*(weights(one.module.average.ema_model) for one in (run, oracle)), start(), 0.05)


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("name", ["SGDScheduleFree", "AdamWScheduleFree"])
@pytest.mark.parametrize("foreach", [False, True])
def test_schedulefree_with_validation(host, precision, name, foreach):
    schedulefree = pytest.importorskip("schedulefree")

    def optimizer(params):
        return getattr(schedulefree, name)(
            params, lr=1e-3, foreach=foreach, **({"eps": 1e-2} if "Adam" in name else {})
        )

    def validation_step(self, batch, index):
        self.seen = weights(self.net)
        self.loss(batch)

    def fit(plugin):
        module = host.module(
            optimizer=optimizer,
            validation_step=validation_step,
            val_dataloader=lambda self: DataLoader(batches(1), batch_size=None),
            on_train_batch_start=lambda self, *_: self.trainer.optimizers[0].train(),
            on_validation_start=lambda self: self.trainer.optimizers[0].eval(),
        )
        return host.fit(plugin, module, max_epochs=2)

    run, oracle = fit(precision), fit(None)
    assert_same_update(run.module.seen, oracle.module.seen, start(), tolerance(precision))


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("loaded", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dora", [False, True])
def test_peft_lora(host, precision, loaded, dora):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")

    def net(dtype):
        sizes = dict(vocab_size=8, n_embd=16, n_layer=1, n_head=2, n_positions=16, bos_token_id=0, eos_token_id=0)
        config = transformers.GPT2Config(**sizes, initializer_range=0.3, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
        base = transformers.GPT2LMHeadModel(config).to(loaded).to(dtype)
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, fan_in_fan_out=True, use_dora=dora))
        generator = torch.Generator().manual_seed(0)
        for p in model.parameters():  # peft draws them in the base's dtype
            if p.requires_grad:
                p.data = 0.3 * torch.randn(p.shape, generator=generator)
        return model

    def loss(self, batch):
        return mse(self.net(batch[1].argsort(1)).logits[:, -1, :4], batch[2])

    def on_train_end(self):
        ids = torch.arange(4, device=self.device)[None]
        self.seen = self.net(ids).logits.detach().float().cpu()
        assert self.net.generate(ids, max_new_tokens=2, min_new_tokens=2, pad_token_id=0).shape == (1, 6)
        self.net.save_pretrained(self.trainer.precision)

    run, oracle = (
        host.fit(p, host.module(lambda d=d: net(d), slow, loss=loss, on_train_end=on_train_end), 3)
        for p, d in [(precision, loaded), (None, torch.float32)]
    )
    run.assert_like(oracle, 0.1)
    torch.testing.assert_close(run.module.seen, oracle.module.seen, atol=0.05, rtol=0)
    assert {p.dtype for p in run.module.parameters() if not p.requires_grad} == {loaded}
    saved, now = peft.load_peft_weights(precision, "cpu"), peft.get_peft_model_state_dict(run.module.net)
    torch.testing.assert_close(saved, now, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
def test_the_temporal_fusion_transformer_in_float16():
    forecasting, pandas = pytest.importorskip("pytorch_forecasting"), pytest.importorskip("pandas")
    host = Host("lightning.pytorch")
    rows = [dict(series=s, time=t, value=math.sin(t / 3 + s) + s) for s in range(2) for t in range(28)]
    data = forecasting.TimeSeriesDataSet(
        pandas.DataFrame(rows), "time", "value", ["series"], max_encoder_length=6, min_encoder_length=3,
        max_prediction_length=2, time_varying_unknown_reals=["value"], time_varying_known_reals=["time"],
    )  # fmt: skip

    def fit(plugin):
        torch.manual_seed(0)
        model = forecasting.TemporalFusionTransformer.from_dataset(data, hidden_size=16, dropout=0.0)
        model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), lr=0.01)
        before = weights(model)
        host.trainer(plugin, max_steps=3).fit(model, data.to_dataloader(train=False, batch_size=16))
        return torch.cat([(value - before[name]).flatten() for name, value in weights(model).items()])

    half, exact = fit("16-mixed"), fit(None)
    assert (half - exact).norm() < 0.05 * exact.norm()


@pytest.mark.filterwarnings("ignore")
def test_the_temporal_fusion_transformers_forecasts_near_1000_keep_their_digits():
    forecasting, pandas = pytest.importorskip("pytorch_forecasting"), pytest.importorskip("pandas")
    rows = [dict(series=s, time=t, value=1000 + 10 * math.sin(t / 3 + s)) for s in range(2) for t in range(40)]
    data = forecasting.TimeSeriesDataSet(
        pandas.DataFrame(rows), "time", "value", ["series"], max_encoder_length=6, max_prediction_length=2,
        time_varying_unknown_reals=["value"],
    )  # fmt: skip
    model = forecasting.TemporalFusionTransformer.from_dataset(data, hidden_size=16)
    model.predict_step = lambda batch, *_: model(batch[0]).prediction
    found, expected = (
        Host("lightning.pytorch").trainer(plugin).predict(model, data.to_dataloader(train=False, batch_size=128))
        for plugin in ("bf16-mixed", None)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0.3)
