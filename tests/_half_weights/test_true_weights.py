"""User code that reads, writes, averages or copies half weights gets what it would in float32."""

import copy
import ctypes
import io
import pickle
import subprocess
import sys

from support.devices import DEVICE, SIMULATED
from support.harness import (
    HALF_PRECISIONS,
    Toy,
    Wide,
    assert_identical,
    assert_same_update,
    batches,
    mlp,
    mse,
    needs_torchscript,
    sgd,
    stored_dtypes,
    weights,
)

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

from precision_plugin import amp

half = pytest.mark.parametrize("precision", ["16-true", "bf16-true"])


def slow(params):
    """Its updates are smaller than a half weight's last digit."""
    return torch.optim.SGD([p for p in params if p.requires_grad], lr=1e-3)


def lerp_each(means, params):
    for mean, p in zip(means, params, strict=True):
        mean.lerp_(p, 0.01)


def through_data(means, params):
    for mean, p in zip(means, params, strict=True):
        mean.data.mul_(0.99).add_(p.data, alpha=0.01)


def assigned(means, params):
    for mean, p in zip(means, params, strict=True):
        mean.data = 0.99 * mean.data + 0.01 * p.data


def through_views(means, params):
    for mean, p in zip(means, params, strict=True):
        for own, other in zip(mean.view(-1).chunk(2), p.flatten().chunk(2), strict=True):
            own += 0.01 * (other - own)


def by_index(means, params):
    for mean, p in zip(means, params, strict=True):
        mean[:] = torch.lerp(mean, p.to(mean.device), 0.01)


def as_vectors(means, params):
    vectors = map(nn.utils.parameters_to_vector, (means, params))
    nn.utils.vector_to_parameters(torch.lerp(*vectors, 0.01), means)


def by_foreach(means, params):
    torch._foreach_lerp_(means, params, 0.01)


def into_out(means, params):
    for mean, p in zip(means, params, strict=True):
        torch.add(mean * 0.99, p, alpha=0.01, out=mean)


UPDATES = [lerp_each, through_data, assigned, through_views, by_index, as_vectors, by_foreach, into_out]


@half
@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("made_in", ["setup", "on_train_start"])
def test_an_average_of_the_weights_has_their_float32_digits(host, precision, update, made_in):
    def make(self, *_, **__):
        self.means = [p.detach().clone().to(DEVICE) for p in self.parameters()]

    def on_train_batch_end(self, *_):
        with torch.no_grad():
            update(self.means, list(self.parameters()))

    run, oracle = host.compare(precision, optimizer=slow, on_train_batch_end=on_train_batch_end, **{made_in: make})
    found, expected = (dict(zip(run.start, (m.cpu() for m in one.module.means), strict=True)) for one in (run, oracle))
    assert_same_update(found, expected, run.start, 0.05)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = mlp()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, x):
        return self.student(x) + 0.1 * self.teacher(x)


@half
@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("where", ["hook", "state_dict", "held from the start", "step"])
def test_a_teacher_follows_its_student_as_in_float32(host, precision, update, where):
    if where in ("state_dict", "held from the start") and update in (assigned, as_vectors):
        pytest.skip("in float32 this does not reach the model")

    def tensors(model):
        return list(model.parameters() if where in ("hook", "step") else model.state_dict().values())

    def setup(self, stage):
        self.to(DEVICE)
        self.held = (tensors(self.net.teacher), tensors(self.net.student)) if where.startswith("held") else None

    @torch.no_grad()
    def follow(self, *_):
        update(*(self.held or (tensors(self.net.teacher), tensors(self.net.student))))

    def training_step(self, batch, index):
        follow(self)
        return self.loss(batch)

    methods = dict(training_step=training_step) if where == "step" else dict(on_train_batch_end=follow)
    host.compare(precision, net=Pair, optimizer=slow, setup=setup, within=0.1, **methods)


