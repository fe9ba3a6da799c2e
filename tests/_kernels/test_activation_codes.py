"""Activations in 8 bits, on every back end. The oracle is the matrix that was coded, in float64."""

import functools
import math

import pytest
import torch

from precision_plugin import _kernels
from precision_plugin._kernels import activations, choice, selfcheck
from precision_plugin._kernels.cpu import Cpu

pytestmark = pytest.mark.parametrize("dtype", activations.DTYPES)


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")


def round_trip(values, device):
    return _kernels.decode(_kernels.encode(values.to(device)), values.dtype).cpu()


def errors(values, device, dim):
    exact = values.double()
    return (round_trip(values, device).double() - exact).norm(dim=dim) / exact.norm(dim=dim)


@pytest.mark.parametrize(("rows", "width"), [(70, 256), (40, 83), (33, 24)])
def test_columns_and_rows_that_differ_ten_thousandfold_keep_their_digits(device, dtype, rows, width):
    values = drawn(rows, width)
    assert errors((values * torch.logspace(-2, 2, width)).to(dtype), device, 0).max() < 0.012
    assert errors((values * torch.logspace(-2, 2, rows)[:, None]).to(dtype), device, 1).max() < 0.012


def test_one_huge_value_costs_the_other_rows_nothing(device, dtype):
    values = drawn(64, 64).to(dtype)
    values[0, 5] = 30_000
    assert (round_trip(values, device) - values)[1:].abs().max() < 0.04


def test_values_that_are_not_finite_stay_as_they_are_and_leave_their_neighbours_alone(device, dtype):
    values = drawn(40, 67).to(dtype)
    values[1, 3], values[2, 66], values[3, 20], values[4], values[:, 9] = math.inf, -math.inf, *[math.nan] * 3
    torch.testing.assert_close(round_trip(values, device), values, rtol=0, atol=0.04, equal_nan=True)


def test_zeros_stay_zeros_and_the_largest_values_stay_finite(device, dtype):
    values = drawn(40, 64).relu().to(dtype)
    assert not round_trip(values, device)[values == 0].any()
    values = drawn(40, 64).to(dtype)
    values[:, 7], values[3] = 0, 0
    assert not round_trip(values, device)[values == 0].any()
    assert not round_trip(values * 0, device).any()
    values = drawn(40, 64).sign().to(dtype) * torch.finfo(dtype).max
    torch.testing.assert_close(round_trip(values, device), values, rtol=0.01, atol=0)


@pytest.mark.parametrize(("rows", "width", "offset"), [(300, 64, 0), (35, 100, 0), (35, 72, 1), (1, 1, 0), (3, 1, 0)])
def test_each_back_end_has_the_bits_of_the_twin(device, dtype, rows, width, offset):
    memory = (drawn(rows * width + offset) ** 3 + 1).to(dtype)
    values = memory[offset:].view(rows, width)
    coded = _kernels.encode(memory.to(device)[offset:].view(rows, width))
    torch.testing.assert_close(coded.factors.cpu(), activations.factors_of(values), rtol=1e-5, atol=0)
    twin = activations.encode(values, coded.factors.cpu())
    activations.decode(twin, expected := torch.empty_like(values))
    assert torch.equal(coded.codes.cpu(), twin.codes) and torch.equal(coded.ranges.cpu(), twin.ranges)
    assert torch.equal(_kernels.decode(coded, dtype).cpu(), expected)
    assert sum(part.nbytes for part in coded) == activations.coded_bytes(rows * width, width)


def test_the_self_check_notices_a_wrong_code(device, dtype, monkeypatch):
    backend = choice.backend_for(device)
    encode = backend.encode

    def wrong(values):
        coded = encode(values)
        coded.codes[-1, 5] ^= values.dtype is dtype
        return coded

    with monkeypatch.context() as patch, pytest.raises(ArithmeticError, match="coded differently"):
        patch.setattr(backend, "encode", wrong)
        selfcheck.check(backend, selfcheck.CODING)


def test_a_wrong_codec_is_noticed_at_its_first_use_and_not_before(dtype, monkeypatch):
    monkeypatch.delenv(choice.VARIABLE, raising=False)
    monkeypatch.setattr(Cpu, "decode", lambda *_: None)
    monkeypatch.setattr(choice, "choice_for", functools.cache(choice.Choice))
    values = drawn(8, 64).to(dtype)
    assert isinstance(choice.backend_for(values.device), Cpu)
    with pytest.warns(UserWarning, match="coded differently"):
        choice._warn_once.cache_clear()
        coded = _kernels.encode(values)
    assert (_kernels.decode(coded, dtype) - values).norm() < 0.02 * values.norm()
