"""Every back end against torch in float64."""

import contextlib
import dataclasses
import math

from support.harness import assert_identical
from support.reference import AdagradW, Lamb, Lion, NovoGrad
from support.storage import DTYPES, laid_out, with_master

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from precision_plugin import _kernels
from precision_plugin._kernels import choice, selfcheck
from precision_plugin._kernels.backend import Control
from precision_plugin._kernels.cpu import Cpu
from precision_plugin._kernels.formats import ATTRIBUTE, blank_master, join, master_of
from precision_plugin._kernels.rules import ADAM, RULES, SGD
from precision_plugin.optim import FusedAdagrad, FusedAdam, FusedAdamW, FusedLAMB, FusedLion, FusedNovoGrad, FusedSGD
from precision_plugin.optim._stepping import Update

SHAPES = [(), (0,), (1,), (3,), (17,), (4, 0, 2), (5, 7), (1025,), (2, 3, 4, 5), (16384,), (16385,), (3, 11003)]
TWINS = {
    "adam": (lambda p, **o: FusedAdam(p, adam_w_mode=False, **o), torch.optim.Adam),
    "adamw": (FusedAdamW, torch.optim.AdamW),
    "sgd": (FusedSGD, torch.optim.SGD),
    "lamb": (FusedLAMB, Lamb),
    "lion": (FusedLion, Lion),
    "adagrad": (FusedAdagrad, torch.optim.Adagrad),
    "adagradw": (lambda p, **o: FusedAdagrad(p, adagrad_w_mode=True, **o), AdagradW),
    "novograd": (FusedNovoGrad, NovoGrad),
}
flag, decay = st.booleans(), st.sampled_from([0.0, 0.1])
adam_options = st.fixed_dictionaries(dict(amsgrad=flag, maximize=flag, weight_decay=decay, eps=st.just(1e-4)))
OPTIONS = {
    "adam": adam_options,
    "adamw": adam_options,
    "sgd": st.builds(
        lambda a, b: {**a, **b},
        st.fixed_dictionaries(dict(maximize=flag, weight_decay=decay)),
        st.sampled_from([{}, dict(momentum=0.9), dict(momentum=0.8, dampening=0.3), dict(momentum=0.9, nesterov=True)]),
    ),
    "lamb": st.fixed_dictionaries(
        dict(weight_decay=decay, use_nvlamb=flag, bias_correction=flag, grad_averaging=flag)
        | dict(max_grad_norm=st.sampled_from([0.0, 1.0]), adam_w_mode=flag)
    ),
    "lion": st.fixed_dictionaries(dict(maximize=flag, weight_decay=decay)),
    "adagrad": st.fixed_dictionaries(
        dict(maximize=flag, weight_decay=decay, lr_decay=decay, initial_accumulator_value=decay, eps=st.just(1e-4))
    ),
    "adagradw": st.fixed_dictionaries(dict(weight_decay=decay)),
    "novograd": st.fixed_dictionaries(
        dict(maximize=flag, weight_decay=decay, bias_correction=flag, grad_averaging=flag, reg_inside_moment=flag)
        | dict(init_zero=flag, norm_type=st.sampled_from([2, 0]))
    ),
}
layouts = st.sampled_from(["plain", "plain", "unaligned", "permuted", "strided"])
tensors = st.tuples(st.sampled_from(SHAPES), layouts, st.sampled_from(DTYPES), st.sampled_from(DTYPES), flag)


