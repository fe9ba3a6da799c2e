"""A seeded part of `scripts/sweep`, and the proof that its oracle can fail."""

import json
import math
import os
import time

from support.launching import launch
from support.sweeps.runs import Outcome
from support.sweeps.verdicts import BOTH_FAIL, HOLDS, WORSE, judge, judge_bits, why_unusable
from support.sweeps.worker import Worker, WorkerLostError

import numpy as np
import pytest

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.xdist_group("sweeps"),
    pytest.mark.skipif(not hasattr(os, "fork"), reason="the sweeps fork"),
]
QUICK = dict(
    architectures="architectures --draw 1 --variant subclass-checkpointed --variant lora --variant generate",
    modules="modules --draw 4 --samples 1 --variant eager --variant no_grad",
    thin="modules Conv1d --samples 1 --variant eager --precision bf16-true",
    faults="modules Linear --sample 0 --variant eager",
)
SLOW = dict(
    architectures="architectures --draw 2 --seed 1",
    vit="architectures vit --variant compiled --variant compiled-no_grad",
    modules="modules --draw 2 --samples 2 --compiled-samples 1 --seed 1",
    weighted="modules LazyConv1d MultiheadAttention --samples 1 --precision 16-true",
    recomputed="architectures --draw 3 --seed 2 --variant plain --variant lora --recompute",
)


def sweep(folder, jobs):
    """Return the cells and the output of each job, by its label."""
    for package in ("expecttest", "peft", "transformers"):  # torch's samples import the first
        pytest.importorskip(package)
    code, log = launch("sweeps.py", folder, *(f"{label}: {arguments}" for label, arguments in jobs.items()))
    assert code == 0, log
    cells = {label: map(json.loads, (folder / f"{label}.jsonl").read_text().splitlines()) for label in jobs}
    return {label: (list(cells[label]), (folder / f"{label}.txt").read_text()) for label in jobs}


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("quick"), QUICK)


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("slow"), SLOW)


def assert_none_is_worse(cells, output):
    assert output.endswith("exit status 0\n"), output
    assert 2 * sum(cell["verdict"] == HOLDS for cell in cells) > len(cells), output


@pytest.mark.parametrize("label", ["modules", "architectures"])
def test_a_few_drawn_cells_hold(quick, label):
    assert_none_is_worse(*quick[label])


@pytest.mark.slow
@pytest.mark.parametrize("label", SLOW)
def test_more_cells_hold_and_compiled_ones_too(slow, label):
    assert_none_is_worse(*slow[label])


def test_a_tiny_sample_gets_half_weights_as_a_larger_layer_would(quick):
    (cell,), _ = quick["thin"]
    assert cell["has_half_weights"] and cell["verdict"] == HOLDS


def test_planted_faults_are_found_and_the_sweep_goes_on_after_a_crash(quick):
    cells, output = quick["faults"]
    assert [cell["verdict"] for cell in cells] == [WORSE, WORSE, WORSE, HOLDS]
    assert "--precision 16-mixed  RuntimeError: planted" in output
    assert "--precision bf16-mixed  the process ended with SIGKILL" in output
    assert "--precision 16-true  updates are off by 0.1" in output
    assert output.endswith("exit status 1\n")


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_worker_that_hangs_is_replaced():
    worker = Worker(lambda seconds: time.sleep(seconds) or seconds, timeout=0.1)
    with pytest.raises(WorkerLostError, match="no result"):
        worker(600)
    worker.timeout = 60
    assert worker(0) == 0
    worker.stop()


def off_by(error):
    """An outcome in which a small tensor has this relative error, beside a larger one that has none."""
    if error == "raises":
        return Outcome(error="RuntimeError")
    return Outcome(outputs=dict(large=np.full(4, 10.0), small=np.full(4, 1.0 + error)))


@pytest.mark.parametrize(
    ("ours", "lightnings", "verdict"),
    [
        (0.04, 0.0, HOLDS),
        (0.06, 0.04, HOLDS),
        (0.06, 0.01, WORSE),
        (0.9, 0.2, WORSE),
        (math.nan, 0.2, WORSE),
        ("raises", 0.9, WORSE),
        (0.3, 0.2, BOTH_FAIL),
        (0.3, math.inf, BOTH_FAIL),
        (0.3, "raises", BOTH_FAIL),
        ("raises", "raises", BOTH_FAIL),
    ],
)
def test_verdicts(ours, lightnings, verdict):
    assert judge("bf16-true", off_by(0.0), off_by(ours), lambda: off_by(lightnings))[0] == verdict


@pytest.mark.parametrize(("error", "verdict"), [(0.0, HOLDS), (1e-9, WORSE), ("raises", WORSE)])
def test_verdicts_on_bits(error, verdict):
    assert judge_bits(off_by(0.0), off_by(error))[0] == verdict


@pytest.mark.parametrize("exact", [off_by("raises"), off_by(math.nan), Outcome()], ids=["raises", "NaN", "empty"])
def test_float32_must_give_numbers_to_compare_with(exact):
    assert why_unusable(exact) and not why_unusable(off_by(0.0))
