"""Weights that were loaded in 16 bits or cast to them. test_drawn_digits.py draws whole runs of these."""

import copy
import io
import pickle

from support.devices import DEVICE
from support.harness import (
    HALF_PRECISIONS,
    Wide,
    assert_identical,
    assert_same_update,
    batches,
    mlp,
    mse,
    normed_mlp,
    stored_dtypes,
)
from support.writes import WRITES

import pytest
import torch
from safetensors.torch import load, save
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

BF16, F32 = torch.bfloat16, torch.float32
TARGET = torch.linspace(-2, 2, 256).view(16, 16).to(DEVICE)
every = pytest.mark.parametrize("precision", HALF_PRECISIONS)
some = pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])


def slow(params):
    return torch.optim.SGD(params, 1e-3)


def frozen_middle(dtype):
    net = mlp().bfloat16().to(dtype)
    net[2].requires_grad_(False)
    return net


def beside_float32(host, precision, net=frozen_middle, within=0.05, trainer=None, **methods):
    """`net` gets the dtype to load in, and so does the module, as `loaded`."""

    def fit(plugin, dtype):
        module = host.module(lambda: net(dtype), slow, loaded=dtype, **methods)
        return host.fit(plugin, module, **(trainer or {}))

    run, oracle = fit(precision, BF16), fit(None, F32)
    run.assert_like(oracle, within)
    return run, oracle


@some
@pytest.mark.parametrize(
    ("write", "hook"), [*((name, "on_train_batch_end") for name in WRITES), ("through_data", "on_before_zero_grad")]
)
def test_a_small_write_into_a_frozen_weight_is_kept(host, precision, write, hook):
    beside_float32(host, precision, within=0.02, **{hook: lambda self, *_: WRITES[write](self.net[2], TARGET)})


@some
@pytest.mark.parametrize("thaws", [False, True])
def test_views_that_were_taken_before_the_first_write_follow_the_weight(host, precision, thaws):
    def on_train_start(self):
        self.held = [self.net[2].weight.data[:8], self.net[2].state_dict()["weight"].T[:, 8:]]

    def on_train_batch_end(self, outputs, batch, index):
        self.net[2].requires_grad_(thaws)
        for view in self.held if index > 1 else ():
            view.mul_(1 - 1e-4)

    run, _ = beside_float32(host, precision, on_train_start=on_train_start, on_train_batch_end=on_train_batch_end)
    assert {type(view) for view in run.module.held} == {torch.Tensor}


@some
@pytest.mark.parametrize("trains", [False, True])
def test_views_that_were_taken_before_the_run_follow_the_weight(host, precision, trains):
    def net(dtype):
        model = frozen_middle(dtype).to(DEVICE).requires_grad_(trains)
        model[0].requires_grad_()
        model.held = [model[2].weight.data[:8], model.state_dict()["2.weight"].T[:, 8:]]
        return model

    def on_train_batch_end(self, *_):
        for view in self.net.held:
            view.mul_(1 - 1e-4)

    run, _ = beside_float32(host, precision, net, on_train_batch_end=on_train_batch_end)
    assert {type(view) for view in run.module.net.held} == {torch.Tensor}


@some
@pytest.mark.parametrize("write", ["through_data", "in_place", "by_foreach"])
def test_frozen_weights_that_share_memory_are_widened_together(host, precision, write):
    def net(dtype):
        model = frozen_middle(dtype).to(DEVICE)
        model.transposed = nn.Parameter(model[2].weight.data.T[4:], requires_grad=False)
        return model

    write_it = lambda self, *_: WRITES[write](self.net[2], TARGET)  # noqa: E731
    run, _ = beside_float32(host, precision, net, 0.02, on_train_batch_end=write_it)
    assert_identical(run.weights["net.transposed"], run.weights["net.2.weight"].T[4:])


@some
@pytest.mark.parametrize("trains", [False, True])
def test_a_flat_buffer_of_the_weights_stays_their_memory(host, precision, trains):
    def net(dtype):
        model = frozen_middle(dtype).to(DEVICE)
        model.flat = nn.utils.parameters_to_vector(model[2].parameters())
        nn.utils.vector_to_parameters(model.flat, model[2].requires_grad_(trains).parameters())
        return model

    beside_float32(host, precision, net, on_train_batch_end=lambda self, *_: self.net.flat.mul_(1 - 1e-4))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_write_through_a_view_that_a_compiled_graph_has_taken(host, backend):
    @torch.compile(backend=backend)
    @torch.no_grad()
    def on_train_batch_end(self, *_):
        weight = self.net[2].weight
        weight[:4].mul_(1 - 1e-4)
        weight.detach()[4:8].copy_(weight[4:8].clone() * (1 - 1e-4))
        weight.T[:, 8:].sub_(1e-5)

    torch.compiler.reset()
    beside_float32(host, "bf16-mixed", within=0.02, on_train_batch_end=on_train_batch_end)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_a_compiled_foreach_write(host, precision):
    @torch.compile(backend="aot_eager")
    @torch.no_grad()
    def on_train_batch_end(self, *_):
        torch._foreach_mul_(list(self.net[2].parameters()), 1 - 1e-4)

    torch.compiler.reset()
    beside_float32(host, precision, within=0.02, on_train_batch_end=on_train_batch_end)