@half
def test_a_write_between_two_forwards_of_one_step_reaches_the_second(host, precision):
    def loss(self, batch):
        row = self.net[2].weight[3].data
        with torch.no_grad():
            before = self(batch[1])
        row += 1.0
        return mse(self(batch[1]) - before, batch[2])

    host.compare(precision, loss=loss, count=3)


@half
def test_a_cast_to_the_weights_dtype_keeps_the_digits(host, precision):
    def loss(self, batch):
        weight = self.net[2].weight
        weight.data = (weight.data * 0.9999).to(weight.dtype)
        return mse(self(batch[1]), batch[2])

    host.compare(precision, loss=loss, optimizer=lambda params: torch.optim.SGD(params, 1e-4))


@half
@pytest.mark.parametrize("inside", [False, True])
def test_torchs_averaged_model(host, precision, inside):
    def make(self, *_, **__):
        average = AveragedModel(self.net, multi_avg_fn=get_ema_multi_avg_fn(0.99)).requires_grad_(False)
        self.seen = [average]
        if inside:
            self.average = average

    def on_train_batch_end(self, *_):
        self.seen[0].update_parameters(self.net)

    methods = {"setup" if inside else "on_train_start": make, "on_train_batch_end": on_train_batch_end}
    run, oracle = (host.fit(p, host.module(optimizer=slow, **methods)) for p in (precision, None))
    assert_same_update(weights(run.module.seen[0].module), weights(oracle.module.seen[0].module), weights(mlp0()), 0.05)


def mlp0():
    torch.manual_seed(0)
    return mlp()


@half
def test_what_a_hook_sees(host, precision):
    def on_train_start(self):
        p, x = self.net[2].weight, torch.ones(2, 8, device=DEVICE)
        made = [torch.zeros_like(p), p.new_ones(2), p.clone(), p.detach(), p.data, p.T, p[0], x.type_as(p), p * 1]
        facts = p.dtype, p.element_size(), p.nbytes, p.type(), p.is_leaf, p.float() is p, repr(p), p.tolist()
        self.seen = [[t.detach().cpu().clone() for t in made], self(x).detach().cpu()], facts
        assert isinstance(p, nn.Parameter) and p.data_ptr() == p.data.data_ptr()

    run, oracle = (host.fit(p, host.module(on_train_start=on_train_start), 1) for p in (precision, None))
    assert_identical(run.module.seen[0], oracle.module.seen[0])
    assert run.module.seen[1] == oracle.module.seen[1]


@half
def test_a_callback_may_call_the_model_in_any_way(host, precision):
    def on_train_batch_end(self, outputs, batch, index):
        x, first = batch[1], self.net[2].weight
        with torch.inference_mode():
            found = [self(x), self(x.to(torch.float16).float())]
        found += torch.autograd.grad(self(x).square().sum(), [first], materialize_grads=True)
        found += [torch.func.vmap(torch.func.grad(lambda row: self(row).sum()))(x)]
        values = {name: p.detach() for name, p in self.net.named_parameters()}
        found += torch.func.grad(lambda v: torch.func.functional_call(self.net, v, x).sum())(values).values()
        self.seen = [t.float().cpu().clone() for t in found]

    run, oracle = host.compare(precision, optimizer=slow, on_train_batch_end=on_train_batch_end)
    torch.testing.assert_close(run.module.seen, oracle.module.seen, rtol=0.01, atol=1e-3)


@half
def test_programs_that_mix_in_half_tensors_of_their_own_go_on_working(host, precision):
    dtype = torch.bfloat16 if "bf" in precision else torch.float16

    def on_train_end(self):
        p, x = self.net[2].weight, torch.ones(2, 16, dtype=dtype, device=DEVICE)
        with torch.no_grad():
            self.seen = [functional.linear(x, p), torch.zeros_like(p, dtype=dtype).lerp_(p, 1.0), p.clone()]
            p.lerp_(torch.zeros_like(p, dtype=dtype), 0.5)

    run = host.fit(precision, host.module(on_train_end=on_train_end), 1)
    product, rounded, value = (t.cpu() for t in run.module.seen)
    torch.testing.assert_close(product, value.sum(1).expand(2, -1))
    assert_identical([rounded, run.weights["net.2.weight"]], [value.to(dtype), value / 2])


