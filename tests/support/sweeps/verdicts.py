"""Judges a cell by the outcomes of its runs."""

import math
from typing import NamedTuple

from support.harness import tolerance

import numpy as np

HOLDS, WORSE, BOTH_FAIL, NOT_APPLICABLE = VERDICTS = "holds", "worse", "both fail", "not applicable"
CLEARLY = 3  # Two correct ways to round seldom differ in their errors by this factor.
KINDS = ("outputs", "updates")


class Error(NamedTuple):
    size: float
    where: str


def _norm(array):
    return float(np.linalg.norm(array.astype(np.float64).ravel()))


def largest_error(found, expected):
    """Return the largest relative error of any tensor.

    A tensor counts as at least a twentieth of the largest, since some gradients, such as that of a key's bias, are zero
    but for rounding.
    """
    if {name: one.shape for name, one in found.items()} != {name: one.shape for name, one in expected.items()}:
        return Error(math.inf, "their number or shapes")
    norms = {name: _norm(one) for name, one in expected.items()}
    floor = max([1e-3, *(norm / 20 for norm in norms.values())])
    sizes = {name: _norm(found[name] - expected[name]) / max(norms[name], floor) for name in expected}
    errors = [Error(size if math.isfinite(size) else math.inf, name) for name, size in sizes.items()]
    return max(errors, default=Error(0.0, ""))


def why_unusable(exact):
    """Return why this outcome of float32 cannot serve as a reference, or None if it can."""
    if exact.error:
        return f"float32: {exact.error}"
    arrays = [*exact.outputs.values(), *exact.updates.values()]
    if not all(np.isfinite(one).all() for one in arrays):
        return "float32's results are not finite"
    return None if any(one.size for one in arrays) else "float32 gives nothing to compare"


def judge(precision, exact, ours, run_lightning):
    """Return the verdict and its reason. Lightning's plugin runs only if its outcome can change the verdict."""
    if ours.error:
        return WORSE if run_lightning().error is None else BOTH_FAIL, ours.error
    within = tolerance(precision)
    errors = {kind: largest_error(getattr(ours, kind), getattr(exact, kind)) for kind in KINDS}
    errors = {kind: error for kind, error in errors.items() if error.size > within}
    if not errors:
        return HOLDS, ""

    theirs, verdict = run_lightning(), (HOLDS, "")
    for kind, error in errors.items():
        reason = f"{kind} are off by {error.size:.3g} (at {error.where}), and Lightning's"
        if theirs.error:
            return BOTH_FAIL, f"{reason} plugin fails with {theirs.error}"
        size = largest_error(getattr(theirs, kind), getattr(exact, kind)).size
        if error.size > CLEARLY * size:
            return WORSE, f"{reason} by {size:.3g}"
        if size > within:
            verdict = BOTH_FAIL, f"{reason} by {size:.3g}"
    return verdict


def judge_bits(expected, found):
    """Return the verdict and its reason, for two runs that must give the same bits."""
    if found.error:
        return WORSE, found.error
    for kind in KINDS:
        for name, array in getattr(expected, kind).items():
            if not np.array_equal(getattr(found, kind).get(name), array, equal_nan=True):
                return WORSE, f"{kind} have other bits (at {name})"
    return HOLDS, ""
