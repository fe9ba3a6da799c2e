"""Forward code as people write it, against float32."""

import contextlib
import copy
import math
from concurrent.futures import ThreadPoolExecutor

from support.devices import DEVICE
from support.harness import HALF_PRECISIONS, Wide, batches, half_ended_mlp, in_model, mse, needs_torchscript

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils import checkpoint

from precision_plugin import amp, fp16_utils


def loader(count=2):
    return torch.utils.data.DataLoader(batches(count), batch_size=None)


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_weights_swapped_between_two_forwards(host, precision):
    def loss(self, batch):
        weight = self.net[2].weight
        own = weight.data.clone()
        weight.data.copy_(-3 * own)
        teacher = self(batch[1]).detach()
        weight.data.copy_(own)
        return mse(self(batch[1]), batch[2] + teacher)

    host.compare(precision, 3, loss=loss)


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_selective_checkpointing_over_a_shared_layer(host, precision):
    def contexts():
        return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])

    def forward(self, x):
        for _ in range(3):
            x = checkpoint.checkpoint(lambda x: self.net(x).tanh(), x, use_reentrant=False, context_fn=contexts)
        return x[:, :4]

    host.compare(precision, 3, net=lambda: Wide(8, 8), forward=forward)


def routed(y, x):
    out, mask = x.new_zeros(len(x), 4), x[:, 0] > 0
    out[mask] = y[mask]
    return out


def written_in_place(y, x):
    out = x.new_zeros(len(x), 4)
    alias = out.view(-1)
    assert out.index_add_(0, rows(x), y) is out
    return alias.view(-1, 4)


def set_to_a_large_constant(y, x):
    y = y.clone()
    y[:, 0] = -1e9
    y[:, 1:3][x[:, :2] > 0] = -1e9
    return y.softmax(1)


def rows(x):
    return torch.arange(len(x), device=x.device) // 2


def square(y):
    return y[:4] + 3 * torch.eye(4, device=y.device)


def adain(y, x):
    statistics = x.new_zeros(4), x.new_ones(4)
    return functional.batch_norm(y, *statistics, y[0] + 1, y[1], training=True)