def test_a_whole_graph_may_read_views_of_a_frozen_weight(host):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def forward(self, x):
        first, second = self.net[2].weight.chunk(2)
        hidden = self.net[:2](x) + self.net[2].bias[None].expand(len(x), -1)
        return self.net[3:](hidden @ torch.cat([second, first]).T)

    torch.compiler.reset()
    run, _ = beside_float32(host, "bf16-mixed", forward=forward)
    assert run.weights["net.2.weight"].dtype is BF16


@some
def test_a_clone_that_the_forward_writes_into_passes_on_its_gradient(host, precision):
    def net(dtype):
        model = frozen_middle(dtype)
        model.delta = nn.Parameter(torch.zeros(16, 16))
        return model

    def forward(self, x):
        weight = self.net[2].weight.clone()
        weight += self.net.delta
        return self.net[4](nn.functional.linear(self.net[0](x), weight))

    run, _ = beside_float32(host, precision, net, forward=forward)
    assert run.weights["net.2.weight"].dtype is BF16 and run.weights["net.delta"].any()


@some
def test_a_write_during_validation(host, precision):
    def validation_step(self, batch, index):
        WRITES["through_data"](self.net[2], TARGET)
        self.loss(batch)

    loader = lambda _: torch.utils.data.DataLoader(batches(2), batch_size=None)  # noqa: E731
    beside_float32(host, precision, validation_step=validation_step, val_dataloader=loader, trainer=dict(max_epochs=2))


@every
def test_torchs_average_of_a_model_that_was_loaded_in_16_bits(host, precision):
    def net(dtype):
        model = mlp().bfloat16().to(dtype)
        return nn.ModuleList(
            [model, AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9)).requires_grad_(False)]
        )

    update = lambda self, *_: self.net[1].update_parameters(self.net[0])  # noqa: E731
    beside_float32(host, precision, net, forward=lambda self, x: self.net[0](x), on_train_batch_end=update)


@every
def test_reads_and_exact_writes_leave_a_frozen_weight_in_16_bits(host, precision):
    def on_train_batch_end(self, *_):
        layer = self.net[2]
        layer.load_state_dict(layer.state_dict())
        layer.load_state_dict({name: value.float() for name, value in layer.state_dict().items()})
        layer.weight.data.mul_(2).div_(2).clamp_(-1, 1)
        self.seen.append({*stored_dtypes(layer).values(), layer.weight.data.dtype, layer.weight.T.dtype})

    run, _ = beside_float32(host, precision, on_train_batch_end=on_train_batch_end)
    assert run.module.seen == [{BF16}] * 6 and run.weights["net.2.weight"].dtype is BF16


@some
def test_what_is_made_of_a_frozen_weights_views_is_ordinary(host, precision):
    def on_train_end(self):
        state, weight = self.net[2].state_dict(), self.net[2].weight
        torch.save(state, file := io.BytesIO())
        assert b"precision_plugin" not in file.getvalue() + pickle.dumps(state)
        made = [copy.deepcopy(state), torch.load(io.BytesIO(file.getvalue())), load(save(state))]
        self.seen = [one["weight"] for one in made] + [
            nn.Parameter(weight.data),
            nn.Parameter(weight),
            weight.data.clone(),
        ]
        self.seen += [torch.mm(weight.T, weight, out=torch.empty_like(weight)), repr(weight.data)]

    run = host.fit(precision, host.module(lambda: frozen_middle(BF16), on_train_end=on_train_end), 1)
    *copies, product, text = run.module.seen
    weight = run.start["net.2.weight"]
    assert [(type(one), vars(one)) for one in copies[3:5]] == [(nn.Parameter, {})] * 2
    assert {type(one) for one in copies} == {torch.Tensor, nn.Parameter} and text.startswith("tensor(")
    assert_identical([one.detach() for one in copies], [weight] * 6)
    torch.testing.assert_close(product.cpu(), weight.T @ weight)


@every
def test_a_weight_that_thaws_for_one_training_step_at_a_time(host, precision):
    def training_step(self, batch, index):
        self.net[2].requires_grad_()
        return self.loss(batch)

    freeze = lambda self, *_: self.net[2].requires_grad_(False)  # noqa: E731
    beside_float32(host, precision, training_step=training_step, on_train_batch_end=freeze)


