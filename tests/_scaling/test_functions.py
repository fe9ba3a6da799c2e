"""No autograd Function meets the loss scale. The oracle is the same module in float32."""

import ctypes
import gc
import weakref

from support.devices import DEVICE
from support.harness import Wide, mse

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

LIMIT = 0.002


def function(forward, backward, bases=()):
    return type("Own", (*bases, Function), dict(forward=staticmethod(forward), backward=staticmethod(backward)))


def saves(ctx, x):
    ctx.save_for_backward(x)
    return x.clone()


def own_term(ctx, grad):
    """As RWKV's L2Wrap does."""
    top, places = (x := ctx.saved_tensors[0]).max(-1, keepdim=True)
    return grad + torch.zeros_like(x).scatter_(-1, places, top * 0.02)


def written_into_half(ctx, grad):
    result = torch.zeros_like(x := ctx.saved_tensors[0])
    result[x > 0] = grad[x > 0].clamp(-LIMIT, LIMIT)
    result[:, :4].add_(grad[:, :4])
    return result.to(x.dtype)


def written_into_saved(ctx, grad):
    return ctx.saved_tensors[0].clone().cos_().mul_(grad).clamp_(-LIMIT, LIMIT)


def normalised_product(ctx, grad):
    return (0.05 * grad / grad.norm()) @ (ctx.saved_tensors[0] / 4).to(grad.dtype)


class Mixin:
    backward = staticmethod(lambda ctx, grad: grad.clamp(-LIMIT, LIMIT) * ctx.saved_tensors[0].cos())


class Inherits(Mixin, Function):
    forward = staticmethod(saves)


@torch.library.custom_op("precision_plugin_tests::copy", mutates_args=())
def custom_operator(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


custom_operator.register_fake(torch.empty_like)
custom_operator.register_autograd(own_term, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))

Decorated = function(
    torch.amp.custom_fwd(saves, device_type=DEVICE), torch.amp.custom_bwd(normalised_product, device_type=DEVICE)
)
NOT_LINEAR = {
    "own term": function(saves, own_term).apply,
    "written into half": function(saves, written_into_half).apply,
    "written into saved": function(saves, written_into_saved).apply,
    "product": function(saves, normalised_product).apply,
    "custom_fwd": Decorated.apply,
    "mixin": Inherits.apply,
    "custom operator": custom_operator,
}


def offloaded(block, x):
    with torch.autograd.graph.save_on_cpu():
        return block(x)


SURROUNDINGS = {
    "plain": lambda block, x: block(x),
    "checkpoint": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "reentrant": lambda block, x: checkpoint(block, x, use_reentrant=True),
    "offloaded": offloaded,
}


def through(apply, around=SURROUNDINGS["plain"]):
    return lambda self, x: self.net[4](around(lambda hidden: apply(self.net[2](hidden)).tanh(), self.net[:2](x)))


@pytest.mark.both
@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("around", SURROUNDINGS)
@pytest.mark.parametrize("name", NOT_LINEAR)
def test_a_backward_that_is_not_linear(host, name, around, precision):
    run, _ = host.compare(precision, 4, [1], 0.03, forward=through(NOT_LINEAR[name], SURROUNDINGS[around]))
    assert run.plugin.skipped_steps == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", ["own term", "product", "mixin", "custom operator"])
def test_the_same_in_a_whole_compiled_graph(host, name, backend):
    torch.compiler.reset()
    forward = through(lambda x: NOT_LINEAR[name](x))
    run = host.fit("16-mixed", host.module(forward=torch.compile(forward, backend=backend, fullgraph=True)), 4)
    run.assert_like(host.fit(None, host.module(forward=forward), 4), 0.03)


@pytest.mark.parametrize("backward", [own_term, written_into_half, lambda ctx, grad: (2 * grad).half()])
def test_values_that_are_too_small_for_float16_are_kept(host, backward):
    def small(ctx, grad):
        return grad + ctx.saved_tensors[0] * 1e-10 if backward is own_term else backward(ctx, grad)

    def fit(plugin, backward):
        loss = lambda self, batch: 1e-8 * mse(self(batch[1]), batch[2])  # noqa: E731
        methods = dict(loss=loss, forward=through(function(saves, backward).apply))
        return host.fit(plugin, host.module(optimizer=lambda params: torch.optim.SGD(params, 1e6), **methods))

    exact = small if backward in (own_term, written_into_half) else lambda ctx, grad: 2 * grad
    fit(dict(loss_scale=2.0**34), small).assert_like(fit(None, exact), 0.02)


def _by_address(grad, x):
    """As Triton and ctypes do. A kernel that is made for one dtype would misread another."""
    result, grad = torch.empty_like(x), grad.contiguous()
    ctypes.memmove(result.data_ptr(), grad.data_ptr(), x.nbytes)
    return result


