"""A backward that the user calls is as good as the Trainer's, and `.grad` is true wherever it is read."""

import copy
import functools

from support import loops
from support.devices import DEVICE
from support.harness import (
    EXACT,
    HALF_PRECISIONS,
    assert_identical,
    assert_same_update,
    batches,
    mlp,
    mse,
    overflow,
    weights,
)

import pytest
import torch
from lightning_fabric import Fabric
from torch import nn
from torch.autograd import grad as imported_grad
from torch.func import functional_call, jacrev, vmap
from torch.utils.checkpoint import checkpoint

from precision_plugin.fabric import AmpPrecision as FabricPlugin

scaled = pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
WINDOW = dict(accumulate_grad_batches=2)


def assert_near(found, expected, within=0.01):
    assert len(found) == len(expected) > 0
    for one, other in zip(found, expected, strict=True):
        assert (one.float().cpu() - other.cpu()).norm() <= within * other.norm().cpu()


@pytest.mark.both
@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_a_second_loss_while_gradients_accumulate(host, precision):
    def training_step(self, batch, index):
        (self(batch[1] + 1).float().square().mean()).backward()
        return self.loss(batch)

    host.compare(host.AmpPrecision(precision), trainer=WINDOW, training_step=training_step)


@scaled
def test_a_small_loss_in_manual_optimization(host, precision):
    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        (1e-8 * self.loss(batch)).backward()
        self.optimizers().step()

    options = dict(manual=True, training_step=training_step, optimizer=lambda params: torch.optim.SGD(params, 1e7))
    run, _ = host.compare(host.AmpPrecision(precision), skipped=[2], **options)
    assert run.plugin.skipped_steps == 1 and run.plugin.get_scale("backward") > 2**30


@scaled
def test_an_overridden_backward_gets_the_true_loss_and_leaves_true_gradients(host, precision):
    def backward(self, loss):
        loss.backward()
        self.seen += [loss.detach(), self.net[2].weight.grad.clone()]

    run, oracle = host.compare(precision, trainer=WINDOW, backward=backward)
    assert_near(run.module.seen, oracle.module.seen)


@pytest.mark.both
@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-mixed"])
@pytest.mark.parametrize("clip", [None, 0.05])
@pytest.mark.parametrize("place", ["training_step", "on_train_batch_start", "on_before_backward", "kept"])
def test_grad_is_true_wherever_it_is_read(host, precision, clip, place):
    """After a step it is also clipped. "kept" takes a reference, and reads it when the parameter has another."""

    def look(self, *_):
        if (grad := self.net[2].weight.grad) is not None:
            self.seen.append(grad if place == "kept" else grad.clone())

    methods = {"on_train_batch_end" if place == "kept" else place: look}
    if place == "training_step":
        methods[place] = lambda self, batch, _: look(self) or self.loss(batch)
    window = {} if place == "kept" else WINDOW
    run, oracle = host.compare(precision, trainer=dict(gradient_clip_val=clip, **window), **methods)
    assert_near(run.module.seen, oracle.module.seen, 0.03)


@pytest.mark.both
@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_grad_is_true_and_clipped_after_the_fit(host, precision):
    runs = host.compare(precision, trainer=dict(gradient_clip_val=0.05))
    found, expected = ([p.grad for p in run.module.parameters()] for run in runs)
    assert {(type(grad), grad.dtype) for grad in found} == {(torch.Tensor, torch.float32)}
    assert_near(found, expected, 0.03)


def test_gradients_that_are_views_of_the_users_own_buffer(host):
    def on_train_start(self):
        self.flat = torch.zeros(sum(p.numel() for p in self.parameters()), device=self.device)
        for p, part in zip(self.parameters(), self.flat.split([p.numel() for p in self.parameters()]), strict=True):
            p.grad = part.view_as(p)

    run, oracle = host.compare(
        "16-mixed",
        trainer=dict(gradient_clip_val=0.05, **WINDOW),
        on_train_start=on_train_start,
        optimizer_zero_grad=lambda self, *_: self.flat.zero_(),
        on_train_batch_start=lambda self, *_: self.seen.append(self.flat.clone()),
    )
    assert_near(run.module.seen[1:], oracle.module.seen[1:])