PENALTIES = {
    "distance": lambda p, start: (p - start).square().sum(),
    "flat distance": lambda p, start: (p.view(-1) - start.view(-1)).square().sum(),
    "rows": lambda p, start: (p[torch.arange(len(p))].T - start.T).square().sum(),
}


@half
@pytest.mark.parametrize("penalty", PENALTIES)
def test_a_penalty_sees_how_little_a_weight_has_moved(host, precision, penalty):
    def loss(self, batch):
        self.start = getattr(self, "start", self.net[2].weight.detach().clone())
        return mse(self(batch[1]), batch[2]) + 200 * PENALTIES[penalty](self.net[2].weight, self.start)

    host.compare(precision, optimizer=slow, loss=loss)
    host.compare(precision, optimizer=slow, loss=lambda self, b: checkpoint(loss, self, b, use_reentrant=False))


class ByName(torch.optim.Optimizer):
    """It knows its parameters by their identity and by an attribute, and writes them as a C++ kernel would."""

    def __init__(self, params):
        super().__init__(params, {})
        self.rates = {p: 1e-3 / (1 + index) for index, p in enumerate(self.param_groups[0]["params"])}

    def step(self, closure):
        closure()
        for p in self.param_groups[0]["params"]:
            new = (p.data - self.rates[p] * getattr(p, "boost", 1) * p.grad).contiguous()
            assert p.dtype is p.grad.dtype is torch.float32
            if DEVICE == "cpu":
                ctypes.memmove(p.data_ptr(), new.data_ptr(), p.numel() * p.element_size())
            else:
                p.data.copy_(new)


@half
def test_an_optimizer_meets_the_users_own_parameters(host, precision):
    def net():
        model = mlp()
        model[2].weight.boost = 20
        return model

    run, _ = host.compare(precision, net=net, optimizer=ByName, skipped=[2])
    assert vars(run.module.net[2].weight) == {"boost": 20}


@half
@pytest.mark.parametrize("options", [dict(foreach=True), dict(foreach=False)], ids=str)
def test_torchs_own_loops(host, precision, options):
    host.compare(precision, optimizer=lambda params: torch.optim.RAdam(params, 1e-3, weight_decay=0.1, **options))
    fused = lambda params: torch.optim.SGD(params, 1e-3, fused=True)  # noqa: E731
    host.compare(dict(precision=precision, fuse_optimizers=False), optimizer=fused)