@settings(max_examples=160)
@given(data=st.data(), name=st.sampled_from(list(TWINS)), specs=st.lists(tensors, min_size=1, max_size=5))
def test_drawn_steps_match_float64(device, data, name, specs):
    torch.manual_seed(len(specs))
    options = data.draw(OPTIONS[name])
    clip = data.draw(st.sampled_from(["none", "norm", "value"] if name != "lamb" else ["none"]))
    starts = [torch.randn(shape, device=device) for shape, *_ in specs]
    ours = [with_master(start, dtype, layout) for start, (_, layout, dtype, *_) in zip(starts, specs, strict=True)]
    theirs = [Parameter(start.double()) for start in starts]
    optimizers = [
        make([{"params": params[:2]}, {"params": params[2:], "lr": 0.02}], lr=0.01, **options)
        for make, params in zip(TWINS[name], (ours, theirs), strict=True)
    ]
    for _ in range(3):
        for p, twin, (shape, layout, _, grad_dtype, same_layout) in zip(ours, theirs, specs, strict=True):
            scaled = ((torch.rand(shape, device=device) + 1) * torch.randn(shape, device=device).sign() * 8).to(
                grad_dtype
            )
            missing = data.draw(st.integers(0, 4)) == 0
            p.grad = None if missing else laid_out(scaled, layout if same_layout else "plain")
            twin.grad = None if missing else scaled.double() / 8
        if clip == "norm":
            torch.nn.utils.clip_grad_norm_(theirs, 2.0)
        elif clip == "value" and any(p.grad is not None for p in theirs):
            torch.nn.utils.clip_grad_value_(theirs, 1.5)
        measured = _kernels.measure([p.grad for p in ours if p.grad is not None])[0]
        with torch.no_grad():
            control = Control(measured, 1 / 8, 2.0 * (clip == "norm"), 1.5 * (clip == "value"))
            Update(optimizers[0], optimizers[0]._rule).run(control)
        optimizers[1].step()
    for p, twin in zip(ours, theirs, strict=True):
        torch.testing.assert_close(join(p, master_of(p)).double(), twin.detach(), rtol=1e-5, atol=3e-5)


@pytest.mark.parametrize(
    ("name", "options"), [("adamw", {}), ("sgd", {"momentum": 0.9}), ("lamb", {}), ("adagrad", {}), ("novograd", {})]
)
def test_1000_steps_stay_as_close_to_float64_as_torch_does(device, name, options):
    start = torch.randn(203, device=device)
    params = [Parameter(start.clone()), Parameter(start.clone()), Parameter(start.double())]
    ours, theirs = TWINS[name]
    optimizers = [make([p], lr=1e-2, **options) for make, p in zip((ours, theirs, theirs), params, strict=True)]
    for _ in range(1000):
        grad = torch.randn_like(start)
        for p, optimizer in zip(params, optimizers, strict=True):
            p.grad = grad.to(p.dtype)
            optimizer.step()
    our_error, their_error = ((p - params[2]).norm() for p in params[:2])
    assert 0 < our_error <= 1.5 * their_error


def test_neighbours_with_other_betas_or_steps_get_their_own_bias_corrections(device):
    results = []
    for make in TWINS["adamw"]:
        params = [Parameter(torch.ones(3, device=device)) for _ in range(5)]
        betas = [(0.9, 0.99), (0.9, 0.99), (0.5, 0.99), (0.5, 0.6), (0.5, 0.6)]
        optimizer = make([{"params": [p], "betas": own} for p, own in zip(params, betas, strict=True)], lr=0.1)
        for stepping in (params[:-1], params):
            for p in stepping:
                p.grad = p.detach().clone()
            optimizer.step()
        results.append(params)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_a_non_finite_value_is_found_anywhere_and_skips_the_step(device, dtype, bad):
    for index in (0, 9, 16383, 16384, 16398):
        params = [Parameter(torch.ones(size, dtype=dtype, device=device)) for size in (5, 16399, 3)]
        optimizer = FusedAdamW(params, lr=0.1)
        for p in params:
            p.grad = torch.ones_like(p)
        optimizer.step()
        before = [[t.clone() for t in (p, *optimizer.state[p].values())] for p in params]
        params[1].grad[index] = bad
        sums = _kernels.measure([p.grad for p in params], peaks=True)
        assert sums[:, 1].tolist() == [math.inf, 1, math.inf, 1]
        with torch.no_grad():
            Update(optimizer, ADAM).run(Control(sums[0]))
        assert_identical([[p, *optimizer.state[p].values()] for p in params], before)


