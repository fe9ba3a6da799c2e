"""Hooks of every kind, and autograd Functions, see true gradients. The oracle is the same module in float32."""

from support import loops
from support.devices import DEVICE, SIMULATED
from support.harness import EXACT, assert_same_update, batches, mlp, mse, overflow, weights
from support.hooked import CHANGERS, OBSERVERS, Clamp, Hooked

import pytest
import torch
from lightning_fabric import Fabric
from torch import nn
from torch.utils.checkpoint import checkpoint

from precision_plugin.fabric import AmpPrecision as FabricPlugin

scaled = pytest.mark.parametrize("precision", ["16-mixed", "16-true"])


@pytest.mark.both
@scaled
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("name", CHANGERS)
def test_what_a_hook_returns_or_writes_is_true(host, precision, name, accumulation):
    options = dict(net=lambda: Hooked(CHANGERS[name]), trainer=dict(accumulate_grad_batches=accumulation))
    run, oracle = host.compare(host.AmpPrecision(precision), 4, within=0.02, **options)
    unhooked = host.fit(None, host.module(Hooked), 4, **options["trainer"])
    with pytest.raises(AssertionError):
        unhooked.assert_like(oracle, 0.1)
    assert run.plugin.skipped_steps == 0


@pytest.mark.both
@scaled
@pytest.mark.parametrize("factor", [1e-9, 1.0, 1e4])
@pytest.mark.parametrize("name", OBSERVERS)
def test_a_hook_sees_float32_gradients_once_in_each_backward(host, precision, name, factor):
    """At 1e-9 the true values are too small for float16. At both ends, the first search runs many trials."""

    def fit(plugin):
        module = host.module(
            lambda: Hooked(OBSERVERS[name]),
            lambda params: torch.optim.SGD(params, 0.1 / factor),
            loss=lambda self, batch: factor * mse(self(batch[1]), batch[2]),
            on_after_backward=lambda self: self.net.collect(),
        )
        return host.fit(plugin, module, 4, accumulate_grad_batches=2).module.net.seen

    found, expected = fit(host.AmpPrecision(precision)), fit(None)
    assert len(found) == len(expected) >= 2
    for one, other in zip(found, expected, strict=True):
        assert one.dtype is torch.float32 and (one - other).norm() < 0.01 * other.norm()


def test_a_hook_after_accumulation_sees_the_whole_sum_of_a_bfloat16_weight(host):
    net, window = lambda: Hooked(CHANGERS["after accumulation"]), dict(accumulate_grad_batches=3)
    host.compare("bf16-true", net=net, trainer=window)


@scaled
@pytest.mark.parametrize("name", [name for name in CHANGERS if name != "weight decay"])
def test_no_hook_hides_an_overflow(host, precision, name):
    """The hooks clamp, which makes an infinity finite."""
    run, _ = host.compare(precision, 4, skipped=[1], within=0.02, net=lambda: Hooked(CHANGERS[name]))
    assert (run.plugin.skipped_steps, run.plugin.get_scale()) == (1, 512)


@pytest.mark.parametrize("where", ["tensor", "after accumulation", "function"])
def test_nor_does_one_that_replaces_nan(host, where):
    class Clean(Clamp):
        @staticmethod
        def backward(ctx, grad):
            return grad.nan_to_num(0, 0, 0)

    def net():
        model = mlp()
        for p in model.parameters() if where != "function" else ():
            if where == "tensor":
                p.register_hook(lambda grad: grad.nan_to_num(0, 0, 0))
            else:
                p.register_post_accumulate_grad_hook(lambda p: p.grad.nan_to_num_(0, 0, 0) is None or None)
        return model

    forward = lambda self, x: Clean.apply(self.net(x)) if where == "function" else self.net(x)  # noqa: E731
    assert host.compare("16-mixed", 4, skipped=[1], net=net, forward=forward)[0].plugin.skipped_steps == 1


def test_a_nan_that_is_masked_further_down_passes_a_hook_that_only_looks(host):
    def forward(self, x):
        y = self.net(x).float()
        inner = torch.where(y > 0, y, -1.0)
        inner.register_hook(lambda grad: None)
        return torch.where(y > 0, (inner + 0.5).sqrt(), 0.0)

    assert host.compare(EXACT, forward=forward)[0].plugin.skipped_steps == 0


@scaled
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["activation", "function", "parameter"])
def test_inside_activation_checkpoints(host, precision, name, reentrant):
    def forward(self, x):
        return checkpoint(self.net, x.clone().requires_grad_(), use_reentrant=reentrant)

    host.compare(precision, 4, within=0.02, net=lambda: Hooked(CHANGERS[name]), forward=forward)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("name", ["activation", "function", "parameter", "module", "after accumulation"])
def test_in_compiled_code(host, name, backend):
    if backend == "inductor" and (name != "function" or SIMULATED):
        pytest.skip("slow, and the same")

    def net():
        model = Hooked(CHANGERS[name])
        model.compile(backend=backend, fullgraph=name == "function")
        return model

    torch.compiler.reset()
    run = host.fit("16-mixed", host.module(net, overflows=[1]), 4)
    run.assert_like(host.fit(None, host.module(lambda: Hooked(CHANGERS[name])), batches(4, [1])), 0.02)


