"""Finds the modules that lose a model's accuracy in 16 bits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from tqdm.auto import tqdm

from precision_plugin._arguments import parse_positive, refuse_unknown
from precision_plugin._extras.advice import Advice, advise
from precision_plugin._extras.comparison import output_error, relative_error
from precision_plugin._extras.trials import Errors, Pass, Trials
from precision_plugin._half_weights.exemptions import check_names
from precision_plugin._policy import make_policy
from precision_plugin._shims.tensors import is_sharded

# A search makes at most _PASSES passes, or _PASSES_IF_SMALL for a model with fewer than _SMALL parameters.
_PASSES, _PASSES_IF_SMALL, _SMALL = 29, 200, 1_000_000
_ROWS = 12


def _percent(error: float | None) -> str:
    return "" if error is None else f"{error:.1%}" if error < 100 else "lost"


@dataclass(frozen=True, repr=False)
class Audit:
    """The result of an audit. Each error is relative to float32, and is the largest over the audited batches.

    Attributes:
        gradient_error: The norm of the whole gradient's error, divided by the norm of the gradient.
        keep_float32: The modules to keep in float32, besides any that are kept already, so that all errors are within
            the tolerance.
        loss_error, output_error: The errors of the loss and of the last module's output.
    """

    gradient_error: float
    keep_float32: list[str]
    _healthy: bool
    _verdict: str
    _rows: list[tuple[str, float | None, float | None]]  # a module's name, output error and gradient error
    _line: str
    loss_error: float = 0.0
    output_error: float = 0.0

    def __repr__(self) -> str:
        width = max(len(name) for name in ("module", *(row[0] for row in self._rows)))
        table = [f"{'module':<{width}}  output error  gradient error"]
        for name, output, gradient in self._rows:
            mark = "  <- keep in float32" if name in self.keep_float32 else ""
            table.append(f"{name:<{width}}  {_percent(output):>12}  {_percent(gradient):>14}{mark}".rstrip())
        return "\n".join([*table, "", self._verdict, self._line])


def _rows(reference: Pass, half: Pass, kept: list[str]) -> list[tuple[str, float | None, float | None]]:
    """Return the table's rows: the modules to keep in float32 and the worst of the others, in the order they ran."""
    rows: list[tuple[str, float | None, float | None]] = []
    for name, output in reference.outputs.items():
        grads = [(half.grads.get(key), grad) for key, grad in reference.grads.items() if key.startswith(f"{name}.")]
        errors = output_error(half.outputs[name], output) if name in half.outputs and len(output) else None
        rows.append((name, errors, relative_error(grads) if grads and half.grads else None))
    worst = sorted(rows, key=lambda row: (row[0] not in kept, -max(row[1] or 0.0, row[2] or 0.0)))
    return [row for row in rows if row in worst[: max(_ROWS, len(kept))]]


def refusal(module: nn.Module) -> str | None:
    """Return the reason why this module cannot be audited, or None if it can be."""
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
    loss_fn: Callable[[], Tensor] | Sequence[Callable[[], Tensor]],
    precision: str | int,
    *,
    tolerance: float = 0.05,
    **plugin_arguments: Any,
) -> Audit:
    """Compare gradient, loss and output in `precision` with float32's, and find the modules that must stay in float32.

    Args:
        module: The model to audit. The audit does not change it, its gradients or the random state.
        loss_fn: A function that runs the forward on one batch and returns the loss, or a list with one for each batch.
        precision: The precision to audit, in any spelling that AmpPrecision accepts.
        tolerance: The highest error that counts as healthy.
        plugin_arguments: Further arguments of AmpPrecision.
    """
    batches = list(loss_fn) if isinstance(loss_fn, Sequence) else [loss_fn]
    if not (isinstance(module, nn.Module) and batches and all(map(callable, batches))):
        raise TypeError("audit takes a module, then a function that returns the loss, such as lambda: model(x).sum().")
    refuse_unknown("audit", list(plugin_arguments), make_policy)
    return run_audit(module, batches, precision, parse_positive("tolerance", tolerance), plugin_arguments)