def test_a_gradient_that_is_replaced_unread_within_a_window(host):
    def on_train_batch_end(self, outputs, batch, index):
        self.net[2].bias.grad = torch.full_like(self.net[2].bias, 0.1)

    host.compare(EXACT, trainer=WINDOW, on_train_batch_end=on_train_batch_end)


@scaled
def test_an_input_of_a_large_graph_that_requires_grad_only_later(host, precision):
    def loss(self, batch):
        self.x = y = batch[1].clone().requires_grad_(batch[0] > 2)
        y = self(y + self.net[2].weight[0, :8]).float()  # which makes the same nodes in any batch
        for _ in range(300):
            y = y + 0.0
        return mse(y, batch[2])

    look = lambda self, *_: self.seen.extend([self.x.grad] if self.x.requires_grad else [])  # noqa: E731
    run, oracle = host.compare(precision, loss=loss, on_train_batch_end=look)
    assert_near(run.module.seen, oracle.module.seen)


def slope(model, x, y, factor, how):
    x = x.clone().requires_grad_()
    if how == "backward":
        (factor * mse(model(x), y)).backward(inputs=[x])
        return x.grad
    if how == "func":
        return torch.func.grad(lambda x: factor * mse(model(x), y))(x.detach())
    if how == "jacobian":
        return vmap(jacrev(lambda row: factor * model(row).float()))(x.detach())
    if how == "batched":
        return torch.autograd.functional.jacobian(lambda x: factor * model(x).float().sum(0), x, vectorize=True)
    return imported_grad(factor * mse(model(x), y), x)[0]


@pytest.mark.both
@scaled
@pytest.mark.parametrize("factor", [1e-9, 1.0, 1e7])
@pytest.mark.parametrize("how", ["grad", "backward", "func", "jacobian", "batched"])
def test_the_gradient_of_an_input_in_training_and_validation(host, precision, factor, how):
    def look(self, batch, *_):
        with torch.enable_grad():
            self.seen.append(slope(self, *batch[1:], factor, how).detach())

    def fit(plugin):
        module = host.module(loss=lambda self, b: look(self, b) or mse(self(b[1]), b[2]), validation_step=look)
        trainer = host.trainer(plugin, inference_mode=False, num_sanity_val_steps=0)
        trainer.fit(module, *[torch.utils.data.DataLoader(batches(3), batch_size=None)] * 2)
        return module.seen

    assert_near(fit(plugin := host.AmpPrecision(precision)), fit(None))
    assert plugin.skipped_steps == 0 and plugin.get_scale() == 65536


@scaled
def test_one_line_that_serves_losses_of_very_different_sizes(host, precision):
    def loss(self, batch):
        self.seen += [slope(self, *batch[1:], factor, "grad") for factor in (1e5, 1e-3, 1.0)]
        return mse(self(batch[1]), batch[2])

    run, oracle = host.compare(precision, 3, loss=loss)
    assert_near(run.module.seen, oracle.module.seen)


def penalised(model, x, y):
    x = x.clone().requires_grad_()
    score = model(x)
    (found,) = torch.autograd.grad(score, x, torch.ones_like(score), create_graph=True)
    return mse(score, y) + (found.norm(dim=1) - 1).square().mean()


@pytest.mark.both
@pytest.mark.parametrize("precision", [*HALF_PRECISIONS, dict(loss_scale=1024)], ids=str)
def test_a_gradient_penalty_needs_no_call_of_the_plugin(host, precision):
    run, _ = host.compare(precision, loss=lambda self, batch: penalised(self, *batch[1:]))
    assert run.plugin.skipped_steps == 0


@pytest.mark.both
@scaled
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("factor", [1e-8, 1.0])
def test_a_penalty_inside_an_activation_checkpoint(host, precision, reentrant, factor):
    @torch.enable_grad()
    def penalty(model, x):
        (found,) = torch.autograd.grad(factor * model(x).float().sum(), x, create_graph=True)
        return (found / factor).square()

    def loss(self, batch):
        return checkpoint(penalty, self, batch[1].clone().requires_grad_(), use_reentrant=reentrant).mean()

    host.compare(precision, loss=loss, net=lambda: mlp()[:4].append(nn.Linear(16, 4, False)))


