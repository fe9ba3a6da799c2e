"""Joining and splitting a half weight on every back end. The oracle is NumPy's arithmetic on the bits."""

import zlib

from support.storage import laid_out

import numpy as np
import pytest
import torch

from precision_plugin import _kernels
from precision_plugin._kernels import choice, selfcheck
from precision_plugin._kernels.formats import MASTER_DTYPES

SHAPES = [(), (0, 3), (5, 7), (3, 11003)]
LAYOUTS = ["plain", "unaligned", "permuted", "strided"]
SPECIAL = [np.inf, -np.inf, -0.0, 1 + 2**-8, 65520.0, 3.4e38, 2**-25]


def values(shape):
    numbers = np.random.default_rng(0).standard_normal(shape, dtype=np.float32).reshape(-1)
    numbers[-len(SPECIAL) :] = SPECIAL[: len(numbers)]
    return numbers.reshape(shape)


def bits(tensor):
    kind = torch.int32 if tensor.itemsize == 4 else torch.int16
    return tensor.cpu().contiguous().view(kind).numpy().view(f"u{tensor.itemsize}")


def scrambled(x):
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", MASTER_DTYPES)
def test_a_split_rounds_to_nearest_and_a_join_gives_every_bit_back(device, dtype, layout):
    for exact in map(values, SHAPES):
        value = laid_out(torch.tensor(exact, device=device), layout)
        weight, master, joined = (torch.ones_like(value, dtype=one) for one in (dtype, MASTER_DTYPES[dtype], None))
        _kernels.split(value, weight, master)
        _kernels.join(joined, weight, master)
        with np.errstate(over="ignore"):
            top = exact.astype(np.float16).view("u2") if dtype is torch.float16 else (exact.view("u4") + 0x8000) >> 16
        assert np.array_equal(bits(weight), top)
        assert np.array_equal(bits(joined), exact.view("u4")) and np.array_equal(bits(value), exact.view("u4"))


@pytest.mark.parametrize("at_random", [None, (3, 4)])
def test_no_nan_becomes_a_number(device, at_random):
    value = torch.tensor([0x7FFFFFFF, -1, 0x7F800001] * 20, dtype=torch.int32, device=device).view(torch.float32)
    weight = torch.zeros_like(value, dtype=torch.bfloat16)
    _kernels.split(value, weight, None if at_random else torch.zeros_like(value, dtype=torch.int16), at_random)
    assert weight.isnan().all() and value.isnan().all()


@pytest.mark.parametrize("dtype", MASTER_DTYPES)
def test_a_weight_that_was_zeroed_without_its_master_joins_as_zero(device, dtype):
    weight = torch.zeros(50, dtype=dtype, device=device)
    master = torch.full_like(weight, -5, dtype=MASTER_DTYPES[dtype])
    value = master if dtype is torch.float16 else torch.ones(50, device=device)  # a float32 master is joined in place
    _kernels.join(value, weight, master)
    assert not bits(value).any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_split_at_random_draws_from_the_counts_the_index_and_the_value(device, layout):
    seed, steps = 2**32 - 3, 11
    first = scrambled(scrambled(np.uint32([seed])) + np.float32([steps]).view("u4"))
    for exact in map(values, SHAPES):
        value = laid_out(torch.tensor(exact, device=device), layout)
        _kernels.split(value, weight := torch.ones_like(value, dtype=torch.bfloat16), None, (seed, steps))
        own = exact.reshape(-1).view("u4")
        noise = scrambled(scrambled(first + np.arange(own.size, dtype="u4")) ^ own)
        top = ((own + (noise & 0xFFFF)) >> 16).reshape(exact.shape)
        assert np.array_equal(bits(weight), top) and np.array_equal(bits(value), top << 16)


@pytest.mark.cpu
def test_a_large_weight_is_rounded_at_random_as_earlier_releases_did(device):
    value = (torch.arange(315_000.0) / 7 - 99).view(70, 500, 3, 3).contiguous(memory_format=torch.channels_last)
    _kernels.split(value, torch.empty_like(value, dtype=torch.bfloat16), None, (2**32 - 3, 11))
    assert zlib.crc32(bits(value).tobytes()) == 4198237980


def test_the_kernels_reject_what_they_would_read_out_of_bounds(device):
    if (backend := choice.backend_for(device)).name == "torch":
        pytest.skip("torch checks for itself")
    value, weight, master = (torch.ones(4, 6, dtype=one, device=device) for one in (None, torch.bfloat16, torch.int16))
    assert backend.join(value, weight, master) and backend.split(value, weight, master, None)
    for odd in [
        (value[:2], weight, master),
        (value, weight, master[:2]),
        (value, weight, value.clone()),
        (weight.clone(), weight, master),
        (value, value.clone(), None),
        (value.t().contiguous().t(), weight, master),
        (value, value.view(-1).view(torch.bfloat16)[:24].view(4, 6), master),
    ]:
        assert not backend.join(*odd) and not backend.split(*odd, None)


@pytest.mark.parametrize("fault", ["join", "split", "noise"])
def test_the_self_check_finds_a_wrong_conversion(device, monkeypatch, fault):
    backend = choice.backend_for(device)
    join, split = backend.join, backend.split
    faults = dict(
        join=("join", lambda value, weight, master: join(value, weight, None)),
        split=("split", lambda value, weight, master, at_random: split(value, weight, None, at_random)),
        noise=("split", lambda value, weight, master, at_random: split(value, weight, master, at_random and (0, 0))),
    )
    monkeypatch.setattr(backend, *faults[fault])
    with pytest.raises(ArithmeticError, match="stored differently"):
        selfcheck.check(backend, None)
