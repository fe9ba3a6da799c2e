"""apex programs, each against the same loop in float32."""

import copy
import gc
import io
import math
import pickle
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

from support.devices import DEVICE
from support.faults import masked, planted
from support.harness import (
    Wide,
    adamw,
    assert_identical,
    assert_same_update,
    mlp,
    mse,
    normed_mlp,
    overflow,
    sgd,
    weights,
)
from support.loops import LEVELS, WITHIN, backward, critic, data, initialize, made, scales, train_critic
from support.reference import Larc

import pytest
import torch
from torch import nn

from precision_plugin import amp
from precision_plugin.optim import LARC


def train(level, model, optimizer, batches, overflows=()):
    for number, x, y in batches:
        optimizer.zero_grad()
        backward(level, overflow(mse(model(x), y), number in overflows), optimizer)
        optimizer.step()
    return weights(model)


def set_up(level, net=mlp, make=sgd, **options):
    model = made(net)
    return initialize(level, model, make(model.parameters()), **options)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.both
def test_a_critic_with_three_losses(level):
    assert_same_update(train_critic(level), train_critic(None), weights(made(critic)), WITHIN[level])


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_a_shared_embedding_under_o2_clipped_through_master_params(half):
    def net():
        table = nn.Embedding(16, 8)
        return nn.ModuleDict(dict(encoder=nn.Sequential(table, Wide(8, 8)), decoder=nn.Sequential(table, Wide(8, 4))))

    def run(level):
        both = made(net)
        optimizers = {name: sgd(part.parameters()) for name, part in both.items()}
        (encoder, decoder), listed = initialize(level, both.values(), optimizers.values(), half_dtype=half)
        for _, x, y in data():
            both.zero_grad()
            ids = torch.arange(16, device=DEVICE)
            backward(level, mse(encoder(ids), x) + mse(decoder(ids), y), optimizers.values())
            for optimizer in listed:
                params = list(amp.master_params(optimizer)) if level else optimizer.param_groups[0]["params"]
                assert all(p.dtype is p.grad.dtype is torch.float32 for p in params)
                nn.utils.clip_grad_norm_(params, 0.1)
                optimizer.step()
        assert encoder[0].weight.dtype is (half if level else torch.float32)
        return weights(both)

    assert_same_update(run("O2"), run(None), weights(made(net)), 0.03)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("wrapper", [LARC, Larc])
@pytest.mark.parametrize("wrap_first", [True, False])
def test_larc_around_sgd_with_two_losses(level, wrapper, wrap_first):
    def run(level, wrapper, batches):
        make = lambda params: torch.optim.SGD(params, 0.5, 0.9, weight_decay=0.01)  # noqa: E731
        model, optimizer = set_up(level, make=(lambda p: wrapper(make(p))) if wrap_first else make, num_losses=2)
        optimizer = optimizer if wrap_first else wrapper(optimizer)
        for number, x, y in batches:
            optimizer.zero_grad()
            backward(level, overflow(mse(model(x), y), number == 1), optimizer, 0)
            backward(level, model(x).square().mean(), optimizer, 1)
            optimizer.step()
        return weights(model)

    assert_same_update(run(level, wrapper, data()), run(None, Larc, data(without=[1])), weights(made()), 0.01)


