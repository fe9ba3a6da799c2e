"""Finds the modules that lose a model's accuracy in 16 bits."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from tqdm.auto import tqdm

from precision_plugin._arguments import parse_positive, refuse_unknown
from precision_plugin._policy import make_policy
from precision_plugin._shims.tensors import is_sharded
from precision_plugin._tools.trials import Pass, Trials, relative_error
from precision_plugin._weights.exemptions import check_names

_PASSES, _PASSES_IF_SMALL, _SMALL = 29, 200, 1_000_000  # the most that an audit makes; small is in parameters
_ROWS = 12


def _percent(error: float | None) -> str:
    return "" if error is None else f"{error:.1%}" if error < 100 else "lost"


@dataclass(frozen=True, repr=False)
class Audit:
    """`gradient_error` is the norm of the whole gradient's error over the norm of float32's gradient.

    `keep_float32` names the modules that bring it under the tolerance, beyond those that were kept already.
    """

    gradient_error: float
    keep_float32: list[str]
    _healthy: bool
    _verdict: str
    _rows: list[tuple[str, float | None, float | None]]  # a module, its output's error, and its gradient's
    _line: str

    def __repr__(self) -> str:
        width = max(len(name) for name in ("module", *(row[0] for row in self._rows)))
        table = [f"{'module':<{width}}  output error  gradient error"]
        for name, output, gradient in self._rows:
            mark = "  <- keep in float32" if name in self.keep_float32 else ""
            table.append(f"{name:<{width}}  {_percent(output):>12}  {_percent(gradient):>14}{mark}".rstrip())
        return "\n".join([*table, "", self._verdict, self._line])


def _outermost(names: set[str]) -> tuple[str, ...]:
    return tuple(sorted(name for name in names if not any(name.startswith(f"{other}.") for other in names)))


class _Search:
    """Starts with all modules in float32, and lets them go, half of them at a time, wherever the error stays low.

    Parents go before their children, so a parent stays only for its own code. A module after the one that has lost
    the digits cannot bring them back, and so it goes. Like modules of repeated blocks are first tried as one.
    """

    def __init__(self, trials: Trials, names: list[str], first_error: float, tolerance: float, passes: int) -> None:
        self._trials, self._tolerance, self._passes = trials, tolerance, passes
        self._errors: dict[tuple[str, ...], float] = {(): first_error}
        self._kept, self.cut_short = set(names), False
        if self._holds(self._kept):
            roles: dict[str, set[str]] = {}
            for name in names:
                role = re.sub(r"\d+(?=\.)", "*", name)
                roles[role] = roles.pop(role, set()) | {name}  # it moves to the end, behind all of its parents
            self._let_go(list(roles.values()))
            self._let_go([{name} for name in names if name in self._kept])
        self.kept = [name for name in names if name in _outermost(self._kept)]
        self.error = self._errors[_outermost(self._kept)]

    def _holds(self, kept: set[str]) -> bool:
        names = _outermost(kept)
        if names not in self._errors:
            if self._trials.count + self._trials.retries >= self._passes:
                self.cut_short = True
                return False
            self._errors[names] = self._trials.run(names)[0]
        return self._errors[names] <= self._tolerance

    def _let_go(self, groups: list[set[str]]) -> None:
        if self._holds(rest := self._kept.difference(*groups)):
            self._kept = rest
        elif len(groups) > 1:
            self._let_go(groups[: len(groups) // 2])
            self._let_go(groups[len(groups) // 2 :])


def _rows(reference: Pass, half: Pass, kept: list[str]) -> list[tuple[str, float | None, float | None]]:
    """The modules that are to be kept, and the worst of the others, in the order in which they ran."""
    rows: list[tuple[str, float | None, float | None]] = []
    for name, output in reference.outputs.items():
        grads = [(half.grads.get(key), grad) for key, grad in reference.grads.items() if key.startswith(f"{name}.")]
        finite = output.isfinite()  # a mask may be infinite in float32 too
        ours = half.outputs.get(name)
        ours = ours[finite] if ours is not None and ours.shape == output.shape else None
        errors = relative_error([(ours, output[finite])]) if name in half.outputs and len(output) else None
        rows.append((name, errors, relative_error(grads) if grads and half.grads else None))
    worst = sorted(rows, key=lambda row: (row[0] not in kept, -max(row[1] or 0.0, row[2] or 0.0)))
    return [row for row in rows if row in worst[: max(_ROWS, len(kept))]]


def refusal(module: nn.Module) -> str | None:
    """Why this module cannot be audited."""
    params = list(module.parameters())
    if any(map(is_lazy, params)):
        return "The module has lazy parameters. Run one forward before the audit."
    if any(map(is_sharded, params)):
        return "The module's parameters are sharded. Audit it on one device, without sharding."
    if not any(p.requires_grad for p in params):
        return "The module has no parameter that requires grad, so there is no gradient to compare. Unfreeze one."
    return None


def audit(
    module: nn.Module,
    loss_fn: Callable[[], Tensor],
    precision: str | int,
    *,
    tolerance: float = 0.05,
    **plugin_arguments: Any,
) -> Audit:
    """Compare a batch's gradient in `precision` with float32's, and find the modules that must stay in float32.

    Args:
        module: It is left as it was, and so are gradients and random state.
        loss_fn: Runs the forward on one batch, and returns the loss.
        precision: As for AmpPrecision.
        tolerance: The highest `gradient_error` that counts as healthy.
        plugin_arguments: Further arguments of AmpPrecision.
    """
    if not (isinstance(module, nn.Module) and callable(loss_fn)):
        raise TypeError("audit takes a module, then a function that returns the loss, such as lambda: model(x).sum().")
    refuse_unknown("audit", list(plugin_arguments), make_policy)
    return run_audit(module, loss_fn, precision, parse_positive("tolerance", tolerance), plugin_arguments)


def run_audit(
    module: nn.Module,
    loss_fn: Callable[[], Tensor],
    precision: str | int,
    tolerance: float,
    arguments: dict[str, Any],
    agree: Callable[[Any], Any] = lambda value: value,
    quiet: bool = False,
) -> Audit:
    policy = make_policy(precision, **arguments)
    check_names(module, policy)
    if reason := refusal(module):
        raise ValueError(reason)
    passes = _PASSES_IF_SMALL if sum(p.numel() for p in module.parameters()) < _SMALL else _PASSES
    with tqdm(total=passes, desc="Auditing (passes, at most)", leave=False, disable=quiet) as bar:
        trials = Trials(module, loss_fn, policy, agree, bar.update)
        error, half = trials.run(())
        called = agree([name for name, _ in module.named_modules() if name in trials.reference.outputs])
        search = None if error <= tolerance else _Search(trials, called, error, tolerance, passes)
    kept = search.kept if search is not None and search.error <= tolerance else []
    found = f"the gradient is off by {error:.1%}" if error < 100 else "the gradient is lost"
    verdict = " ".join([f"In {policy.precision} {found}; the tolerance is {tolerance:.1%}.", *half.failure.split()])
    if search is None:
        verdict = f"Healthy. {verdict}"
    elif kept:
        verdict += f" With the marked modules in float32 it is off by {search.error:.1%}."
        verdict += f" The search stopped after {trials.count} passes, so fewer may do." if search.cut_short else ""
    else:
        verdict += (
            " No set of modules helps: with all of them in float32 it is still too far off. So the digits are lost "
            "in the loss or in the top module's own code. Put that under torch.autocast(..., enabled=False), "
            "or move it into a module of its own and audit again. Until then, train in float32."
        )
    names = [*policy.keep_float32, *kept]
    given = {name: value for name, value in {**arguments, "keep_float32": names}.items() if value != []}
    line = ", ".join([repr(policy.precision), *(f"{name}={value!r}" for name, value in given.items())])
    line = f"AmpPrecision({line if search is None or kept else repr('32-true')})"
    return Audit(error, kept, search is None, verdict, _rows(trials.reference, half, kept), line)