@pytest.mark.parametrize("size", [1e-30, 1e-10, 1.0, 1e19, 1e30])
def test_the_norm_is_right_where_squares_leave_float32(device, size):
    if device.type != "cpu" and choice.backend_for(device).name == "torch" and not 1e-15 < size < 1e15:
        pytest.skip("torch's norm on a GPU has float32's range")
    p = Parameter(torch.zeros(20011, device=device))
    p.grad = torch.randn_like(p) * size
    norm = p.grad.double().norm()
    sums = _kernels.measure([p.grad], peaks=True)[0]
    assert float(sums[0].sqrt()) == pytest.approx(float(norm), rel=1e-5, abs=0)
    assert sums[1] == p.grad.abs().max()
    with torch.no_grad():
        Update(FusedSGD([p], lr=1.0), SGD).run(Control(sums, max_norm=1.0))
    assert float(p.detach().double().norm()) == pytest.approx(min(1.0, float(norm)), rel=1e-5, abs=0)


@pytest.mark.both
def test_a_clip_lets_no_more_through_where_the_squares_overflow(device):
    p = Parameter(torch.zeros(20011, device=device))
    p.grad = torch.randn_like(p) * 1e25
    with torch.no_grad():
        Update(FusedSGD([p], lr=1.0), SGD).run(Control(_kernels.measure([p.grad])[0], max_norm=1.0))
    assert 0.1 < float(p.detach().double().norm()) < 1.001


@pytest.mark.parametrize(("dtype", "layout"), [(torch.float32, "unaligned"), (torch.bfloat16, "plain")])
def test_the_norm_depends_on_the_gradients_alone(device, dtype, layout):
    """The step after a resume may measure them without the weights at hand, and must find the same bits."""
    if choice.backend_for(device).name == "torch":
        pytest.skip("torch has one way to measure")
    p = with_master(torch.randn(40_000, device=device), dtype, layout)
    p.grad = torch.randn(40_000, device=device)
    assert_identical(Update(FusedSGD([p]), SGD).only_plan.total(1.0), _kernels.measure([p.grad])[0])


def test_many_tensors_and_many_chunks_are_each_counted_once(device):
    grads = [torch.full((size,), 2.0, device=device) for size in [*range(600), 16384 * 257 + 1]]
    sums = _kernels.measure(grads, 0.5)
    rounding = 1e-6 if choice.backend_for(device).name == "torch" else 0  # it squares a float32 root
    assert sums[:, 0].tolist() == pytest.approx([sum(map(len, grads)), *map(len, grads)], rel=rounding, abs=0)
    assert all(bool((grad == 1).all()) for grad in grads)


def test_tensors_that_share_memory_are_taken_in_turn(device):
    results = []
    for make in (FusedSGD, torch.optim.SGD):
        base = torch.arange(50_000.0, device=device)
        params = [Parameter(base[:40_000]), Parameter(base[10_000:])]
        params[0].grad = params[1].grad = torch.ones(40_000, device=device)
        make(params, lr=1.0, foreach=False).step()
        results.append(base)
    assert_identical(*results)
    _kernels.measure([p.grad for p in params], 0.5)
    assert (params[0].grad == 0.5).all()


def test_results_do_not_depend_on_the_thread_count(device):
    if choice.backend_for(device).name == "torch":
        pytest.skip("torch's own sums do depend on it")
    results, before = [], torch.get_num_threads()
    for threads in (1, 2, 5):
        torch.manual_seed(0)
        params = [Parameter(torch.randn(size, device=device)) for size in (200_003, 7, 70_000)]
        for p in params:
            p.grad = torch.randn_like(p)
        torch.set_num_threads(threads)
        try:
            FusedLAMB(params).step()
            results.append([*params, _kernels.measure([p.grad for p in params])])
        finally:
            torch.set_num_threads(before)
    assert_identical(results[1:], results[:-1])


def store(values, weight, master):
    """Have the back end write `values`: from a weight of zero, one SGD step along -values."""
    weight.grad_dtype = None
    weight.grad = -values
    setattr(weight, ATTRIBUTE, master)
    FusedSGD([weight], lr=1.0).step()