@pytest.mark.parametrize("levels", [("O1", "O1"), ("O2", "O2"), ("O2", "O1"), ("O1", "O2")])
@pytest.mark.both
def test_a_gan_that_grows_and_initializes_again(levels):
    def run(levels):
        nets = made(lambda: nn.ModuleList([mlp(), nn.Sequential(Wide(4, 1))]))
        for stage, level in enumerate(levels):
            torch.manual_seed(stage)
            nets[0].append(Wide(4, 4).to(DEVICE))
            (g, d), optimizers = initialize(level, list(nets), [sgd(net.parameters()) for net in nets], num_losses=2)
            for number, x, y in data(3, without=[] if level else [1]):
                for optimizer, loss_id in zip(optimizers, (0, 1), strict=True):
                    optimizer.zero_grad()
                    loss = mse(d(g(x)), 1) if loss_id == 0 else mse(d(g(x).detach()), 0) + mse(d(y), 1)
                    backward(level, overflow(loss, number == 1), optimizer, loss_id)
                    optimizer.step()
            assert not level or g[-1].weight.dtype is (torch.float16 if level == "O2" else torch.float32)
        return weights(nets)

    start = weights(made(lambda: nn.ModuleList([mlp(), nn.Sequential(Wide(4, 1))])))
    assert_same_update(run(levels), run((None, None)), start, 0.01)
    assert scales() == [256, 256]


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("culprit", [0, 1, 2])
def test_exactly_the_named_optimizers_skip_and_only_that_scale_halves(level, culprit):
    nets = made(lambda: nn.ModuleList(mlp() for _ in range(3)))
    models, optimizers = initialize(
        level, list(nets), [sgd(n.parameters()) for n in nets], num_losses=3, loss_scale="dynamic"
    )
    reaches, before = [[0], [1], [1, 2]], [weights(model) for model in models]
    _, x, y = data()[0]
    for loss_id, reached in enumerate(reaches):
        loss = sum(overflow(mse(models[i](x), y), loss_id == culprit and i == reached[0]) for i in reached)
        backward(level, loss, [optimizers[i] for i in reached], loss_id)
    for optimizer in optimizers:
        optimizer.step()
    assert [i for i in range(3) if torch.equal(weights(models[i])["0.bias"], before[i]["0.bias"])] == reaches[culprit]
    assert scales() == [512 if loss_id == culprit else 1024 for loss_id in range(3)]


@pytest.mark.parametrize("options", [dict(opt_level="O0"), dict(opt_level="O2", enabled=False)])
def test_o0_and_disabled_are_bit_identical_to_no_amp(options):
    model, optimizer = set_up(None, normed_mlp, adamw)
    assert amp.initialize(model, optimizer, **options) == (model, optimizer)
    assert_identical(train("O0", model, optimizer, data()), train(None, *set_up(None, normed_mlp, adamw), data()))


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("make", [adamw, torch.optim.RMSprop])
@pytest.mark.both
def test_save_and_resume_are_bit_identical(level, make):
    model, optimizer = set_up(level, normed_mlp, make, growth_interval=3)
    train(level, model, optimizer, data(9)[:4], overflows=[1])
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict(), amp.state_dict()], file)
    expected = train(level, model, optimizer, data(9)[4:]), amp.state_dict()
    model, optimizer = set_up(level, normed_mlp, make, growth_interval=3)
    for target, state in zip(
        (model, optimizer, amp), torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True
    ):
        target.load_state_dict(state)
    assert_identical(train(level, model, optimizer, data(9)[4:]), expected[0])
    assert amp.state_dict() == expected[1]


def test_apexs_state_loads_by_order():
    set_up("O1", num_losses=2)
    state = {"loss_scaler0": {"loss_scale": 32.0, "unskipped": 7}, "loss_scaler1": {"loss_scale": 2.0, "unskipped": 0}}
    amp.load_state_dict(state)
    with pytest.raises(ValueError, match=r"\['loss_scaler0'\]\['unskipped'\] is missing"):
        amp.load_state_dict({"loss_scaler0": {"loss_scale": 1.0}})
    assert amp.state_dict() == state


@pytest.mark.parametrize(
    ("options", "linear", "norm", "inner", "output", "scale"),
    [
        (dict(opt_level="O0"), "float32", "float32", "float32", "float32", 1),
        (dict(), "float32", "float32", "float16", "float32", 65536),
        (dict(opt_level="O2", loss_scale="128.0"), "float16", "float32", "float16", "float32", 128),
        (dict(opt_level="O3"), "float16", "float16", "float16", "float32", 1),
        (
            dict(opt_level="O3", keep_batchnorm_fp32="True", cast_model_outputs=torch.half),
            "float16",
            "float32",
            "float16",
            "float16",
            1,
        ),
        (dict(opt_level="O2", cast_model_type=torch.bfloat16), "bfloat16", "float32", "bfloat16", "float32", 1),
        (dict(half_dtype=torch.bfloat16), "float32", "float32", "bfloat16", "float32", 1),
        (dict(patch_torch_functions=False, max_loss_scale=64.0), "float32", "float32", "float32", "float32", 64),
    ],
)
def test_levels_and_overrides_also_in_a_worker_thread(options, linear, norm, inner, output, scale):
    model, seen = made(normed_mlp), []
    model[4].register_forward_hook(lambda module, args, result: seen.append(result.dtype))
    assert amp.initialize(model, **options) is model
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(model, data()[0][1]).result()
    found = [model[2].weight.dtype, model[3].weight.dtype, *seen, result.dtype]
    assert found == [getattr(torch, name) for name in (linear, norm, inner, output)] and scales() == [scale]
    assert model.state_dict()["2.weight"].dtype is torch.float32 and not torch.is_autocast_enabled(DEVICE)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_a_half_loss_comes_out_of_scale_loss_in_float32(half):
    model = made()
    model, optimizer = amp.initialize(model, sgd(model.parameters()), half_dtype=half)
    loss = model(data()[0][1]).sum().to(half)
    with amp.scale_loss(loss, optimizer) as scaled:
        assert scaled.dtype is torch.float32 and scaled.item() == loss.item() * scales()[0]