class Mixed(nn.Module):
    """With layers that get hooks."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.kept = Wide(8, 8), nn.RMSNorm(8), Wide(8, 4)

    def forward(self, x):
        return self.kept(self.norm(self.first(x)))


def assert_ordinary(module):
    assert {(type(p), p.dtype, *vars(p)) for p in module.parameters()} == {(nn.Parameter, torch.float32)}
    assert not any(m._forward_hooks or m._forward_pre_hooks or m._state_dict_hooks for m in module.modules())
    assert not [name for m in module.modules() for name in vars(m) if name.startswith(("__", "_amp"))]


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("where", ["on_train_batch_end", "on_before_optimizer_step", "training_step"])
def test_a_copy_is_an_ordinary_module(host, precision, where):
    def look(self, *args):
        both = self.net, self.trainer.optimizers[0]
        data = pickle.dumps(both)
        assert b"precision_plugin" not in data and b"_amp" not in data
        for net, optimizer in (copy.deepcopy(both), pickle.loads(data)):
            assert_ordinary(net)
            assert_identical(weights(net), weights(self.net))
            assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, net.parameters()))
            self.seen.append(net)
        return Toy.training_step(self, *args) if where == "training_step" else None

    plugin = dict(precision=precision, keep_float32=["net.kept"], cache_casts=True)
    module = host.module(Mixed, **{where: look})
    run = host.fit(plugin, module, 3)
    assert len(module.seen) == 6
    assert_ordinary(module)
    run.assert_like(host.fit(None, host.module(Mixed), 3))


def test_a_saved_module_opens_without_this_package(host):
    def net():
        return nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16), nn.RMSNorm(16), nn.Linear(16, 4))

    def on_train_end(self):
        torch.save((self.net, self.trainer.optimizers[0]), "both.pt")

    plugin = dict(precision="bf16-true", keep_float32=["net.3"])
    run = host.fit(plugin, host.module(net, on_train_end=on_train_end))
    code = "import sys, torch; sys.modules['precision_plugin'] = None\n"
    code += "net, _ = torch.load('both.pt', 'cpu', weights_only=False); torch.save(net(torch.ones(8)), 'output.pt')"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert_identical(torch.load("output.pt"), run.module.net(torch.ones(8)))


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_a_copy_keeps_the_users_hooks_and_parametrizations(host, precision):
    def net():
        model = Mixed()
        nn.utils.parametrizations.weight_norm(model.kept)
        model.kept.register_forward_hook(lambda module, args, output: 2 * output)
        return model

    def on_train_end(self):
        self.seen = copy.deepcopy([self.net])

    module = host.module(net, on_train_end=on_train_end)
    host.fit(dict(precision=precision, keep_float32=["net.kept"]), module, 2)
    twin = module.seen[0].cpu()
    assert (len(twin.kept._forward_hooks), len(twin.kept._forward_pre_hooks)) == (1, 0)
    assert vars(twin.kept).keys() == vars(module.net.kept).keys()
    assert_identical(twin(torch.ones(8)), module(torch.ones(8)))


@needs_torchscript
@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_torchscript_during_a_fit(host, precision):
    def on_train_batch_end(self, outputs, batch, index):
        net = copy.deepcopy(self.net) if "true" in precision else self.net
        assert_identical(torch.jit.script(net)(batch[1]), self(batch[1]))
        self.seen.append(len(self.net.kept._forward_pre_hooks))

    module = host.module(Mixed, on_train_batch_end=on_train_batch_end)
    kept = module.net.kept
    host.fit(dict(precision=precision, keep_float32=["net.kept"], cache_casts=True), module, 2)
    assert module.seen == [1, 1] and module.net.kept is kept


@half
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_after_an_exception_the_model_is_the_users_with_what_was_added(host, precision, error):
    def training_step(self, batch, index):
        if index == 1:
            self.seen, self.net[2] = [self.net[2]], nn.Linear(16, 16, device=DEVICE)
        if index == 3:
            self.view = self.net[2].weight[:2]
            raise error
        return self.loss(batch)

    module = host.module(training_step=training_step)
    with pytest.raises((ZeroDivisionError, SystemExit)):
        host.fit(precision, module)
    assert_ordinary(module)
    assert_ordinary(module.seen[0])
    assert_identical(module.view + 0, module.net[2].weight[:2])


@half
def test_tied_weights_are_saved_once(host, precision):
    def net():
        model = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 4))
        model[2].weight = model[1].weight
        return model

    def on_train_end(self):
        self.trainer.save_checkpoint("tied.ckpt", weights_only=True)
        torch.save(self.state_dict(), file := io.BytesIO())
        for saved in (torch.load("tied.ckpt")["state_dict"], torch.load(io.BytesIO(file.getvalue()))):
            self.seen.append(saved["net.1.weight"].data_ptr() == saved["net.2.weight"].data_ptr())

    assert host.fit(precision, host.module(net, slow, on_train_end=on_train_end), 1).module.seen == [True] * 2


@half
@pytest.mark.parametrize("lookup", ["module", "index", "sparse", "padded"])
def test_an_embedding_that_is_used_8192_times_is_summed_in_float32(host, precision, lookup):
    def net():
        return nn.Embedding(4, 8, sparse=lookup == "sparse", padding_idx=1 if lookup == "padded" else None)

    def loss(self, batch):
        ids = (torch.arange(8192, device=DEVICE).view(64, -1) % 1000 == 0).long()
        return mse(self.net.weight[ids] if lookup == "index" else self.net(ids), 3.0)

    host.compare(precision, net=net, loss=loss, count=2, optimizer=lambda params: torch.optim.SGD(params, 1.0))


@half
@pytest.mark.parametrize("use", ["layer", "transposed", "hoisted"])
def test_a_weight_that_is_used_2000_times(host, precision, use):
    def loss(self, batch):
        x, weight = batch[1][:1].repeat(1, 2), self.net.weight
        hoisted = weight.T
        uses = dict(layer=lambda: self.net(x), transposed=lambda: x @ weight.t(), hoisted=lambda: x @ hoisted)
        return mse(torch.stack([uses[use]() for _ in range(2000)]), 3.0)

    host.compare(precision, net=lambda: nn.Linear(16, 16, bias=False), loss=loss, count=1, optimizer=sgd)


@half
def test_a_custom_function_gets_the_dtype_that_its_forward_got(host, precision):
    seen = []

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            seen.append((weight.dtype, weight.data_ptr() == weight.detach().data_ptr()))
            return x @ weight.T

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            assert (
                seen.pop() == (weight.dtype, weight.data_ptr() == weight.detach().data_ptr()) == (torch.float32, True)
            )
            return grad @ weight, grad.T @ x

    def forward(self, x):
        return Product.apply(self.net[:2](x), self.net[2].weight)[:, :4]

    host.compare(precision, net=lambda: nn.Sequential(Wide(8, 16), nn.Tanh(), Wide(16, 4)), forward=forward)


@half
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_compiled_code_reads_and_writes_true_weights(host, precision, backend):
    if backend == "inductor" and precision == "16-true":
        pytest.skip("slow, and the same")
    if backend == "inductor" and SIMULATED:
        pytest.skip("needs Triton, and so a GPU")

    def training_step(self, batch, *_):
        with torch.no_grad():
            self.net.teacher[2].weight.lerp_(self.net.student[2].weight, 0.01)
            self.net.teacher[2].bias.data.lerp_(self.net.student[2].bias.data, 0.01)
        return mse(self(batch[0]), batch[1]) + 200 * (self.net.student[2].weight - self.first).square().sum()

    def on_train_epoch_end(self):
        self.seen.append(self(torch.ones(2, 8, device=DEVICE)).detach().cpu())
        self.types = stored_dtypes(self)

    runs = []
    for plugin in (precision, None):
        torch.compiler.reset()
        module = host.module(Pair, slow, training_step=training_step, on_train_epoch_end=on_train_epoch_end)
        module.first = module.net.student[2].weight.detach().clone().to(DEVICE)
        compiled = torch.compile(module, backend=backend, disable=plugin is None)
        runs.append(host.fit(plugin, compiled, [batch[1:] for batch in batches(4)]))
        runs[-1].module, runs[-1].start = module, {k.removeprefix("_orig_mod."): v for k, v in runs[-1].start.items()}
    runs[0].assert_like(runs[1], 0.1)
    assert torch.float32 not in [dtype for name, dtype in runs[0].module.types.items() if ".2." in name]
    torch.testing.assert_close(runs[0].module.seen, runs[1].module.seen, rtol=0, atol=2e-5)


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
def test_a_graph_that_the_user_has_traced_reads_true_weights(host, precision):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(16, 16)

        def forward(self, x):
            return self.layer(x.repeat(1, 2))[:, :4], self.layer.weight * 1

    def training_step(self, batch, index):
        output, weight = self.net(batch[1])
        self.seen.append(weight.detach().cpu())
        return mse(output, batch[2])

    run = host.fit(precision, host.module(lambda: torch.fx.symbolic_trace(Reader()), training_step=training_step), 1)
    assert_identical(run.module.seen, [run.start["net.layer.weight"]])


@half
@pytest.mark.parametrize(
    "like",
    [
        lambda t, net: t.to(net[2].weight.dtype),
        lambda t, net: t.to(next(net.parameters()).dtype),
        lambda t, net: t.type_as(net[2].weight),
        lambda t, net: t.to(net[2].weight),
        lambda t, net: t.type(net[2].weight.type()),
        lambda t, net: t.to(net[2].weight.T.dtype),
        lambda t, net: net[2].weight.new_tensor(t.tolist()),
        lambda t, net: t.to(torch.result_type(net[2].weight, 1.0)),
    ],
    ids=["dtype", "first", "type_as", "to", "type", "view", "new_tensor", "result_type"],
)
def test_what_is_cast_to_a_weights_dtype_is_float32(host, precision, like):
    def look(self, *_):
        self.seen.append(like(torch.tensor([2049], device=self.device), self.net).cpu().numpy().tolist())

    module = host.module(on_before_backward=look, loss=lambda self, batch: look(self) or mse(self(batch[1]), 0))
    host.fit(precision, module, 1)
    type(module).validation_step = look
    host.trainer(precision).validate(module, torch.utils.data.DataLoader([0]), verbose=False)
    assert module.seen == [[2049.0]] * 3


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripting_the_live_model_is_an_error_whose_fix_works(host):
    def on_train_end(self):
        with pytest.raises(RuntimeError, match=r"torch.jit.script\(copy.deepcopy"):
            torch.jit.script(self.net)
        self.seen.append(weights(torch.jit.script(copy.deepcopy(self.net))))

    run = host.fit("bf16-true", host.module(on_train_end=on_train_end))
    assert_identical(run.module.seen, [weights(run.module.net)])


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
@pytest.mark.parametrize("beside_a_float16_run", [False, True])
def test_hooks_of_a_weight_and_of_its_view_take_and_return_float32(host, precision, beside_a_float16_run):
    def masked(grad):
        seen.add(grad.dtype)
        return grad * (torch.arange(16.0, device=grad.device) % 2)

    def doubled(grad):
        grad.lerp_(torch.zeros(16, device=grad.device), -1.0)

    def net():
        (model := mlp())[2].weight.register_hook(masked)
        model[2].bias.register_hook(doubled)
        return model

    def forward(self, x):
        (transposed := self.net[2].weight.T).register_hook(masked)
        output = self.net[3:](self.net[:2](x) @ transposed + self.net[2].bias)
        seen.add(torch.autograd.grad(self.net[2].weight.sum(), self.net[2].weight)[0].dtype)
        return output

    seen, other = set(), mlp().to(DEVICE)
    amp.initialize(other, sgd(other.parameters()), opt_level="O1", enabled=beside_a_float16_run)
    host.compare(precision, net=net, forward=forward)
    assert seen == {torch.float32}


@pytest.mark.cpu
@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
@pytest.mark.parametrize("when", ["setup", "on_train_start"])
def test_shared_memory_stays_shared(host, precision, when):
    """A second mapping of the memory stands for the other process, which reads each update and writes too."""

    def share(self, stage=None):
        storage = self.share_memory().net[2].weight.untyped_storage()
        mapped = torch.UntypedStorage._new_shared_fd_cpu(*storage._share_fd_cpu_())
        self.other = torch.empty(0).set_(mapped).view(16, 16)

    def on_train_batch_end(self, *_):
        assert self.net[2].weight.is_shared() and torch.equal(self.other, self.net[2].weight)
        self.other.mul_(0.9)

    run, _ = host.compare(precision, on_train_batch_end=on_train_batch_end, **{when: share})
    assert torch.equal(run.module.other, run.module.net[2].weight) and run.module.net[2].weight.is_shared()