# `y` is a layer's output, so half; `x` is the batch, so float32.
GAPS = {
    "out[mask] = y": routed,
    "index_add_": written_in_place,
    "index_copy_ into half": lambda y, x: y.clone().index_copy_(0, rows(x)[:1], x[:1, :4]),
    "scatter_add_": lambda y, x: x.new_zeros(16, 4).scatter_add_(0, rows(x)[:, None].expand(-1, 4), y),
    "scatter": lambda y, x: x[:, :4].scatter(1, x[:, :4].argsort(1), y),
    "masked_scatter": lambda y, x: x[:, :4].masked_scatter(x[:, :4] > 0, y),
    "lerp": lambda y, x: torch.lerp(x[:, :4], y, 0.5),
    "addmm_": lambda y, x: x[:, :4].clone().addmm_(y, x[:4, :4]),
    "sign": lambda y, x: y + y.sgn() * 1e-3,
    "mv": lambda y, x: (y @ x[0, :4])[:, None].expand(-1, 4),
    "masked_fill": lambda y, x: y.masked_fill(x[:, :4] > 1, -1e9).softmax(1),
    "masked_fill_": lambda y, x: y.clone().masked_fill_(x[:, :4] > 1, -1e9).softmax(1),
    "all masked": lambda y, x: y.clone().masked_fill_(x[:, :1] > 0, torch.finfo(torch.float32).min).softmax(1),
    "where": lambda y, x: torch.where(x[:, :4] < 1, y, -1e9).softmax(1),
    "full_like": lambda y, x: torch.where(x[:, :4] < 1, y, torch.full_like(y, -1e30)).softmax(1),
    "setitem": set_to_a_large_constant,
    "clamp": lambda y, x: y.clamp(-1e6, 1e6),
    "pad": lambda y, x: functional.pad(y[:, :3], (0, 1), value=-1e9).softmax(1),
    "slogdet": lambda y, x: y * torch.linalg.slogdet(square(y))[1],
    "solve": lambda y, x: torch.linalg.solve_triangular(square(y).triu(), y.T, upper=True).T,
    "pdist": lambda y, x: y * functional.pdist(y).mean(),
    "log_ndtr": lambda y, x: torch.special.log_ndtr(y),
    "rotary": lambda y, x: torch.view_as_real(torch.view_as_complex(y.view(16, 2, 2)) * 1j).flatten(1),
    "antialias": lambda y, x: functional.interpolate(y[None, None], (16, 4), mode="bilinear", antialias=True)[0, 0],
    "adain": adain,
}
if torch.__version__ >= "2.13":
    GAPS["lanczos"] = lambda y, x: functional.interpolate(y[None, None], (16, 4), mode="lanczos", antialias=True)[0, 0]


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
@pytest.mark.parametrize("name", GAPS)
def test_operators_that_autocast_leaves_out(host, name, precision):
    host.compare(precision, 2, net=half_ended_mlp, forward=lambda self, x: GAPS[name](self.net(x), x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_rules_hold_when_a_forward_is_repeated(host, reentrant):
    def forward(self, x):
        return checkpoint.checkpoint(routed, self.net(x), x, use_reentrant=reentrant)

    host.compare("16-mixed", 2, net=half_ended_mlp, forward=forward)


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_the_rules_hold_when_compiled(host):
    def gaps(y, x):
        return sum(GAPS[name](y, x) for name in ("masked_fill", "masked_fill_", "scatter_add_", "lerp", "slogdet"))

    torch.compiler.reset()
    compiled = torch.compile(gaps, backend="aot_eager", fullgraph=True)
    host.compare("16-mixed", 2, net=half_ended_mlp, forward=lambda self, x: compiled(self.net(x), x))


def test_the_rules_leave_an_autocast_outside_our_forward_alone(host):
    def on_train_batch_end(self, *_):
        x = torch.ones(2, 4, device=DEVICE)
        with torch.autocast(DEVICE, torch.float16), pytest.raises(RuntimeError, match="dtypes match"):
            routed(x.half(), x)
        self.seen.append(True)

    assert host.fit("16-mixed", host.module(on_train_batch_end=on_train_batch_end), 1).module.seen


def test_the_rules_hold_under_amp():
    class Routed(Wide):
        def forward(self, x):
            return routed(super().forward(x), x)

    model, x = Routed(8, 4).to(DEVICE), batches(1)[0][1].to(DEVICE)
    expected = model(x)
    torch.testing.assert_close(amp.initialize(model, opt_level="O1")(x), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
def test_the_determinant_of_a_weight(host, precision):
    def loss(self, batch):
        return self(batch[1]).float().square().mean() - torch.linalg.slogdet(self.net.weight)[1] / 50

    host.compare(precision, 3, net=lambda: Wide(8, 8), loss=loss)


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_float32_region_is_float32(host, precision, compiled):
    def region(net, x):
        with torch.autocast(DEVICE, enabled=False):
            return net(x) + (net[0](x) @ net[2].weight.T)[:, :4]

    def training_step(self, batch, index):
        x = batch[1].clone().requires_grad_()
        x.register_hook(self.seen.append)
        self.seen.append(output := function(self.net, x))
        return mse(output, batch[2])

    torch.compiler.reset()
    function = torch.compile(region, backend="aot_eager", fullgraph=True) if compiled else region
    plugin = dict(precision=precision, loss_scale=None if "bf" in precision else 1024.0)
    run = host.fit(plugin, host.module(training_step=training_step), 1)
    function = region
    oracle = host.fit(None, host.module(training_step=training_step), 1)
    torch.testing.assert_close(run.module.seen, oracle.module.seen, rtol=1e-4, atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_an_encoder_with_a_padding_mask_in_validation(host, precision):
    def net():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 2)

    def validation_step(self, batch, index):
        padding = (torch.arange(4) > torch.arange(4)[:, None]).to(self.device)
        self.seen.append(self.net(batch[1].repeat(1, 2).view(4, 4, 16), src_key_padding_mask=padding)[~padding].float())

    modules = [host.module(net, validation_step=validation_step) for _ in range(2)]
    for module, plugin in zip(modules, (precision, None), strict=True):
        device = DEVICE if plugin else "cpu"  # float32 takes nested tensors, which the simulated device lacks
        host.trainer(plugin, accelerator=device).validate(module, loader(), verbose=False)
    torch.testing.assert_close(modules[0].seen, modules[1].seen, atol=0.06, rtol=0, check_device=False)


@needs_torchscript
@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_scripting_during_a_fit(host, precision):
    def on_train_end(self):
        self.seen.append(torch.jit.script(copy.deepcopy(self.net) if "true" in precision else self.net))

    plugin = dict(precision=precision, keep_float32=["net.2"])
    module = host.fit(plugin, host.module(on_train_end=on_train_end), 2).module
    x = torch.randn(3, 8)
    torch.testing.assert_close(module.seen[0].cpu()(x), module(x))


class Interrupts(Wide):
    def forward(self, x):
        raise KeyboardInterrupt


def assert_autocast_is_as_new():
    assert not torch.is_autocast_enabled(DEVICE) and torch.is_autocast_cache_enabled()
    layer, x = nn.Linear(2, 1, bias=False).to(DEVICE), torch.ones(1, 2, device=DEVICE)
    for value in (1.0, 2.0):
        layer.weight.data.fill_(value)
        with torch.autocast(DEVICE):
            assert layer(x).item() == 2 * value


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_ctrl_c_inside_a_float32_module(host, precision):
    module = host.module(lambda: nn.Sequential(Wide(8, 8), Interrupts(8, 4)))
    with contextlib.suppress(SystemExit):
        host.fit(dict(precision=precision, keep_float32=["net.1"]), module)
    assert_autocast_is_as_new()


@pytest.mark.parametrize("level", ["O1", "O2", "network_to_half"])
def test_ctrl_c_in_a_plain_loop(level):
    model = nn.Sequential(Wide(8, 8), Interrupts(8, 4)).to(DEVICE)
    if level == "network_to_half":
        model = fp16_utils.network_to_half(model)
    else:
        amp.initialize(model, opt_level=level, keep_float32=["1"])
    with pytest.raises(KeyboardInterrupt):
        model(torch.ones(1, 8, device=DEVICE))
    assert_autocast_is_as_new()
    assert "forward" not in vars(copy.deepcopy(model))


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-true"])
def test_steps_return_float32(host, precision):
    def step(self, batch, index):
        return {"logits": [self(batch[1])], "ids": torch.arange(2), "name": "a"}

    def note(self, outputs, *_):
        self.seen.append(outputs)

    steps = dict(predict_step=step, validation_step=step, test_step=step)
    module = host.module(half_ended_mlp, **steps, on_validation_batch_end=note, on_test_batch_end=note)
    trainer = host.trainer(precision)
    trainer.validate(module, loader(1), verbose=False)
    trainer.test(module, loader(1), verbose=False)
    for output in (*module.seen, *trainer.predict(module, loader(1))):
        assert output["logits"][0].cpu().numpy().dtype == "float32" and output["ids"].dtype is torch.int64
    assert len(module.seen) == 2 and "predict_step" not in vars(trainer.strategy)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
@pytest.mark.parametrize("way", ["update", "call", "collection"])
def test_metrics_get_float32(host, precision, way):
    def validation_step(self, batch, index):
        logits = self.net(torch.linspace(9, 12, 16, device=DEVICE)[:, None])[:, 0]
        (self.metric if way == "call" else self.metric.update)(logits, (logits > 10.5).long())
        self.seen.append(copy.deepcopy(self.metric))

    module = host.module(lambda: Wide(1, 1, bias=False), validation_step=in_model(validation_step))
    nn.init.ones_(module.net.weight)
    metric = torchmetrics.classification.BinaryAUROC()
    module.metric, update = torchmetrics.MetricCollection([metric]) if way == "collection" else metric, metric.update
    host.trainer(precision).validate(module, loader(1), verbose=False)
    assert metric.compute() == 1.0 and metric.update is update
    module.seen[0].cpu().update(torch.tensor([0.5]), torch.tensor([1]))
    assert len(metric.preds) == 1


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x


class Writes(Product):
    """It cannot run again after its error."""

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad.mul_(2) @ weight, grad.T @ x


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_a_function_with_products_and_no_decorators(host, precision):
    host.compare(precision, forward=lambda self, x: self.net[3:](Product.apply(self.net[:2](x), self.net[2].weight)))


class ToNumpy(nn.Module):
    def forward(self, x):
        return x * math.tanh(x.detach().cpu().numpy().max())


class Scaled(nn.Module):
    def forward(self, x):
        return torch.sub(x, x.new_zeros(1), alpha=1e9)


def in_thread(self, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(self.net[2], self.net[:3](x)).result()


@pytest.mark.parametrize(
    ("precision", "module", "advice"),
    [
        ("bf16-mixed", dict(forward=lambda self, x: Writes.apply(x, self.net[0].weight)[:, :4]), "Writes.*custom_bwd"),
        ("bf16-mixed", dict(forward=in_thread), "'net.2' ran in a worker thread.*torch.autocast"),
        ("bf16-true", dict(net=lambda: half_ended_mlp().append(ToNumpy())), r"'net.3'.*float\(\).numpy\(\)"),
        pytest.param(
            "16-mixed",
            dict(net=lambda: half_ended_mlp().append(Scaled())),
            r"keep_float32=\['net.3'\]",
            marks=pytest.mark.cpu,  # a GPU holds the factor in float32
        ),
    ],
)
def test_a_dtype_error_says_what_to_do(host, precision, module, advice):
    with pytest.raises((RuntimeError, TypeError), match=advice) as raised:
        host.fit(precision, host.module(**module))
    assert str(raised.value).count("precision-plugin") == 1


def test_the_advice_works_and_other_errors_get_none(host):
    host.compare(dict(precision="16-mixed", keep_float32=["net.3"]), 2, net=lambda: half_ended_mlp().append(Scaled()))
    with pytest.raises(RuntimeError, match="shapes cannot") as raised:
        host.fit("16-mixed", host.module(lambda: nn.Linear(3, 4)))
    assert "precision-plugin" not in str(raised.value)