def test_a_run_with_a_penalty_resumes_bit_for_bit(host):
    def fit(epochs, **options):
        module = host.module(loss=lambda self, batch: 1e-3 * penalised(self, *batch[1:]))
        return host.fit("16-mixed", module, 3, max_epochs=epochs, **options)

    fit(1).trainer.save_checkpoint("one.ckpt")
    whole, resumed = fit(2), fit(2, ckpt_path="one.ckpt")
    assert_identical(resumed.weights, whole.weights)
    assert resumed.plugin.state_dict() == whole.plugin.state_dict() and whole.plugin.state_dict()["own_scales"]


@pytest.mark.parametrize("front_end", ["O1", "O2", "fabric"])
def test_in_plain_loops(front_end):
    def train(front_end):
        model = loops.made()
        optimizer = torch.optim.SGD(model.parameters(), 1e7)
        if front_end == "fabric":
            model, optimizer = Fabric(accelerator=DEVICE, devices=1, plugins=FabricPlugin()).setup(model, optimizer)
        else:
            loops.initialize(front_end, model, optimizer, init_scale=65536)
        for number, x, y in loops.data(4, without=[] if front_end else [2]):
            optimizer.zero_grad()
            overflow(1e-8 * penalised(model, x, y), number == 2).backward()
            optimizer.step()
        return weights(model)

    assert_same_update(train(front_end), train(None), weights(loops.made()), 0.01)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "bf16-true"])
def test_a_network_that_is_kept_in_float32_is_differentiated_exactly(host, precision):
    def loss(self, batch):
        self.seen.append(slope(self, *batch[1:], 1.0, "grad"))
        return penalised(self, *batch[1:])

    run, oracle = host.compare(dict(precision=precision, keep_float32=["net"]), within=1e-5, loss=loss)
    assert_near(run.module.seen, oracle.module.seen, 1e-5)


def test_a_hook_runs_once_in_the_users_own_backward(host):
    def loss(self, batch):
        output = self(x := batch[1].clone().requires_grad_())
        output.register_hook(self.seen.append)
        torch.autograd.grad(1e6 * mse(output, batch[2]), x)
        return mse(self(batch[1]), batch[2])

    run, oracle = host.compare("16-mixed", 3, loss=loss)
    assert_near(run.module.seen, oracle.module.seen)


def test_an_overflow_that_cannot_be_tried_again_costs_the_step_even_if_the_result_is_cleaned(host):
    def loss(self, batch):
        output = self(x := batch[1].clone().requires_grad_())
        output.register_hook(lambda grad: None)
        (found,) = torch.autograd.grad((1e9 if batch[0] == 2 else 1) * mse(output, batch[2]), x)
        return mse(self(batch[1] + 0.01 * found.nan_to_num().tanh()), batch[2])

    run = host.fit("16-mixed", host.module(loss=loss), 4)
    run.assert_like(host.fit(None, host.module(loss=loss), batches(4, without=[2])))
    assert run.plugin.skipped_steps == 1


def test_a_nan_that_float32_has_too_leaves_the_other_values(host):
    def loss(self, batch):
        x = batch[1].clone().requires_grad_()
        root = (x[:1] - x[:1].detach()).sqrt().sum() * 0
        self.seen.append(torch.autograd.grad(self(x).float().sum() + root, x)[0].nan_to_num())
        return mse(self(batch[1]), batch[2])

    run, oracle = host.compare("16-mixed", 3, loss=loss)
    assert_near(run.module.seen, oracle.module.seen)