def run_audit(
    module: nn.Module,
    batches: Sequence[Callable[[], Tensor]],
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
    with tqdm(desc="Auditing", unit=" passes", leave=False, disable=quiet) as bar:
        every = [Trials(module, batch, policy, agree, bar.update) for batch in batches]
        if not (trials := [one for one in every if one.is_usable]):
            raise ValueError(
                "In float32 the gradients are all zero, or not finite, so there is nothing to compare with. "
                "Use another batch, and check that the loss depends on the module's parameters."
            )
        errors, worst, half = _first_look(trials)
        advice = None
        if max(errors) > tolerance:
            others = [one for one in trials if one is not worst]
            if not others:  # with only one batch, other random numbers are the best substitute for another
                others = [one for one in [Trials(module, batches[0], policy, agree, bar.update, 1)] if one.is_usable]
            called = agree([name for name, _ in module.named_modules() if name in worst.reference.outputs])
            advice = advise(module, called, worst, others, tolerance, passes)
    kept = advice.kept if advice is not None and advice.error <= tolerance else []
    rows = _rows(worst.reference, half, kept)
    verdict = " ".join([_finding(errors, policy.precision, len(trials), tolerance), *half.failure.split()])
    if advice is None:
        verdict = f"Healthy. {verdict}{_reassurance(rows, worst.reference, tolerance)}"
    else:
        verdict += _outcome(advice, bool(kept), "other batches" if len(trials) > 1 else "other random draws")
    names = [*policy.keep_float32, *kept]
    given = {name: value for name, value in {**arguments, "keep_float32": names}.items() if value != []}
    line = ", ".join([repr(policy.precision), *(f"{name}={value!r}" for name, value in given.items())])
    line = f"AmpPrecision({line if advice is None or kept else repr('32-true')})"
    return Audit(errors.gradient, kept, advice is None, verdict, rows, line, errors.loss, errors.output)


def _first_look(trials: list[Trials]) -> tuple[Errors, Trials, Pass]:
    """Run each batch once with the user's settings.

    Return the largest errors, the batch that is furthest from float32, and that batch's pass in half precision.
    """
    found: list[Errors] = []
    for one in trials:
        errors, result = one.run(())
        if not found or max(errors) > max(map(max, found)):
            worst, half = one, result
        found.append(errors)
    return Errors.worst(found), worst, half


def _finding(errors: Errors, precision: str, batches: int, tolerance: float) -> str:
    where = f"In {precision}" if batches == 1 else f"In {precision}, at worst over {batches} batches,"
    if errors.gradient >= 100:
        return f"{where} the gradient is lost; the tolerance is {tolerance:.1%}."
    return (
        f"{where} the gradient is off by {errors.gradient:.1%}, the loss by {_percent(errors.loss)} and the output by "
        f"{_percent(errors.output)}; the tolerance is {tolerance:.1%}."
    )


def _reassurance(rows: list[tuple[str, float | None, float | None]], reference: Pass, tolerance: float) -> str:
    """Explain why the errors in the table that exceed the tolerance do no harm, for a model that is healthy."""
    text, squares = "", {name: float(grad.norm()) ** 2 for name, grad in reference.grads.items()}
    if names := [name for name, _, gradient in rows if (gradient or 0.0) > tolerance]:
        own = sum(size for key, size in squares.items() if key.startswith(tuple(f"{name}." for name in names)))
        text += (
            f" The gradient is further off in {', '.join(names)}, but there it is small: "
            f"{(own / sum(squares.values())) ** 0.5:.1%} of the whole norm."
        )
    if names := [name for name, output, _ in rows if (output or 0.0) > tolerance]:
        text += f" The output is further off in {', '.join(names)}, but little of that reaches the model's result."
    return text


def _outcome(advice: Advice, helps: bool, others: str) -> str:
    if not helps:
        return (
            " No set of modules helps: with all of them in float32 it is still too far off. So the digits are lost "
            "in the loss or in the top module's own code. Put that under torch.autocast(..., enabled=False), "
            "or move it into a module of its own and audit again. Until then, train in float32."
        )
    text = f" With the marked modules in float32 no error is above {advice.error:.1%}"
    text += (
        f", also on {others} than the search saw."
        if advice.unseen
        else f". The search needed all the {others} too, so audit more batches to confirm that."
    )
    return text + (" The search was cut short, so fewer modules may do." if advice.cut_short else "")