@pytest.mark.parametrize("high", [0x3F80, 0x3F81, 0xBF80 - 0x10000, 0xC07F - 0x10000, 0x0080, 0x7F7E])
def test_bfloat16_splits_and_joins_every_low_half_word(device, high):
    values = (torch.arange(65536, dtype=torch.int32, device=device) + (high << 16)).view(torch.float32)
    weight = torch.zeros_like(values, dtype=torch.bfloat16)
    master = blank_master(weight)
    store(values, weight, master)
    assert_identical(join(weight, master), values)
    tie = torch.arange(65536, device=device) == 0x8000
    assert_identical(weight[~tie], values.bfloat16()[~tie])
    assert weight[tie].abs() > values[tie].abs()
    store(torch.zeros_like(values), weight, master)  # now the back end joins, and splits again
    assert_identical(join(weight, master), values)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_half_value_is_read_and_rounded_as_torch_does(device, dtype):
    every = torch.arange(-32768, 32768, dtype=torch.int16, device=device).view(dtype)
    every = every[every.isfinite()]
    read = torch.zeros_like(every, dtype=torch.float32)
    store(every, read, None)
    assert_identical(read, every.float())
    halved = torch.zeros_like(every)
    store(every, halved, None)  # as a gradient of the weight's own dtype
    assert_identical(halved, every)
    ordered = read.sort().values
    middles = ordered[1:] / 2 + ordered[:-1] / 2
    values = torch.cat([middles, middles.nextafter(ordered[1:]), middles.nextafter(ordered[:-1])])
    values = torch.cat([values, values.new_tensor([65519.0, 65520.0, 3.4e38, math.inf, math.nan])])
    weight = torch.zeros_like(values, dtype=dtype)
    store(values, weight, None)
    torch.testing.assert_close(weight, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_weight_written_from_outside_beats_its_master(device, dtype):
    values = torch.randn(100, device=device)
    p = with_master(values, dtype)
    p.data[:30], p.data[30:60] = 0.0, 3.0
    store(torch.zeros_like(values), p, master_of(p))
    result = join(p, master_of(p))
    assert (result[:30] == 0).all() and (p[30:60] == 3).all()
    assert (result[30:60] - 3).abs().max() <= (0 if dtype is torch.float16 else 2**-7)
    assert_identical(result[60:], values[60:])


def test_a_setting_that_is_no_float_object_is_read_by_its_value(device):
    """Flags are such settings. Before Python 3.12 their memory happens to read right as a float, unlike an int's."""
    p = torch.full((8,), 4.0, device=device)
    p.grad = torch.zeros_like(p)
    group = SGD.group(dict(SGD.example, momentum=0, lr=0.25, params=[p]))
    group = group._replace(settings=group.settings._replace(weight_decay=1))
    choice.backend_for(device, SGD).plan(SGD, [group], {}).update(Control())
    assert p.tolist() == [3.0] * 8


def test_the_self_check_passes(device):
    backend = choice.backend_for(device)
    for subject in (None, selfcheck.CODING, *RULES):
        selfcheck.check(backend, subject)
    assert backend.measure([torch.ones(3, device=device), torch.ones(3, device="meta")], 1.0, False)[1] == [1]


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.parametrize("setting", ["meta", "float64", "bfloat16", "inference", "autocast"])
def test_the_back_end_starts_whatever_torchs_defaults_are(device, name, setting):
    backend, start = choice.backend_for(device), torch.randn(70, device=device)
    params = [Parameter(start.clone()) for _ in range(2)]
    optimizers = [make([p], lr=0.1) for make, p in zip(TWINS[name], params, strict=True)]
    for p in params:
        p.grad = start.cos()
    choice.choice_for(device).passed.clear()
    with contextlib.ExitStack() as stack:
        if setting in ("float64", "bfloat16"):
            stack.callback(torch.set_default_dtype, torch.float32)
            torch.set_default_dtype(getattr(torch, setting))
        else:
            contexts = dict(
                meta=torch.device("meta"), inference=torch.inference_mode(), autocast=torch.autocast(device.type)
            )
            stack.enter_context(contexts[setting])
        optimizers[0].step()
        assert choice.backend_for(device) is backend
    optimizers[1].step()
    torch.testing.assert_close(*params)


def test_a_rule_that_the_extension_lacks_is_an_error():
    with pytest.raises(ValueError, match="'Sophia' is unknown"):
        Cpu(choice.extension(), "portable").plan(dataclasses.replace(ADAM, name="Sophia"), [], {})


@pytest.mark.parametrize("layout", ["same", "transposed", "partly", "strided"])
def test_gradients_that_share_memory_are_unscaled_once(device, layout):
    results = []
    for scale in (8.0, 1.0):
        base = torch.arange(32.0, device=device).view(8, 4) * scale
        other = dict(same=base[:4], transposed=base[:4].t(), partly=base[2:6], strided=base[::2])[layout]
        params = [Parameter(torch.zeros_like(grad)) for grad in (base[:4], other)]
        params[0].grad, params[1].grad = base[:4], other
        Update(FusedSGD(params, lr=1.0), SGD).run(Control(unscale=1 / scale, write_grads=True))
        _kernels.measure([p.grad for p in params], 0.5)
        results.append([*params, *(p.grad for p in params)])
    assert_identical(*results)
    assert_identical(results[0][2], torch.arange(16.0).view(4, 4) / 2)


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.parametrize("write_grads", [False, True])
@pytest.mark.parametrize("max_value", [0.0, 0.5])
def test_a_skip_changes_nothing_and_gradients_are_written_only_if_asked(device, name, write_grads, max_value):
    cases = [(dtype, "plain") for dtype in DTYPES] + [(torch.float32, "strided"), (torch.float64, "plain")]
    params = [with_master(torch.randn(50, device=device), dtype, layout) for dtype, layout in cases]
    options = dict(sgd=dict(momentum=0.9), lamb=dict(max_grad_norm=0), adam=dict(amsgrad=True)).get(name, {})
    optimizer = TWINS[name][0](params, lr=0.1, weight_decay=0.1, **options)
    grads = [torch.randn_like(p) for p in params]

    def step():
        for p, grad in zip(params, grads, strict=True):
            p.grad = grad.clone()
        control = Control(_kernels.measure(grads)[0], 0.5, max_value=max_value, write_grads=write_grads)
        Update(optimizer, optimizer._rule).run(control)
        return [[t.clone() for t in (join(p, master_of(p)), *optimizer.state[p].values())] for p in params]

    before = step()
    true = [(grad / 2).clamp(-(max_value or 9), max_value or 9) for grad in grads]
    assert_identical([p.grad for p in params], true if write_grads else grads)
    grads[0][3] = math.inf
    assert_identical(step(), before)
    assert_identical([p.grad for p in params], grads)


def test_the_self_check_first_calls_mkls_functions_on_one_thread():
    """If several threads make a first call, about one process in 500 gets results that are off by 1e-4."""
    first_sizes = {}

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if (name := function.__name__.rstrip("_")) in ("cos", "sin", "sqrt"):
                first_sizes.setdefault(name, args[0].numel())
            return function(*args, **(kwargs or {}))

    with Recorder():
        selfcheck.check(Cpu(choice.extension(), "portable"), ADAM)
    assert max(first_sizes.values()) <= 2048  # torch splits larger tensors


@pytest.mark.huge
def test_indices_are_64_bit(device):
    if choice.backend_for(device).name == "torch":
        pytest.skip("needs float32 copies")
    p = Parameter(torch.zeros(2**31 + 21, dtype=torch.bfloat16, device=device))
    p.grad = torch.zeros_like(p)
    p.grad[-30:] = 2
    assert _kernels.measure([p.grad])[0, 0] == 120
    FusedSGD([p], lr=1.0).step()
    assert p[-31:].tolist() == [0] + [-2] * 30 and not p[:100].any()