def reversible(keeps_float32, assigns):
    class Block(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            ctx.layer = layer
            ctx.save_for_backward(x.float() if keeps_float32 else x)
            return x + layer(x)

        @staticmethod
        def backward(ctx, grad):
            x, params = ctx.saved_tensors[0].detach().requires_grad_(), list(ctx.layer.parameters())
            with torch.enable_grad():
                y = x + ctx.layer(x)
            if not assigns:
                y.backward(grad)
                return x.grad, None
            own, *others = torch.autograd.grad(y, [x, *params], grad)
            for p, new in zip(params, others, strict=True):
                p.grad = new if p.grad is None else p.grad + new
            return own, None

    return Block.apply


@pytest.mark.both
@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("keeps_float32", [False, True])
@pytest.mark.parametrize("assigns", [False, True])
def test_a_reversible_block(host, precision, keeps_float32, assigns):
    block = reversible(keeps_float32, assigns)
    net = lambda: nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 4))  # noqa: E731
    forward = lambda self, x: self.net[2](block(self.net[0](x), self.net[1]))  # noqa: E731
    host.compare(precision, trainer=WINDOW, net=net, forward=forward)


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_gradients_per_sample_that_are_clipped_summed_and_assigned(host, precision):
    def training_step(self, batch, index):
        params = {name: p.detach() for name, p in self.net.named_parameters()}
        loss = lambda params, x, y: 1e-6 * mse(functional_call(self.net, params, x), y)  # noqa: E731
        grads = vmap(torch.func.grad(loss), (None, 0, 0))(params, *batch[1:])
        factors = (1e-6 / sum(grad.flatten(1).square().sum(1) for grad in grads.values()).sqrt()).clamp(max=1)
        for name, p in self.net.named_parameters():
            p.grad = torch.einsum("b,b...->...", factors, grads[name])
        self.optimizers().step()

    optimizer = lambda params: torch.optim.SGD(params, 1e4)  # noqa: E731
    host.compare(precision, manual=True, training_step=training_step, optimizer=optimizer)


@scaled
def test_an_inner_loop_that_adapts_the_weights_and_is_differentiated(host, precision):
    def loss(self, batch):
        params = dict(self.net.named_parameters())
        for _ in range(2):
            inner = mse(functional_call(self.net, params, batch[1][:8]), batch[2][:8])
            grads = torch.autograd.grad(inner, list(params.values()), create_graph=True)
            params = {name: p - 0.3 * grad for (name, p), grad in zip(params.items(), grads, strict=True)}
        return mse(functional_call(self.net, params, batch[1][8:]), batch[2][8:])

    assert host.compare(host.AmpPrecision(precision), loss=loss)[0].plugin.skipped_steps == 0


@scaled
def test_a_second_backward_in_a_hook_outside_autocast(host, precision):
    """As adversarial training does, between the backward and the step."""

    def on_after_backward(self):
        mse(self(torch.ones(2, 8, device=self.device)), 0.5).backward()

    host.compare(precision, trainer=WINDOW, on_after_backward=on_after_backward)


def test_a_copy_that_is_adapted_in_validation(host):
    def validation_step(self, batch, index):
        with torch.enable_grad():
            optimizer = torch.optim.SGD((twin := copy.deepcopy(self.net)).parameters(), 1e7)
            (1e-8 * mse(twin(batch[1]), batch[2])).backward()
            optimizer.step()
        self.seen.append(twin[2].weight.detach() - self.net[2].weight)

    def validate(plugin):
        module = host.module(mlp, validation_step=validation_step)
        data = torch.utils.data.DataLoader(batches(2), batch_size=None)
        host.trainer(plugin, inference_mode=False).validate(module, data, verbose=False)
        return module.seen

    assert_near(validate("16-mixed"), validate(None))


@pytest.mark.filterwarnings("ignore")
def test_through_a_compiled_model(host):
    def loss(self, batch):
        self.seen.append(slope(self.compiled, *batch[1:], 1e-6, "grad"))
        return mse(self.compiled(batch[1]), batch[2])

    torch.compiler.reset()
    on_train_start = lambda self: vars(self).update(compiled=torch.compile(self.net, backend="aot_eager"))  # noqa: E731
    run, oracle = host.compare("16-mixed", loss=loss, on_train_start=on_train_start)
    assert_near(run.module.seen, oracle.module.seen)


def compare_slopes(host, precision, find, **module):
    def loss(self, batch):
        self.seen.append(find(self, *batch[1:]).detach())
        return mse(self(batch[1]), batch[2])

    torch.compiler.reset()
    run, oracle = host.compare(precision, 3, loss=loss, **module)
    assert_near(run.module.seen, oracle.module.seen)
    return run