def test_a_norms_weight_that_its_parent_casts_is_cast_again_too():
    class Gains(nn.Sequential):
        def forward(self, x):
            first = self[0](x) @ self[0].weight
            with torch.no_grad():
                self[0].weight.mul_(2)
            return first, self[0](x) @ self[0].weight

    model = made(lambda: Gains(nn.LayerNorm(2)))
    nn.init.ones_(model[0].bias)
    results = amp.initialize(model, opt_level="O1")(torch.zeros(1, 2, device=DEVICE))
    assert [result.item() for result in results] == [2, 4]


def test_nested_inputs_and_outputs_are_cast_and_an_error_leaves_autocast_off():
    class Nested(Wide):
        def forward(self, pair, *, extra):
            assert pair[0].dtype is extra["x"].dtype is torch.float16 and pair[1].dtype is torch.int64
            return {"out": [super().forward(pair[0] + extra["x"])]}

    model, x = amp.initialize(made(lambda: Nested(8, 4)), opt_level="O2"), data()[0][1]
    assert model((x, x.long()), extra={"x": x})["out"][0].dtype is torch.float32
    with pytest.raises(KeyError):
        model((x, x), extra={})
    assert not torch.is_autocast_enabled(DEVICE)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_delays_and_a_backward_that_bypasses_scale_loss(level):
    def run(level):
        model, optimizer = set_up(level, num_losses=2, growth_interval=1, init_scale=4.0)
        for _, x, y in data():
            optimizer.zero_grad()
            mse(model(x), -y).backward()
            backward(level, mse(model(x), y), optimizer, 0, delay_unscale=True)
            mse(model(x), 2 * y).backward()
            backward(level, mse(model(x), 1), optimizer, 1)
            backward(level, mse(model(x), 0), optimizer, 1)
            optimizer.step()
        return weights(model)

    assert_same_update(run(level), run(None), weights(made()), 0.01)
    assert scales() == [4 * 2**5, 4 * 2**10, 4 * 2**5]  # the last is that of the plain backwards


def test_plain_adamw_gets_the_native_step_and_keeps_its_scheduler():
    model, optimizer = set_up("O2", make=adamw)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        result = train("O2", model, optimizer, data(), overflows=[0])
    scheduler.step()
    assert not any("addcdiv" in event.name for event in profile.events()) and optimizer.param_groups[0]["lr"] == 0.005
    assert_same_update(result, train(None, *set_up(None, make=adamw), data(without=[0])), weights(made()), 0.01)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_models_and_optimizers_can_be_pickled_copied_and_freed(level):
    model, optimizer = set_up(level, normed_mlp, adamw)
    trained = train(level, model, optimizer, data(2))
    twins = [copy.deepcopy((model, optimizer)), pickle.loads(pickle.dumps((model, optimizer)))]
    expected = train(level, model, optimizer, data(1))
    for twin in twins:
        assert_identical(weights(twin[0]), trained)
        assert_identical(train(level, *initialize(level, *twin), data(1)), expected)
    alive = [weakref.ref(one) for one in (model, optimizer, model[0].weight, *twin, twin[0][0].weight)]
    del model, optimizer, twins, twin
    gc.collect()
    assert [ref() for ref in alive] == [None] * 6


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_decorators_and_disable_casts_act_under_o1_only(level):
    library = types.SimpleNamespace(**{name: lambda *tensors: [t.dtype for t in tensors] for name in ("a", "b", "c")})
    amp.register_half_function(library, "a")
    amp.register_float_function(library, "b")
    amp.register_promote_function(library, "c")
    model, _ = set_up(level)
    seen = []
    model[3].register_forward_hook(lambda module, args, result: seen.append(result.dtype))
    half, full = torch.ones(1).half(), torch.ones(1)
    results = [library.a(full), library.b(half), library.c(half, full), library.c(half)]
    h, f = torch.float16, torch.float32
    assert results == ([[h], [f], [f, f], [h]] if level == "O1" else [[f], [h], [h, f], [h]])
    with amp.disable_casts():
        model(data()[0][1])
        assert amp.half_function(lambda t: t.dtype)(full) is f
    assert seen == [f if level == "O1" else h]
    with pytest.raises(ValueError, match="no function named 'd'"):
        amp.register_half_function(library, "d")