@torch.library.custom_op("precision_plugin_tests::by_address", mutates_args=())
def _by_operator(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return _by_address(grad, x)


def _refusing(grad, x):
    if grad.dtype is not x.dtype:
        raise TypeError("The kernel takes one dtype.")
    return grad


@pytest.mark.cpu
@pytest.mark.parametrize("around", ["plain", "checkpoint"])
@pytest.mark.parametrize("kernel", [_by_address, _by_operator, _refusing])
def test_a_foreign_kernel_gets_half_gradients(host, kernel, around):
    def backward(ctx, grad):
        del ctx.freed
        dtypes.append((result := kernel(grad, ctx.saved_tensors[0])).dtype)
        return result

    dtypes, own = [], function(lambda ctx, x: setattr(ctx, "freed", x) or saves(ctx, x), backward)
    host.compare("16-mixed", 3, forward=through(own.apply, SURROUNDINGS[around]))
    assert dtypes == [torch.float32] * 3 + [torch.float16] * 3


def _into_saved(grad, x):
    ctypes.memmove(x.data_ptr(), grad.contiguous().data_ptr(), x.nbytes)
    return x


def _added_to_a_part(grad, x):
    result = _by_address(grad, x)
    result[:, :4] += 0.01 * x[:, :4]
    return result


def _quantised(grad, x):
    step = grad.abs().amax().clamp(min=1e-7) / 127
    return _by_operator((grad / step).round().clamp(-127, 127), x) * step


def _with_a_recomputed_forward(grad, x):
    with torch.enable_grad():
        (x := x.detach().requires_grad_()).sin().backward(_by_address(grad, x))
    return grad + x.grad


AROUND_A_KERNEL = {
    "clamps before": lambda grad, x: _by_address(grad.clamp(-LIMIT, LIMIT), x),
    "clamps after": lambda grad, x: (_by_operator(grad, x).clamp_(min=-LIMIT) * x.cos()).to(x.dtype),
    "adds before": lambda grad, x: _by_operator(grad + 0.01 * x.softmax(-1), x),
    "adds after": lambda grad, x: torch.add(_by_address(grad, x), x, alpha=0.01),
    "adds to a part": _added_to_a_part,
    "takes signs": lambda grad, x: LIMIT * _by_address(grad, x).sign(),
    "refuses float32": lambda grad, x: _refusing(grad, x).clip(max=LIMIT),
}
LINEAR_AROUND_A_KERNEL = {
    "adds a skip connection": lambda grad, x: torch.add(_by_address(grad, x) * x.cos(), grad, alpha=2),
    "clamps at zero": lambda grad, x: _by_address(grad.clamp(min=0), x),
    "clamps an activation": lambda grad, x: (_by_address(x, grad).clamp(-1, 1) + 1 + x) * grad,
    "sums into zeros": lambda grad, x: _by_address(grad, x) + 0 * x + torch.zeros_like(x),
    "reuses a saved tensor": lambda grad, x: _into_saved(grad, x) + grad,
    "fills a copy": lambda grad, x: _into_saved(grad, x + 1) + grad,
    "takes a number": lambda grad, x: (_by_address(x, grad) + 1) * grad.abs().mean().item(),
    "quantises": _quantised,
    "recomputes": _with_a_recomputed_forward,
}


def around_a_kernel(backward):
    return function(saves, lambda ctx, grad: backward(grad, ctx.saved_tensors[0])).apply


@pytest.mark.cpu
@pytest.mark.parametrize("around", ["plain", "checkpoint", "reentrant"])
@pytest.mark.parametrize("name", AROUND_A_KERNEL)
def test_a_backward_that_needs_the_scale_and_is_not_linear_is_refused(host, name, around):
    forward = through(around_a_kernel(AROUND_A_KERNEL[name]), SURROUNDINGS[around])
    with pytest.raises(RuntimeError, match=r"backward of Own .* second autograd Function"):
        host.fit("16-mixed", host.module(forward=forward))


@pytest.mark.cpu
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_the_refusals_advice_works(host, precision):
    kernel = around_a_kernel(_by_address if precision == "16-mixed" else AROUND_A_KERNEL["adds after"])
    host.compare(precision, 3, forward=through(lambda x: kernel(NOT_LINEAR["own term"](x))))


@pytest.mark.cpu
@pytest.mark.parametrize("name", LINEAR_AROUND_A_KERNEL)
def test_a_backward_that_only_looks_so_is_run(host, name):
    host.compare("16-mixed", 3, within=0.02, forward=through(around_a_kernel(LINEAR_AROUND_A_KERNEL[name])))


def test_a_function_of_a_cpp_extension_gets_half_gradients(host):
    """Python sees this call, and torch does not."""
    from markupsafe._speedups import _escape_inner as compiled_function

    def backward(ctx, grad):
        compiled_function("")
        dtypes.append(grad.dtype)
        return grad

    dtypes = []
    host.compare("16-mixed", 3, forward=through(function(saves, backward).apply))
    assert dtypes == [torch.float32] * 3 + [torch.float16] * 3


def test_a_foreign_kernel_in_float32_gets_unscaled_gradients(host):
    own = function(saves, lambda ctx, grad: _by_address(grad.clamp(-LIMIT, LIMIT).cpu(), grad.cpu()).to(DEVICE))
    host.compare("16-mixed", within=0.02, forward=through(lambda x: own.apply(x.float())))


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_a_product_with_the_gradient_runs_in_16_bits(host, precision):
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            dtypes.extend([args[0].dtype] if operator is torch.ops.aten.mm.default else [])
            return operator(*args, **(kwargs or {}))

    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        with Products():
            return grad @ weight.to(grad.dtype), grad.T @ x

    def forward(self, x):
        hidden = self.net[:2](x)
        return linear.apply(hidden, self.net[2].weight.to(hidden.dtype))[:, :4]

    dtypes, linear = [], function(lambda ctx, x, w: ctx.save_for_backward(x, w) or x @ w.T, backward)
    host.compare(precision, 2, net=lambda: nn.Sequential(Wide(8, 16), nn.Tanh(), Wide(16, 4, False)), forward=forward)
    assert dtypes == [torch.float32] * 4 + [torch.float16] * 4


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_context_that_refers_to_itself(host, precision):
    def forward(ctx, x):
        ctx.settings = settings = {}
        settings["root"] = settings
        return x.clone()

    host.compare(precision, forward=through(function(forward, lambda ctx, grad: grad).apply))


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_reversible_convolution_without_a_bias(host, precision):
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.layer(x := ctx.saved_tensors[0].detach().requires_grad_()).backward(grad)
        return x.grad, None

    def forward(self, x):
        return again.apply(self.net[0](x).view(16, 16, 4), self.net[1]).mean(1)

    again = function(lambda ctx, x, layer: setattr(ctx, "layer", layer) or layer(saves(ctx, x)), backward)
    net = lambda: nn.Sequential(Wide(8, 64), nn.Conv1d(16, 16, 3, padding=1, bias=False))  # noqa: E731
    host.compare(precision, net=net, forward=forward)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_an_error_of_the_backward_itself_is_raised_as_it_is(host, precision):
    def backward(ctx, grad):
        raise KeyError("a mistake")

    with pytest.raises(KeyError, match="a mistake"):
        host.fit(precision, host.module(forward=through(function(saves, backward).apply)))


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("around", ["plain", "checkpoint"])
def test_the_backward_gets_the_context_of_its_forward_and_frees_what_it_has_saved(host, precision, around):
    def backward(ctx, grad):
        assert id(ctx) in contexts and vars(ctx)["factor"] == 2
        saved.append(weakref.ref(ctx.saved_tensors[0]))
        return grad

    def forward(ctx, x):
        contexts.add(id(ctx))
        ctx.factor = 2
        ctx.save_for_backward(x + 1)
        return x.clone()

    def on_after_backward(self):
        self.seen.append(saved.pop()())

    contexts, saved, own = set(), [], function(forward, backward)
    gc.disable()
    try:
        methods = dict(forward=through(own.apply, SURROUNDINGS[around]), on_after_backward=on_after_backward)
        assert host.compare(precision, 2, **methods)[0].module.seen == [None, None]
    finally:
        gc.enable()


def _through_numpy(ctx, grad):
    """SciPy is an extension too, but it gets the float32 array."""
    ndimage = pytest.importorskip("scipy.ndimage")
    smooth = ndimage.gaussian_filter1d(grad.float().cpu().numpy(), 1.0)
    return torch.from_numpy(smooth).to(grad.device).clamp(-LIMIT, LIMIT)


def _with_idle_dropout(ctx, grad):
    return nn.functional.dropout(grad, training=False).clamp(-LIMIT, LIMIT)


@pytest.mark.parametrize("backward", [_through_numpy, _with_idle_dropout])
def test_code_that_needs_no_half_tensor_brings_no_scale(host, backward):
    host.compare("16-mixed", 4, within=0.03, forward=through(function(saves, backward).apply))


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_a_checkpoint_repeats_the_forward_of_a_function_as_it_was(host, precision):
    def forward(ctx, x):
        ctx.save_for_backward(x := x.tanh())
        return x

    def backward(ctx, grad):
        return (grad * (1 - ctx.saved_tensors[0].square())).clamp(-LIMIT, LIMIT)

    def net(self, x):
        apply = function(forward, backward).apply
        return self.net[4](checkpoint(lambda h: apply(apply(self.net[2](h))), self.net[:2](x), use_reentrant=False))

    host.compare(precision, 4, within=0.03, forward=net)


def test_an_error_of_the_backwards_own_is_raised_and_changes_no_later_call(host):
    def backward(ctx, grad):
        if grad.abs().max() < 1e-6:
            raise FloatingPointError("The gradient has vanished.")
        return grad.clamp(-LIMIT, LIMIT)

    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        try:
            self.manual_backward(self.loss(batch) * (1e-5 if index == 1 else 1))
        except FloatingPointError:
            self.seen.append(index)
        else:
            self.optimizers().step()

    methods = dict(training_step=training_step, forward=through(function(saves, backward).apply))
    run, oracle = host.compare("16-mixed", 4, within=0.03, manual=True, **methods)
    assert run.module.seen == oracle.module.seen == [1]
