"""Decides which saved values are dropped."""

from precision_plugin._activations.values import Value

LONGEST_CHAIN = 10  # the most operators in a row that make one value again


def is_decided(value: Value) -> bool:
    """Drop this saved value, or keep it for good. Return False if it is too early to tell."""
    if value.is_overwritten or not value.held():
        return True
    if not value.is_private():
        return False
    if value.is_dropped:
        _release(value)
        return True
    roots = _roots(value, LONGEST_CHAIN - value.height)
    if roots is None or _cost(roots) >= value.nbytes:
        return True
    if not all([root.is_private() for root in roots]):
        return False
    _drop(value, roots)
    return True


def keep(value: Value) -> None:
    """Free what was held only in case the value would be dropped."""
    if not value.is_dropped:
        value.recipe, value.age = None, 0


def _is_needed(value: Value) -> bool:
    return any([use.is_needed for use in value.uses])


def _cost(roots: set[Value]) -> int:
    return sum([root.nbytes for root in roots if not _is_needed(root)])


def _roots(value: Value, length: int) -> set[Value] | None:
    """Return the cheapest values to keep so that at most `length` operators in a row make this one, or else None."""
    if value.recipe is None or length <= 0:
        return None
    roots: set[Value] = set()
    for source in {use.value for use in value.recipe.sources}:
        choices = [{source}] if source.held() and not (source.is_dropped or source.is_overwritten) else []
        if not (choices and _is_needed(source)) and (deeper := _roots(source, length - 1)) is not None:
            choices.insert(0, deeper)
        if not choices:
            return None
        roots |= min(choices, key=_cost)
    return roots


def _drop(value: Value, roots: set[Value]) -> None:
    assert value.recipe is not None
    for use in value.recipe.sources:
        source = use.value
        source.height = max(source.height, value.height + 1)
        if source in roots:
            if not _is_needed(source):
                keep(source)
            use.tensor = source.held()[0]
        else:
            _drop(source, roots)
        use.is_needed = True
    value.is_dropped = True
    _release(value)


def _release(value: Value) -> None:
    """Let go of the storage. While others hold it too, what autograd has saved must still see their writes."""
    is_private = value.is_private()
    for use in value.uses:
        if is_private or not use.is_needed:
            use.tensor = None