@every
def test_a_weight_that_is_frozen_at_a_resume_keeps_its_digits(host, precision):
    def fit(epochs, path=None):
        thaw = lambda self: self.net[2].requires_grad_(self.current_epoch >= 1)  # noqa: E731
        module = host.module(lambda: frozen_middle(BF16), slow, on_train_epoch_start=thaw)
        return host.fit(precision, module, 3, path, max_epochs=epochs)

    fit(2).trainer.save_checkpoint("a.ckpt")
    assert_identical(fit(3, "a.ckpt").weights, fit(3).weights)


@every
@pytest.mark.cpu
def test_weights_that_share_half_memory_stay_tied_in_float32(host, precision):
    def net(dtype):
        model = nn.Sequential(Wide(8, 16), nn.Tanh(), Wide(16, 4)).bfloat16().to(dtype)
        model[2].weight = nn.Parameter(model[0].weight.detach().t())
        return model

    run, _ = beside_float32(host, precision, net)
    assert run.module.net[0].weight.data_ptr() == run.module.net[2].weight.data_ptr()


def normed(dtype):
    return normed_mlp().bfloat16().float()


@every
@pytest.mark.both
@pytest.mark.parametrize("back", [False, True])
def test_a_pipeline_that_casts_the_live_model_and_samples_in_16_bits(host, precision, back, caplog):
    def on_train_batch_end(self, outputs, batch, index):
        self.net.to(self.loaded).eval()
        with torch.no_grad():
            self.seen.append(self.net(batch[1].to(self.loaded)).float().cpu())
        (self.net.float() if back else self.net).train()

    run, oracle = beside_float32(host, precision, normed, 0.1, on_train_batch_end=on_train_batch_end)
    torch.testing.assert_close(run.module.seen, oracle.module.seen, atol=0.02, rtol=0)
    assert caplog.text.count("cast a copy.deepcopy") == 1
    assert {(type(p), p.dtype) for p in run.module.parameters()} == {(nn.Parameter, F32)}
    assert run.module.half().net[2].weight.dtype is torch.float16  # after the run, a cast is a cast


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_frozen_part_that_is_cast_before_training_counts_as_loaded_so(host, precision):
    def on_fit_start(self):
        self.net[2].to(self.loaded)

    methods = dict(
        on_fit_start=on_fit_start, on_train_batch_end=lambda self, *_: self.seen.append(self.net[2].weight.dtype)
    )
    run, _ = beside_float32(host, precision, lambda _: frozen_middle(F32), **methods)
    assert run.module.seen == [BF16] * 6


@every
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_optimizer_step"])
def test_a_weight_that_is_given_half_data_by_hand_goes_on_learning(host, precision, hook):
    def round_by_hand(self, *_):
        for p in self.net[2].parameters() if self.global_step == 0 else ():
            p.data = p.data.to(self.loaded)

    beside_float32(host, precision, lambda _: mlp().bfloat16().float(), **{hook: round_by_hand})


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_half_parameter_outside_the_module_learns_from_small_steps(host, precision):
    def fit(plugin, dtype):
        prompt = nn.Parameter(torch.ones(4, dtype=dtype, device=DEVICE))
        loss = lambda self, batch: mse(self(batch[1]) + prompt, batch[2])  # noqa: E731
        host.fit(plugin, host.module(optimizer=lambda params: slow([*params, prompt]), loss=loss), 60)
        return dict(prompt=prompt.detach().float().cpu())

    assert_same_update(fit(precision, BF16), fit(None, F32), dict(prompt=torch.ones(4)), 0.1)


AVERAGERS = {
    "WeightAveraging": lambda callbacks: callbacks.WeightAveraging(),
    "StochasticWeightAveraging": lambda callbacks: callbacks.StochasticWeightAveraging(1e-3, swa_epoch_start=1),
}


@every
@pytest.mark.both
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("averager", AVERAGERS)
@pytest.mark.parametrize("resumes", [False, True])
def test_lightnings_averages_of_a_model_that_was_loaded_in_16_bits(host, precision, averager, resumes):
    """They copy the model before the plugin sees it, and put the average in its place at the end."""

    def fit(plugin, dtype, path=None):
        save = host.pl.callbacks.ModelCheckpoint(str(plugin), "{epoch}", save_top_k=-1)
        options = dict(
            callbacks=[AVERAGERS[averager](host.pl.callbacks), save], enable_checkpointing=True, max_epochs=4
        )
        return host.fit(plugin, host.module(lambda: mlp().bfloat16().to(dtype), slow), 2, path, **options)

    run = fit(precision, BF16)
    run = fit(precision, BF16, f"{precision}/epoch=1.ckpt") if resumes else run
    run.assert_like(fit(None, F32), 0.05)
