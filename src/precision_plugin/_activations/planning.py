"""Decides which saved values are dropped."""

from precision_plugin._activations.needs import Need
from precision_plugin._activations.values import Value

LONGEST_CHAIN = 10  # the most operators in a row that make one value again
# A value that is traded for smaller ones leaves this much of the chain to those that are made from it at no cost. So a
# residual stream, which is traded for its branches, leaves room for the norms that read it.
_SPARED = 4


def decide(value: Value) -> set[Value] | Value:
    """Drop this private value if that saves bytes, and return the values to keep for it.

    If it is too early for that, return the value that has yet to become private.
    """
    if value.is_dropped:
        _release(value)
        return set()
    is_exact = any([use.need not in (None, Need.ROUNDED) for use in value.uses])
    roots = _roots(value, LONGEST_CHAIN - value.height, is_exact)
    if roots is not None and _cost(roots):
        roots = _roots(value, LONGEST_CHAIN - _SPARED - value.height, is_exact)
    if roots is None or _cost(roots) >= value.nbytes:
        return {value}
    for root in roots:
        if not (root.unpack or root.is_private()):
            return root
    _drop(value, roots, is_exact)
    return roots


def keep(value: Value) -> None:
    """Free what was held only in case the value would be dropped."""
    if not value.is_dropped:
        value.recipe, value.age = None, 0


def _cost(roots: set[Value]) -> int:
    return sum([root.nbytes for root in roots if not root.is_needed()])


def _can_be_root(value: Value, is_exact: bool) -> bool:
    if value.unpack is not None:
        return not (is_exact and value.is_rounded)
    return bool(value.held()) and not (value.is_dropped or value.is_overwritten)


def _roots(value: Value, length: int, is_exact: bool) -> set[Value] | None:
    """Return the cheapest values to keep so that at most `length` operators in a row make this one, or else None."""
    if value.recipe is None or length <= 0:
        return None
    roots: set[Value] = set()
    is_exact = is_exact or not value.recipe.is_smooth
    for source in {use.value for use in value.recipe.sources}:
        choices = [{source}] if _can_be_root(source, is_exact) else []
        if not (choices and source.is_needed()) and (deeper := _roots(source, length - 1, is_exact)) is not None:
            choices.insert(0, deeper)
        if not choices:
            return None
        roots |= min(choices, key=_cost)
    return roots


def _drop(value: Value, roots: set[Value], is_exact: bool) -> None:
    """With `is_exact`, all that the value is made from is needed exactly from now on."""
    assert value.recipe is not None
    is_exact = is_exact or not value.recipe.is_smooth or (value.is_dropped and not value.is_rounded)
    for use in value.recipe.sources:
        source = use.value
        source.height = max(source.height, value.height + 1)
        if source in roots:
            if not source.is_needed():
                keep(source)
            use.tensor = None if source.unpack else source.held()[0]
        else:
            _drop(source, roots, is_exact)
        use.need = Need.EXACT if is_exact else Need.ROUNDED
    value.is_dropped, value.is_rounded = True, not is_exact
    _release(value)


def _release(value: Value) -> None:
    """Let go of the storage. While others hold it too, what autograd has saved must still see their writes.

    A value that was dropped for rounded uses may have exact ones too, and those hold on to it.
    """
    is_private = value.is_private()
    for use in value.uses:
        if use.need is None or (is_private and (use.need is Need.ROUNDED or not value.is_rounded)):
            use.tensor = None