@pytest.mark.parametrize("wrapped", [True, False])
def test_the_older_handle(wrapped):
    handle, (model, optimizer) = amp.init(), set_up(None)
    optimizer = handle.wrap_optimizer(optimizer, num_loss=2) if wrapped else optimizer
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for number, x, y in data():
        optimizer.zero_grad()
        for part in range(2):
            with handle.autocast():
                assert model(x).dtype is torch.float16
                loss = overflow(mse(model(x), y) / 2, (number, part) == (1, 1))
            with optimizer.scale_loss(loss) if wrapped else handle.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
        optimizer.step()
    assert_same_update(weights(model), train(None, *set_up(None), data(without=[1])), weights(made()), 0.01)
    assert scales() == ([65536, 32768] if wrapped else [32768])


def test_faults_are_diagnosed_and_the_scale_never_reaches_zero():
    model, optimizer = set_up("O1", planted(masked), max_consecutive_skips=8, auto_float32=False)
    with pytest.warns(RuntimeWarning, match="forward.*module '1.1'"), pytest.raises(FloatingPointError, match="mask"):
        train("O1", model, optimizer, data(9))
    model, optimizer = set_up("O1", planted(lambda x: x))
    with pytest.warns(RuntimeWarning, match="forward.*outside any module"):
        train("O1", model, optimizer, [(0, x, y * math.nan) for _, x, y in data(5)])
    model, optimizer = set_up("O2", normed_mlp, min_loss_scale=2.0, diagnose=False)
    assert_identical(train("O2", model, optimizer, data(30), overflows=range(30)), weights(made(normed_mlp)))
    assert scales() == [2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(opt_level="01"), "letter O"),
        (dict(loss_scale=0), "positive"),
        (dict(cast_model_type=torch.int8), "float16"),
        (dict(opt_level="O2", keep_batchnorm_fp32="yes please"), "True or False"),
        (dict(opt_level="O2", keep_float32=["nowhere"]), "no module"),
        (dict(optimizers="adam"), "an optimizer"),
    ],
)
def test_bad_arguments_change_nothing(options, message):
    model = made()
    with pytest.raises((ValueError, TypeError), match=message):
        amp.initialize(model, **options)
    assert model[0].weight.dtype is torch.float32 and not model._forward_pre_hooks


@pytest.mark.parametrize("cache_casts", [True, False])
def test_a_weight_written_within_a_forward_is_cast_again(cache_casts):
    class Twice(nn.Module):
        def forward(self, x):
            self.inner(x)
            with torch.no_grad():
                self.inner.weight.fill_(2.0)
            return self.inner(x)

    model = Twice()
    model.inner = Wide(3, 1, bias=False)
    amp.initialize(model.to(DEVICE), opt_level="O1", cache_casts=cache_casts)
    assert model(torch.ones(1, 3, device=DEVICE)).item() == 6 and torch.is_autocast_cache_enabled()


def test_programs_read_the_scales_from_amp_state():
    model, optimizer = set_up("O1", num_losses=2)
    train("O1", model, optimizer, data(), overflows=[2])
    assert [scaler.loss_scale() for scaler in amp._amp_state.loss_scalers] == [512, 1024]


@pytest.mark.parametrize("level", ["O2", "O3"])
def test_the_state_dict_is_float32_and_loads_into_a_plain_model(level):
    model, optimizer = set_up(level, normed_mlp)
    train(level, model, optimizer, data())
    assert {value.dtype for value in model.state_dict().values()} == {torch.float32, torch.int64}
    (plain := made(normed_mlp)).load_state_dict(model.state_dict())
    assert b"precision_plugin" not in pickle.dumps(model)
    x = data()[0][1]
    torch.testing.assert_close(plain(x), model(x).float(), atol=0.01, rtol=0)
