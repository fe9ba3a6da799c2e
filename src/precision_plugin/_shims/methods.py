"""Wraps a method of one object, for what no hook can do."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Wrapped:
    """`around` gets the object, the method and its arguments. The method is None if the object had none."""

    def __init__(self, owner: object, name: str, around: Callable[..., Any], earlier: Any = None) -> None:
        self._owner, self._name, self.around = weakref.ref(owner), name, around
        self.earlier = earlier

    @property
    def __wrapped__(self) -> Any:
        inherited: Any = getattr(type(self._owner()), self._name, None)
        return self.earlier or (inherited and functools.partial(inherited, self._owner()))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.around(self._owner(), self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner(), self._name)  # a copy has the plain method


class KeptInCopies(Wrapped):
    """A deep copy of the object has the wrapper too. A pickle does not, so that it opens without this package."""

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        super().__init__(owner, name, around)
        self._kept_alive = owner  # as by a bound method: `copy.deepcopy(model).save()` holds no other reference

    def __deepcopy__(self, memo: dict[int, Any]) -> "KeptInCopies":
        return KeptInCopies(copy.deepcopy(self._owner(), memo), self._name, self.around)


def wrappers(owner: object, name: str) -> list[Callable[..., Any]]:
    """The innermost first."""
    found, method = list[Any](), vars(owner).get(name)
    while isinstance(method, Wrapped):
        found, method = [method.around, *found], method.earlier
    return found


def wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Once for each function, or each function that is behind a partial."""
    if getattr(around, "func", around) not in [getattr(one, "func", one) for one in wrappers(owner, name)]:
        vars(owner)[name] = Wrapped(owner, name, around, vars(owner).get(name))


def wrap_for_good(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Like a bound method, this keeps its object alive: `build().train()` holds no other reference to it."""
    method = getattr(owner, name)
    setattr(owner, name, functools.update_wrapper(functools.partial(around, owner, method), method))


def _unwrap(owner: object, name: str) -> None:
    if (earlier := vars(owner).pop(name).earlier) is not None:
        vars(owner)[name] = earlier


@contextmanager
def wrapped(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    vars(owner)[name] = Wrapped(owner, name, around, vars(owner).get(name))
    try:
        yield
    finally:
        _unwrap(owner, name)


def unwrap_all(owner: object) -> None:
    for name in list(vars(owner)):
        while isinstance(vars(owner).get(name), Wrapped):
            _unwrap(owner, name)