@pytest.mark.parametrize("front_end", ["O1", "O2", "fabric"])
@pytest.mark.parametrize("name", CHANGERS)
def test_in_plain_loops(front_end, name):
    def train(front_end):
        model = loops.made(lambda: Hooked(CHANGERS[name]))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if front_end == "fabric":
            fabric = Fabric(accelerator=DEVICE, devices=1, plugins=FabricPlugin(init_scale=1024))
            model, optimizer = fabric.setup(model, optimizer)
        else:
            loops.initialize(front_end, model, optimizer)
        for _, x, y in loops.data(3):
            optimizer.zero_grad()
            loss = mse(model(x), y)
            fabric.backward(loss) if front_end == "fabric" else loops.backward(front_end, loss, optimizer)
            optimizer.step()
        return weights(model)

    assert_same_update(train(front_end), train(None), weights(loops.made(Hooked)), 0.02)


def step_in_hooks(model):
    """torch's recipe: an optimizer for each parameter, which steps as soon as its gradient is there."""
    optimizers = {p: torch.optim.SGD([p], 0.1, momentum=0.9) for p in model.parameters()}

    def step(p):
        optimizers[p].step()
        optimizers[p].zero_grad()

    for p in optimizers:
        p.register_post_accumulate_grad_hook(step)


@pytest.mark.both
@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-true"])
@pytest.mark.parametrize("manual", [False, True])
def test_an_optimizer_for_each_parameter_that_steps_in_its_hook(host, precision, manual):
    methods = dict(on_train_start=step_in_hooks, manual=manual)
    if manual:
        methods["training_step"] = lambda self, batch, _: self.manual_backward(self.loss(batch))
    run, _ = host.compare(precision, skipped=[2], optimizer=lambda params: torch.optim.SGD(params, 0.0), **methods)
    assert run.plugin.get_scale() == (512 if precision.startswith("16") else 1)


def test_the_same_under_fabric():
    fabric = Fabric(accelerator=DEVICE, devices=1, plugins=(plugin := FabricPlugin(init_scale=1024)))
    model, oracle = fabric.setup(loops.made()), loops.made()
    step_in_hooks(model), step_in_hooks(oracle)
    for number, x, y in loops.data(5):
        fabric.backward(overflow(mse(model(x), y), number == 2))
        if number != 2:
            mse(oracle(x), y).backward()
    assert_same_update(weights(model), weights(oracle), weights(loops.made()), 0.01)
    assert plugin.get_scale() == 512


@scaled
def test_a_function_that_has_kept_half_tensors_gets_half_gradients(host, precision):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            assert grad.dtype is ctx.saved_tensors[0].dtype
            return 2 * grad * ctx.saved_tensors[0]

    host.compare(precision, forward=lambda self, x: Kernel.apply(self.net(x)))


def test_a_function_that_casts_its_result_to_half_keeps_small_gradients(host):
    class Cast(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.dtype = x.dtype
            return x.float() * 2

        @staticmethod
        def backward(ctx, grad):
            return (2 * grad).to(ctx.dtype)

    loss = lambda self, batch: 1e-7 * mse(Cast.apply(self(batch[1])), batch[2])  # noqa: E731
    host.compare(dict(loss_scale=2.0**30), loss=loss, optimizer=lambda params: torch.optim.SGD(params, 1e5))


class Limit(torch.autograd.Function):
    limit = 1.0

    @classmethod
    def forward(cls, ctx, x):
        return x.float() * 1

    @classmethod
    def backward(cls, ctx, grad):
        return grad.clamp(-cls.limit, cls.limit)


class TightLimit(Limit):
    limit = 0.002


class HalvedLimit(TightLimit):
    limit = 0.004

    @classmethod
    def backward(cls, ctx, grad):
        return super().backward(ctx, grad) / 2


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize(("function", "expected"), [(Limit, 1.0), (TightLimit, 0.002), (HalvedLimit, 0.002)])
def test_a_backward_that_is_a_class_method_gets_its_own_class(host, precision, function, expected):
    host.compare(precision, within=0.05, forward=lambda self, x: function.apply(self.net(x)))
    x = torch.ones(1, requires_grad=True)
    function.apply(x).backward()
    assert x.grad.item() == pytest.approx(expected)


def test_a_backward_that_is_none_of_the_runs_is_left_alone():
    loops.initialize("O1", model := loops.made(), torch.optim.SGD(model.parameters(), 0.1))
    other, seen = nn.Linear(2, 2, device=DEVICE, dtype=torch.float16), []
    other.bias.register_hook(seen.append)
    other(torch.ones(1, 2, device=DEVICE, dtype=torch.float16)).sum().backward()
    assert seen[0].dtype is other.bias.grad.dtype is torch.float16 and other.bias.grad.tolist() == [1, 1]