@pytest.mark.filterwarnings("ignore")
def test_a_small_factor_inside_a_compiled_graph(host):
    small = torch.compile(lambda net, x, y: 1e-9 * mse(net(x), y), backend="aot_eager")

    def find(self, x, y):
        return torch.autograd.grad(small(self.net, x := x.clone().requires_grad_(), y), x)[0]

    compare_slopes(host, "16-mixed", find)


@pytest.mark.filterwarnings("ignore")
@scaled
@pytest.mark.parametrize("how", ["func", "jacobian"])
def test_torch_func_inside_compiled_code(host, precision, how):
    compiled = torch.compile(lambda net, x, y: 2 * slope(net, x + 1, y, 1e-9, how), backend="aot_eager")
    compare_slopes(host, precision, lambda self, x, y: compiled(self.net, x, y))


@pytest.mark.both
@scaled
@pytest.mark.parametrize("factor", [1e-10, 1.0])
@pytest.mark.parametrize("how", ["grad", "backward"])
def test_through_functions_that_each_run_once_from_the_first_call_on(host, precision, factor, how):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, calls: vars(ctx).update(calls=calls) or x.clone())
        backward = staticmethod(lambda ctx, grad: (ctx.calls.append(1) or -grad, None))

    def find(self, x, y):
        def model(x):
            hidden = Reverse.apply(self.net[:3](x), calls)
            return self.net[4](Reverse.apply(hidden.tanh(), calls) + hidden)

        calls = []
        found = slope(model, x, y, factor, how)
        assert len(calls) == 2
        return found

    compare_slopes(host, precision, find)


def test_torch_func_while_an_earlier_activation_retains_its_gradient(host):
    def find(self, x, y):
        (output := self(x)).retain_grad()
        torch.autograd.grad(mse(output, y), self.net[2].weight)
        return torch.cat([1e9 * slope(self, x, y, 1e-9, "func"), output.grad], 1)

    compare_slopes(host, "16-mixed", find)


@pytest.mark.parametrize("front_end", ["O1", "O2", "fabric"])
def test_through_a_frozen_model_in_a_plain_loop(front_end):
    def found(front_end):
        model = loops.made().requires_grad_(False)
        if front_end == "fabric":
            model = Fabric(accelerator=DEVICE, devices=1, plugins=FabricPlugin()).setup(model)
        else:
            loops.initialize(front_end, model, None)
        _, x, y = loops.data(1)[0]
        (1e-9 * mse(model(x := x.clone().requires_grad_()), y)).backward()
        return [x.grad, slope(model, x.detach(), y, 1e-9, "grad")]

    assert_near(found(front_end), found(None))


@pytest.mark.skipif(torch.__version__ < "2.16", reason="torch has no such option")
@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_an_option_of_the_backward_reaches_torch(host, precision):
    def training_step(self, batch, index):
        x = batch[1].clone().requires_grad_()
        (slope,) = torch.autograd.grad(self(x).float().mean(), x, disallow_implicit_grad_accumulation=True)
        with pytest.raises(RuntimeError, match="disallow_implicit_grad_accumulation"):
            torch.autograd.grad(self(x).float().mean() + x.mean(), x, disallow_implicit_grad_accumulation=True)
        return self.loss((batch[0], batch[1] + slope, *batch[2:]))

    host.compare(host.AmpPrecision(precision), training_step=training_step)


@pytest.mark.parametrize("named", [False, True], ids=["torch.autograd.grad", "plugin.grad"])
def test_the_scale_of_a_penalty_leaves_room_for_the_backward_through_it(host, named):
    """At the highest scale that holds in the first backward, the second overflows at any scale of its own."""

    def loss(self, batch):
        grad = self.trainer.precision_plugin.grad if named and self.trainer.scaler else torch.autograd.grad
        (found,) = grad(self(x := batch[1].clone().requires_grad_()).sum(), x, create_graph=True)
        return (found.norm(dim=1) - 1).square().mean() + mse(self(x), batch[2])

    plugin, gentle = (
        host.AmpPrecision(growth_interval=2, max_scale=2.0**16),
        functools.partial(torch.optim.SGD, lr=0.01),
    )
    assert host.compare(plugin, 20, loss=loss, optimizer=gentle)[0].plugin.skipped_steps == 0
